"""Everything that the rest of a run depends on: taken from a Trainer for a checkpoint, and put back."""

from __future__ import annotations

import copy
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.nn.modules.module import Module
from microdl.serialization._files import FileFormatError
from microdl.training._callbacks import by_name
from microdl.training._history import History
from microdl.training._identity import layers_of, options_of, setup_of
from microdl.training._tally import Tally
from microdl.utils.data._seeding import random_state, set_random_state

if TYPE_CHECKING:
    from microdl.training._trainer import Trainer

State = dict[str, Any]


@dataclass
class Position:
    """How far a run has come."""

    fit: int = -1  # which call of `fit` this is, from 0
    first_epoch: int = 0  # the epochs finished before that call
    seed: int = 0  # of that call's data
    epoch: int = 0  # epochs finished
    batch: int = 0  # batches finished in the present epoch
    step: int = 0  # optimizer steps finished
    seconds: float = 0.0  # spent on the present epoch
    stopped: bool = False  # by a callback
    layout: tuple[int, int | None] = (1, None)  # the ranks, and the batches in an epoch: what `batch` is counted in
    begun: bool = False  # whether `on_epoch_start` has run for the present epoch
    epochs: int | None = None  # what that call asked for
    settings: dict[str, str] = field(default_factory=dict)  # as that call found them

    def __post_init__(self) -> None:
        self.begun = self.begun or self.batch > 0

    @property
    def reached(self) -> int:
        """How many of this call's epochs have had a step."""
        return self.epoch - self.first_epoch + (self.batch > 0)

    def has_work(self, epochs: int) -> bool:
        """Whether a call for this many epochs has any left to train."""
        return self.epoch < self.first_epoch + epochs and (self.begun or not self.stopped)


