"""What makes a run the same run: its settings, its data and its weights."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._engine import values_of
from microdl._tensor import Tensor
from microdl.nn.modules.module import Module
from microdl.training._callbacks import by_name
from microdl.training._feed import Feed
from microdl.utils.data import ConcatDataset, Subset, TensorDataset

if TYPE_CHECKING:
    from microdl.training._trainer import Trainer

BATCH_SIZE = "the batch size"
_LOOKS = 16  # how many items of a collection are looked at
_DEEPEST = 6


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """A checksum of the values."""
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(values_of(tensor.detach().cpu()).tobytes(), checksum)
    return checksum


class DataMark:
    """Tells one fit's data from another's without loading it.

    Tensors in memory are known by a sample of their values. Any other dataset is known by its length, and within
    one process by being the same object.
    """

    def __init__(self, train: Feed, val: Feed | None) -> None:
        self._objects: list[Any] = []
        self.settings = {
            "the training data": self._describe(train.source),
            "the validation data": "None" if val is None else self._describe(val.source),
            "the sampler": _name(getattr(train.data, "sampler", None), "microdl.utils.data."),
            BATCH_SIZE: repr(getattr(train.data, "batch_size", None)),
        }

    def same_data(self, other: DataMark) -> bool:
        """Whether the samples are the same, however they are batched."""
        names = ("the training data", "the validation data")
        same_objects = list(map(id, self._objects)) == list(map(id, other._objects))
        return same_objects and all(self.settings[name] == other.settings[name] for name in names)

    def _describe(self, source: Any) -> str:
        checksum = 0
        for piece in self._pieces(source, 0):
            checksum = zlib.crc32(piece, checksum)
        return f"of length {_length(source)} and checksum {checksum:08x}"

    def _pieces(self, value: Any, depth: int) -> Iterator[bytes]:
        yield repr(_length(value)).encode()
        parts: Sequence[Any] = ()
        if isinstance(value, Tensor | np.ndarray) and value.dtype != object:
            for row in _some(value) if value.ndim else [value]:
                yield (values_of(row.detach().cpu()) if isinstance(row, Tensor) else np.asarray(row)).tobytes()
        elif isinstance(value, int | float | np.number):
            yield np.float64(value).tobytes()
        elif type(value) is TensorDataset:
            parts = value.tensors
        elif type(value) is ConcatDataset:
            parts = value.datasets
        elif type(value) is Subset:
            parts = value.dataset, value.indices
        elif isinstance(value, list | tuple | range | dict):
            parts = _some(list(value.values()) if isinstance(value, dict) else value)
        elif not isinstance(value, str):
            self._objects.append(value)
        for part in parts if depth < _DEEPEST else ():
            yield from self._pieces(part, depth + 1)


def _length(value: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(value) if isinstance(value, Sized) and not isinstance(value, str) else None
    return None


def _some(items: Any) -> list[Any]:
    return [items[at] for at in range(0, len(items), -(-len(items) // _LOOKS) or 1)]


def setup_of(trainer: Trainer) -> dict[str, str]:
    """What must match for a checkpoint to fit this trainer at all. Users' own classes may be renamed freely."""
    setup = {
        name: f"{str(value.dtype).rpartition('.')[2]} {tuple(value.shape)}"
        for name, value in trainer.model.state_dict().items()
        if isinstance(value, Tensor)
    }
    setup |= {f"layer {name}": type(layer).__name__ for name, layer in _built_in(trainer.model.named_modules()).items()}
    for kind, holders in (("optimizer", trainer.optimizers), ("scheduler", trainer.schedulers)):
        setup |= {f"{kind} {number}": type(holder).__name__ for number, holder in enumerate(holders)}
    return setup


