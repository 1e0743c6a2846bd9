"""PyTorch's `_foreach_*` functions, which apply one Tensor method to each tensor of a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine import is_tensor
from microdl._errors import ShapeError

if TYPE_CHECKING:
    from microdl._tensor import Tensor

# These come in two forms, `_foreach_abs` and `_foreach_abs_`.
_PAIRED = (
    "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp "
    "log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt "
    "sub tan tanh trunc"
)
_SINGLE = "clone copy_ max norm zero_"
_METHODS = {"maximum": "clamp_min", "maximum_": "clamp_min_", "minimum": "clamp_max", "minimum_": "clamp_max_"}
_KEYWORDS = {"scalar": "other", "scalars": "other", "weights": "weight", "ord": "p"}


def _for_each(name: str) -> Callable[..., Sequence[Tensor]]:
    method, takes_value = _METHODS.get(name, name), name.startswith(("addcdiv", "addcmul"))

    def call(self: Any, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
        if takes_value:  # a number, a list of them, or a vector of them
            value = args[2] if len(args) > 2 else kwargs.pop("scalars", kwargs.get("value", 1))
            args, kwargs["value"] = args[:2], value.tolist() if is_tensor(value) else value
        lengths = {len(each) for each in (self, *args, *kwargs.values()) if isinstance(each, list | tuple)}
        if len(lengths) != 1 or 0 in lengths:
            raise ShapeError(f"_foreach_{name} needs lists of one length, at least 1, got lengths {sorted(lengths)}")
        results = []
        for place in range(*lengths):
            first, *rest = (_entry(each, place) for each in (self, *args))
            options = {_KEYWORDS.get(key, key): _entry(each, place) for key, each in kwargs.items()}
            is_base = name == "pow" and not is_tensor(first)
            results.append(first ** rest[0] if is_base else getattr(first, method)(*rest, **options))
        return self if name.endswith("_") else tuple(results)

    call.__name__ = call.__qualname__ = f"_foreach_{name}"
    call.__doc__ = f"`Tensor.{method}` of each tensor in a list. Any other list among the arguments is taken in step."
    return call


def _entry(argument: Any, place: int) -> Any:
    return argument[place] if isinstance(argument, list | tuple) else argument


FOREACH = {
    f"_foreach_{name}": _for_each(name)
    for name in (*_SINGLE.split(), *(stem + suffix for stem in _PAIRED.split() for suffix in ("", "_")))
}
