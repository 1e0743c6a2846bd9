"""The base of all optimizers: parameter groups, per-parameter state, and saving both."""

from __future__ import annotations

import copy
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from microdl._dtype import dtype as DType
from microdl._engine import set_grad_enabled
from microdl._ops.history import RemovableHandle
from microdl._tensor import Tensor

__all__ = ["Optimizer"]

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
Hook = Callable[..., Any]

# As a default, marks an option that every parameter group must give.
required: Any = object()

# The attribute that holds each event's hooks, from when the first is registered.
_HOOKS = {
    (event, when): f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
}


def _with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def hooked(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self)
        has_hooks = "_optimizer_step_pre_hooks" in attributes or "_optimizer_step_post_hooks" in attributes
        if not has_hooks or type(self).step is not hooked:  # a subclass's step has run them already
            return step(self, *args, **kwargs)
        args = self, *args
        for hook in self._hooks("step", "pre"):
            args, kwargs = hook(self, args, kwargs) or (args, kwargs)
        result = step(*args, **kwargs)
        for hook in self._hooks("step", "post"):
            hook(self, args, kwargs)
        return result

    return hooked


class Optimizer:
    """Base class of optimizers. A subclass passes its options as `defaults` and defines `step`.

    `params` holds tensors, (name, tensor) pairs, or groups: dicts of "params" and the options that differ.
    `param_groups` lists the groups with every option filled in; `state` maps each parameter to a dict.
    """

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors or of dicts, got one Tensor: wrap it in a list")
        self.defaults = defaults
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        groups: list[Any] = _in_order(params)
        if not groups:
            raise ValueError("optimizer got an empty parameter list")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.step = _with_hooks(cls.step)  # type: ignore[method-assign]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Start optimizing more parameters, as when unfreezing layers."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, got {type(param_group).__name__}")
        given = param_group["params"]
        entries = [given] if isinstance(given, Tensor) else _in_order(given)
        taken = {id(parameter) for parameter in self._parameters()}
        unique: dict[int, tuple[str | None, Tensor]] = {}
        for entry in entries:
            name, parameter = entry if isinstance(entry, tuple) else (None, entry)
            if not isinstance(parameter, Tensor):
                raise TypeError(f"an optimizer can only optimize tensors, got {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise ValueError("can't optimize a non-leaf Tensor: detach it, then set requires_grad")
            if id(parameter) in taken:
                raise ValueError("some parameters appear in more than one parameter group")
            unique.setdefault(id(parameter), (name, parameter))
        if len(unique) < len(entries):
            warnings.warn("a parameter group has duplicate parameters; each is updated once a step", stacklevel=3)

        param_group["params"] = [parameter for _, parameter in unique.values()]
        named = {name is not None for name, _ in unique.values()}
        if len(named | {"param_names" in group for group in self.param_groups if group["params"]}) > 1:
            raise ValueError("either all the parameters of an optimizer have names or none has")
        if names := [name for name, _ in unique.values() if name is not None]:
            param_group["param_names"] = names
        for option, default in self.defaults.items():
            if param_group.setdefault(option, default) is required:
                raise ValueError(f"a parameter group gives no value for the required option {option!r}")
        self.param_groups.append(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their gradients. `closure` recomputes the loss, which is then returned."""
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or fill them with zeros."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if set_to_none:
                    parameter._grad = None  # the property's checks would double the time of this loop
                elif parameter.grad is not None:
                    parameter.grad.detach_().zero_()

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with each parameter replaced by its number. The tensors are not copies."""
        for hook in self._hooks("state_dict", "pre"):
            hook(self)
        numbers = {id(parameter): number for number, parameter in enumerate(self._parameters())}
        state_dict = {
            "state": {numbers.get(id(key), key): state for key, state in self.state.items()},
            "param_groups": [
                {**group, "params": [numbers[id(parameter)] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }
        return self._edited(state_dict, self._hooks("state_dict", "post"))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in what `state_dict` gave, onto each parameter's device and type. Changes nothing if it raises."""
        state_dict = self._edited(dict(state_dict), self._hooks("load_state_dict", "pre"))
        saved_groups = state_dict["param_groups"]
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (self.param_groups, saved_groups))
        if sizes != saved_sizes:
            raise ValueError(f"the loaded state has parameter groups of sizes {saved_sizes}, the optimizer {sizes}")
        numbers = [number for group in saved_groups for number in group["params"]]
        parameters = dict(zip(numbers, self._parameters(), strict=True))

        state: defaultdict[Tensor, Any] = defaultdict(dict)
        for key, saved in state_dict["state"].items():
            if key in parameters:
                state[parameters[key]] = self._adopt_state(saved, parameters[key])
            else:
                state[key] = copy.deepcopy(saved)
        groups = [
            {**group, **copy.deepcopy(saved), "params": group["params"]}
            for group, saved in zip(self.param_groups, saved_groups, strict=True)
        ]
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in self._hooks("load_state_dict", "post"):
            hook(self)

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each `step`. It may return new (args, kwargs)."""
        return self._add_hook("step", "pre", hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each `step`."""
        return self._add_hook("step", "post", hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return self._add_hook("state_dict", "pre", hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on the result of `state_dict`. It may return another."""
        return self._add_hook("state_dict", "post", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` before loading. It may return another to load."""
        return self._add_hook("load_state_dict", "pre", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` after loading."""
        return self._add_hook("load_state_dict", "post", hook, prepend)

    def _add_hook(self, event: str, when: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
        hooks = vars(self).setdefault(_HOOKS[event, when], {})
        earlier, handle = list(hooks) if prepend else [], RemovableHandle(hooks, hook)
        hooks.update([(key, hooks.pop(key)) for key in earlier])
        return handle

    def _hooks(self, event: str, when: str) -> list[Hook]:
        return list(vars(self).get(_HOOKS[event, when], {}).values())

    def _edited(self, state_dict: dict[str, Any], hooks: list[Hook]) -> dict[str, Any]:
        for hook in hooks:
            if (replacement := hook(self, state_dict)) is not None:
                state_dict = replacement
        return state_dict

    def _adopt_state(self, saved: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
        """A copy of one parameter's saved state that suits the parameter. The step count stays on the host."""
        place = parameter.device, self._state_dtype(parameter)
        return {name: copy.deepcopy(value) if name == "step" else _copy(value, *place) for name, value in saved.items()}

    def _state_dtype(self, parameter: Tensor) -> DType:
        return parameter.dtype

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @staticmethod
    def _group_tensors_by_device_and_dtype(lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
        """For subclasses written for PyTorch: parallel lists and their places, parted by the first list's tensors."""
        places = defaultdict(list)
        for place, tensor in enumerate(lists[0]):
            places[tensor.device, tensor.dtype].append(place)
        return {
            kind: ([each and [each[place] for place in chosen] for each in lists], chosen if with_indices else [])
            for kind, chosen in places.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _HOOKS.values()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickling and `load_state_dict` both end here, so a subclass can bring old state up to date."""
        vars(self).update(state)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {number}")
            lines += [f"    {option}: {group[option]}" for option in sorted(group) if option != "params"]
        return "\n".join([*lines, ")"])


def _in_order(params: Iterable[Any]) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError("an optimizer needs its parameters in a fixed order, got a set: use a list")
    return list(params)


def _copy(value: Any, device: Any, dtype: DType) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device, dtype if value.is_floating_point() else value.dtype, copy=True)
    if isinstance(value, dict):
        return {key: _copy(item, device, dtype) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_copy(item, device, dtype) for item in value)
    return copy.deepcopy(value)


# What optimizers written for PyTorch import from here.

ParamsT = Params


def _use_grad_for_differentiable(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a `step`, so that it is recorded only if the optimizer's option "differentiable" is set."""

    @functools.wraps(step)
    def switched(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with set_grad_enabled(self.defaults["differentiable"]):
            return step(self, *args, **kwargs)

    return switched


def _default_to_fused_or_foreach(params: Any, differentiable: bool, use_fused: bool = False) -> tuple[bool, bool]:
    """Neither: a loop over the parameters is what `_foreach_*` does here too."""
    return False, False


def _get_capturable_supported_devices(supports_xla: bool = True) -> list[str]:
    """None: no step is ever captured in a CUDA graph."""
    return []
