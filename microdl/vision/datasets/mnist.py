"""MNIST and Fashion-MNIST, read from IDX files."""

import gzip
import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.serialization._files import FileFormatError, reading
from microdl.vision.datasets._base import Transform
from microdl.vision.datasets._published import PublishedDataset, check_labels, first_readable, read_at_most

__all__ = ["MNIST", "FashionMNIST", "MNISTSample"]


class MNIST(PublishedDataset):
    """LeCun, Cortes and Burges's handwritten digits: 60,000 training and 10,000 test images, grey, 28x28.

    The IDX files may be in `root` or `root/MNIST/raw`, gzipped or not. `download=True` fetches those that are missing
    or damaged. `data` is a uint8 tensor (N, 28, 28) and `targets` an int64 tensor.
    """

    mirrors = (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    )
    resources = (
        ("train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        ("train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
        ("t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        ("t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    )
    classes = [  # noqa: RUF012
        "0 - zero", "1 - one", "2 - two", "3 - three", "4 - four",
        "5 - five", "6 - six", "7 - seven", "8 - eight", "9 - nine",
    ]  # fmt: skip
    _folder_name = "MNIST"

    def _read(self, root: Path) -> tuple[Tensor, Tensor]:
        split = "train" if self.train else "t10k"
        images = self._read_file(root, f"{split}-images-idx3-ubyte")
        labels = self._read_file(root, f"{split}-labels-idx1-ubyte")
        if len(images) != len(labels):
            raise FileFormatError(f"the {split} files in {root} hold {len(images)} images but {len(labels)} labels")
        return from_numpy(images), from_numpy(labels.astype(np.int64))

    def _read_file(self, root: Path, name: str) -> np.ndarray:
        def read(path: Path) -> np.ndarray:
            with reading(path):
                array = _read_idx(path, rank=1 if "labels" in name else 3)
                if array.ndim == 1:
                    check_labels(array, len(self.classes))
                return array

        folders = (self._download_folder(root), root / self._folder_name, root / "raw", root)
        paths = (path for folder in folders for path in _spellings(folder, name))
        return first_readable(paths, read, missing=f"found no {name} in {root}")

    def _download_folder(self, root: Path) -> Path:
        return root / self._folder_name / "raw"

    def _downloads(self, root: Path) -> Iterator[tuple[str, str]]:
        # Scripts often pass download=True for the training split only. Fetching the other split first means that an
        # interrupted download is always taken up again.
        for name, md5 in sorted(self.resources, key=lambda resource: resource[0].startswith("train") == self.train):
            try:
                self._read_file(root, name.removesuffix(".gz"))
            except (FileNotFoundError, FileFormatError):
                yield name, md5


class FashionMNIST(MNIST):
    """Zalando Research's pictures of clothes, in MNIST's sizes and format, in `root` or `root/FashionMNIST/raw`."""

    mirrors = (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    )
    resources = (
        ("train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        ("train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
        ("t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
        ("t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
    )
    classes = [  # noqa: RUF012
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
    ]  # fmt: skip
    _folder_name = "FashionMNIST"


class MNISTSample(MNIST):
    """5,000 of LeCun, Cortes and Burges's digits that ship with microdl: 4,000 for training and 1,000 for testing."""

    def __init__(self, train: bool = True, transform: Transform = None, target_transform: Transform = None) -> None:
        super().__init__(Path(__file__).with_name("mnist_sample"), train, transform, target_transform)


def _spellings(folder: Path, name: str) -> Iterator[Path]:
    """The files that downloaders and unpackers make of one name, some of which put it in a folder of that name."""
    names = [stem + suffix for suffix in ("", ".gz") for stem in (name, name.replace("-idx", ".idx"))]
    for outer in names:
        yield from (path for path in (folder / outer, *(folder / outer / inner for inner in names)) if path.is_file())


def _read_idx(path: Path, rank: int) -> np.ndarray:
    """An IDX file is two zero bytes, a type code, the rank, a big-endian 32-bit size for each axis, and the data."""
    with open(path, "rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # whatever its suffix says
        header = file.read(4 + 4 * rank)
        if len(header) < 4 + 4 * rank or not header.startswith(bytes([0, 0, 8, rank])):
            raise ValueError(f"expected an IDX file of bytes with rank {rank}, but it starts with {header!r}")
        shape = struct.unpack(f">{rank}I", header[4:])
        size = math.prod(shape)
        data = read_at_most(file, size + 1)
    if len(data) != size:
        held = "more" if len(data) > size else f"only {len(data):,}"
        raise ValueError(f"its header claims shape {shape}, which is {size:,} bytes, but it holds {held}")
    return np.frombuffer(data, np.uint8).reshape(shape)
