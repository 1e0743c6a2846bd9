"""Fine-tune a pretrained ResNet-18 on your own pictures, and label new ones with it.

FOLDER holds CLASS/*.jpg, of which a fifth are held out, or train/CLASS/*.jpg beside val/ or test/. It needs matplotlib.
"""

import argparse
import functools
import importlib.util
import sys
from pathlib import Path

import microdl
from microdl import nn, optim
from microdl.training import ConfusionMatrix, accuracy, steps_per_epoch
from microdl.utils.data import DataLoader, Subset
from microdl.vision import Classifier, datasets, models
from microdl.vision.transforms import v2

IMAGENET = models.ResNet18_Weights.DEFAULT


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", metavar="FOLDER", help="the pictures to learn from")
    parser.add_argument("--predict", nargs="+", metavar="PATH", help="label these files or folders by the saved model")
    parser.add_argument("--weights", help="a file, or a name on Hugging Face (default: download torchvision's)")
    parser.add_argument("--size", type=int, metavar="N", help="pixels along a side (default: 224; 128 if tiny)")
    parser.add_argument("--epochs", type=int, default=16, metavar="N", help="passes once unfrozen (default: 16)")
    parser.add_argument("--autocast", action="store_true", help="multiply in 16 bits, if MICRODL_ISA=amx")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--checkpoints", type=Path, metavar="DIR", help="save progress here, and resume from it")
    parser.add_argument("--out", type=Path, default=".", metavar="DIR", help="the model and pictures (default: .)")
    args = parser.parse_args()
    if not (args.folder or args.predict) or args.epochs < 1 or (args.size is not None and args.size < 33):
        parser.error("give FOLDER or --predict, with --epochs of at least 1 and a --size of at least 33")
    if args.folder and not importlib.util.find_spec("matplotlib"):
        parser.error("the pictures of the results need: pip install matplotlib")
    return args


