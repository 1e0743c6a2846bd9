"""Checking derivatives against central differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from microdl._dtype import float64
from microdl._engine import is_tensor, reverse, switched, values_of
from microdl._ops.creation import as_tensor
from microdl._tensor import Tensor
from microdl.autograd._reverse import as_tuple
from microdl.autograd._transforms import filled, push_forward

Jacobian = np.ndarray  # (the elements of all outputs, the elements of all inputs)


class GradcheckError(RuntimeError):
    """A derivative disagrees with finite differences."""


def _joined(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(values_of(each).astype("float64").ravel() for each in tensors)])


def _elements(tensors: Sequence[Tensor]) -> Iterator[tuple[int, tuple[int, ...]]]:
    return ((place, index) for place, each in enumerate(tensors) for index in np.ndindex(*each.shape))


def _unit(like: Tensor, index: tuple[int, ...]) -> Tensor:
    unit = like.new_zeros(like.shape)
    unit[index] = 1
    return unit


class _Problem:
    """A function at a point, and its Jacobian found in three ways."""

    def __init__(self, func: Callable[..., Any], args: Sequence[Any]) -> None:
        self.func, self.args = func, args
        self.inputs = list({id(arg): arg for arg in args if is_tensor(arg) and arg.requires_grad}.values())
        if not self.inputs:
            raise ValueError("gradcheck needs at least one input that requires grad")
        if any(each.dtype is not float64 for each in self.inputs):
            warnings.warn("gradcheck is likely to fail on inputs that are not float64", stacklevel=3)
        returned = as_tuple(func(*args))
        floats = [place for place, each in enumerate(returned) if is_tensor(each) and each.is_floating_point()]
        # Outputs marked non-differentiable are left out; but if none has a gradient, all had better be constant.
        self.places = [place for place in floats if returned[place].requires_grad] or floats
        self.outputs = [returned[place] for place in self.places]
        self.shape = _joined(self.outputs).size, _joined(self.inputs).size

    def evaluate(self, *inputs: Tensor) -> list[Tensor]:
        replaced = dict(zip(map(id, self.inputs), inputs, strict=True))
        returned = as_tuple(self.func(*(replaced.get(id(arg), arg) for arg in self.args)))
        return [returned[place] for place in self.places]

    def numerical(self, eps: float) -> Jacobian:
        jacobian = np.zeros(self.shape)
        for column, (place, index) in enumerate(_elements(self.inputs)):
            data = self.inputs[place].data  # nudged in place, since the function may reach it through a module
            original = data[index].item()
            try:
                for sign in (1, -1):
                    data[index] = original + sign * eps
                    jacobian[:, column] += sign * _joined(self.evaluate(*self.inputs))
            finally:
                data[index] = original
        return jacobian / (2 * eps)

    def reverse(self) -> Jacobian:
        jacobian = np.zeros(self.shape)
        for row, (place, index) in enumerate(_elements(self.outputs)):
            if (output := self.outputs[place]).requires_grad:
                found = reverse.gradients([(output, _unit(output, index))], self.inputs, True, create_graph=False)
                jacobian[row] = _joined(filled(found, self.inputs))
        return jacobian

    def forward(self) -> Jacobian:
        jacobian = np.zeros(self.shape)
        for column, (place, index) in enumerate(_elements(self.inputs)):
            units = [_unit(each, index) if at == place else None for at, each in enumerate(self.inputs)]
            jacobian[:, column] = _joined(filled(push_forward(self.evaluate, self.inputs, units)[1], self.outputs))
        return jacobian

    def compare(self, names: tuple[str, str], found: Jacobian, expected: Jacobian, rtol: float, atol: float) -> None:
        wrong = np.argwhere(~np.isclose(found, expected, rtol, atol))
        if len(wrong):
            row, column = wrong[0]
            output, output_index = list(_elements(self.outputs))[row]
            input, input_index = list(_elements(self.inputs))[column]
            argument = next(place for place, arg in enumerate(self.args) if arg is self.inputs[input])
            raise GradcheckError(
                f"Jacobian mismatch for output {self.places[output]} with respect to input {argument}: "
                f"d output{list(output_index)} / d input{list(input_index)} is {found[row, column]:.8g} by {names[0]} "
                f"but {expected[row, column]:.8g} by {names[1]}; {len(wrong)} of {found.size} entries differ"
            )


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Whether the whole Jacobian of `func(*inputs)` matches central differences of step `eps`. Use float64.

    Two backward passes must also agree to `nondet_tol`. `fast_mode` runs the same full check. `check_undefined_grad`,
    `check_grad_dtypes` and `check_batched_grad` have nothing to add: the engine fills in and casts gradients, and
    runs a batch of them one by one.
    """
    if not (check_forward_ad or check_backward_ad):
        raise ValueError("gradcheck needs check_forward_ad or check_backward_ad")
    try:
        with switched(grad_enabled=True):
            problem = _Problem(func, as_tuple(inputs))
            numerical = problem.numerical(eps)
            if check_backward_ad:
                problem.compare(("backward", "differences"), found := problem.reverse(), numerical, rtol, atol)
                problem.compare(("one backward pass", "the next"), found, problem.reverse(), 0, nondet_tol)
            if check_forward_ad:
                problem.compare(("forward mode", "differences"), problem.forward(), numerical, rtol, atol)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """`gradcheck` of the gradient of `func`, with respect to both `inputs` and `grad_outputs` (random by default)."""
    inputs, random = as_tuple(inputs), np.random.default_rng(0)
    places = [place for place, each in enumerate(inputs) if is_tensor(each) and each.requires_grad]

    def differentiable_outputs(args: Sequence[Any]) -> list[Tensor]:
        with switched(grad_enabled=True):
            return [each for each in as_tuple(func(*args)) if is_tensor(each) and each.requires_grad]

    def random_like(output: Tensor) -> Tensor:
        values = as_tensor(random.uniform(-1, 1, (*output.shape, 2)), output.dtype, output.device)[..., 0]
        return (values if gen_non_contig_grad_outputs else values.clone()).detach().requires_grad_()

    def gradient(*args: Any) -> list[Tensor]:
        seeds = zip(differentiable_outputs(args[: len(inputs)]), args[len(inputs) :], strict=True)
        targets = [args[place] for place in places]
        found = reverse.gradients([reverse.seed_for(*seed) for seed in seeds], targets, True, create_graph=True)
        # Tied to an input, so that a gradient which has lost its history is still checked, and found wanting.
        return [each + 0 * target for each, target in zip(filled(found, targets), targets, strict=True)]

    seeds = map(random_like, differentiable_outputs(inputs)) if grad_outputs is None else as_tuple(grad_outputs)
    modes = {"check_forward_ad": check_fwd_over_rev, "check_backward_ad": check_rev_over_rev}
    return gradcheck(gradient, (*inputs, *seeds), **modes, **options)
