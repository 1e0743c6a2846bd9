"""A checkpoint directory: its files, their checksums and its lock. docs/file-formats.md gives the layout."""

from __future__ import annotations

import errno
import mmap
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from microdl.distributed._job import current_job
from microdl.serialization import load, save
from microdl.serialization._files import FileFormatError, atomic_write

_FORMAT, _VERSIONS = "microdl.Trainer", (1, 2)
_CHECKSUM, _DIGITS = b"microdl-crc32:", 8
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # some cluster file systems have none
LEFT_ALONE = "It is left as it is: move it away, or choose another checkpoint_dir"

_held: set[IO[bytes]] = set()


def _release_in_child() -> None:
    """A loader's worker must not keep the directory locked when its parent has been killed."""
    while _held:
        _held.pop().close()


os.register_at_fork(after_in_child=_release_in_child)


class Checkpoint:
    """The files of one Trainer. Every rank calls its methods, and rank 0 alone touches the disk.

    `path` holds the latest state. Each earlier call of `fit` leaves its last state in a file of its own, since the
    code that follows that call must find the same weights when the script is run again.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).expanduser().absolute()  # the script may change its working directory
        self.path = self.directory / "checkpoint.safetensors"
        self.forget()

    def forget(self) -> None:
        """Know nothing of the files."""
        self.latest = -1  # the call of `fit` that `path` is from, if there is such a file
        self._seen: object = None

    def is_known(self) -> bool:
        """Whether `path` is as this object last read or wrote it."""
        return current_job().share(self._seen == self._stamp(), "looking at the checkpoint")

    def read(self, fit: int | None = None) -> dict[str, Any] | None:
        """The last state of this call of `fit`, or None if the run had not come so far; by default, the latest.

        If that call's own file is gone, it is the latest state too.
        """
        job = current_job()
        self.latest, state = job.share(self._find(fit) if job.rank == 0 else None, "reading the checkpoint")
        return state

    def write(self, state: dict[str, Any] | None, fit: int) -> None:
        """Replace the latest state, atomically. Only rank 0 needs to have it."""
        job = current_job()
        if state is not None:
            if 0 <= self.latest < fit and self.path.exists():
                with open(self.path, "rb") as finished, atomic_write(self._path_of(self.latest)) as copy:
                    shutil.copyfileobj(finished, copy)
            with atomic_write(self.path) as file:
                blank = _CHECKSUM.decode() + "0" * _DIGITS
                save({"format": _FORMAT, "version": _VERSIONS[-1], "checksum": blank, **state}, file)
                file.flush()
                with open(file.name, "rb") as written:
                    place, checksum = _checksum(written)
                file.seek(place)
                file.write(checksum.encode())
        self.latest, self._seen = fit, self._stamp()
        job.meet("finishing a checkpoint")  # a rank that went on to fail would take rank 0 down in mid-write

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out for the block, having made sure that files can be written here."""
        if current_job().rank > 0:
            yield
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        lock = self.directory / ".lock"
        with open(lock, "ab") as file:
            self._lock(file, lock)
            try:
                _held.add(file)
                for draft in self.directory.glob(".checkpoint.*.tmp"):  # left by a kill in mid-write
                    draft.unlink()
                with tempfile.TemporaryFile(dir=self.directory, buffering=0) as trial:
                    trial.write(bytes(4096))
                yield
            finally:
                if file in _held:
                    _held.remove(file)
                    lock.unlink(missing_ok=True)

    def _lock(self, file: IO[bytes], path: Path) -> None:
        """The system lets go when the process ends, however it ends, so a lock is never stale."""
        import fcntl

        with suppress(BlockingIOError, FileNotFoundError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or its holder has just removed it
                return
        raise RuntimeError(
            f"another run is training in {self.directory} now. Stop it, or give this one its own checkpoint_dir"
        )

    def _find(self, fit: int | None) -> tuple[int, dict[str, Any] | None]:
        latest, state = self.latest, None
        stamp = self._stamp()
        if stamp != self._seen:
            state = _load(self.path) if self.path.exists() else None
            latest = -1 if state is None else state["position"]["fit"]
            self._seen = stamp
        if latest < 0 or (fit is not None and latest < fit):
            return latest, None
        if fit is not None and fit < latest and self._path_of(fit).exists():
            return latest, _load(self._path_of(fit))
        return latest, state or _load(self.path)

    def _stamp(self) -> tuple[int, ...]:
        with suppress(FileNotFoundError):
            status = self.path.stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
        return ()

    def _path_of(self, fit: int) -> Path:
        return self.directory / f"checkpoint.fit-{fit}.safetensors"


def _load(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        state = load(file, map_location="cpu")
        if not isinstance(state, dict) or state.get("format") != _FORMAT:
            raise FileFormatError(f"{path} is not a Trainer's checkpoint. {LEFT_ALONE}")
        if (version := state.get("version")) not in _VERSIONS:
            raise FileFormatError(
                f"{path} is a checkpoint of version {version}, but this microdl reads up to {_VERSIONS[-1]}: upgrade it"
            )
        if (version > 1 or "checksum" in state) and state.get("checksum") != _CHECKSUM.decode() + _checksum(file)[1]:
            raise FileFormatError(f"{path} is damaged or was edited: its checksum does not match. {LEFT_ALONE}")
    return state


def _checksum(file: IO[bytes]) -> tuple[int, str]:
    """Where the checksum's digits lie in the file, and the CRC-32 of all its other bytes."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data, memoryview(data) as view:
        place = data.find(_CHECKSUM) + len(_CHECKSUM)
        return place, f"{zlib.crc32(view[place + _DIGITS :], zlib.crc32(view[:place])):0{_DIGITS}x}"
