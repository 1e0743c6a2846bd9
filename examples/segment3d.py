"""Train a 3-D U-Net to find the balls in noisy volumes that also hold rods, and save slices of its answers.

A rod is as bright as a ball and its cross-section is a disc too, so only the third dimension tells them apart.
"""

import argparse
from pathlib import Path

import numpy as np

import microdl
from microdl import nn, optim
from microdl.nn import functional as F
from microdl.utils.data import DataLoader, TensorDataset
from microdl.vision.utils import save_image

SIDE = 32  # voxels along each edge of a volume


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volumes", type=int, default=96, metavar="N", help="volumes to train on (default: 96)")
    parser.add_argument("--width", type=int, default=8, metavar="N", help="channels at full size (default: 8)")
    parser.add_argument("--epochs", type=int, default=8, metavar="N", help="passes over the data (default: 8)")
    parser.add_argument("--autocast", action="store_true", help="multiply in 16 bits, if MICRODL_ISA=amx")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--checkpoints", metavar="DIR", help="save progress here, and resume from it")
    parser.add_argument("--out", type=Path, default=".", metavar="DIR", help="save slices.png here (default: .)")
    args = parser.parse_args()
    if min(args.volumes, args.width, args.epochs) < 1:
        parser.error("--volumes, --width and --epochs must be at least 1")
    return args


def make_volumes(count, seed):
    """Pairs of a volume and the mask of its balls, each (1, SIDE, SIDE, SIDE)."""
    stream = np.random.default_rng(seed)
    voxels = np.stack(np.indices((SIDE,) * 3), axis=-1)

    def shape(radius, axes):
        """The voxels within `radius` of a random centre, measured along `axes`: three for a ball, two for a rod."""
        offsets = voxels - stream.uniform(radius, SIDE - radius, size=3)
        return np.linalg.norm(offsets[..., axes], axis=-1) < radius

    volumes, masks = np.zeros((2, count, 1, SIDE, SIDE, SIDE), np.float32)
    for volume, mask in zip(volumes, masks, strict=True):
        balls = np.any([shape(stream.uniform(4, 7), [0, 1, 2]) for _ in range(3)], axis=0)
        rods = np.any([shape(stream.uniform(2, 3.5), stream.permutation(3)[:2]) for _ in range(4)], axis=0)
        volume[0], mask[0] = (balls | rods) + stream.normal(0, 0.4, balls.shape), balls
    return TensorDataset(microdl.from_numpy(volumes), microdl.from_numpy(masks))


def convolve(inputs, outputs):
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU())


class UNet(nn.Module):
    """One level of a U-Net. It holds `depth` more, each at half the resolution and twice the width."""

    def __init__(self, inputs, width, depth):
        super().__init__()
        self.encode = nn.Sequential(convolve(inputs, width), convolve(width, width))
        self.lower = None
        if depth:
            upsample = nn.ConvTranspose3d(2 * width, width, 2, stride=2)
            self.lower = nn.Sequential(nn.MaxPool3d(2), UNet(width, 2 * width, depth - 1), upsample)
            self.decode = convolve(2 * width, width)

    def forward(self, x):
        x = self.encode(x)
        return x if self.lower is None else self.decode(microdl.cat([x, self.lower(x)], dim=1))


def overlap(guess, mask):
    """The Dice coefficient of each volume, averaged: twice the intersection over the sum of the two sizes."""
    guess, mask = guess.flatten(1), mask.flatten(1)
    return (2 * (guess * mask).sum(1) / (guess.sum(1) + mask.sum(1))).mean()


def dice(logits, mask):
    return overlap((logits > 0).float(), mask)


def loss(logits, mask):
    return F.binary_cross_entropy_with_logits(logits, mask) + 1 - overlap(logits.sigmoid(), mask)


def save_slices(test_set, logits, path):
    """A column for each volume, cut where the balls are widest; rows for the input, the truth and the answer."""
    volumes, masks = (tensor[:8] for tensor in test_set.tensors)
    depths = masks.sum((1, 3, 4)).argmax(1).tolist()
    rows = (volumes + 0.5) / 2, masks, (logits > 0).float()
    slices = microdl.stack([row[index, :, depth] for row in rows for index, depth in enumerate(depths)])
    save_image(F.interpolate(slices, scale_factor=2), path, nrow=len(depths), pad_value=0.5)


def main():
    args = parse_arguments()
    microdl.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    test_set = make_volumes(max(args.volumes // 4, 1), seed=1)
    train_loader = DataLoader(make_volumes(args.volumes, seed=0), batch_size=2, shuffle=True)
    test_loader = DataLoader(test_set, batch_size=2)

    model = nn.Sequential(UNet(1, args.width, depth=2), nn.Conv3d(args.width, 1, 1)).to(args.device)
    optimizer = optim.AdamW(model.parameters())
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-2, total_steps=args.epochs * len(train_loader))
    trainer = microdl.Trainer(
        model,
        optimizer,
        loss,
        scheduler=scheduler,
        metrics=[dice],
        autocast=args.autocast,
        checkpoint_dir=args.checkpoints,
    )
    history = trainer.fit(train_loader, test_loader, epochs=args.epochs)

    logits = trainer.predict(test_loader)
    if trainer.is_main:
        save_slices(test_set, logits, args.out / "slices.png")
    trainer.print(f"held-out Dice: {history['val_dice'][-1]:.3f}")


if __name__ == "__main__":
    main()
