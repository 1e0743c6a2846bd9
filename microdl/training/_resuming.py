"""Deciding where a call of `fit` starts: afresh, where the live objects stand, or from a checkpoint."""

from __future__ import annotations

import os
import sys
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from microdl._ops.random import manual_seed
from microdl.distributed._job import current_job
from microdl.serialization._files import FileFormatError
from microdl.training._callbacks import EMA, BestModel, by_name
from microdl.training._checkpoint import LEFT_ALONE, Checkpoint
from microdl.training._feed import Feed
from microdl.training._guard import NonFiniteError
from microdl.training._identity import BATCH_SIZE, DataMark, differences, fingerprint, settings_of, setup_of
from microdl.training._state import Position, State, attributes_of, load_progress, load_the_rest
from microdl.utils.data._seeding import derive_seed

if TYPE_CHECKING:
    from microdl.training._trainer import Trainer

_KEEPERS: dict[str, tuple[Any, str]] = {"best": (BestModel, "weights"), "average": (EMA, "average")}


def begin(trainer: Trainer, feed: Feed, data: DataMark, epochs: int, stack: ExitStack) -> State | None:
    """Take up the position to train from. If it is a checkpoint's, return the state whose rest is still to load.

    A call that is refused leaves the position as it was, so the next one does not take the checkpoint for its own.
    """
    job, checkpoint = current_job(), trainer._checkpoint
    layout, is_new = (job.size, feed.batches), trainer._position.fit < trainer._fits
    saved, settings = None, settings_of(trainer) | data.settings
    if checkpoint is not None:
        saved = _read(trainer, checkpoint, is_new)
    if not is_new:
        _check_continuing(trainer, epochs)
        position = trainer._position
    elif checkpoint is not None and saved is not None:
        position = _checked_position(trainer, checkpoint, saved, settings, epochs)
    else:
        seed = job.share(feed.loader._draw_seed(), "starting fit")
        position = Position(trainer._fits, trainer.epoch, seed, trainer.epoch, step=trainer.step, layout=layout)
    if checkpoint is not None and (saved is None or position.has_work(epochs)):
        stack.enter_context(checkpoint.claimed())

    if is_new:
        trainer._attributes_at_start = attributes_of(trainer)
    stack.enter_context(trainer._events.attended(trainer, data))
    if saved is not None:
        feed.loader._draw_seed()  # a generator of the loader's own moves on as it did in the first run
        load_progress(trainer, saved)
        place = f"epoch {position.epoch + 1}, after step {position.step}"
        place = place if position.has_work(epochs) else f"training has finished, after epoch {position.epoch}"
        trainer.print(f"resuming from {trainer.checkpoint_dir}: {place}")
    elif is_new:
        trainer._copy_model()
        if job.rank > 0:  # or every rank would draw the same dropout masks and noise
            manual_seed(derive_seed(position.seed, job.rank))
    trainer._position = position

    if position.has_work(epochs):
        resized = position.settings.get(BATCH_SIZE, settings[BATCH_SIZE]) != settings[BATCH_SIZE]
        if position.batch and (resized or position.layout != layout):
            message = "the data or the number of ranks has changed, so the unfinished epoch starts over"
            warnings.warn(message, stacklevel=3)
            position.batch, trainer._epoch_tally = 0, None
        elif resized and saved is not None:
            warnings.warn(f"the batch size was {position.settings[BATCH_SIZE]}, and is now changed", stacklevel=3)
    # What is edited after Ctrl-C is part of the run, not of the script that a rerun is compared with.
    position.settings = (position.settings if position.reached and position.settings else settings) | data.settings
    position.layout, position.epochs = layout, epochs
    return saved if saved is not None and saved["position"]["fit"] == position.fit else None


def _read(trainer: Trainer, checkpoint: Checkpoint, is_new: bool) -> State | None:
    """The state of this call of `fit`. A file that is not this Trainer's own must be one that it can resume."""
    if checkpoint.is_known():
        return checkpoint.read(trainer._fits) if is_new else None
    saved = checkpoint.read(trainer._fits)
    if checkpoint.latest >= 0 and (saved is None or not is_new):
        checkpoint.forget()
        raise FileFormatError(f"{checkpoint.path} is the checkpoint of another run. {LEFT_ALONE}")
    return saved


def _check_continuing(trainer: Trainer, epochs: int) -> None:
    position = trainer._position
    if epochs < position.reached:
        done = position.epoch - position.first_epoch
        raise ValueError(
            f"this call completes an interrupted fit, which has done {done} epochs, and epochs={epochs} counts from "
            f"the start of that. For {epochs} more, pass epochs={done + epochs}"
        )
    if trainer._checkpoint is None:
        return
    try:
        trainer._check_weights()
    except NonFiniteError:  # the live weights are lost, but the options that were set since are what the user wants
        if (saved := trainer._checkpoint.read(position.fit)) is None:
            raise
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        clip_grad_norm = trainer.clip_grad_norm
        _take_up(trainer, saved)
        for group, live in zip((g for each in trainer.optimizers for g in each.param_groups), groups, strict=False):
            group |= live | {"params": group["params"]}
        trainer.clip_grad_norm = clip_grad_norm
        trainer.print(f"the weights are not finite, so training goes back to the checkpoint of step {trainer.step}")


