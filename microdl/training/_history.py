"""The record of a run."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from microdl.training._plots import plot_history
from microdl.training._tally import plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(dict[str, list[Any]]):
    """A dict from "epoch", "loss", "val_loss", "lr", "seconds" and each other result to its value in every epoch.

    A value is a number, a text or a list of numbers. One that an epoch did not produce is NaN.
    """

    def _record(self, number: int, results: Mapping[str, Any]) -> None:
        """Write, or write again, the row of this number, from 0, which is the last."""
        row = {name: value for name, result in results.items() if _fits(value := plain(result))}
        for name in {**self, **row}:
            column = self.setdefault(name, [])
            column[number:] = [*[math.nan] * (number - len(column)), row.get(name, math.nan)]

    def _rows(self) -> list[dict[str, Any]]:
        """Each epoch's values, with a name for each entry of a list: "f1_0", "f1_1" and so on."""
        return [flattened(dict(zip(self, values, strict=True))) for values in zip(*self.values(), strict=True)]

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw one panel for each loss and metric, and save the figure to `path` if given. Needs matplotlib."""
        return plot_history(self, path)


def flattened(results: Mapping[str, Any]) -> dict[str, Any]:
    """The results that a history holds, with each list spread over numbered names."""
    flat: dict[str, Any] = {}
    for name, result in results.items():
        if _fits(value := plain(result)):
            flat |= {f"{name}_{n}": item for n, item in enumerate(value)} if isinstance(value, list) else {name: value}
    return flat


def _fits(value: Any) -> bool:
    """Matrices and pictures are left out: every epoch's would swell each checkpoint."""
    if isinstance(value, list):
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float | str)
