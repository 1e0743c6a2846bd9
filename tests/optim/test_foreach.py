import pytest

import microdl
from microdl._ops.foreach import FOREACH
from tests.parity import agree

BINARY = ("add", "sub", "mul", "div", "pow", "clamp_min", "clamp_max", "maximum", "minimum")


def calls(stem, run, tensors):
    """The arguments after the first list, in each of the forms that PyTorch takes."""
    if stem in BINARY:
        scaled = [((tensors(),), {"alpha": 0.5}), ((run.fw.tensor(2.0),), {"alpha": 3})][
            : {"add": 2, "sub": 1}.get(stem, 0)
        ]
        return [((other,), {}) for other in (0.5, [0.3, 2], tensors())] + scaled
    if stem in ("addcmul", "addcdiv"):
        values = [(), (0.5,), ([2, 3.0],), (run.fw.tensor([2, 3.0]),)]
        return [((tensors(), tensors(), *value), {}) for value in values] + [((tensors(), tensors()), {"value": -2})]
    special = {
        "lerp": [((tensors(), weight), {}) for weight in (0.25, [0.5, 0.1], tensors())],
        "copy": [((tensors(),), {"non_blocking": True})],
        "norm": [((), {}), ((1,), {}), ((), {"ord": 3, "dtype": run.fw.float64})],
    }
    return special.get(stem, [((), {})])


@pytest.mark.parametrize("name", FOREACH)
def test_each_function_agrees_with_pytorch(name):
    def program(run):
        def tensors():
            return [run.fw.tensor(run.rng.uniform(0.1, 0.9, shape)) for shape in ((2, 3), ())]

        function = FOREACH[name] if run.fw is microdl else getattr(run.fw, name)
        forms = calls(name.removeprefix("_foreach_").rstrip("_"), run, tensors)
        results = [(function(first := tensors(), *args, **kwargs), first) for args, kwargs in forms]
        return results, function(2.0, tensors()) if name == "_foreach_pow" else None

    agree(program)


def test_lists_are_grouped_as_pytorch_groups_them():
    def program(run):
        tensors = [run.fw.zeros(size, dtype=run.fw.float32 if size == 2 else run.fw.float64) for size in (1, 2, 3)]
        groups = run.fw.optim.Optimizer._group_tensors_by_device_and_dtype([tensors, tensors, []], with_indices=True)
        return sorted(groups.values(), key=lambda group: group[1])

    agree(program)


def test_lists_of_different_lengths_change_nothing():
    tensors = [microdl.zeros(1), microdl.zeros(1)]
    with pytest.raises(RuntimeError, match=r"_foreach_add_ needs lists of one length.*\[1, 2\]"):
        FOREACH["_foreach_add_"](tensors, [1.0])
    assert not any(tensors)