def capture(trainer: Trainer) -> State | None:
    """The trainer's state, on rank 0. Every rank must ask for it."""
    job, tally = current_job(), trainer._epoch_tally
    own = {"random": random_state(), **({"totals": {}} if tally is None else tally.state())}
    ranks = job.gather(own, "saving a checkpoint")
    if job.rank > 0:
        return None
    trainer._modes.note()
    parameters, frozen = _named_parameters(trainer), set(map(id, trainer._modes.frozen))
    names = {id(parameter): name for name, parameter in parameters.items()}
    return {
        "setup": setup_of(trainer),
        "position": asdict(trainer._position),
        "evaluated_first": trainer._evaluated_first,
        "model": trainer.model.state_dict(),
        "loss_fn": trainer.loss_fn.state_dict() if isinstance(trainer.loss_fn, Module) else {},
        "other_parameters": [parameter.detach() for parameter in trainer._other_parameters()],
        "requires_grad": {name: parameter.requires_grad for name, parameter in parameters.items()},
        "frozen": [name for name, layer in trainer.model.named_modules() if id(layer) in frozen],
        "layers": _changed_attributes(trainer),
        "options": {name: getattr(trainer, name) for name in ("accumulate", "clip_grad_norm")},
        "groups": [
            [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ],
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "schedulers": [scheduler.state_dict() for scheduler in trainer.schedulers],
        "callbacks": {name: callback.state_dict() for name, callback in by_name(trainer.callbacks).items()},
        "history": dict(trainer.history),
        "ranks": ranks,
    }


def load_progress(trainer: Trainer, state: State) -> None:
    """Put back what a callback may want to read when `fit` starts."""
    trainer.model.load_state_dict(state["model"])
    _load_callbacks(trainer, copy.deepcopy(state["callbacks"]))
    trainer._evaluated_first |= state.get("evaluated_first", False)
    trainer.history, trainer._position = History(state["history"]), Position(**state["position"])


def load_the_rest(trainer: Trainer, state: State) -> None:
    """Put back all else. `on_fit_start` ran before the state was saved, so whatever it has done again is undone."""
    parameters, layers = _named_parameters(trainer), layers_of(trainer)
    for optimizer, groups in zip(trainer.optimizers, state.get("groups", ()), strict=False):
        _regroup(optimizer, groups, parameters)
    holders: list[Any] = [*trainer.optimizers, *trainer.schedulers]
    for holder, saved in zip(holders, state["optimizers"] + state["schedulers"], strict=True):
        holder.load_state_dict(saved)
    trainer.model.load_state_dict(state["model"])
    if isinstance(trainer.loss_fn, Module):
        trainer.loss_fn.load_state_dict(state.get("loss_fn", {}), strict=False)
    for parameter, saved in zip(trainer._other_parameters(), state["other_parameters"], strict=True):
        parameter.detach().copy_(saved)
    _load_callbacks(trainer, state["callbacks"])

    for name, requires_grad in state.get("requires_grad", {}).items():
        if name in parameters:
            parameters[name].requires_grad_(requires_grad)
    for name, options in state.get("layers", {}).items():
        if name in layers:
            vars(layers[name]).update(options)
    vars(trainer).update(state.get("options", {}))
    if "frozen" in state:
        frozen = set(state["frozen"])
        trainer._modes.frozen = [layer for name, layer in trainer.model.named_modules() if name in frozen]
    trainer._modes.train()

    trainer._epoch_tally = Tally(trainer.metrics) if trainer._position.begun else None
    if (rank := current_job().rank) < len(state["ranks"]):
        set_random_state(state["ranks"][rank]["random"])
        if trainer._epoch_tally is not None:
            trainer._epoch_tally.load(state["ranks"][rank], trainer.device)


def attributes_of(trainer: Trainer) -> dict[str, dict[str, float]]:
    """Each layer's numbers that training may change, such as a dropout's `p` or the weight of a term of the loss."""
    found = {}
    for name, layer in layers_of(trainer).items():
        unsaved = vars(layer).keys() - {*layer._parameters, *layer._buffers} | layer._non_persistent_buffers_set
        # Beside a tensor that is not saved, an integer or a flag may describe that cache, and must not come back alone.
        kinds = float if any(isinstance(vars(layer).get(key), Tensor) for key in unsaved) else (int, float)
        found[name] = {key: value for key, value in options_of(layer).items() if isinstance(value, kinds)}
    return found


def _changed_attributes(trainer: Trainer) -> dict[str, dict[str, float]]:
    changed = {}
    for name, now in attributes_of(trainer).items():
        at_start = trainer._attributes_at_start.get(name, {})
        if differing := {key: value for key, value in now.items() if at_start.get(key) != value}:
            changed[name] = differing
    return changed


def _load_callbacks(trainer: Trainer, states: State) -> None:
    for name, callback in by_name(trainer.callbacks).items():
        if name in states:
            callback.load_state_dict(states[name])


def _named_parameters(trainer: Trainer) -> dict[str, Tensor]:
    loss = trainer.loss_fn.named_parameters("loss_fn") if isinstance(trainer.loss_fn, Module) else ()
    return dict(loss) | dict(trainer.model.named_parameters("model"))


def _regroup(optimizer: Any, groups: list[list[str | None]], parameters: dict[str, Tensor]) -> None:
    """Give the optimizer the groups that it had gained on the way. Their options come with its saved state."""
    named = set(map(id, parameters.values()))
    unnamed = [parameter for parameter in optimizer._parameters() if id(parameter) not in named]
    if sum(name not in parameters for names in groups for name in names) != len(unnamed):
        raise FileFormatError(
            "the checkpoint's optimizer trains tensors that are in neither the model nor the loss_fn, and this one "
            "holds other such tensors: give it those before fit"
        )
    live = [*optimizer.param_groups, *[optimizer.defaults] * len(groups)]
    optimizer.param_groups = [
        {**group, "params": [parameters[name] if name in parameters else unnamed.pop(0) for name in names]}
        for group, names in zip(live, groups, strict=False)
    ]
