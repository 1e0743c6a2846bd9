"""Published weights: where they are, how their pictures were prepared, and building a model with them."""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Generic, Protocol, Self, TypeVar
from urllib.parse import urlparse

from microdl import _dtype, nn
from microdl._tensor import Tensor
from microdl.nn.modules.utils import _single
from microdl.serialization import load
from microdl.utils._download import download
from microdl.vision.models._imagenet import CATEGORIES
from microdl.vision.transforms import InterpolationMode, functional
from microdl.vision.transforms._batch import Transform

Model = TypeVar("Model", bound=nn.Module, covariant=True)


def hub_folder() -> Path:
    """Where PyTorch keeps what it downloads, so that the two share their files."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("TORCH_HOME") or cache / "torch").expanduser() / "hub"


class ImageClassification(Transform):
    """Resize the shorter side, crop the centre, scale to floats from 0 to 1 and normalize."""

    def __init__(
        self, *, crop_size: int, resize_size: int = 256, mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225), interpolation: InterpolationMode = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:  # fmt: skip
        super().__init__()
        self.crop_size, self.resize_size = list(_single(crop_size)), list(_single(resize_size))
        self.mean, self.std, self.interpolation, self.antialias = list(mean), list(std), interpolation, antialias

    def transform(self, inpt: Any, params: dict[str, Any]) -> Tensor:
        image = functional.resize(inpt, self.resize_size, self.interpolation, antialias=self.antialias)
        image = functional.center_crop(image, self.crop_size)
        image = image if isinstance(image, Tensor) else functional.to_tensor(image)
        return functional.normalize(functional.convert_image_dtype(image, _dtype.float32), self.mean, self.std)


@dataclass(eq=False)
class Weights:
    """A file of weights. `transforms()` prepares a picture for them, and `meta["categories"]` names their classes."""

    url: str
    transforms: Callable[..., Any]
    meta: dict[str, Any]


class WeightsEnum(enum.Enum):
    """The `Weights` published for one architecture. `DEFAULT` is the most accurate."""

    @property
    def url(self) -> str:
        """Where the file is published."""
        return self.value.url

    @property
    def transforms(self) -> Callable[..., Any]:
        """Makes the transform that prepares a picture."""
        return self.value.transforms

    @property
    def meta(self) -> dict[str, Any]:
        """The names of the classes, and the published figures."""
        return self.value.meta

    @classmethod
    def verify(cls, obj: Any) -> Self | None:
        """The member that `obj` is or names, or None for None."""
        if obj is None or isinstance(obj, cls):
            return obj
        if isinstance(obj, str) and (name := obj.removeprefix(f"{cls.__name__}.")) in cls.__members__:
            return cls[name]
        raise ValueError(f"weights must be None or a {cls.__name__}: {', '.join(cls.__members__)}; got {obj!r}")

    def get_state_dict(self, progress: bool = True, check_hash: bool = True) -> dict[str, Tensor]:
        """Download the file into PyTorch's cache, unless it is there, and read it."""
        name = PurePosixPath(urlparse(self.url).path).name
        digits = re.search(r"-([0-9a-f]{8,})\.", name)  # a published file's name ends with the start of its SHA-256
        if not (path := hub_folder() / "checkpoints" / name).is_file():
            download(self.url, path, f"sha256:{digits[1]}" if digits and check_hash else None, progress)
        return load(path, map_location="cpu")

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return getattr, (type(self), self.name)


def imagenet(file: str, parameters: int, top1: float, top5: float, resize_size: int = 256) -> Weights:
    """One of torchvision's files, with the accuracies that it publishes on ImageNet's validation set."""
    metrics = {"ImageNet-1K": {"acc@1": top1, "acc@5": top5}}
    return Weights(
        f"https://download.pytorch.org/models/{file}.pth",
        functools.partial(ImageClassification, crop_size=224, resize_size=resize_size),
        {"categories": CATEGORIES, "num_params": parameters, "_metrics": metrics},
    )


class Builder(Protocol, Generic[Model]):
    """A function such as `resnet18`."""

    def __call__(
        self, pretrained: Any = False, progress: bool = True, *, weights: Any = None, **kwargs: Any
    ) -> Model: ...


def builder(name: str, title: str, choices: type[WeightsEnum], make: Callable[..., Model]) -> Builder[Model]:
    """The public function that calls `make` with its keywords, and loads one of `choices` if it is asked to."""

    def build(pretrained: Any = False, progress: bool = True, *, weights: Any = None, **kwargs: Any) -> Model:
        if weights is None and pretrained:  # the older argument, or the weights given by position
            weights = pretrained if isinstance(pretrained, str | WeightsEnum) else "IMAGENET1K_V1"
        if (chosen := choices.verify(weights)) is None:
            return make(**kwargs)
        if kwargs.get("num_classes", classes := len(chosen.meta["categories"])) != classes:
            raise ValueError(
                f"{chosen!r} has {classes} classes, not num_classes={kwargs['num_classes']}: "
                "build the model without num_classes, then replace its last layer"
            )
        state, model = chosen.get_state_dict(progress), make(**kwargs)
        model.load_state_dict(state)
        return model

    build.__name__ = build.__qualname__ = name
    build.__module__ = choices.__module__
    build.__doc__ = f"{title}, untrained or with `weights` from `{choices.__name__}`. Other keywords go to its class."
    return build
