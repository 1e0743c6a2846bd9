"""Train a ResNet-9 on CIFAR-10, or on your own pictures.

--data takes the official CIFAR-10 files, or a folder of train/CLASS/*.jpg and test/CLASS/*.jpg in any sizes.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

import microdl
from microdl import nn, optim
from microdl.training import CSVLogger, accuracy
from microdl.utils.data import DataLoader
from microdl.vision import datasets, models, transforms

PLAIN = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))])
AUGMENTED = transforms.Compose(
    [transforms.RandomCrop(32, padding=2, padding_mode="reflect"), transforms.RandomHorizontalFlip(), PLAIN]
)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", metavar="DIR", help="the data's folder (default: data)")
    parser.add_argument("--download", action="store_true", help="fetch CIFAR-10 into --data if it is not there")
    parser.add_argument("--width", type=int, default=64, metavar="N", help="the first layer's channels (default: 64)")
    parser.add_argument("--epochs", type=int, default=10, metavar="N", help="passes over the data (default: 10)")
    parser.add_argument("--batch-size", type=int, default=128, metavar="N", help="images in a step (default: 128)")
    parser.add_argument("--lr", type=float, default=0.15, help="the peak learning rate (default: 0.15)")
    parser.add_argument("--autocast", action="store_true", help="multiply in 16 bits, if MICRODL_ISA=amx")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--checkpoints", metavar="DIR", help="save progress here, and resume from it")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="save the model, its log and (given matplotlib) curves here"
    )
    args = parser.parse_args()
    if min(args.width, args.epochs, args.batch_size) < 1:
        parser.error("--width, --epochs and --batch-size must be at least 1")
    return args


def load_folder(folder, transform, classes=None):
    """Decode each picture once, at 32x32, and keep it in memory. Labels follow `classes`, if that is given."""
    pictures = datasets.ImageFolder(folder, transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32)]))
    classes = classes or pictures.classes
    if unknown := set(pictures.classes) - set(classes):
        sys.exit(f"{folder} has classes that the training folder lacks: {', '.join(sorted(unknown))}")
    pixels = np.stack([picture for picture, _ in tqdm(pictures, f"reading {folder}", leave=False, disable=None)])
    labels = [classes.index(pictures.classes[label]) for label in pictures.targets]
    return datasets.ImageArray(pixels, labels, transform), classes


def load_data(args):
    """The training set, the test set and the class names."""
    if (args.data / "train").is_dir():
        train_set, classes = load_folder(args.data / "train", AUGMENTED)
        return train_set, *load_folder(args.data / "test", PLAIN, classes)
    train_set = datasets.CIFAR10(args.data, train=True, transform=AUGMENTED, download=args.download)
    return train_set, datasets.CIFAR10(args.data, train=False, transform=PLAIN), train_set.classes


def main():
    args = parse_arguments()
    microdl.manual_seed(0)
    try:
        train_set, test_set, classes = load_data(args)
    except (OSError, RuntimeError) as error:
        sys.exit(str(error).replace("download=True", "--download"))
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    train_loader = DataLoader(train_set, args.batch_size, shuffle=True)
    test_loader = DataLoader(test_set, args.batch_size)

    model = models.resnet9(num_classes=len(classes), width=args.width).to(args.device)
    optimizer = optim.SGD(model.parameters(), args.lr, momentum=0.9, nesterov=True, weight_decay=5e-4)
    steps = args.epochs * len(train_loader)
    trainer = microdl.Trainer(
        model,
        optimizer,
        nn.CrossEntropyLoss(label_smoothing=0.1),
        scheduler=optim.lr_scheduler.OneCycleLR(
            optimizer, args.lr, steps, pct_start=0.25, anneal_strategy="linear", cycle_momentum=False
        ),
        metrics=[accuracy],
        callbacks=[CSVLogger(args.out / "log.csv")] if args.out else [],
        autocast=args.autocast,
        checkpoint_dir=args.checkpoints,
    )
    history = trainer.fit(train_loader, test_loader, epochs=args.epochs)

    if args.out and trainer.is_main:
        trained = {"model": model.state_dict(), "width": args.width, "classes": classes}
        microdl.save(trained, args.out / "model.safetensors")
        if importlib.util.find_spec("matplotlib"):
            history.plot(args.out / "curves.png")
    trainer.print(f"test accuracy: {history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
