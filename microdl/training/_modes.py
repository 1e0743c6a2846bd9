"""Switching a model between training and evaluation through its own methods, with frozen layers kept frozen."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from microdl.nn.modules.module import Module

_by_model: weakref.WeakValueDictionary[int, Modes] = weakref.WeakValueDictionary()


def modes_of(model: Module) -> Modes:
    """The one `Modes` that all Trainers of this model share."""
    return _by_model.setdefault(id(model), Modes(model))


class Modes:
    """A model's modes. Whoever runs the model or switches it holds `lock`, so threads take turns."""

    def __init__(self, model: Module) -> None:
        self.model, self.lock = model, threading.RLock()
        self.frozen: list[Module] = []  # the layers that the user put in eval mode
        self._overridden: set[int] = set()  # those that the model's own `train` leaves in it
        self._layers: list[Module] = []
        self.note()

    def __reduce__(self) -> tuple[Any, ...]:
        return modes_of, (self.model,)

    def note(self) -> None:
        """Take the layers now in eval mode for frozen. A model that is in eval mode as a whole says nothing new."""
        with self.lock:
            if self.model.training:
                resting = (layer for layer in self.model.modules() if not layer.training)
                self.frozen = [layer for layer in resting if id(layer) not in self._overridden]

    def train(self) -> None:
        """Put all but the frozen layers in training mode."""
        with self.lock:
            self.model.train()
            self._layers, frozen = list(self.model.modules()), set(map(id, self.frozen))
            self._overridden = {id(layer) for layer in self._layers if not layer.training}
            _switch([(layer, layer.training and id(layer) not in frozen) for layer in self._layers])

    def rest_again(self) -> None:
        """Go back to eval mode after a callback. A frozen layer on which it called `train()` itself is thawed."""
        with self.lock:
            frozen = set(map(id, self.frozen))
            asked = (
                child for layer in self._layers if not layer.training for child in layer.children() if child.training
            )
            thawed = {id(part) for child in asked if id(child) in frozen for part in child.modules() if part.training}
            self.frozen = [layer for layer in self.frozen if id(layer) not in thawed]
            self.model.eval()

    @contextmanager
    def resting(self) -> Iterator[ExitStack]:
        """Be in eval mode between epochs, and go on training whatever the block switches. The stack unwinds first."""
        self.note()
        with ExitStack() as stack:
            stack.callback(self.train)
            with self.lock:
                self.model.eval()
            yield stack
            with self.lock:
                stack.close()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Have the model to oneself, in eval mode, and leave each layer in the mode that it had."""
        with self.lock:
            before = [(layer, layer.training) for layer in self.model.modules()]
            try:
                self.model.eval()
                yield
            finally:
                self.model.train(before[0][1])
                _switch(before)

    @contextmanager
    def only_freezing(self) -> Iterator[None]:
        """Let the block freeze layers, and undo any other switch, such as `model.eval()` and then `model.train()`."""
        with self.lock:
            before = [layer.training for layer in self._layers]
        yield
        with self.lock:
            switched = [layer for layer, was in zip(self._layers, before, strict=True) if layer.training != was]
            if switched:
                self.frozen += [layer for layer in switched if self.model.training and not layer.training]
                self.train()


def _switch(modes: Iterable[tuple[Module, bool]]) -> None:
    for layer, training in modes:  # parents come first, so a child has the last word
        if layer.training != training:
            layer.train(training)
