"""The exceptions that microdl adds.

Each is a RuntimeError, as PyTorch's are. One for a bad argument is also the built-in that Python code would expect.
"""


class ShapeError(RuntimeError, ValueError):
    """A size, rank or other value does not fit the operation."""


class DTypeError(RuntimeError, TypeError):
    """An element type does not fit the operation."""


class OutOfMemoryError(RuntimeError):
    """The GPU has no room for a tensor."""
