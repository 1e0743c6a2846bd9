"""Noticing that a Trainer is not going to do what its script means."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from microdl._tensor import Tensor
from microdl._tree import leaves_of
from microdl.distributed._job import current_job
from microdl.nn.modules.module import Module
from microdl.training._guard import NonFiniteError
from microdl.training._tally import Values

if TYPE_CHECKING:
    from microdl.training._trainer import Trainer


def check_options(trainer: Trainer) -> None:
    """Check the arguments, which may have been assigned since."""
    if not isinstance(trainer.accumulate, int) or trainer.accumulate < 1:
        raise ValueError(f"accumulate must be a positive integer, got {trainer.accumulate!r}")
    if trainer.clip_grad_norm is not None and not trainer.clip_grad_norm > 0:
        raise ValueError(f"clip_grad_norm must be positive, got {trainer.clip_grad_norm!r}")
    if trainer.scheduler_interval not in (None, "step", "epoch"):
        raise ValueError(f"scheduler_interval must be 'step', 'epoch' or None, got {trainer.scheduler_interval!r}")
    for name, method in (("optimizers", "zero_grad"), ("schedulers", "step"), ("callbacks", "_attend")):
        given = getattr(trainer, name)
        if not isinstance(given, list | tuple) or any(isinstance(x, type) or not hasattr(x, method) for x in given):
            raise TypeError(f"{name} must be a list of {name[:-1].capitalize()} objects, got {given!r}")


def check_ready(trainer: Trainer) -> None:
    """Check that there is an optimizer, and that each scheduler sets the rates of one."""
    check_options(trainer)
    if not trainer.optimizers:
        raise TypeError("to train, the Trainer needs an optimizer")
    for scheduler in trainer.schedulers:
        owner = getattr(scheduler, "optimizer", None)
        # An optimizer that wraps another, as Lookahead does, shares its groups.
        groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
        if owner is not None and not any(group is owner.param_groups[0] for group in groups):
            raise ValueError(
                f"the {type(scheduler).__name__} belongs to an optimizer that this Trainer does not have: "
                "set trainer.scheduler to one that is built on trainer.optimizer, or to None"
            )
    trainer._finite_buffers.note(trainer.model)


def check_own_step(trainer: Trainer, when: str, values: Values) -> None:
    """Do what can still be done for a `train_step` that stepped its optimizers itself."""
    if current_job().size > 1 or trainer.accumulate > 1 or trainer.clip_grad_norm is not None:
        raise RuntimeError("with MPI, accumulate or clip_grad_norm, train_step must call self.optimize(loss)")
    for name, value in values.items():
        if "loss" in name:
            trainer._guard.check(name, when, value)


def check_measured(trainer: Trainer, results: Mapping[str, Any]) -> None:
    """Name the metrics that a user's own steps gave no data."""
    names = [name.removeprefix("val_") for name in results] + list(results)
    if unused := [metric for metric in trainer.metrics if not any(name.startswith(metric) for name in names)]:
        warnings.warn(
            f"the metrics {_some(unused)} have no value: a train_step or eval_step of your own must return "
            "self.measure(output, target) along with its loss",
            stacklevel=4,
        )


class EpochWatch:
    """Sees that an epoch's steps train the model."""

    def __init__(self, trainer: Trainer, whole: bool) -> None:
        self._trainer, self._optimized = trainer, False
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        # A step of the user's own may update the weights in any way, so only the weights can tell.
        unproven = whole and not trainer._steps_work and all(group.get("lr", 1) for group in groups)
        self._before = [(each, each.detach().clone()) for group in groups for each in group["params"] if unproven]

    def after_step(self, optimized: bool) -> None:
        if optimized and not self._optimized:
            self._optimized, self._before = True, []
            _check_held(self._trainer)

    def after_epoch(self) -> None:
        if self._before and all(live.detach().equal(before) for live, before in self._before):
            raise RuntimeError(
                "a whole epoch changed no weight: train_step must call self.optimize(loss), not only return the loss"
            )
        self._trainer._steps_work |= self._optimized or bool(self._before)


def _check_held(trainer: Trainer) -> None:
    """Name the parameters that have a gradient, and no optimizer to use it."""
    held = {id(each) for optimizer in trainer.optimizers for each in optimizer._parameters()}
    named = trainer.model.named_parameters()
    left_out = [name for name, each in named if each.requires_grad and each.grad is not None and id(each) not in held]
    if not left_out:
        return
    message = f"no optimizer holds {_some(left_out)}, so training does not change them"
    if any(each.requires_grad and each.grad is None for each in trainer._other_parameters()):
        raise ValueError(
            f"{message}, and the optimizer holds parameters that are not in the model. Build it after the last change "
            "to the model, and assign it to trainer.optimizer"
        )
    warnings.warn(f"{message}. Add them to one, or freeze them with requires_grad_(False)", stacklevel=5)


class FiniteBuffers:
    """Which buffers were finite when they were first seen. The others, such as masks, are infinite by design."""

    def __init__(self, model: Module) -> None:
        self.at_first: dict[str, Tensor] = {}  # booleans, left on their device
        self.note(model)

    def note(self, model: Module) -> None:
        """Look at the buffers that are new."""
        for name, buffer in model.named_buffers():
            if name not in self.at_first and buffer.is_floating_point() and not buffer.is_meta:
                self.at_first[name] = buffer.isfinite().all() | name.endswith(("running_mean", "running_var"))


def check_finite(trainer: Trainer) -> None:
    """A finite loss can still spoil weights, statistics or an optimizer's moments, and those must not be saved."""
    model, at_first = trainer.model, trainer._finite_buffers.at_first
    tensors: list[tuple[str, Any]] = list(model.named_parameters())
    names = {id(parameter): name for name, parameter in tensors}
    tensors += [("a parameter outside the model", each) for each in trainer._other_parameters()]
    tensors += [(name, buffer) for name, buffer in model.named_buffers() if at_first.get(name, False)]
    for optimizer in trainer.optimizers:
        for parameter, state in optimizer.state.items():
            name = f"the optimizer's state for {names.get(id(parameter), 'a parameter')}"
            tensors += [(name, each) for each in leaves_of(state) if isinstance(each, Tensor)]
    spoiled = next((name for name, tensor in tensors if not tensor.detach().isfinite().all()), None)
    for name in filter(None, current_job().gather(spoiled, "checking the weights")):
        raise NonFiniteError(f"{name} is not finite after step {trainer.step}, so training stops without saving")


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
