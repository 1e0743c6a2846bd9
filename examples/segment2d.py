"""Train a U-Net on pictures and their masks, report its IoU, and export it to ONNX for pictures of any size.

With no arguments it tells discs from boxes in pictures that it draws. --data takes a folder of images/NAME.jpg and
masks/NAME.png, where each colour or grey level in the masks is a class. The export needs the onnx package.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import microdl
from microdl import nn, optim
from microdl.nn import functional as F
from microdl.training import IoU, steps_per_epoch
from microdl.utils.data import DataLoader, Dataset
from microdl.vision import datasets, tv_tensors
from microdl.vision.transforms import v2
from microdl.vision.utils import save_image

PLAIN = v2.ToDtype(microdl.float32, scale=True)
AUGMENTED = v2.Compose(
    [PLAIN, v2.RandomHorizontalFlip(), v2.RandomAffine(10, (0.1, 0.1), (0.9, 1.2), None, "bilinear")]
)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder that holds images/ and masks/")
    parser.add_argument("--pictures", type=int, default=400, metavar="N", help="how many to draw (default: 400)")
    parser.add_argument("--size", type=int, default=64, metavar="N", help="pixels along a side (default: 64)")
    parser.add_argument("--width", type=int, default=12, metavar="N", help="channels at full size (default: 12)")
    parser.add_argument("--epochs", type=int, default=12, metavar="N", help="passes over the data (default: 12)")
    parser.add_argument("--autocast", action="store_true", help="multiply in 16 bits, if MICRODL_ISA=amx")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--checkpoints", metavar="DIR", help="save progress here, and resume from it")
    parser.add_argument("--out", type=Path, default=".", metavar="DIR", help="the model and masks.png (default: .)")
    args = parser.parse_args()
    if min(args.width, args.epochs) < 1 or args.pictures < 2 or args.size < 16:
        parser.error("--width and --epochs must be at least 1, --pictures 2 and --size 16")
    if not importlib.util.find_spec("onnx"):
        parser.error("the export needs: pip install onnx")
    return args


def drawn_pairs(count, size):
    """Noisy pictures of discs and boxes in any colour, so that only its outline tells what a shape is."""
    stream = np.random.default_rng(0)
    for _ in range(count):
        picture = Image.new("RGB", (size, size), tuple(stream.integers(0, 90, 3).tolist()))
        mask = Image.new("RGB", (size, size))
        for quarter in stream.permutation(4)[:3]:
            side = stream.uniform(0.25, 0.45) * size
            corner = np.array(divmod(quarter, 2)) * size / 2 + stream.uniform(0, size / 2 - side, 2)
            shape, label = [("ellipse", "orange"), ("rectangle", "skyblue")][stream.integers(2)]
            for canvas, fill in ((picture, tuple(stream.integers(100, 256, 3).tolist())), (mask, label)):
                getattr(ImageDraw.Draw(canvas), shape)([*corner, *(corner + side)], fill)
        yield (picture + stream.normal(0, 20, (size, size, 3))).clip(0, 255).astype(np.uint8), mask


def read_pairs(folder):
    masks = {Path(path).stem.removesuffix("_mask"): path for path in datasets.ImageFiles(folder / "masks").paths}
    for picture, path in datasets.ImageFiles(folder / "images"):
        if Path(path).stem not in masks:
            sys.exit(f"{folder / 'masks'} has no mask for {path}")
        yield picture, datasets.folder.default_loader(masks[Path(path).stem])


def load_data(args):
    """Pairs of an Image and a Mask of class numbers, and each class's colour."""
    pairs = read_pairs(args.data) if args.data else drawn_pairs(args.pictures, args.size)
    resize, convert = v2.Resize((args.size, args.size), "nearest-exact"), v2.ToImage()
    pictures, masks = [], []
    for picture, mask in pairs:
        pictures.append(v2.functional.resize(convert(picture), resize.size))
        masks.append(PLAIN(resize(convert(mask))).permute(1, 2, 0).numpy())
    colours, labels = np.unique(np.reshape(masks, (-1, 3)), axis=0, return_inverse=True)
    if not 2 <= len(colours) <= 64 or len(masks) < 2:
        sys.exit(f"found {len(masks)} masks in {len(colours)} colours; expected one for each class, with sharp edges")
    masks = map(tv_tensors.Mask, labels.reshape(-1, args.size, args.size))
    return list(zip(pictures, masks, strict=True)), microdl.from_numpy(colours)


class Pairs(Dataset):
    def __init__(self, pairs, transform):
        self.pairs, self.transform = pairs, transform

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return self.transform(*self.pairs[index])  # one random draw moves both


def convolve(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    """One level of a U-Net. It holds `depth` more, each at half the resolution and twice the width."""

    def __init__(self, inputs, width, depth):
        super().__init__()
        self.encode = nn.Sequential(convolve(inputs, width), convolve(width, width))
        self.lower = None
        if depth:
            self.lower = nn.Sequential(nn.MaxPool2d(2), UNet(width, 2 * width, depth - 1))
            self.decode = convolve(3 * width, width)

    def forward(self, x):
        x = self.encode(x)
        if self.lower is None:
            return x
        coarse = F.interpolate(self.lower(x), x.shape[2:], mode="bilinear")  # to a size, so that odd ones work too
        return self.decode(microdl.cat([x, coarse], dim=1))


def main():
    args = parse_arguments()
    microdl.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        pairs, colours = load_data(args)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    train_loader = DataLoader(
        Pairs([pair for place, pair in enumerate(pairs) if place % 5], AUGMENTED), 8, shuffle=True
    )
    test_loader = DataLoader(Pairs(pairs[::5], PLAIN), 8)

    model = nn.Sequential(UNet(3, args.width, depth=3), nn.Conv2d(args.width, len(colours), 1)).to(args.device)
    optimizer = optim.AdamW(model.parameters())
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, args.epochs * steps_per_epoch(train_loader))
    trainer = microdl.Trainer(
        model,
        optimizer,
        nn.CrossEntropyLoss(),
        scheduler=scheduler,
        metrics=[IoU()],
        autocast=args.autocast,
        checkpoint_dir=args.checkpoints,
    )
    history = trainer.fit(train_loader, test_loader, epochs=args.epochs)

    pictures, masks = next(iter(test_loader))
    answers = trainer.predict(test_loader)[: len(masks)].argmax(1).cpu()
    if trainer.is_main:
        microdl.save({"model": model.state_dict(), "colours": colours}, args.out / "unet.safetensors")
        painted = (colours[labels].permute(0, 3, 1, 2) / colours.max() for labels in (masks, answers))
        save_image(microdl.cat([pictures, *painted]), args.out / "masks.png", nrow=len(masks), pad_value=0.5)
        free = {0: "batch", 2: "height", 3: "width"}
        microdl.onnx.export(
            model.cpu(),
            (pictures[:2, :, :32, :32],),
            args.out / "unet.onnx",
            dynamic_axes={"input": free, "output": free},
        )
    trainer.print(f"held-out IoU: {history['val_iou'][-1]:.3f}")


if __name__ == "__main__":
    main()
