"""The checkpoint: everything that the rest of a run depends on, in one file. docs/file-formats.md gives its layout."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.serialization import load, save
from microdl.serialization._files import FileFormatError
from microdl.training._history import History
from microdl.training._metrics import Averages
from microdl.utils.data._seeding import random_state, set_random_state

if TYPE_CHECKING:
    from microdl.training._trainer import Trainer

_FORMAT, _VERSION = "microdl.Trainer", 1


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


class Checkpoint:
    """The checkpoint file of one Trainer. Every rank calls its methods, and rank 0 alone touches the disk."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.path = Path(directory).expanduser() / "checkpoint.safetensors"

    def write(self, trainer: Trainer) -> None:
        """Replace the file, atomically, with the trainer's present state."""
        job = current_job()
        ranks = job.gather({"random": random_state(), "totals": trainer._averages.totals()}, "saving a checkpoint")
        if job.rank == 0:
            state = {
                "format": _FORMAT,
                "version": _VERSION,
                "setup": _describe(trainer),
                "position": asdict(trainer._position),
                "model": trainer.model.state_dict(),
                "other_parameters": [parameter.detach() for parameter in trainer._other_parameters()],
                "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
                "schedulers": [scheduler.state_dict() for scheduler in trainer.schedulers],
                "callbacks": {name: callback.state_dict() for name, callback in _named(trainer.callbacks).items()},
                "history": dict(trainer.history),
                "ranks": ranks,
            }
            save(state, self.path)
        job.meet("finishing a checkpoint")  # a rank that went on to fail would take rank 0 down in mid-write

    def resume(self, trainer: Trainer) -> bool:
        """Load the file into the trainer, if it exists and has reached the trainer's present call of `fit`."""
        job = current_job()
        state = job.share(self._read(trainer) if job.rank == 0 else None, "reading the checkpoint")
        if state is None or state["position"]["fit"] < trainer._position.fit:
            return False
        if state["position"]["fit"] == trainer._position.fit:  # before a later call, the script may yet add groups
            holders: list[Any] = [*trainer.optimizers, *trainer.schedulers]
            for holder, saved in zip(holders, state["optimizers"] + state["schedulers"], strict=True):
                holder.load_state_dict(saved)
            for parameter, saved in zip(trainer._other_parameters(), state["other_parameters"], strict=True):
                parameter.detach().copy_(saved)
        trainer.model.load_state_dict(state["model"])
        for name, callback in _named(trainer.callbacks).items():
            if name in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][name])
        trainer.history = History(state["history"])
        trainer._position = Position(**state["position"])
        trainer._averages = Averages()
        if job.rank < len(state["ranks"]):
            set_random_state(state["ranks"][job.rank]["random"])
            trainer._averages = Averages(state["ranks"][job.rank]["totals"])
        return True

    def _read(self, trainer: Trainer) -> dict[str, Any] | None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        state = load(self.path, map_location="cpu") if self.path.exists() else None
        if state is not None:
            self._check(state, _describe(trainer))
        for draft in self.path.parent.glob(f".{self.path.name}.*.tmp"):  # left by a kill in mid-write
            draft.unlink()
        return state

    def _check(self, state: Any, setup: dict[str, str]) -> None:
        advice = "It is left as it is: move it away, or choose another checkpoint_dir"
        if not isinstance(state, dict) or state.get("format") != _FORMAT:
            raise FileFormatError(f"{self.path} is not a Trainer's checkpoint. {advice}")
        if state["version"] != _VERSION:
            raise FileFormatError(
                f"{self.path} is a checkpoint of version {state['version']}, but this microdl reads version {_VERSION}"
            )
        for name in {**setup, **state["setup"]}:
            there, here = state["setup"].get(name, "absent"), setup.get(name, "absent")
            if there != here:
                raise FileFormatError(
                    f"{self.path} is the checkpoint of a different model or optimizer: "
                    f"{name} is {there} there, but {here} here. {advice}"
                )


def _describe(trainer: Trainer) -> dict[str, str]:
    """What must match for a checkpoint to belong to this trainer. Users' own classes may be renamed freely."""
    setup = {
        name: f"{str(value.dtype).rpartition('.')[2]} {tuple(value.shape)}"
        for name, value in trainer.model.state_dict().items()
        if isinstance(value, Tensor)
    }
    for name, module in trainer.model.named_modules():
        if type(module).__module__.startswith("microdl.nn."):
            setup[f"layer {name}"] = type(module).__name__
    for kind, holders in (("optimizer", trainer.optimizers), ("scheduler", trainer.schedulers)):
        setup |= {f"{kind} {number}": type(holder).__name__ for number, holder in enumerate(holders)}
    return setup


def _named(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Names by class, so that adding or dropping one callback leaves the others their state."""
    named, seen = {}, Counter[str]()
    for callback in callbacks:
        kind = type(callback).__name__
        named[f"{kind} {seen[kind]}"] = callback
        seen[kind] += 1
    return named
