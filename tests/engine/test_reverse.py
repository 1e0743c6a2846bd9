import gc
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import microdl
from microdl._engine import OPS


def leaf(*values):
    return microdl.tensor(values, dtype=microdl.float32, requires_grad=True)


def test_gradients_add_up_over_paths_and_calls():
    x = leaf(1, 2)
    for _ in range(2):
        y = x * 3
        (y * y + y + x).sum().backward()
    assert x.grad.tolist() == [44, 80]


def test_each_grad_is_its_own_contiguous_memory():
    a, b = (microdl.ones(2, 3, requires_grad=True) for _ in range(2))
    seed = microdl.ones(3, 2)
    (a + b).t().backward(seed)
    a.grad.mul_(5)
    assert b.grad.eq(1).all() and seed.eq(1).all()
    assert a.grad.numpy().flags.c_contiguous


def test_a_gradient_seen_by_a_hook_is_never_overwritten():
    x, seen = leaf(-1, 2), []
    y = x.relu()
    y.register_hook(seen.append)
    (y * 3 + y * 4).sum().backward()
    assert seen[0].tolist() == [7, 7]
    assert x.grad.tolist() == [0, 7]


def test_hooks_replace_gradients_until_removed():
    x = leaf(1)
    with x.register_hook(lambda g: g * 10):
        (x * 2).backward()
    (x * 2).backward()
    assert x.grad.item() == 22
    x.register_hook(lambda g: g.repeat(2))
    with pytest.raises(RuntimeError, match="hook"):
        (x * 2).backward()


def test_retain_grad_follows_an_in_place_change():
    y = leaf(1, 2) * 2
    y.retain_grad()
    (y.mul_(3) * 5).sum().backward()
    assert y.grad.tolist() == [5, 5]


def test_backward_into_chosen_inputs():
    x, y = leaf(2), leaf(3)
    (x * y).backward(inputs=[x])
    assert (x.grad.item(), y.grad) == (3, None)


def test_third_derivative():
    x = leaf(2)
    y = x**4
    for expected in (32, 48, 48):
        x.grad = None
        y.backward(create_graph=True)
        y = x.grad
        assert y.item() == expected


def test_a_freed_graph_is_named():
    y = leaf(1).exp()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match=r"exp a second time.*retain_graph"):
        y.backward()


@pytest.mark.parametrize(
    "edit", [lambda w: w.add_(1), lambda w: w[0].zero_(), lambda w: w.detach().view(2, 1).mul_(2), lambda w: w.t_()]
)
def test_a_saved_value_that_changed_is_refused(edit):
    w = leaf(1, 2)
    loss = (w * w).sum()
    with microdl.no_grad():
        edit(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_data_of_another_shape_is_refused_by_a_graph_that_saved_the_old():
    w = leaf(1, 2)
    loss = (w * w).sum()
    w.data = microdl.ones(5)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


def test_bad_seeds():
    y = leaf(1, 2) * 2
    with pytest.raises(RuntimeError, match="scalar output"):
        y.backward()
    with pytest.raises(RuntimeError, match=r"shape \(2,\).*got \(3,\)"):
        y.backward(microdl.ones(3))
    with pytest.raises(RuntimeError, match="requires grad"):
        y.argmax().backward()


def test_long_graphs_need_no_recursion():
    x = y = leaf(0)
    for _ in range(200_000):
        y = y + 1
    y.backward()
    assert x.grad.item() == 1
    first = weakref.ref(x)
    del x, y
    assert first() is None


def test_memory_is_freed_as_backward_goes_and_without_the_cycle_collector():
    gc.disable()
    try:
        x = leaf(1, 2)
        unread, saved = x + 1, (x * 2).exp()
        arrays = [weakref.ref(each._array) for each in (unread, saved)]
        loss = (unread * 2 + saved).sum()
        del unread, saved
        assert [array() is None for array in arrays] == [True, False]
        loss.backward()
        assert arrays[1]() is None
        node, kept = weakref.ref(loss.grad_fn), loss.view(1).detach()
        del loss
        assert node() is None and kept.grad_fn is None
    finally:
        gc.enable()


def test_grad_mode_nests_decorates_and_stays_in_its_thread():
    x, seen = leaf(1), []

    @microdl.no_grad()
    def steps():
        yield (x * 2).requires_grad

    assert [(each, microdl.is_grad_enabled()) for each in steps()] == [(False, True)]
    assert not microdl.no_grad(lambda: x * 2)().requires_grad
    with microdl.inference_mode():
        with microdl.set_grad_enabled(True):
            assert (x * 2).requires_grad
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        assert seen == [True] and not (x * 2).requires_grad


def test_remembered_calls_are_bounded():
    for length in range(2000):
        microdl.zeros(length).neg()
    assert len(OPS["neg"]._calls) <= 512


def test_tape_lists_each_step_once_before_its_inputs():
    x = leaf(1)
    y = x.exp()
    steps = (y * y + x).tape()
    assert [step.name for step in steps] == ["AddBackward", "MulBackward", "ExpBackward", "leaf"]
    assert steps[1].inputs == (steps[2].id, steps[2].id) and steps[3].node is x


def test_debug_reports_in_backward_only():
    reports = []
    y = leaf(1, 2).debug(lambda g, has_nan, is_large: reports.append((has_nan, is_large)))
    assert not reports
    y.backward(microdl.tensor([np.nan, -1e7]))
    assert reports == [(True, False)]


@pytest.mark.parametrize("is_leaf", [True, False])
def test_backward_through_many_pieces_builds_the_whole_gradient_once(is_leaf):
    leaf = microdl.randn(2, 6, 3, 3, requires_grad=True)
    x = leaf if is_leaf else microdl.nn.functional.avg_pool2d(leaf, 1)
    loss = sum(weight * piece.sum() for weight, piece in enumerate(x.unbind(1))) + x[:, 1:3].sum()
    with mock.patch.object(OPS["embed"], "compute", wraps=OPS["embed"].compute) as embed:
        loss.backward()
    assert embed.call_count == 1
    assert leaf.grad.equal(microdl.tensor([0.0, 2, 3, 3, 4, 5]).view(6, 1, 1).expand_as(leaf))