def _checked_position(
    trainer: Trainer, checkpoint: Checkpoint, saved: State, settings: dict[str, str], epochs: int
) -> Position:
    """The saved position, if the script is the one that saved it."""
    _check_setup(checkpoint, saved, setup_of(trainer))
    position = Position(**saved["position"])
    if position.fit > trainer._fits:
        warnings.warn(
            f"{checkpoint.directory} does not hold the result of this call of fit, only that of a later one, so the "
            "code that follows sees later weights than it did in the first run",
            stacklevel=4,
        )
        trainer._replays_exactly = False
        return replace(position, fit=trainer._fits, batch=0, begun=False, stopped=True, settings={})

    found = differences(position.settings, settings) if trainer._replays_exactly else {}
    if position.layout[0] != current_job().size:  # each rank may load its own share
        found = {name: text for name, text in found.items() if not name.endswith(" data") and name != BATCH_SIZE}
    if position.has_work(epochs):  # a run may move to a machine with less memory
        found.pop(BATCH_SIZE, None)
    later_calls = position.fit < checkpoint.latest
    if (epochs < position.reached and (epochs or later_calls)) or (later_calls and position.has_work(epochs)):
        found["epochs"] = f"epochs is {position.epochs or position.reached} there, but {epochs} here"
    listed = current_job().share(list(found.values()), "comparing the settings")
    if listed:
        more = f", and {len(listed) - 3} more" if len(listed) > 3 else ""
        raise FileFormatError(
            f"{checkpoint.path} is from a run with other settings: {'; '.join(listed[:3])}{more}.\n"
            "To start afresh with the new settings, delete that file or choose another checkpoint_dir.\n"
            "To resume the saved run, put the old settings back; or call trainer.restore(), change what you like, "
            "and then call fit."
        )
    return position


def _check_setup(checkpoint: Checkpoint, saved: State, setup: dict[str, str], model_only: bool = False) -> None:
    for name in {**setup, **saved["setup"]}:
        there, here = saved["setup"].get(name, "absent"), setup.get(name, "absent")
        if there != here and not (model_only and name.startswith(("optimizer ", "scheduler "))):
            raise FileFormatError(
                f"{checkpoint.path} is the checkpoint of a different model or optimizer: {name} is {there} there, "
                f"but {here} here. To resume it, put that back. To start afresh, delete the file or choose another "
                "checkpoint_dir"
            )


def _take_up(trainer: Trainer, saved: State) -> None:
    trainer._schedules.note_lengths()
    load_progress(trainer, saved)
    load_the_rest(trainer, saved)


def restore(trainer: Trainer, which: str) -> None:
    """`Trainer.restore`."""
    if which not in ("last", *_KEEPERS):
        raise ValueError(f"restore takes 'last', 'best' or 'average', got {which!r}")
    checkpoint, untrained = trainer._checkpoint, trainer._position.fit < 0
    saved = None
    if checkpoint is not None and (untrained or which == "last"):
        saved = checkpoint.read(None if untrained else trainer._position.fit)
    if saved is not None and checkpoint is not None:
        _check_setup(checkpoint, saved, setup_of(trainer), model_only=which != "last" or not trainer.optimizers)
    if (weights := _weights(trainer, saved, which)) is None:
        keeper = "a checkpoint_dir" if which == "last" else f"the callback {_KEEPERS[which][0].__name__}"
        place = "" if checkpoint is None else f" or in {checkpoint.directory}"
        raise RuntimeError(f"there are no {which} weights in this Trainer{place}: they come from a fit with {keeper}")

    if saved is not None and saved["setup"] == setup_of(trainer):
        if untrained:
            trainer._attributes_at_start = attributes_of(trainer)
        _take_up(trainer, saved)
        position = trainer._position
        if untrained:
            trainer._fits = position.fit + (not position.has_work(position.epochs or sys.maxsize))
    if which == "average":
        EMA._overwrite(trainer.model, weights)
    else:
        trainer.model.load_state_dict(weights)
    trainer._events.mark_weights(trainer)
    trainer._fresh_weights = None


def _weights(trainer: Trainer, saved: State | None, which: str) -> dict[str, Any] | None:
    if which == "last":
        return saved and saved["model"]
    kind, attribute = _KEEPERS[which]
    names = [name for name, callback in by_name(trainer.callbacks).items() if isinstance(callback, kind)]
    if saved is None:
        return next((getattr(by_name(trainer.callbacks)[name], attribute) or None for name in names), None)
    states = (saved["callbacks"].get(name, {}) for name in (*names, f"{kind.__name__} 0"))
    return next((state[attribute] for state in states if state.get(attribute)), None)


def mark_fresh(trainer: Trainer) -> int | None:
    """A fingerprint of the weights as the script built them, or 0 if no checkpoint holds better ones yet."""
    checkpoint = trainer._checkpoint
    return fingerprint(trainer.model.parameters()) if checkpoint and os.path.exists(checkpoint.path) else 0


def check_unread(trainer: Trainer, method: str) -> None:
    """Refuse to run a model that is as the script built it, while its trained weights lie in the checkpoint."""
    checkpoint = trainer._checkpoint
    if checkpoint is None or trainer._position.fit >= 0 or trainer._fresh_weights is None:
        return
    parameters = dict(trainer.model.named_parameters())
    live = fingerprint(parameters.values())
    untouched = current_job().share(trainer._fresh_weights in (0, live), "comparing the weights")
    saved = Checkpoint(checkpoint.directory).read() if untouched else None
    if saved is not None:
        kept = filter(None, (_weights(trainer, saved, which) for which in ("last", *_KEEPERS)))
        trained = (
            fingerprint(each[name].to(p.dtype) for name, p in parameters.items() if name in each) for each in kept
        )
        if live not in trained:
            message = (
                f"{method} would run the model as the script built it, but trained weights lie in {checkpoint.path}. "
                "Call trainer.restore() or trainer.fit first"
            )
            # A script that takes a baseline before it trains must be able to resume. Version 1 does not say if it did.
            if not saved.get("evaluated_first", True):
                raise RuntimeError(message)
            warnings.warn(f"{message}, unless this is the baseline that the saved run took too", stacklevel=4)
    trainer._evaluated_first, trainer._fresh_weights = True, None
