"""What every public function and Tensor method gains: `out=`, NumPy's spellings of keywords, `__torch_function__`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from microdl._engine import Supplied, Variable, is_tensor, state, switched, writes
from microdl._ops.conventions import parameters_of

if TYPE_CHECKING:
    from microdl._tensor import Tensor

_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_overriding_subclasses = False  # until there is one, no call needs to look at the types of its arguments


def published(namespace: Mapping[str, Any], module: str, prefix: str = "") -> dict[str, Callable[..., Any]]:
    """The public form of each function that a module or class has taken from elsewhere in microdl, by name."""
    forms: dict[Any, Callable[..., Any]] = {}  # so that two names for one function stay so
    for name, value in namespace.items():
        if _is_borrowed(name, value) and value not in forms:
            form = forms[value] = _public(value, name)
            form.__module__, form.__name__, form.__qualname__ = module, name, prefix + name  # as pickle will look it up
    return {name: forms[value] for name, value in namespace.items() if _is_borrowed(name, value)}


def _is_borrowed(name: str, value: Any) -> bool:
    if (name.startswith("_") and not name.endswith("__")) or value is published:
        return False
    homes = "microdl._ops.", "microdl.linalg", "microdl.nn.functional."
    return isinstance(value, functools.partial) or (
        type(value) is types.FunctionType and value.__module__.startswith(homes)
    )


def _public(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    parameters = parameters_of(function)
    takes_tensor = next(iter(parameters.values()), None) in ("Tensor", "Kind")
    overridable = name != "as_subclass"  # which is how a subclass is left
    added = {"out", *_NUMPY_SPELLINGS} - parameters.keys()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _overriding_subclasses and overridable and (found := _overriders(args, kwargs.values())):
            return _hand_over(call, found, args, kwargs)
        try:
            if takes_tensor and args and not isinstance(args[0], Variable):
                raise TypeError(f"{name} needs a Tensor, got {type(args[0]).__name__}")
            if not kwargs:
                return function(*args)
            if added.isdisjoint(kwargs):
                return function(*args, **kwargs)
            options = {_NUMPY_SPELLINGS.get(key, key): value for key, value in kwargs.items()}
            if "out" in added and (out := options.pop("out", None)) is not None:
                return writes.write_result(name, out, function, args, options)
            return function(*args, **options)
        except (TypeError, AttributeError):
            if args and _holds_as_attribute(args[0], call):
                return call(*args[1:], **kwargs)
            if not (found := _overriders(args, kwargs.values())):  # what is no Tensor at all may have an override too
                raise
        return _hand_over(call, found, args, kwargs)

    return call


def _holds_as_attribute(owner: Any, function: Callable[..., Any]) -> bool:
    """PyTorch's functions are built in, so after `class Net: act = torch.tanh`, `self.act(x)` passes no `self`."""
    return not is_tensor(owner) and any(
        each is function for kind in type(owner).__mro__ for each in vars(kind).values()
    )


def note_subclass(kind: type[Tensor]) -> None:
    """Start looking for overrides if this new subclass of Tensor has one."""
    global _overriding_subclasses
    _overriding_subclasses |= kind.__torch_function__ is not no_override


def _overriders(*groups: Iterable[Any]) -> list[Any]:
    """One argument of each type that has a `__torch_function__`: subclasses first, and otherwise left to right."""
    found: list[Any] = []
    for arg in (arg for group in groups for arg in group):
        is_several = isinstance(arg, (list, tuple)) and arg and not isinstance(arg[0], (int, float))
        for each in arg if is_several else (arg,):
            kind = type(each)
            if kind is Supplied.tensor_class or getattr(kind, "__torch_function__", no_override) is no_override:
                continue
            if (state.overridable or not is_tensor(each)) and kind not in map(type, found):
                found.insert(
                    next((at for at, met in enumerate(found) if isinstance(each, type(met))), len(found)), each
                )
    return found


def _hand_over(function: Callable[..., Any], overriders: list[Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    kinds = tuple(map(type, overriders))
    for each in overriders:
        if (result := each.__torch_function__(function, kinds, args, kwargs)) is not NotImplemented:
            return result
    if function.__name__.endswith("__"):  # an operator, which Python now tries the other way round
        return NotImplemented
    raise TypeError(f"no implementation of {function.__name__} was found in the __torch_function__ of any of {kinds}")


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether some of these would take over a call."""
    return bool(_overriders(relevant_args))


def handle_torch_function(
    public_api: Callable[..., Any], relevant_args: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    """Let those of `relevant_args` that have a `__torch_function__` answer `public_api(*args, **kwargs)`."""
    return _hand_over(public_api, _overriders(relevant_args), args, kwargs)


def without_overrides() -> switched:
    """A block in which subclasses of Tensor behave as plain ones."""
    return switched(overridable=False)


def no_override(func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_function__` of a subclass whose results are plain tensors."""
    if str(getattr(getattr(func, "__objclass__", func), "__module__", "")).partition(".")[0] == "torch":
        raise TypeError(f"PyTorch's {func.__name__} got a microdl Tensor: does a file still import the real torch?")
    with without_overrides():
        return func(*args, **kwargs or {})


def keeping_subclass(cls: Any, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Apply `func`, and give its results this class. Override it to see every operation on a subclass's tensors."""

    def converted(result: Any) -> Any:
        if isinstance(result, (tuple, list)) and any(map(is_tensor, result)):
            return getattr(result, "_make", type(result))(map(converted, result))
        return result.as_subclass(cls) if is_tensor(result) and not isinstance(result, cls) else result

    if not all(issubclass(cls, kind) for kind in types):
        return NotImplemented
    return converted(no_override(func, types, args, kwargs))
