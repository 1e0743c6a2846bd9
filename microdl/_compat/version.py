"""The versions that the aliases report: those of the PyTorch and torchvision whose behaviour microdl follows."""

import importlib.metadata
import re
from pathlib import Path
from typing import Any

VERSIONS = {"torch": "2.13.0+microdl", "torchvision": "0.28.0+microdl"}


def _numbers(version: Any) -> tuple[int, ...]:
    """The release numbers of a version that is text, a tuple or a `packaging` Version."""
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    match = re.match(r"\d+(\.\d+)*", text)
    return (*map(int, match[0].split(".")), 0, 0)[:3] if match else ()


class TorchVersion(str):
    """Text that is ordered as a version is, so that it comes after "2.2" and `(1, 13)`."""

    __slots__ = ()

    def __lt__(self, other: Any) -> bool:
        return _numbers(self) < _numbers(other)

    def __le__(self, other: Any) -> bool:
        return _numbers(self) <= _numbers(other)

    def __gt__(self, other: Any) -> bool:
        return _numbers(self) > _numbers(other)

    def __ge__(self, other: Any) -> bool:
        return _numbers(self) >= _numbers(other)


class Distribution(importlib.metadata.Distribution):
    """What `importlib.metadata` finds for an alias."""

    def __init__(self, package: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: {package}\nVersion: {VERSIONS[package]}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[2] / path
