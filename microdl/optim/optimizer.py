"""The base of all optimizers: parameter groups, per-parameter state, and saving both."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from microdl._tensor import Tensor

__all__ = ["Optimizer"]

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

# As a default, marks an option that every parameter group must give.
required: Any = object()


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
        if names := [name for name, _ in unique.values() if name is not None]:
            if len(names) < len(unique):
                raise ValueError("either all parameters of a group have names or none has")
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
        numbers = {id(parameter): number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {numbers.get(id(key), key): state for key, state in self.state.items()},
            "param_groups": [
                {**group, "params": [numbers[id(parameter)] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in what `state_dict` gave, onto each parameter's device and type. Changes nothing if it raises."""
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
        self.state = state
        self.param_groups = [
            {**group, **copy.deepcopy(saved), "params": group["params"]}
            for group, saved in zip(self.param_groups, saved_groups, strict=True)
        ]

    def _adopt_state(self, saved: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
        """A copy of one parameter's saved state that suits the parameter. The step count stays on the host."""
        return {
            name: copy.deepcopy(value) if name == "step" else _like(value, parameter) for name, value in saved.items()
        }

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)  # the default, spelled out because subclasses written for PyTorch call it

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


def _like(value: Any, parameter: Tensor) -> Any:
    if isinstance(value, Tensor):
        dtype = parameter.dtype if value.is_floating_point() else value.dtype
        return value.detach().to(device=parameter.device, dtype=dtype).clone()
    if isinstance(value, dict):
        return {key: _like(item, parameter) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_like(item, parameter) for item in value)
    return copy.deepcopy(value)
