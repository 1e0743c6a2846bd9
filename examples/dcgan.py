"""Train a DCGAN to draw digits, and save a grid of its samples.

With no arguments it learns from the digits that ship with microdl. Only --download touches the network.
"""

import argparse
import sys
from pathlib import Path

import microdl
from microdl import nn, optim
from microdl.nn import functional as F
from microdl.utils.data import DataLoader
from microdl.vision import datasets, transforms
from microdl.vision.utils import save_image

NOISE = 64  # random numbers from which one picture is drawn


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DIR", help="the folder that holds MNIST's IDX files")
    parser.add_argument("--download", action="store_true", help="fetch missing files into --data (default: data)")
    parser.add_argument("--width", type=int, default=32, metavar="N", help="channels at 14x14 (default: 32)")
    parser.add_argument("--epochs", type=int, default=15, metavar="N", help="passes over the data (default: 15)")
    parser.add_argument("--autocast", action="store_true", help="multiply in 16 bits, if MICRODL_ISA=amx")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--checkpoints", metavar="DIR", help="save progress here, and resume from it")
    parser.add_argument("--out", type=Path, default=".", metavar="DIR", help="save samples.png here (default: .)")
    return parser.parse_args()


def load_data(args):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])  # to tanh's range
    if not (args.data or args.download):
        return datasets.MNISTSample(transform=transform)
    try:
        return datasets.MNIST(args.data or "data", transform=transform, download=args.download)
    except RuntimeError as error:
        sys.exit(str(error).replace("download=True", "--download"))


def build_generator(width):
    """From noise (N, NOISE, 1, 1) through 4x4, 7x7 and 14x14 to a picture (N, 1, 28, 28)."""

    def up(inputs, outputs, size, stride, padding):
        grow = nn.ConvTranspose2d(inputs, outputs, size, stride, padding, bias=False)
        return nn.Sequential(grow, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        up(NOISE, 4 * width, 4, 1, 0),
        up(4 * width, 2 * width, 3, 2, 1),
        up(2 * width, width, 4, 2, 1),
        nn.ConvTranspose2d(width, 1, 4, 2, 1),
        nn.Tanh(),
    )


def build_critic(width):
    """The generator's mirror image: from a picture to one score of how real it looks."""

    def down(inputs, outputs, size):
        shrink = nn.Conv2d(inputs, outputs, size, stride=2, padding=1, bias=False)
        return nn.Sequential(shrink, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2))

    return nn.Sequential(
        nn.Conv2d(1, width, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        down(width, 2 * width, 4),
        down(2 * width, 4 * width, 3),
        nn.Conv2d(4 * width, 1, 4),
    )


class GANTrainer(microdl.Trainer):
    """In each step the critic learns to tell real from fake, and then the generator learns to fool it."""

    def train_step(self, batch):
        real, _ = batch
        critic, generator = self.model["critic"], self.model["generator"]
        critic_optimizer, generator_optimizer = self.optimizers
        fake = generator(microdl.randn(len(real), NOISE, 1, 1, device=self.device))

        # softplus(-score) is the cross-entropy of a score against "real", and softplus(score) against "fake".
        critic_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        self.optimize(critic_loss, critic_optimizer)
        generator_loss = F.softplus(-critic(fake)).mean()
        self.optimize(generator_loss, generator_optimizer)
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def main():
    args = parse_arguments()
    microdl.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    loader = DataLoader(load_data(args), batch_size=64, shuffle=True)

    model = nn.ModuleDict({"critic": build_critic(args.width), "generator": build_generator(args.width)}).to(
        args.device
    )
    optimizers = [optim.Adam(network.parameters(), lr=1e-3, betas=(0.5, 0.999)) for network in model.values()]
    trainer = GANTrainer(model, optimizers, autocast=args.autocast, checkpoint_dir=args.checkpoints)
    trainer.fit(loader, epochs=args.epochs)

    if trainer.is_main:
        with microdl.no_grad():
            samples = model["generator"].eval()(microdl.randn(96, NOISE, 1, 1, device=args.device))
        save_image(samples, args.out / "samples.png", nrow=16, normalize=True, value_range=(-1, 1))
        print(f"saved {args.out / 'samples.png'}")


if __name__ == "__main__":
    main()
