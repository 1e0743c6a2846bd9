"""What the published datasets share: use the files that are there, and download only what is missing or damaged."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, TypeVar

import numpy as np

from microdl.serialization._files import FileFormatError
from microdl.utils._download import DownloadError, download
from microdl.vision.datasets._base import ImageArray, Transform

_Result = TypeVar("_Result")


class PublishedDataset(ImageArray):
    """A dataset with a training and a test split, published as a few files."""

    mirrors: ClassVar[Sequence[str]]
    resources: ClassVar[Sequence[tuple[str, str]]]  # each file's name and MD5
    classes: list[str]

    def __init__(
        self,
        root: str | os.PathLike[str],
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
    ) -> None:
        self.train = train
        folder = Path(root).expanduser()
        try:
            data, targets = self._read(folder)
        except (FileNotFoundError, FileFormatError) as error:
            if not download:
                advice = f"Pass download=True, or {self._manual_advice(folder)}"
                raise FileFormatError(f"{type(self).__name__}: {error}. {advice}") from error
            self._download(folder)
            data, targets = self._read(folder)
        super().__init__(data, targets, transform, target_transform)
        self.root = str(folder)

    @property
    def class_to_idx(self) -> dict[str, int]:
        """Each class name's label."""
        return {name: label for label, name in enumerate(self.classes)}

    def _read(self, root: Path) -> tuple[Any, Any]:
        """This split's images and labels. Raises FileNotFoundError or FileFormatError."""
        raise NotImplementedError

    def _download_folder(self, root: Path) -> Path:
        return root

    def _downloads(self, root: Path) -> Iterable[tuple[str, str]]:
        return self.resources

    def _download(self, root: Path) -> None:
        for name, md5 in self._downloads(root):
            try:
                download([mirror + name for mirror in self.mirrors], self._download_folder(root) / name, f"md5:{md5}")
            except DownloadError as error:
                raise DownloadError(f"{error}\nInstead, {self._manual_advice(root)}") from None

    def _manual_advice(self, root: Path) -> str:
        names = ", ".join(name for name, _ in self.resources)
        return f"put {names} (from {self.mirrors[0]}) in {self._download_folder(root).absolute()}"


def first_readable(paths: Iterable[Path], read: Callable[[Path], _Result], missing: str) -> _Result:
    """Read the first path that is sound, so that a half-unpacked copy does not hide the archive beside it."""
    damage = None
    for path in paths:
        try:
            return read(path)
        except FileFormatError as error:
            damage = damage or error
    raise damage or FileNotFoundError(missing)


def read_at_most(file: IO[bytes] | Any, limit: int) -> bytearray:
    """Read in pieces, so that memory follows what the file holds and not what a header claims."""
    data = bytearray()
    while piece := file.read(min(1 << 20, limit - len(data))):
        data += piece
    return data


def check_labels(labels: np.ndarray, class_count: int) -> None:
    """Refuse an empty set of labels, or one that names a class that does not exist."""
    if labels.size == 0:
        raise ValueError("it holds no samples")
    if (wrong := np.flatnonzero((labels < 0) | (labels >= class_count))).size:
        raise ValueError(f"sample {wrong[0]} has label {labels[wrong[0]]}, out of range for {class_count} classes")
