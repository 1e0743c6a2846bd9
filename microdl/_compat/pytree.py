"""`torch.utils._pytree`: containers taken apart into their leaves, where libraries may register their own."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from microdl._size import Size

# For each exact type: a function from a container to (children, context), and one from those back to the container.
_NODES: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}


class TreeSpec(NamedTuple):
    """A tree without its leaves. A leaf's type is None."""

    type: Any
    context: Any
    children_specs: list[Any]


def register_pytree_node(cls: type, flatten_fn: Any, unflatten_fn: Any, **for_compilers: Any) -> None:
    """Treat a class as a container."""
    _NODES[cls] = flatten_fn, unflatten_fn


def _mapping(make: Callable[..., Any]) -> tuple[Any, Any]:
    return lambda tree: (tree.values(), list(tree)), lambda values, keys: make(zip(keys, values, strict=True))


_NODES |= {kind: (lambda tree: (tree, None), lambda items, _, kind=kind: kind(items)) for kind in (tuple, list, deque)}
_NODES |= {kind: _mapping(kind) for kind in (dict, OrderedDict)}
_NODES[Size] = _NODES[tuple]
_NODES[defaultdict] = (
    lambda tree: ([dict(tree)], tree.default_factory),
    lambda children, factory: defaultdict(factory, *children),
)
_NODES[NamedTuple] = lambda tree: (tree, type(tree)), lambda items, kind: kind(*items)


def tree_flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], TreeSpec]:
    """The leaves in order, and what `tree_unflatten` needs to put them back."""
    leaves = []

    def visit(node: Any) -> TreeSpec:
        kind: Any = NamedTuple if isinstance(node, tuple) and hasattr(node, "_fields") else type(node)
        if kind not in _NODES or (is_leaf is not None and is_leaf(node)):
            leaves.append(node)
            return TreeSpec(None, None, [])
        children, context = _NODES[kind][0](node)
        return TreeSpec(kind, context, [visit(child) for child in children])

    return leaves, visit(tree)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    """The tree that `treespec` describes, holding `leaves`."""

    def count(spec: TreeSpec) -> int:
        return 1 if spec.type is None else sum(map(count, spec.children_specs))

    def build(spec: TreeSpec, remaining: Iterator[Any]) -> Any:
        if spec.type is None:
            return next(remaining)
        return _NODES[spec.type][1]([build(child, remaining) for child in spec.children_specs], spec.context)

    if len(leaves := list(leaves)) != count(treespec):
        raise ValueError(f"tree_unflatten needs {count(treespec)} leaves, got {len(leaves)}")
    return build(treespec, iter(leaves))


def tree_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves in order."""
    return tree_flatten(tree, is_leaf)[0]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """The tree of `func` of each leaf, and of the leaves at its place in the other trees."""
    (leaves, spec), *others = (tree_flatten(each, is_leaf) for each in (tree, *rests))
    if any(other != spec for _, other in others):
        raise ValueError("tree_map needs trees of the same structure")
    return tree_unflatten(map(func, leaves, *(each for each, _ in others)), spec)


def tree_map_only(kind: Any, func: Callable[[Any], Any], tree: Any) -> Any:
    """`tree_map` over the leaves of one type."""
    return tree_map(lambda leaf: func(leaf) if isinstance(leaf, kind) else leaf, tree)
