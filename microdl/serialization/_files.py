"""What every reader and writer of files shares: one error, and writing that cannot destroy the old file."""

import errno
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

CHUNK_BYTES = 2**20
_SYSTEM_FAULTS = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE)


class FileFormatError(RuntimeError, ValueError, pickle.UnpicklingError):
    """A file is damaged, or is not what it should be. The bases are what code written for PyTorch catches."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Report whatever goes wrong inside as a FileFormatError that names the file.

    Parsers meet damage with almost any exception, from EOFError and KeyError to zlib.error. Short memory and a failing
    disk are passed on as they are: a caller that took them for damage might overwrite a good file.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SYSTEM_FAULTS):
            error.add_note(f"This was while reading {name}.")
            raise
        raise FileFormatError(f"cannot read {name}: {str(error) or type(error).__name__}") from error


class Bounded:
    """The rest of a file, which takes no memory for a size that the file claims but does not have."""

    def __init__(self, file: Any, size: int | None = None) -> None:
        if size is None:
            start = file.tell()
            file.seek(0, os.SEEK_END)
            size = file.tell() - start
            file.seek(start)
        self.file, self.left = file, size

    def read(self, count: int) -> bytes:
        """Up to `count` bytes."""
        return self._counted(self.file.read(max(0, min(count, self.left))))

    def readline(self) -> bytes:
        """The bytes up to the end of a line."""
        return self._counted(self.file.readline())

    def back(self, count: int) -> None:
        """Return to where the file was `count` bytes ago."""
        self.file.seek(-count, os.SEEK_CUR)
        self.left += count

    def read_array(self, dtype: np.dtype, count: int) -> np.ndarray:
        """The next `count` elements, with no second copy of them in memory."""
        size, done = count * dtype.itemsize, 0
        if 0 <= size <= self.left:
            array = np.empty(size, np.uint8)
            while chunk := self.read(min(CHUNK_BYTES, size - done)):
                array[done : done + len(chunk)] = np.frombuffer(chunk, np.uint8)
                done += len(chunk)
            if done == size:
                return array.view(dtype)
        raise ValueError(f"it is cut off or damaged: it ends inside an array of {size:,} bytes")

    def _counted(self, data: bytes) -> bytes:
        self.left -= len(data)
        return data


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once all of it has reached the disk."""
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe must not be renamed over
        with open(path, "wb") as file:
            yield file
        return

    target = Path(os.path.realpath(path))  # replace what a link points to, not the link
    draft = target.with_name(f".{target.name[:48]}.{os.urandom(4).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _sync_directory(directory: Path) -> None:
    """Make a rename survive a power cut, on the file systems that can promise it."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
