"""Figures of a run. They need no pyplot and no display, and show by themselves in a notebook."""

from __future__ import annotations

import functools
import io
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl.distributed._job import current_job
from microdl.training._progress import notebook

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Path = str | os.PathLike[str] | None
_MOST_NAMED, _MOST_NUMBERED = 40, 20  # classes, beyond which text no longer fits


def with_folder(path: str | os.PathLike[str]) -> Path:
    """The path, with its folder made."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def plot_history(history: Mapping[str, list[Any]], path: _Path) -> Figure:
    """One panel for each loss and metric."""
    drawn = [name for name, values in history.items() if not any(isinstance(value, str) for value in values)]
    names = list(dict.fromkeys(name.removeprefix("val_") for name in drawn if name not in ("epoch", "lr", "seconds")))
    if not names:
        raise ValueError("the history is empty, so there is nothing to plot")
    figure, panels = _panels(len(names), 4.5, 3.2)
    for axes, name in zip(panels, names, strict=True):
        keys = {"training": name, "validation": f"val_{name}"}
        curves = [(label, history[key]) for label, key in keys.items() if key in drawn]
        title, (label, last) = name, curves[-1]
        if classes := max(len(value) if isinstance(value, list) else 0 for value in last):
            rows = [[*(value if isinstance(value, list) else ()), *[math.nan] * classes] for value in last]
            title, curves = f"{name} ({label})", [(f"class {n}", [row[n] for row in rows]) for n in range(classes)]
        for label, values in curves:
            axes.plot(history["epoch"], values, marker=".", label=label, color="C1" if label == "validation" else None)
        axes.set_title(title, parse_math=False)
        axes.set_xlabel("epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        if len(curves) <= 10:
            axes.legend(**({"loc": "center left", "bbox_to_anchor": (1, 0.5), "fontsize": 8} if classes else {}))
    return _finished(figure, path)


def plot_confusion(counts: np.ndarray, names: Sequence[str] | None, path: _Path) -> Figure:
    """A matrix (classes, classes), or one of (2, 2) for each label. The shade is the cell's share of its row."""
    if names is not None and len(names) != len(counts):
        raise ValueError(f"ConfusionMatrix was given {len(names)} names, but the data has {len(counts)} classes")
    names = [str(name) for name in (range(len(counts)) if names is None else names)]
    matrices = list(zip(names, counts, strict=True)) if counts.ndim == 3 else [("", counts)]
    ticks = ["no", "yes"] if counts.ndim == 3 else names
    side = min(2.2 + 0.38 * len(ticks), 10)
    figure, panels = _panels(len(matrices), side, side)
    for axes, (title, matrix) in zip(panels, matrices, strict=True):
        shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="predicted", ylabel="true")
        axes.set_title(title, parse_math=False)
        if len(ticks) <= _MOST_NAMED:
            slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, ticks)) > 3 else {}
            axes.set_xticks(range(len(ticks)), ticks, parse_math=False, **slant)
            axes.set_yticks(range(len(ticks)), ticks, parse_math=False)
        for (row, column), count in np.ndenumerate(matrix) if len(ticks) <= _MOST_NUMBERED else ():
            color = "white" if shares[row, column] > 0.5 else "black" if count else "silver"
            text = f"{count:.2g}" if count > 99999 else count
            axes.text(column, row, text, ha="center", va="center", color=color, size=8)
    return _finished(figure, path)


def plot_rates(rates: Sequence[float], losses: Sequence[float], suggestion: float, path: _Path) -> Figure:
    """The loss against the learning rate."""
    figure, (axes,) = _panels(1, 6, 3.8)
    axes.plot(rates, losses)
    axes.axvline(suggestion, color="C1", linestyle="--", label=f"suggestion: {suggestion:.2g}")
    axes.set(xscale="log", xlabel="learning rate", ylabel="loss, smoothed")
    fall = losses[0] - min(losses)
    if fall > 0:  # the last, diverged loss would flatten the rest
        axes.set_ylim(min(losses) - 0.1 * fall, min(max(losses), losses[0] + fall) + 0.1 * fall)
    axes.grid(alpha=0.3)
    axes.legend()
    return _finished(figure, path)


def _panels(count: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    columns = min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _finished(figure: Any, path: _Path) -> Figure:
    if path is not None and current_job().rank == 0:
        figure.savefig(with_folder(path), dpi=120)
    if notebook() is not None:
        figure._ipython_display_ = functools.partial(_show, figure)
        _show(figure)
    return figure


def _show(figure: Any) -> None:
    """Show the figure in the notebook, but not again as the value of the same cell."""
    from IPython.display import Image, display

    if getattr(figure, "_shown_in", None) != (cell := notebook().execution_count):
        figure._shown_in, picture = cell, io.BytesIO()
        figure.savefig(picture, format="png", dpi=100)
        display(Image(picture.getvalue()))
