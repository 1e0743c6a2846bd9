"""The exceptions raised for bad arguments.

Each is a RuntimeError, as PyTorch's are, and also the built-in exception that Python code would expect.
"""


class ShapeError(RuntimeError, ValueError):
    """A size, rank or other value does not fit the operation."""


class DTypeError(RuntimeError, TypeError):
    """An element type does not fit the operation."""
