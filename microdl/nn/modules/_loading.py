"""Loading a state dict in two steps, so that nothing changes unless everything fits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from microdl._engine import no_grad
from microdl._tensor import Tensor
from microdl.nn.parameter import Parameter

if TYPE_CHECKING:
    from microdl.nn.modules.module import Module

EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    """The keys that only the model has, and those that only the state dict has."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def load(root: Module, state_dict: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    """Let each module check its entries and queue its writes; then write."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"load_state_dict needs a dict of tensors by name, got {type(state_dict).__name__}")
    entries, keys = dict(state_dict), IncompatibleKeys([], [])
    errors: list[str] = []
    plan: dict[str, Any] = {"writes": [], "used": set(), "replacements": {} if assign else None}
    with no_grad():
        for path, module in root.named_modules(remove_duplicate=False):
            module._load_from_state_dict(entries, path and f"{path}.", plan, True, *keys, errors)
        keys.unexpected_keys.extend(key for key in entries if key not in plan["used"])
        for kind, names in zip(("Unexpected", "Missing"), reversed(keys), strict=True):
            if strict and names:
                quoted = ", ".join(f'"{name}"' for name in names)
                errors.insert(0, f"{kind} key(s) in state_dict: {quoted}.")
        if errors:
            raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(root).__name__}:", *errors]))
        for write in plan["writes"]:
            write()
    return keys


def plan_loading(
    module: Module, entries: dict[str, Any], prefix: str, plan: dict[str, Any], missing: list[str], errors: list[str]
) -> None:
    """Check the entries for one module's own state, and add their writes to `plan`."""
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, "", keep_vars=True)
    for name, target in own.items():
        if (key := prefix + name) not in entries:
            missing.append(key)
            continue
        plan["used"].add(key)
        value = entries[key]
        if name == EXTRA_STATE:  # first, since only the user's code can still fail
            plan["writes"].insert(0, functools.partial(module.set_extra_state, value))
        elif not isinstance(value, Tensor):
            errors.append(f"{key} must be a Tensor, got {type(value).__name__}.")
        elif value.shape != target.shape and (value.shape, target.shape) != ((1,), ()):
            shapes = f"the checkpoint has {tuple(value.shape)} and the model {tuple(target.shape)}"
            errors.append(f"size mismatch for {key}: {shapes}.")
        elif plan["replacements"] is None and target.device.type == "meta":
            errors.append(f"{key} is a meta tensor, with no memory to copy into: pass assign=True.")
        else:
            plan["writes"].append(_write(module, name, target, value.detach(), plan["replacements"]))


def _write(
    module: Module, name: str, target: Tensor, value: Tensor, replacements: dict[int, Tensor] | None
) -> Callable[[], object]:
    value = value if value.shape == target.shape else value[0]  # old files hold scalars as vectors
    if replacements is None:
        return functools.partial(target.copy_, value.to(target))
    if isinstance(target, Parameter):
        value = Parameter(value, target.requires_grad)
    return functools.partial(setattr, module, name, replacements.setdefault(id(target), value))  # shared stays shared
