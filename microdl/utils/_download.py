"""The one way in which a file comes from the network."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from microdl.serialization._files import atomic_write

TIMEOUT = 20  # seconds of silence after which an address is given up


class DownloadError(RuntimeError):
    """No address gave the file."""


def download(
    urls: str | Sequence[str], path: str | os.PathLike[str], checksum: str | None = None, progress: bool = True
) -> Path:
    """Fetch `path` from the first of `urls` that works, unless it is there already and has the right checksum.

    `checksum` is "ALGORITHM:DIGITS", as in "sha256:f37072fd", where the first digits of the digest will do. The file
    gets its name only once it is whole and checked, and has the permissions of any other new file.
    """
    path = Path(path)
    if path.is_file() and not _mismatch(path, checksum):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    for url in [urls] if isinstance(urls, str) else urls:
        try:
            _fetch(url, path, checksum, progress)
            return path
        except DownloadError as error:
            failures.append(f"\n  {url}: {error}")
    raise DownloadError(f"cannot download {path.name}:{''.join(failures)}")


def _fetch(url: str, path: Path, checksum: str | None, progress: bool) -> None:
    import pooch

    with atomic_write(path) as file:
        try:
            pooch.HTTPDownloader(progress, chunk_size=1 << 16, timeout=TIMEOUT)(url, file, None)
        except OSError as error:  # which all the errors of requests are
            raise DownloadError(error) from error
        file.flush()
        if mismatch := _mismatch(file.name, checksum):
            raise DownloadError(mismatch)


def _mismatch(path: str | Path, checksum: str | None) -> str | None:
    """What is wrong with a file's checksum, if anything."""
    if checksum is None:
        return None
    algorithm, expected = checksum.lower().split(":")
    with open(path, "rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
    return None if found.startswith(expected) else f"its {algorithm.upper()} is {found}, not {expected}"
