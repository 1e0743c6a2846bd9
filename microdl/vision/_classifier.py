"""A network with all that it takes to label a file: the names of its classes, and how its pictures are prepared."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from microdl._errors import ShapeError
from microdl.autograd import no_grad
from microdl.nn.modules.module import Module
from microdl.serialization import load, save
from microdl.serialization._files import FileFormatError, reading
from microdl.utils.data import DataLoader
from microdl.vision import transforms
from microdl.vision.datasets import ImageFiles
from microdl.vision.models._weights import ImageClassification

VERSION = 1

_Path = str | os.PathLike[str]

# All that a file can ask to have built. A Lambda is left out, as it holds code.
_TRANSFORMS: dict[str, type] = {"ImageClassification": ImageClassification} | {
    prefix + name: getattr(module, name)
    for prefix, module in (("v2.", transforms.v2), ("", transforms))
    for name in module.__all__
    if name[0].isupper() and name not in ("InterpolationMode", "Lambda", "Transform")
}


class Prediction(NamedTuple):
    """A file, the name of its likeliest class, and that class's probability."""

    path: str
    label: str
    probability: float


class Classifier:
    """A model, its class names and its preprocessing, saved as one file so that another process can predict with it.

    `model` gives a score for each of `classes`. `preprocess` turns one PIL image into its input.
    """

    def __init__(self, model: Module, classes: Sequence[str], preprocess: Callable[[Any], Any]) -> None:
        self.model = model
        self.classes = list(classes)
        self.preprocess = preprocess

    def predict(self, files: _Path | Iterable[_Path], batch_size: int = 32, num_workers: int = 0) -> list[Prediction]:
        """Label a folder of images, a file, or several of either. The model runs in eval mode."""
        loader = DataLoader(ImageFiles(files, self.preprocess), batch_size, num_workers=num_workers)
        device = next((parameter.device for parameter in self.model.parameters()), "cpu")
        modes = [(module, module.training) for module in self.model.modules()]
        predictions = []
        try:
            self.model.eval()
            for images, paths in loader:
                with no_grad():
                    scores = self.model(images.to(device))
                if scores.shape != (len(paths), len(self.classes)):
                    wanted = f"({len(paths)}, {len(self.classes)}), one for each image and class"
                    raise ShapeError(f"Classifier needs scores of shape {wanted}, got {tuple(scores.shape)}")
                probabilities, labels = scores.softmax(1).max(1)
                names = [self.classes[label] for label in labels.tolist()]
                predictions += list(map(Prediction, paths, names, probabilities.tolist()))
        finally:
            for module, training in modes:
                module.training = training
        return predictions

    def save(self, path: _Path) -> None:
        """Write the weights, the classes and the preprocessing, which must be made of the built-in transforms."""
        contents = {
            "classes": self.classes,
            "preprocess": _described(self.preprocess),
            "model": self.model.state_dict(),
        }
        save({"classifier": VERSION, **contents}, path)

    @classmethod
    def load(cls, path: _Path, model: Module | Callable[..., Module]) -> Self:
        """Read what `save` wrote, into `model` or into what `model(num_classes=...)` builds. No code in it runs."""
        contents = load(path, map_location="cpu")
        version = contents.get("classifier") if isinstance(contents, dict) else None
        if not isinstance(version, int):
            raise FileFormatError(f"{path} was not written by Classifier.save; read it with microdl.load")
        if version > VERSION:
            raise FileFormatError(f"{path} is of version {version}, and this microdl reads {VERSION}; upgrade microdl")
        with reading(path):
            classes, preprocess, state = list(contents["classes"]), _built(contents["preprocess"]), contents["model"]
        network = model if isinstance(model, Module) else model(num_classes=len(classes))
        network.load_state_dict(state)
        return cls(network.eval(), classes, preprocess)


def _described(transform: Any) -> dict[str, Any]:
    """A transform as its name and its arguments, which each one keeps as attributes of the same names."""
    kind = type(transform)
    name = {each: name for name, each in _TRANSFORMS.items()}.get(kind)
    if name is None:
        raise TypeError(
            f"Classifier.save stores no code, so preprocess must be made of microdl's transforms, got {transform!r}; "
            "move that step into the model"
        )
    parameters = inspect.signature(kind.__init__).parameters if kind.__init__ is not Module.__init__ else ()
    arguments = {each: getattr(transform, each) for each in parameters if each != "self"}
    if "transforms" in arguments:
        arguments["transforms"] = [_described(step) for step in arguments["transforms"]]
    if "interpolation" in arguments:
        arguments["interpolation"] = transforms.InterpolationMode(arguments["interpolation"]).value
    return {"name": name, "arguments": arguments}


def _built(description: dict[str, Any]) -> Any:
    name, arguments = description["name"], dict(description["arguments"])
    if name not in _TRANSFORMS:
        raise ValueError(f"its preprocessing has a step {name!r}, which this microdl lacks")
    if "transforms" in arguments:
        arguments["transforms"] = [_built(step) for step in arguments["transforms"]]
    if "interpolation" in arguments:
        arguments["interpolation"] = transforms.InterpolationMode(arguments["interpolation"])
    return _TRANSFORMS[name](**arguments)
