"""The record of a run."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from microdl.distributed._job import current_job

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(dict[str, list[float]]):
    """A dict from "epoch", "loss", "val_loss", "lr", "seconds" and each metric to its value in every epoch.

    A value that an epoch did not produce is NaN.
    """

    def _append(self, results: Mapping[str, float]) -> None:
        epochs = len(self.get("epoch", ()))
        for name in {**self, **results}:
            self.setdefault(name, [math.nan] * epochs).append(results.get(name, math.nan))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw one panel for each loss and metric, and save the figure to `path` if given. Needs matplotlib."""
        try:
            from matplotlib.figure import Figure
            from matplotlib.ticker import MaxNLocator
        except ImportError as error:
            raise ImportError("History.plot needs matplotlib: pip install matplotlib") from error
        names = list(
            dict.fromkeys(name.removeprefix("val_") for name in self if name not in ("epoch", "lr", "seconds"))
        )
        if not names:
            raise ValueError("the history is empty, so there is nothing to plot")

        columns = min(len(names), 3)
        rows = math.ceil(len(names) / columns)
        figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
        for number, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, number)
            for key, label, color in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
                if key in self:
                    axes.plot(self["epoch"], self[key], marker=".", label=label, color=color)
            axes.set_title(name, parse_math=False)
            axes.set_xlabel("epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            axes.legend()
        if path is not None and current_job().rank == 0:
            figure.savefig(path, dpi=120)
        return figure
