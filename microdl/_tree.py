"""Nested tuples, lists and dicts, taken apart into their leaves and put back together."""

from collections.abc import Iterable, Iterator
from typing import Any


def leaves_of(tree: Any) -> list[Any]:
    """Everything in `tree` that is not a container, in order."""
    if isinstance(tree, (tuple, list, dict)):
        return [leaf for child in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_of(child)]
    return [tree]


def rebuilt(tree: Any, leaves: Iterable[Any]) -> Any:
    """The containers of `tree`, holding `leaves` instead."""
    return _rebuilt(tree, iter(leaves))


def _rebuilt(tree: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _rebuilt(child, leaves) for key, child in tree.items()}
    if isinstance(tree, (tuple, list)):
        return getattr(tree, "_make", list if isinstance(tree, list) else tuple)(_rebuilt(x, leaves) for x in tree)
    return next(leaves)


def matching_leaves(what: str, tree: Any, other: Any) -> list[Any]:
    """The leaves of `other`, which must have the structure of `tree`, in the order of `tree`'s."""
    if isinstance(tree, dict) and isinstance(other, dict) and tree.keys() == other.keys():
        return [leaf for key in tree for leaf in matching_leaves(what, tree[key], other[key])]
    if isinstance(tree, (tuple, list)) and isinstance(other, (tuple, list)) and len(tree) == len(other):
        return [leaf for pair in zip(tree, other, strict=True) for leaf in matching_leaves(what, *pair)]
    if isinstance(tree, (tuple, list, dict)) or isinstance(other, (tuple, list, dict)):
        expected, found = (rebuilt(each, ["Tensor"] * len(leaves_of(each))) for each in (tree, other))
        raise RuntimeError(f"{what} must have the structure {expected}, got {found}")
    return [other]
