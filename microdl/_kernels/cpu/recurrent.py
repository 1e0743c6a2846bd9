"""The sweep of _ops/recurrent.py. Only what one step needs of another is in a loop."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from microdl._kernels.cpu import pointwise
from microdl._kernels.cpu.matrices import matmul
from microdl._kernels.cpu.pool import empty
from microdl._kernels.cpu.walk import assign, clone

each = SimpleNamespace(**pointwise.KERNELS)


def lstm(scores: np.ndarray, hidden: np.ndarray, cell: np.ndarray, weight: np.ndarray) -> Any:
    """(T, N, 4 H), (N, H), (N, H) and (4 H, H) -> (T + 1, N, H) and the history (T, N, 6 H)."""
    if not all(x.dtype == np.float32 and x.flags.aligned and x.size for x in (scores, hidden, cell, weight)):
        return NotImplemented
    steps, size, across = len(scores), hidden.shape[1], clone(weight.T, "rows")
    history = empty((steps + 1, len(hidden), 6 * size), np.float32)
    hiddens, cells, admit, keep, candidate, reveal = np.split(history, 6, -1)
    hiddens[0], cells[0] = hidden, cell
    for step in range(steps):
        total = matmul(hiddens[step], across)
        each.sigmoid(each.add(total, scores[step], out=total), out=history[step, :, 2 * size :])
        candidate[step] = each.tanh(total[:, 2 * size : 3 * size])
        cell = each.addcmul(each.mul(keep[step], cells[step]), admit[step], candidate[step], 1)
        hiddens[step + 1], cells[step + 1] = each.mul(reveal[step], each.tanh(cell)), cell
    return np.concatenate([hiddens[1:], cells[-1:]]), history[:-1]


@np.errstate(all="ignore")
def lstm_backward(g: np.ndarray, *saved: Any, needs: tuple[int, ...], overwrite: bool) -> Any:
    """The gradients of the scores, the first h and c, and the weight."""
    *_, weight, _, history = saved
    hiddens, cells, admit, keep, candidate, reveal = np.split(history, 6, -1)
    steps, batch, size = hiddens.shape
    shown = each.tanh(each.addcmul(each.mul(keep, cells), admit, candidate, 1))

    def through(name: str, slope: np.ndarray, result: np.ndarray) -> np.ndarray:
        return pointwise.KERNELS[f"{name}_backward"](slope, None, result, needs=(0,), overwrite=False)[0]

    # First the slopes: of c by the first three scores, and of h by the last and by c.
    grad, by_cell = empty((steps, batch, 4, size), np.float32), through("tanh", reveal, shown)
    gates = ("sigmoid", candidate, admit), ("sigmoid", cells, keep), ("tanh", admit, candidate)
    for place, gate in enumerate((*gates, ("sigmoid", shown, reveal))):
        assign(grad[:, :, place], through(*gate))
    hidden_grad, cell_grad, g = np.zeros_like(g[-1]), g[-1].copy(), np.require(g, requirements="A")
    for step in reversed(range(steps)):
        hidden_grad = each.add(hidden_grad, g[step])
        cell_grad = each.addcmul(cell_grad, hidden_grad, by_cell[step], 1)
        grad[step, :, :3] *= cell_grad[:, None]
        grad[step, :, 3] *= hidden_grad
        hidden_grad, cell_grad = matmul(grad[step].reshape(batch, -1), weight), each.mul(cell_grad, keep[step])
    weight_grad = matmul(grad.reshape(-1, 4 * size).T, hiddens.reshape(-1, size)) if 3 in needs else None
    return grad.reshape(steps, batch, -1), hidden_grad, cell_grad, weight_grad


KERNELS = {kernel.__name__: kernel for kernel in (lstm, lstm_backward)}
