"""A dataset of image files, with one folder for each class."""

import os
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl.serialization._files import FileFormatError, reading
from microdl.vision.datasets._base import Transform, VisionDataset

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["IMG_EXTENSIONS", "ImageFolder", "default_loader", "is_readable"]

IMG_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".ppm", ".pgm", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")


def default_loader(path: str | os.PathLike[str]) -> "Image":
    """Read an image file as 8-bit RGB, turned upright as its EXIF data says. An alpha channel is dropped."""
    from PIL import Image, ImageOps

    with reading(f"the image {path}"), Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white instead of scaling
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        elif image.mode == "P":  # Pillow warns when a palette with transparency goes straight to RGB
            image = image.convert("RGBA")
        return image.convert("RGB")


def is_readable(path: str | os.PathLike[str]) -> bool:
    """An `is_valid_file` for ImageFolder that decodes each image, and leaves out the damaged ones with a warning."""
    if not _has_image_suffix(os.fspath(path)):
        return False
    try:
        default_loader(path)
    except FileFormatError as error:
        warnings.warn(f"{error}; it is left out", stacklevel=2)
        return False
    return True


class ImageFolder(VisionDataset):
    """The images under `root/CLASS/`, labelled by the sorted order of the class folders.

    Hidden files and folders, and those that archivers and file servers leave behind, are skipped. `is_valid_file`
    replaces the test of a path's suffix, and `allow_empty` accepts a class with no images. `samples` lists each
    image's path and label.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Transform = None,
        target_transform: Transform = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        self.loader = loader
        self.classes, self.class_to_idx = self.find_classes(self.root)
        labels = {_composed(name): label for name, label in self.class_to_idx.items()}
        self.samples: list[tuple[str, int]] = []
        for name in sorted(os.listdir(self.root), key=_composed):
            if (label := labels.get(_composed(name))) is None:
                continue
            folder = os.path.join(self.root, name)
            paths = list(filter(is_valid_file or _has_image_suffix, _files_under(folder)))
            if not paths and not allow_empty:
                wanted = "files that pass is_valid_file" if is_valid_file else f"images ({', '.join(IMG_EXTENSIONS)})"
                raise FileNotFoundError(
                    f"the class folder {folder} holds no {wanted}; remove it, or keep its class with allow_empty=True"
                )
            self.samples += [(path, label) for path in paths]
        self.imgs = self.samples
        self.targets = [label for _, label in self.samples]

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        """The class names and each one's label. Override it to use only some of the folders."""
        names = [name for name in os.listdir(directory) if os.path.isdir(os.path.join(directory, name))]
        classes = sorted({_composed(name) for name in names if not _is_clutter(name)})
        if not classes:
            raise FileNotFoundError(
                f"{directory} holds no class folders; expected images such as {directory}/cat/1.jpg"
            )
        return classes, {name: label for label, name in enumerate(classes)}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, label = self.samples[index]
        try:
            image = self.loader(path)
        except FileFormatError as error:
            error.add_note("To leave out damaged images, give ImageFolder is_valid_file=datasets.folder.is_readable")
            raise
        return self._transformed(image, label)


def _files_under(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not _is_clutter(name))
        yield from (os.path.join(parent, name) for name in sorted(files) if not _is_clutter(name))


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _has_image_suffix(path: str) -> bool:
    return path.lower().endswith(IMG_EXTENSIONS)


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, which would change the name's sorted place, and so its label."""
    return unicodedata.normalize("NFC", name)
