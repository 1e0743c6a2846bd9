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


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_it_finds_the_minimum(search):
    np.testing.assert_allclose(descend(microdl, 6, line_search_fn=search)[-1, :4], [0, 1, 1, 5], atol=1e-4)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("options", [{}, {"lr": 0.3, "max_iter": 4, "history_size": 2}, {"max_eval": 3}], ids=str)
def test_each_step_is_pytorchs(options, search):
    paths = [descend(each, 4, line_search_fn=search, **options) for each in (microdl, pytest.importorskip("torch"))]
    np.testing.assert_allclose(*paths, atol=1e-7)


@pytest.mark.parametrize("lr", [1e-3, 0.02, 7, 300])
def test_the_search_recovers_from_a_poor_rate_as_pytorchs_does(lr):
    frameworks = microdl, pytest.importorskip("torch")
    np.testing.assert_allclose(
        *(descend(each, 2, lr=lr, line_search_fn="strong_wolfe") for each in frameworks), atol=1e-7
    )


def test_float16_weights_are_moved_in_float32():
    weight = microdl.full((8,), 3.0, dtype=microdl.float16, requires_grad=True)
    optimizer = microdl.optim.LBFGS([weight], line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := 500 * weight.float().square().sum()).backward()  # the squared gradient is beyond float16
        return loss

    optimizer.step(closure)
    assert weight.abs().max() < 1e-3


def test_an_unknown_search_is_refused():
    with pytest.raises(ValueError, match="strong_wolfe"):
        descend(microdl, 1, line_search_fn="armijo")
