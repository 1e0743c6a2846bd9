"""`torch.utils._pytree`: containers taken apart into their leaves, where libraries may register their own."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from microdl._size import Size

PyTree = Any


class NodeDef(NamedTuple):
    """How to take a kind of container apart, into (children, context), and how to make one from those."""

    flatten_fn: Callable[[Any], tuple[Any, Any]]
    unflatten_fn: Callable[[Any, Any], Any]


class TreeSpec(NamedTuple):
    """A tree without its leaves. By default it is one leaf."""

    type: Any = None
    context: Any = None
    children_specs: Sequence[Any] = ()


def _sequence(kind: type) -> NodeDef:
    return NodeDef(lambda tree: (list(tree), None), lambda items, _: kind(items))


def _mapping(kind: type) -> NodeDef:
    return NodeDef(lambda tree: ([*tree.values()], [*tree]), lambda items, keys: kind(zip(keys, items, strict=True)))


SUPPORTED_NODES: dict[Any, NodeDef] = {
    **{kind: _sequence(kind) for kind in (tuple, list, deque, Size)},
    **{kind: _mapping(kind) for kind in (dict, OrderedDict)},
    defaultdict: NodeDef(lambda tree: ([dict(tree)], tree.default_factory), lambda one, make: defaultdict(make, *one)),
    NamedTuple: NodeDef(lambda tree: (list(tree), type(tree)), lambda items, kind: kind(*items)),
}


def register_pytree_node(cls: type, flatten_fn: Any, unflatten_fn: Any, **for_compilers: Any) -> None:
    """Treat a class as a container."""
    SUPPORTED_NODES[cls] = NodeDef(flatten_fn, unflatten_fn)


def _get_node_type(tree: Any) -> Any:
    return NamedTuple if isinstance(tree, tuple) and hasattr(tree, "_fields") else type(tree)


def tree_flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], TreeSpec]:
    """The leaves in order, and what `tree_unflatten` needs to put them back."""
    leaves = []

    def visit(node: Any) -> TreeSpec:
        if (kind := _get_node_type(node)) not in SUPPORTED_NODES or (is_leaf is not None and is_leaf(node)):
            leaves.append(node)
            return TreeSpec()
        children, context = SUPPORTED_NODES[kind].flatten_fn(node)
        return TreeSpec(kind, context, [visit(child) for child in children])

    return leaves, visit(tree)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    """The tree that `treespec` describes, holding `leaves`."""

    def count(spec: TreeSpec) -> int:
        return 1 if spec.type is None else sum(map(count, spec.children_specs))

    def build(spec: TreeSpec, remaining: Iterator[Any]) -> Any:
        if spec.type is None:
            return next(remaining)
        children = [build(child, remaining) for child in spec.children_specs]
        return SUPPORTED_NODES[spec.type].unflatten_fn(children, spec.context)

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
