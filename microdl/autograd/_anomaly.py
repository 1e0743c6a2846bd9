"""Anomaly detection: stop backward at the first NaN, and show where the forward pass made that step."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from microdl._engine import Node, Observer, array_of, is_tensor
from microdl._engine.state import observers, set_observers
from microdl._tensor import Tensor

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_origins: weakref.WeakKeyDictionary[Node, traceback.StackSummary] = weakref.WeakKeyDictionary()


class _Detector(Observer):
    def __init__(self, check_nan: bool) -> None:
        self.check_nan = check_nan

    def op(self, op: Any, args: tuple[Any, ...], proceed: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        outputs = proceed()
        if outputs and outputs[0]._node is not None:
            note_origin(outputs[0]._node)
        return outputs

    def node(self, node: Node, proceed: Callable[[], Any]) -> Any:
        try:
            gradients = proceed()
            for place, each in enumerate(gradients if self.check_nan else ()):
                if is_tensor(each) and each._backend.xp.isnan(array_of(each)).any():
                    raise RuntimeError(f"Function '{node.name()}' returned nan values in its {place}th output")
        except Exception as error:
            if node in _origins:
                error.add_note(f"The forward pass made {node.name()} here:\n{''.join(_origins[node].format())}")
            raise
        return gradients


def note_origin(node: Node) -> None:
    """Remember which of the user's lines are making `node`, if anomalies are being looked for."""
    if is_anomaly_enabled():
        frames = (each for each in traceback.walk_stack(None) if not each[0].f_code.co_filename.startswith(_PACKAGE))
        _origins[node] = traceback.StackSummary.extract(frames, lookup_lines=False)
        _origins[node].reverse()


def is_anomaly_enabled() -> bool:
    """Whether this thread is looking for anomalies."""
    return any(isinstance(each, _Detector) for each in observers())


def _replace_detectors(detectors: list[Observer]) -> list[Observer]:
    former = observers()
    set_observers([*detectors, *(each for each in former if not isinstance(each, _Detector))])
    return [each for each in former if isinstance(each, _Detector)]


class set_detect_anomaly:
    """Switch `detect_anomaly` on or off at once; in a `with` statement, until the block ends."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._previous = _replace_detectors([_Detector(check_nan)] if mode else [])

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _replace_detectors(self._previous)


class detect_anomaly:
    """Inside this block, backward raises at the first NaN, and its errors show the forward pass's traceback."""

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan

    def __enter__(self) -> None:
        self._setting = set_detect_anomaly(True, self._check_nan)

    def __exit__(self, *exception: object) -> None:
        self._setting.__exit__()