def settings_of(trainer: Trainer) -> dict[str, str]:
    """The choices of the script that shape a run, as a call of `fit` finds them."""
    found: dict[str, Any] = {name: getattr(trainer, name) for name in ("accumulate", "clip_grad_norm")}
    for number, optimizer in enumerate(trainer.optimizers):
        found[f"the size of each group of optimizer {number}"] = [
            len(each["params"]) for each in optimizer.param_groups
        ]
        for place, group in enumerate(optimizer.param_groups):
            found |= {f"{name} (optimizer {number}, group {place})": value for name, value in group.items()}
    for number, scheduler in enumerate(trainer.schedulers):
        found[f"whether scheduler {number} follows each step"] = trainer._schedules._by_step(scheduler)
        found |= _schedule_settings(scheduler.state_dict(), f"scheduler {number}")
    for name, callback in by_name(trainer.callbacks).items():
        found |= {f"{option} ({name})": getattr(callback, option) for option in getattr(callback, "_settings", ())}

    loss = getattr(trainer.loss_fn, "func", trainer.loss_fn)  # a partial's
    found["loss_fn"] = _name(loss, "microdl.nn.")
    found |= {f"loss_fn.{name}": value for name, value in getattr(trainer.loss_fn, "keywords", {}).items()}
    if isinstance(loss, Module):
        found |= dict(loss.named_buffers("loss_fn")) if type(loss).__module__.startswith("microdl.") else {}
    for name, layer in _built_in(layers_of(trainer).items()).items():
        found |= {f"{name}.{key}": value for key, value in options_of(layer).items() if not isinstance(value, Tensor)}
    found |= {f"{name}.training": layer.training for name, layer in trainer.model.named_modules(prefix="model")}
    found |= {f"{name}.requires_grad": each.requires_grad for name, each in trainer.model.named_parameters("model")}
    return {name: text for name, value in found.items() if (text := _text(value)) is not None}


def differences(there: Mapping[str, str], here: Mapping[str, str]) -> dict[str, str]:
    """A phrase for each setting that both have, with different values."""
    return {
        name: f"{name} is {there[name]} there, but {value} here"
        for name, value in here.items()
        if there.get(name, value) != value
    }


def layers_of(trainer: Trainer) -> dict[str, Module]:
    """The parts of the model and of the loss."""
    loss = trainer.loss_fn.named_modules(prefix="loss_fn") if isinstance(trainer.loss_fn, Module) else ()
    return dict(trainer.model.named_modules(prefix="model")) | dict(loss)


def options_of(layer: Module) -> dict[str, Any]:
    """A layer's public attributes, such as a dropout's `p`."""
    return {name: value for name, value in vars(layer).items() if not name.startswith("_") and name != "training"}


def _built_in(layers: Iterable[tuple[str, Module]]) -> dict[str, Module]:
    return {name: layer for name, layer in layers if type(layer).__module__.startswith("microdl.nn.")}


def _schedule_settings(state: Mapping[str, Any], owner: str) -> dict[str, Any]:
    # A one-cycle schedule is stretched to a larger `epochs`, so its length may change.
    found = {
        f"{name.lstrip('_')} ({owner})": value
        for name, value in state.items()
        if name == "_milestones" or not (name.startswith("_") or name == "total_steps")
    }
    for number, part in enumerate(state.get("_schedulers", ())):
        found |= _schedule_settings(part, f"{owner}.{number}")
    return found


def _name(value: Any, package: str) -> str:
    named = value if hasattr(value, "__name__") else type(value)
    return named.__name__ if (getattr(named, "__module__", None) or "").startswith(package) else "your own"


def _text(value: Any) -> str | None:
    """The value in a form that is the same in every process, or None if it has none."""
    if isinstance(value, Tensor):
        return None if value.requires_grad or value.is_cuda or value.numel() > 10**4 else _text(value.tolist())
    if isinstance(value, Mapping):
        return _text(sorted(value.items(), key=repr))
    if isinstance(value, list | tuple):
        items = [None if isinstance(item, Tensor) else _text(item) for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(value, int | float | np.number) and not isinstance(value, bool):
        return f"{float(value):.12g}"
    return str(value) if isinstance(value, bool | str | None) else None