def suitable_size(folder):
    """The weights were learnt at 224 pixels, but thumbnails do better, and far quicker, if they are enlarged less."""
    files = datasets.ImageFiles(folder)
    sides = [min(v2.functional.get_size(files[index][0])) for index in range(0, len(files), len(files) // 5 + 1)]
    return 224 if max(sides) > 64 else 128


def load_data(folder, size, prepare):
    """The training set, the held-out set and the class names."""

    @functools.lru_cache(maxsize=4000)  # decoding a large photo takes longer than learning from it
    def load(path):
        picture = datasets.folder.default_loader(path)
        return v2.Resize(size * 8 // 7)(picture) if min(v2.functional.get_size(picture)) > 2 * size else picture

    augment = [v2.TrivialAugmentWide(), v2.RandomResizedCrop(size, scale=(0.6, 1)), v2.RandomHorizontalFlip()]
    augment += [v2.ToImage(), v2.ToDtype(microdl.float32, scale=True), v2.Normalize(prepare.mean, prepare.std)]
    held_out = next(
        (folder / name for name in ("val", "valid", "validation", "test") if (folder / name).is_dir()), None
    )
    is_split = held_out and (folder / "train").is_dir()
    train_set = datasets.ImageFolder(folder / "train" if is_split else folder, v2.Compose(augment), loader=load)
    val_set = datasets.ImageFolder(held_out if is_split else folder, prepare, loader=load, classes=train_set.classes)
    if is_split:
        return train_set, val_set, train_set.classes
    order = sorted(microdl.randperm(len(train_set)).tolist(), key=train_set.targets.__getitem__)  # class by class
    kept = [index for place, index in enumerate(order) if place % 5 != 1]
    return Subset(train_set, kept), Subset(val_set, order[1::5]), train_set.classes


def pretrained(weights):
    if weights is None:
        return models.resnet18(weights=IMAGENET)
    if not Path(weights).exists() and not weights.endswith((".pt", ".pth", ".safetensors")):
        from huggingface_hub import hf_hub_download

        weights = hf_hub_download(weights, "model.safetensors")
    model = models.resnet18()
    model.load_state_dict(microdl.load(weights, map_location="cpu"))
    return model


def save_mistakes(val_set, scores, labels, classes, prepare, path):
    """The 18 pictures that the model was surest of, among those that it got wrong."""
    from matplotlib.figure import Figure

    sureness, guesses = scores.softmax(1).max(1)
    worst = [index for index in sureness.argsort(descending=True).tolist() if guesses[index] != labels[index]][:18]
    figure = Figure(figsize=(10, 6), layout="constrained")
    figure.suptitle(f"The surest of {(guesses != labels).sum()} mistakes in {len(labels)} held-out pictures")
    for place, index in enumerate(worst, 1):
        picture = val_set[index][0].permute(1, 2, 0).numpy() * prepare.std + prepare.mean
        axes = figure.add_subplot(3, 6, place, xticks=[], yticks=[])
        axes.imshow(picture.clip(0, 1))
        title = f"{classes[labels[index]]}\ntaken for {classes[guesses[index]]}, {sureness[index]:.0%}"
        axes.set_title(title, fontsize=8, parse_math=False)
    figure.savefig(path)


def finetune(args):
    microdl.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    size = args.size or suitable_size(args.folder)
    prepare = IMAGENET.transforms(crop_size=size, resize_size=size * 8 // 7)
    train_set, val_set, classes = load_data(args.folder, size, prepare)
    train_loader, val_loader = DataLoader(train_set, 16, shuffle=True), DataLoader(val_set, 32)

    model = pretrained(args.weights)
    model.fc = nn.Linear(model.fc.in_features, len(classes))
    model.to(args.device)
    for layer in model.modules():  # a few pictures would give worse statistics than those that came with the weights
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()
    # The new layer learns alone at first, as its early gradients would spoil the others.
    head = list(model.fc.parameters())
    body = [parameter for name, parameter in model.named_parameters() if not name.startswith("fc.")]
    # Pretrained weights differ tenfold in size with the way that they were trained, so each gets a rate to suit it.
    body_rates = [2e-3 * parameter.square().mean().sqrt().item() for parameter in body]
    stages = (
        ("frozen", [head], [2e-2], min(args.epochs, 2)),
        ("unfrozen", [head, *body], [3e-3, *body_rates], args.epochs),
    )
    for stage, groups, rates, epochs in stages:
        for parameter in body:
            parameter.requires_grad_(stage == "unfrozen")
        optimizer = optim.AdamW([{"params": group} for group in groups])
        steps = epochs * steps_per_epoch(train_loader)
        trainer = microdl.Trainer(
            model,
            optimizer,
            nn.CrossEntropyLoss(label_smoothing=0.1),
            scheduler=optim.lr_scheduler.OneCycleLR(optimizer, rates, steps),
            metrics=[accuracy],
            autocast=args.autocast,
            checkpoint_dir=args.checkpoints and args.checkpoints / stage,
        )
        trainer.print(f"{stage} stage")
        trainer.fit(train_loader, val_loader if len(val_set) <= len(train_set) else None, epochs=epochs)

    scores = trainer.predict(val_loader).cpu()
    labels = microdl.cat([labels for _, labels in val_loader])
    if trainer.is_main:
        Classifier(model, classes, prepare).save(args.out / "classifier.safetensors")
        matrix = ConfusionMatrix(classes)
        matrix.update(scores, labels)
        matrix.plot(args.out / "confusion.png")
        save_mistakes(val_set, scores, labels, classes, prepare, args.out / "mistakes.png")
    trainer.print(f"test accuracy: {(scores.argmax(1) == labels).float().mean():.2%}")


def predict(args):
    classifier = Classifier.load(args.out / "classifier.safetensors", models.resnet18)
    classifier.model.to(args.device)
    for path, label, probability in classifier.predict(args.predict):
        print(f"{path}\t{label}\t{probability:.1%}")


def main():
    args = parse_arguments()
    try:
        if args.folder:
            finetune(args)
        if args.predict:
            predict(args)
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
