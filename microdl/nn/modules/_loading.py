"""Loading a state dict. Each module copies its entries at once, as in PyTorch; if anything fails, all is put back."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from microdl._engine import no_grad
from microdl._tensor import Tensor
from microdl.nn.modules._members import KINDS, without_mirrors
from microdl.nn.parameter import Parameter

if TYPE_CHECKING:
    from microdl.nn.modules.module import Module

EXTRA_STATE = "_extra_state"
_ASSIGN = "assign_to_params_buffers"


class IncompatibleKeys(NamedTuple):
    """The keys that only the model has, and those that only the state dict has."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class _WrappedHook:
    """A hook that is given its module first, and does not keep it alive."""

    def __init__(self, hook: Callable[..., Any], module: Module | None) -> None:
        self.__setstate__({"hook": hook, "module": module})

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args) if self.module is None else self.hook(self.module(), *args)

    def __getstate__(self) -> dict[str, Any]:
        return {"hook": self.hook, "with_module": self.module is not None, "module": self.module and self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.hook, self.module = state["hook"], None if state.get("module") is None else weakref.ref(state["module"])


def load(root: Module, state_dict: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    """Give each module its entries, parents first."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"load_state_dict needs a dict of tensors by name, got {type(state_dict).__name__}")
    entries: Any = OrderedDict(state_dict)  # a copy, for hooks and overrides to edit
    entries._metadata = metadata = getattr(state_dict, "_metadata", None) or {}
    keys = IncompatibleKeys([], [key for key in entries if not isinstance(key, str)])
    errors: list[str] = []
    for key in keys.unexpected_keys:
        del entries[key]

    def visit(module: Module, entries: dict[str, Any], prefix: str) -> None:
        local_metadata = {**metadata.get(prefix[:-1], {}), **({_ASSIGN: True} if assign else {})}
        module._load_from_state_dict(entries, prefix, local_metadata, True, *keys, errors)
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in entries.items():
            name, dot, _ = key[len(prefix) :].partition(".")
            by_child[key[: len(prefix)] + name + dot][key] = value
        for name, child in module._own("_modules"):
            visit(child, by_child[f"{prefix}{name}."], f"{prefix}{name}.")
        for hook in list(module._load_state_dict_post_hooks.values()):
            hook(module, keys)

    with no_grad(), _all_or_nothing(root, assign):
        visit(root, entries, "")
        for kind, names in zip(("Unexpected", "Missing"), reversed(keys), strict=True):
            if strict and names:
                quoted = ", ".join(f'"{name}"' for name in names)
                errors.insert(0, f"{kind} key(s) in state_dict: {quoted}.")
        if errors:
            raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(root).__name__}:", *errors]))
    return keys


def load_own(
    module: Module, entries: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool,
    missing: list[str], unexpected: list[str], errors: list[str],
) -> None:  # fmt: skip
    """Copy or assign the entries for one module's own state."""
    own, absent = dict(module._persistent()), []
    for name, target in own.items():
        if (key := prefix + name) not in entries:
            absent.append(key)
        elif not isinstance(value := entries[key], Tensor):
            errors.append(f"{key} must be a Tensor, got {type(value).__name__}.")
        elif value.shape != target.shape and (value.shape, target.shape) != ((1,), ()):  # old files' scalars
            shapes = f"the checkpoint has {tuple(value.shape)} and the model {tuple(target.shape)}"
            errors.append(f"size mismatch for {key}: {shapes}.")
        elif metadata.get(_ASSIGN):
            value = value.detach().view(target.shape) if value.shape != target.shape else value.detach()
            setattr(module, name, Parameter(value, target.requires_grad) if isinstance(target, Parameter) else value)
        elif target.is_meta:
            errors.append(f"{key} is a meta tensor, with no memory to copy into: pass assign=True.")
        else:  # through `.data`, so that a load that is undone spoils no pending backward
            target.data.copy_(value.detach().reshape(target.shape))

    if hasattr(type(module), "set_extra_state"):
        own[EXTRA_STATE] = None
        if prefix + EXTRA_STATE in entries:
            module.set_extra_state(entries[prefix + EXTRA_STATE])
        else:
            absent.append(prefix + EXTRA_STATE)
    if strict:
        missing += absent
        for key in entries:
            name, dot, _ = key.removeprefix(prefix).partition(".")
            if key.startswith(prefix) and name not in (module._modules if dot else own):
                unexpected.append(key)


@contextlib.contextmanager
def _all_or_nothing(root: Module, assign: bool) -> Iterator[None]:
    """Undo what the block does to a model's attributes, tensors and extra state, if it raises."""
    modules = [(module, without_mirrors(vars(module))) for module in root.modules()]
    stateful = [module for module, _ in modules if hasattr(type(module), "set_extra_state")]
    extras = [(each, _copy_of(each.get_extra_state())) for each in stateful if hasattr(type(each), "get_extra_state")]
    tensors = {id(each): each for module, _ in modules for _, each in module._persistent() if not each.is_meta}
    copies = [(each, each.data, each.data.clone()) for each in tensors.values()]
    try:
        yield
    except BaseException:
        for module, extra in extras:
            module.set_extra_state(extra)
        for module, attributes in modules:
            vars(module).clear()
            vars(module).update(attributes)
            for kind in KINDS:
                setattr(module, kind, attributes[kind])
        for tensor, memory, values in copies:
            if not _holds(tensor, values):
                tensor.data = memory if _holds(memory, values) else memory.copy_(values)
        raise
    for tensor, _, values in copies:
        if not _holds(tensor, values):
            tensor.copy_(tensor.data)  # now the write counts: a pending backward must not use the new values
    successors: dict[int, Tensor] = {}
    for module, attributes in modules if assign else ():  # a tensor that was shared stays so
        for name, old in (attributes["_parameters"] | attributes["_buffers"]).items():
            if (new := getattr(module, name, None)) is not old and old is not None and new is not None:
                setattr(module, name, successors.setdefault(id(old), new))


def _holds(tensor: Tensor, values: Tensor) -> bool:
    return (tensor.dtype, tensor.device) == (values.dtype, values.device) and tensor.equal(values)


def _copy_of(state: Any) -> Any:
    try:
        return copy.deepcopy(state)
    except (TypeError, RuntimeError):  # it holds a lock, a file or a computed tensor
        return state
