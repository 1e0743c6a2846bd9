"""What every reader and writer of files shares: one error, and writing that cannot destroy the old file."""

import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


class FileFormatError(RuntimeError, ValueError, pickle.UnpicklingError):
    """A file is damaged, or is not what it should be. The bases are what code written for PyTorch catches."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Report whatever goes wrong inside as a FileFormatError that names the file.

    Parsers meet damage with almost any exception, from EOFError and KeyError to zlib.error.
    """
    try:
        yield
    except Exception as error:
        raise FileFormatError(f"cannot read {name}: {str(error) or type(error).__name__}") from error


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
