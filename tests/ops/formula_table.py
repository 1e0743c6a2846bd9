"""Rows for the ops behind the rarer functions. `test_rarer_functions.py` has the functions' other forms."""

import itertools
from functools import partial

import numpy as np
import scipy.special

from microdl._ops.recurrent import lstm_sweep
from tests.ops.case import Case, function, positive

PLACES = np.array([[0, 0, 2], [1, 1, 1]])


def scattered_maximum(x, values):
    x = x.copy()
    np.maximum.at(x, (np.arange(2)[:, None], PLACES), values)
    return x


def every_path(scores):
    """-log of the probability that the steps (4, 3) read as the labels 1, 2."""
    chances = scipy.special.softmax(scores, 1)
    paths = itertools.product(range(3), repeat=4)
    right = [path for path in paths if [label for label, _ in itertools.groupby(path) if label] == [1, 2]]
    return -np.log(sum(chances[range(4), path].prod() for path in right))


def ctc(fw, scores):
    labels = fw.tensor([1, 2], device=scores.device)
    return fw.nn.functional.ctc_loss(scores.log_softmax(1), labels, [4], [2], reduction="sum")


def remembered(scores, hidden, cell, weight):
    hiddens = []
    for given in scores:
        admit, keep, candidate, reveal = np.split(given + hidden @ weight.T, 4, 1)
        cell = scipy.special.expit(keep) * cell + scipy.special.expit(admit) * np.tanh(candidate)
        hiddens.append(hidden := scipy.special.expit(reveal) * np.tanh(cell))
    return np.stack([*hiddens, cell])


def unsigned_svd(fw, x):
    """A function of all three factors that the vectors' arbitrary signs do not change."""
    u, s, vh = fw.linalg.svd(x, full_matrices=False)
    return (u * s**2) @ vh


def both_of_qr(fw, x):
    q, r = fw.linalg.qr(x)
    return q * r.sum()


FORMULA_CASES = [
    function("lgamma", scipy.special.gammaln, positive(2, 3)),
    function("hypot", np.hypot, positive(2, 3), (3,)),
    Case(
        "scatter_reduce",
        lambda fw, x, index, values: fw.scatter_reduce(x, 1, index, values, "amax"),
        lambda x, index, values: scattered_maximum(x, values),
        *[(2, 3), PLACES, (2, 3)],
    ),
    Case(
        "solve",
        lambda fw, a, b: fw.linalg.solve(a + 5 * fw.eye(3, dtype=a.dtype, device=a.device), b),
        lambda a, b: np.linalg.solve(a + 5 * np.eye(3), b),
        *[(2, 3, 3), (3, 2)],
    ),
    *(Case(f"svd {shape}", unsigned_svd, partial(unsigned_svd, np), shape) for shape in ((4, 2), (2, 3))),
    *(Case(f"qr {shape}", both_of_qr, partial(both_of_qr, np), shape) for shape in ((4, 2), (2, 3))),
    Case("ctc_loss", ctc, every_path, (4, 3), needs_values=True),
    Case(
        "lstm", lambda fw, *parts: lstm_sweep(*parts), remembered, (3, 2, 8), (2, 2), (2, 2), (8, 2), in_pytorch=False
    ),
]
