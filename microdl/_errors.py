"""The exceptions that microdl adds.

Each is a RuntimeError, as PyTorch's are. One for a bad argument is also the built-in that Python code would expect.
"""

import sys
from typing import NoReturn


class ShapeError(RuntimeError, ValueError):
    """A size, rank or other value does not fit the operation."""


class DTypeError(RuntimeError, TypeError):
    """An element type does not fit the operation."""


class OutOfMemoryError(RuntimeError):
    """The GPU has no room for a tensor."""


def explain_missing_names(module: str) -> None:
    """Have a module's AttributeErrors carry advice. Type checkers cannot see this, so they still flag such names."""

    def report(name: str) -> NoReturn:
        raise sys.modules["microdl"]._missing_name(module, name)

    vars(sys.modules[module])["__getattr__"] = report
