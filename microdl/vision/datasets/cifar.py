"""CIFAR-10 and CIFAR-100, in their Python or binary form, read from a folder or straight from the archive."""

from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from microdl.serialization._files import FileFormatError, reading
from microdl.serialization._unpickle import NUMPY_ARRAYS, unpickle
from microdl.vision.datasets._published import PublishedDataset, check_labels, first_readable, read_at_most

__all__ = ["CIFAR10", "CIFAR100"]

_IMAGE_BYTES = 3 * 32 * 32  # the red plane, then the green, then the blue
_MAX_FILE_BYTES = 1 << 30  # the largest published file, CIFAR-100's training split, is 155 MB


class CIFAR10(PublishedDataset):
    """Krizhevsky, Nair and Hinton's photos in 10 classes: 50,000 training and 10,000 test images, RGB, 32x32.

    `root` holds the published archive, its unpacked folder or that folder's files, in the Python or the binary form.
    `download=True` fetches the archive if they are missing or damaged. `data` is a uint8 array (N, 32, 32, 3) and
    `targets` a list.
    """

    mirrors = ("https://www.cs.toronto.edu/~kriz/", "https://dataset.bj.bcebos.com/cifar/")
    resources = (("cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),)
    classes = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]  # noqa: RUF012

    _prefix = "cifar-10-"
    _train_files: tuple[str, ...] = tuple(f"data_batch_{number}" for number in range(1, 6))
    _test_file = "test_batch"
    _label_key = "labels"  # in the Python form
    _label_bytes = 1  # in the binary form, where the last of them is the class
    _names_pickle, _names_key, _names_text = "batches.meta", "label_names", "batches.meta.txt"

    def _read(self, root: Path) -> tuple[np.ndarray, list[int]]:
        batches = self._train_files if self.train else (self._test_file,)
        spellings = [batch + suffix for batch in batches for suffix in ("", ".bin")]

        def read(source: Path) -> tuple[np.ndarray, list[int]]:
            with reading(source):
                files = _read_files(source, [*spellings, self._names_pickle, self._names_text])
            parts = [self._parse_batch(source, files, batch) for batch in batches]
            sizes = {name: len(data) for name, data in files.items() if name.endswith(".bin")}
            if len(set(sizes.values())) > 1:  # a binary file has no header to show that it was cut off
                raise FileFormatError(f"the batches in {source} should be equally long, but have {sizes} bytes")
            self.classes = self._parse_names(source, files)
            pixels, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
            return np.ascontiguousarray(pixels.transpose(0, 2, 3, 1)), labels.tolist()

        # Some unpackers wrap the archive's own folder in another.
        places = [root, *sorted(root.glob(f"{self._prefix}*")), *sorted(root.glob(f"{self._prefix}*/{self._prefix}*"))]
        folders = [place for place in places if any((place / name).is_file() for name in spellings)]
        archives = [place for place in places if place.is_file() and place.suffix in (".tar", ".gz", ".tgz")]
        return first_readable(folders + archives, read, missing=f"found no {batches[0]} and no archive in {root}")

    def _parse_batch(self, source: Path, files: Mapping[str, bytes], name: str) -> tuple[np.ndarray, np.ndarray]:
        with reading(f"{name} in {source}"):
            if name in files:
                batch = _unpickle_dict(files[name])
                pixels, labels = np.asarray(batch["data"]), np.asarray(batch[self._label_key]).astype(int)
            elif f"{name}.bin" in files:
                data, record = files[f"{name}.bin"], self._label_bytes + _IMAGE_BYTES
                if len(data) % record:
                    raise ValueError(f"its {len(data):,} bytes are not a whole number of {record:,}-byte records")
                records = np.frombuffer(data, np.uint8).reshape(-1, record)
                pixels, labels = records[:, self._label_bytes :], records[:, self._label_bytes - 1]
            else:
                raise ValueError("it is missing")
            check_labels(labels, len(type(self).classes))
            if pixels.dtype != np.uint8 or pixels.shape != (*labels.shape, _IMAGE_BYTES):
                raise ValueError(
                    f"expected uint8 pixels {(len(labels), _IMAGE_BYTES)}, got {pixels.dtype} {pixels.shape}"
                )
            return pixels.reshape(-1, 3, 32, 32), labels

    def _parse_names(self, source: Path, files: Mapping[str, bytes]) -> list[str]:
        with reading(f"the class names in {source}"):
            if self._names_pickle in files:
                return [_text(name) for name in _unpickle_dict(files[self._names_pickle])[self._names_key]]
            return files.get(self._names_text, b"").decode("utf-8-sig").split() or list(type(self).classes)


class CIFAR100(CIFAR10):
    """Like CIFAR10, with 100 classes. The labels are the fine ones, and their names come from the dataset's files."""

    resources = (("cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),)
    classes = [str(label) for label in range(100)]  # noqa: RUF012

    _prefix = "cifar-100-"
    _train_files = ("train",)
    _test_file = "test"
    _label_key = "fine_labels"
    _label_bytes = 2
    _names_pickle, _names_key, _names_text = "meta", "fine_label_names", "fine_label_names.txt"


def _read_files(source: Path, names: Collection[str]) -> dict[str, bytes]:
    """The contents of those of `names` that a folder or a tar archive holds. Nothing is unpacked to the disk."""
    import tarfile

    files = {}
    if source.is_dir():
        for name in names:
            if (source / name).is_file():
                with open(source / name, "rb") as file:
                    files[name] = _contents(file, name, (source / name).stat().st_size)
        return files
    with tarfile.open(source) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in names and member.isfile():
                files[name] = _contents(archive.extractfile(member), name, member.size)
        read_at_most(archive.fileobj, 1 << 20)  # gzip checks its checksum only at the very end
    return files


def _contents(file: IO[bytes] | None, name: str, size: int) -> bytes:
    if size > _MAX_FILE_BYTES:
        raise ValueError(f"{name} claims {size:,} bytes; the limit is {_MAX_FILE_BYTES:,}")
    return bytes(read_at_most(file, size))


def _unpickle_dict(data: bytes) -> dict[str, Any]:
    return {_text(key): value for key, value in unpickle(data, NUMPY_ARRAYS).items()}


def _text(value: str | bytes) -> str:
    """Files that were loaded with `encoding="bytes"` and saved again hold bytes where the originals hold text."""
    return value.decode() if isinstance(value, bytes) else value
