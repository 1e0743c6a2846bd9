"""Datasets of image files: with one folder for each class, or with no labels."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from microdl.serialization._files import FileFormatError
from microdl.vision.datasets._base import Transform, VisionDataset
from microdl.vision.datasets._decode import MissingDecoder, check_decoders, default_loader
from microdl.vision.datasets._layout import (
    IMG_EXTENSIONS,
    class_names,
    composed,
    files_under,
    has_image_suffix,
    subfolders,
)

__all__ = ["IMG_EXTENSIONS", "ImageFiles", "ImageFolder", "default_loader", "is_readable"]

_Path = str | os.PathLike[str]


def is_readable(path: _Path) -> bool:
    """An `is_valid_file` for ImageFolder that decodes each image, and leaves out the damaged ones with a warning."""
    if not has_image_suffix(os.fspath(path)):
        return False
    try:
        default_loader(path)
    except MissingDecoder:
        raise
    except FileFormatError as error:
        warnings.warn(f"{error}; it is left out", stacklevel=2)
        return False
    return True


class _Files(VisionDataset):
    loader: Callable[[str], Any]

    def _images_under(
        self, folder: str, is_valid_file: Callable[[str], bool] | None, owners: dict[str, str]
    ) -> list[str]:
        paths = list(filter(is_valid_file or has_image_suffix, files_under(folder, owners)))
        if self.loader is default_loader:
            check_decoders(paths)
        return paths

    def _sample(self, path: str, target: Any) -> tuple[Any, Any]:
        try:
            image = self.loader(path)
        except FileFormatError as error:
            if not isinstance(error, MissingDecoder):
                cure = "is_valid_file=datasets.folder.is_readable"
                error.add_note(f"To leave out damaged images, give {type(self).__name__} {cure}")
            raise
        return self._transformed(image, target)


class ImageFolder(_Files):
    """The images under `root/CLASS/`, labelled by the sorted order of the class folders.

    `classes` gives another order, and may name classes that have no folder here. Without it, a folder such as `val` or
    `test` follows the `train` folder beside it, so that a class that it lacks does not shift the others' labels.

    Hidden files and folders, and those that archivers and file servers leave behind, are skipped. `is_valid_file`
    replaces the test of a path's suffix, and `allow_empty` accepts a class with no images. `samples` lists each
    image's path and label.
    """

    def __init__(
        self,
        root: _Path,
        transform: Transform = None,
        target_transform: Transform = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        self.loader = loader
        if classes is None:
            self.classes, self.class_to_idx = self.find_classes(self.root)
        else:
            self.classes, self.class_to_idx = _numbered(list(classes))
            found = set(map(composed, subfolders(self.root)))
            if not found or found - set(map(composed, classes)) or len(self.class_to_idx) < len(classes):
                raise ValueError(f"classes must name each folder in {self.root} once, {sorted(found)}, got {classes}")
        labels = {composed(name): label for name, label in self.class_to_idx.items()}
        self.samples: list[tuple[str, int]] = []
        owners: dict[str, str] = {}
        for name in sorted(os.listdir(self.root), key=composed):
            folder = os.path.join(self.root, name)
            if (label := labels.get(composed(name))) is None or not os.path.isdir(folder):
                continue
            paths = self._images_under(folder, is_valid_file, owners)
            if not paths and not allow_empty:
                cure = "remove it, or keep its class with allow_empty=True"
                raise FileNotFoundError(f"the class folder {folder} holds no {_wanted(is_valid_file)}; {cure}")
            self.samples += [(path, label) for path in paths]
        self.imgs = self.samples
        self.targets = [label for _, label in self.samples]

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        """The class names and each one's label. Override it to use only some of the folders."""
        return _numbered(class_names(directory))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._sample(*self.samples[index])


class ImageFiles(_Files):
    """Images that have no labels. A sample is an image and its file's path, and `paths` lists them all.

    `root` is a folder, a file, or several of either. The other arguments are those of `ImageFolder`.
    """

    def __init__(
        self,
        root: _Path | Iterable[_Path],
        transform: Transform = None,
        *,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
    ) -> None:
        places = [root] if isinstance(root, str | os.PathLike) else list(root)
        super().__init__(places[0] if len(places) == 1 else "", transform=transform)
        self.loader = loader
        self.paths: list[str] = []
        for place in map(os.path.expanduser, places):
            if os.path.isfile(place):
                self.paths += [place] if is_valid_file is None or is_valid_file(place) else []
            elif paths := self._images_under(place, is_valid_file, {}):
                self.paths += paths
            else:
                raise FileNotFoundError(f"{place} holds no {_wanted(is_valid_file)}")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._sample(self.paths[index], self.paths[index])


def _numbered(classes: list[str]) -> tuple[list[str], dict[str, int]]:
    return classes, {name: label for label, name in enumerate(classes)}


def _wanted(is_valid_file: object) -> str:
    return "files that pass is_valid_file" if is_valid_file else f"images ({', '.join(IMG_EXTENSIONS)})"
