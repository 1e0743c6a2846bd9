"""Python's `//` and `%` of floats. CuPy's take `floor(x / y)`, whose rounding makes `1.0 // 0.1` ten and not nine."""

from typing import Any


def _truncated(xp: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """The exact remainder with the sign of x, and where that is not the sign of y."""
    rest = xp.fmod(x, y)
    return rest, (rest != 0) & ((rest < 0) ^ (y < 0))


def remainder(xp: Any, x: Any, y: Any) -> Any:
    """x % y, with the sign of y."""
    rest, opposed = _truncated(xp, x, y)
    return xp.where(opposed, rest + y, rest)


def floor_divide(xp: Any, x: Any, y: Any) -> Any:
    """x // y."""
    rest, opposed = _truncated(xp, x, y)
    whole = xp.round(xp.true_divide(x - rest, y), 0)
    return xp.where(xp.equal(y, 0), xp.true_divide(x, y), xp.where(opposed, whole - 1, whole))
