import numpy as np
import pytest

import microdl


def descend(framework, steps, **options):
    """Rosenbrock's valley: the points after each step, and the count of evaluations."""
    x, y, unused = (framework.tensor(each, dtype=framework.float64, requires_grad=True) for each in (-1.2, [1], [5]))
    optimizer, path, calls = framework.optim.LBFGS([x, y, unused], **options), [], []

    def closure():
        optimizer.zero_grad()
        calls.append(loss := ((1 - x) ** 2 + 10 * (y - x * x) ** 2).sum())
        loss.backward()
        return loss

    for _ in range(steps):
        path.append([optimizer.step(closure).item(), x.item(), y.item(), unused.item(), len(calls)])
        optimizer.load_state_dict(optimizer.state_dict())
    return np.array(path)


def test_it_finds_the_minimum():
    np.testing.assert_allclose(descend(microdl, 6)[-1, :4], [0, 1, 1, 5], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"lr": 0.3, "max_iter": 4, "history_size": 2}, {"max_eval": 3}], ids=str)
def test_each_step_is_pytorchs(options):
    torch = pytest.importorskip("torch")
    np.testing.assert_allclose(descend(microdl, 4, **options), descend(torch, 4, **options), atol=1e-7)


def test_a_line_search_is_refused():
    with pytest.raises(NotImplementedError, match="strong_wolfe"):
        descend(microdl, 1, line_search_fn="strong_wolfe")
