"""Train a small convolutional network on handwritten digits.

With no arguments it uses the 5,000 digits that ship with microdl. Only --download touches the network.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import microdl
from microdl import nn, optim
from microdl.training import accuracy
from microdl.utils.data import DataLoader
from microdl.vision import datasets, transforms


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DIR", help="the folder that holds the four IDX files")
    parser.add_argument("--download", action="store_true", help="fetch missing files into --data (default: data)")
    parser.add_argument("--fashion", action="store_true", help="use Fashion-MNIST in place of the digits")
    parser.add_argument("--epochs", type=int, default=3, metavar="N", help="passes over the data (default: 3)")
    parser.add_argument("--autocast", action="store_true", help="multiply in 16 bits, if MICRODL_ISA=amx")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--checkpoints", metavar="DIR", help="save progress here, and resume from it")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="save the curves and a picture of the mistakes here")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if args.fashion and not (args.data or args.download):
        parser.error("--fashion needs --data or --download")
    if args.plots and not importlib.util.find_spec("matplotlib"):
        parser.error("--plots needs matplotlib: pip install matplotlib")
    return args


def load_data(args):
    """The training set and the test set."""
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.13, 0.31)])
    if not (args.data or args.download):
        return [datasets.MNISTSample(train, transform) for train in (True, False)]
    kind = datasets.FashionMNIST if args.fashion else datasets.MNIST
    try:
        return [kind(args.data or "data", train, transform, download=args.download) for train in (True, False)]
    except RuntimeError as error:
        sys.exit(str(error).replace("download=True", "--download"))


def build_model():
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        block(1, 32),
        nn.MaxPool2d(2),
        block(32, 64),
        block(64, 64),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def plot_mistakes(test_set, guesses, path):
    from matplotlib.figure import Figure

    mistakes = (guesses != test_set.targets).nonzero().flatten().tolist()
    names = [name.split(" - ")[0] for name in test_set.classes]
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    figure.suptitle(f"The first of {len(mistakes)} mistakes: truth → guess")
    for place, index in enumerate(mistakes[:24], start=1):
        axes = figure.add_subplot(3, 8, place, xticks=[], yticks=[])
        axes.imshow(test_set.data[index].numpy(), cmap="gray_r")
        axes.set_title(f"{names[test_set.targets[index]]} → {names[guesses[index]]}", fontsize=7)
    figure.savefig(path)


def main():
    args = parse_arguments()
    microdl.manual_seed(0)
    train_set, test_set = load_data(args)
    train_loader = DataLoader(train_set, batch_size=64, shuffle=True)
    test_loader = DataLoader(test_set, batch_size=250)

    model = build_model().to(args.device)
    optimizer = optim.AdamW(model.parameters())
    trainer = microdl.Trainer(
        model,
        optimizer,
        nn.CrossEntropyLoss(),
        scheduler=optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=args.epochs * len(train_loader)),
        metrics=[accuracy],
        autocast=args.autocast,
        checkpoint_dir=args.checkpoints,
    )
    if isinstance(train_set, datasets.MNISTSample):
        trainer.print("No data given: using the bundled sample of 5,000 digits. --data or --download gives all 70,000.")
    history = trainer.fit(train_loader, test_loader, epochs=args.epochs)

    if args.plots:
        guesses = trainer.predict(test_loader).argmax(1)
        if trainer.is_main:
            args.plots.mkdir(parents=True, exist_ok=True)
            history.plot(args.plots / "curves.png")
            plot_mistakes(test_set, guesses, args.plots / "mistakes.png")
    trainer.print(f"test accuracy: {history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
