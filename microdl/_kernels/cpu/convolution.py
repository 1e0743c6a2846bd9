"""The three passes of convolution, on float32 and float64 arrays in PyTorch's logical order with any strides."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from microdl._kernels.cpu import forms, runtime, schedule
from microdl._kernels.cpu.choice import (
    LAUNCH,
    Choice,
    depthwise_choices,
    direct_choices,
    rounded_choices,
    unpadded_choices,
    winograd_choices,
)
from microdl._kernels.cpu.correlation import Correlation, correlate
from microdl._kernels.cpu.depthwise import Depthwise
from microdl._kernels.cpu.direct import Direct
from microdl._kernels.cpu.plan import Plan
from microdl._kernels.cpu.pool import empty
from microdl._kernels.cpu.product import vector_shape
from microdl._kernels.cpu.review import PixelReview, TapReview
from microdl._kernels.cpu.walk import as_operand, assign
from microdl._kernels.cpu.winograd import Winograd
from microdl._kernels.geometry import ConvGeometry

PASSES = ("forward", "input_grad", "weight_grad")
_TYPES = (np.dtype(np.float32), np.dtype(np.float64))
_MENDED_PIXELS = 1024  # at a time
_STANDARD_THREADS = 16  # with `same_bits`, work is cut up for this many, however many then run it

force_direct = False  # set through microdl.backends.cpu
same_bits = False  # on any number of threads; set through microdl.use_deterministic_algorithms


class Recipe(NamedTuple):
    """The plans that make one pass, to be run one after another."""

    name: str
    plans: tuple[Plan, ...] = ()
    covers_target: bool = False
    is_backward: bool = False


def conv(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, geometry: ConvGeometry) -> Any:
    """(batch, channels, *space) -> (batch, filters, *space), channels-last."""
    return _correlate("forward", x, weight, bias, geometry, geometry.input_shape, geometry.output_shape)


def conv_input_grad(grad: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, geometry: ConvGeometry) -> Any:
    """(batch, filters, *space) -> (batch, channels, *space), channels-last. The bias serves transposed convolution."""
    return _correlate("input_grad", grad, weight, bias, geometry, geometry.output_shape, geometry.input_shape)


def conv_weight_grad(x: np.ndarray, grad: np.ndarray, geometry: ConvGeometry) -> Any:
    """(batch, channels, *space) and (batch, filters, *space) -> (filters, channels / groups, *kernel)."""
    if x.dtype not in _TYPES:
        return NotImplemented
    x, grad = as_operand(x, geometry.input_shape, x.dtype, True), as_operand(grad, geometry.output_shape, x.dtype, True)
    weight = empty(geometry.weight_shape, x.dtype)
    for direct in (force_direct, True):  # if Winograd's result cannot be trusted, start again
        recipe = _find_recipe(geometry, x.itemsize, "weight_grad", direct)
        source, target = (grad, x) if recipe.is_backward else (x, grad)
        if not recipe.plans:
            weight.fill(0)
        if all(_sum_taps(plan, source, target, weight, i > 0) for i, plan in enumerate(recipe.plans)):
            break
    return weight


def conv_algorithm(geometry: ConvGeometry, dtype: Any, pass_name: str) -> str:
    """The name of the algorithm for one of `PASSES`. The 16-bit types are computed in float32."""
    if pass_name not in PASSES:
        raise ValueError(f"a convolution's pass is one of {', '.join(PASSES)}, got {pass_name!r}")
    return _find_recipe(geometry, max(np.dtype(dtype).itemsize, 4), pass_name, force_direct).name


def _correlate(
    pass_name: str,
    source: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    geometry: ConvGeometry,
    source_shape: tuple[int, ...],
    target_shape: tuple[int, ...],
) -> Any:
    dtype = source.dtype
    if dtype not in _TYPES:
        return NotImplemented
    source, weight = as_operand(source, source_shape, dtype, True), as_operand(weight, geometry.weight_shape, dtype)
    bias = None if bias is None else as_operand(bias, target_shape[1:2], dtype)
    target = empty(target_shape, dtype, True)
    for direct in (force_direct, True):
        recipe = _find_recipe(geometry, dtype.itemsize, pass_name, direct)
        if not recipe.covers_target:
            assign(np.moveaxis(target, 1, -1), np.zeros((), dtype) if bias is None else bias)
        if all(_write_pixels(plan, source, weight, bias, target) for plan in recipe.plans):
            break
    return target


def _sum_taps(plan: Plan, source: np.ndarray, target: np.ndarray, weight: np.ndarray, add: bool) -> bool:
    """Runs a plan for the weight's gradient, and tells whether the result can be trusted."""
    if not isinstance(plan, Winograd):
        return schedule.differentiate(plan, source, target, weight, add)
    review = TapReview(plan.stencil, source, target)
    return schedule.differentiate(plan, source, target, weight, add, review) and review.approves()


def _write_pixels(
    plan: Plan, source: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, target: np.ndarray
) -> bool:
    """The same for the target. Pixels that Winograd's rounding spoils are done again directly."""
    if not isinstance(plan, Winograd):
        return schedule.correlate(plan, source, weight, bias, target)
    review = PixelReview(plan.stencil, source, weight, bias, target)
    if not schedule.correlate(plan, source, weight, bias, target, review):
        return False
    spoilt = review.spoilt_pixels()
    for start in range(0, len(spoilt), _MENDED_PIXELS):
        pixels = spoilt[start : start + _MENDED_PIXELS]
        count = 1 << (len(pixels) - 1).bit_length()  # so that a few plans serve
        mender, size = _mender(plan.stencil.correlation, count, *_machine())
        windows, mended = empty((count, size), target.dtype), empty((count, target.shape[1]), target.dtype)
        review.gather(pixels, windows)
        schedule.correlate(mender, windows, weight, bias, mended)
        target.transpose(0, *range(2, target.ndim), 1).reshape(-1, target.shape[1])[pixels] = mended[: len(pixels)]
    return True


@lru_cache(maxsize=1024)
def _mender(phase: Correlation, count: int, *machine: object) -> tuple[Plan, int]:
    """A direct plan for `count` windows, and the elements in each."""
    windows = phase.windows(count)
    choice = min(direct_choices(windows, vector_shape(4)[0], False), key=lambda choice: choice.cost)
    size = phase.groups * phase.inputs * math.prod(axis.source_size for axis in windows.axes)
    return build(choice, 4, "forward").plans[0], size


def _find_recipe(geometry: ConvGeometry, item: int, pass_name: str, direct: bool) -> Recipe:
    return _best_recipe(geometry, item, pass_name, direct, forms.allowed(), *_machine())


def _machine() -> tuple[object, ...]:
    """What a plan depends on, apart from the shapes."""
    return same_bits, runtime.get_num_threads(), runtime.get_isa()


@lru_cache(maxsize=1024)  # a plan holds a few kilobytes of tables and no data
def _best_recipe(
    geometry: ConvGeometry, item: int, pass_name: str, direct: bool, allowed: tuple[forms.Form, ...], *machine: object
) -> Recipe:
    options = choices(geometry, item, pass_name, direct, allowed)
    return build(min(options, key=lambda choice: choice.cost), item, pass_name) if options else Recipe("direct")


def choices(
    geometry: ConvGeometry, item: int, pass_name: str, direct: bool = False, allowed: tuple[forms.Form, ...] = ()
) -> list[Choice]:
    """The ways to make a pass on elements of `item` bytes. There are none if no tap meets any data."""
    for_weight, lanes = pass_name == "weight_grad", vector_shape(item)[0]
    found: list[Choice] = []
    for backward in (False, True) if for_weight else (pass_name == "input_grad",):
        correlation = correlate(geometry, backward)
        if geometry.input_shape[0] and all(axis.phases for axis in correlation.axes):
            found += direct_choices(correlation, lanes, for_weight)
            found += unpadded_choices(correlation, lanes, for_weight)
            if item == 4:
                found += depthwise_choices(correlation, lanes)
            if item == 4 and not direct:
                found += winograd_choices(correlation, lanes, for_weight)
            for form in allowed if item == 4 and geometry.groups == 1 else ():
                found += rounded_choices(correlation, lanes, for_weight, form)
                found += () if direct else winograd_choices(correlation, lanes, for_weight, form)
    return found


def build(choice: Choice, item: int, pass_name: str) -> Recipe:
    """Makes the plans for a choice."""
    for_weight, threads = pass_name == "weight_grad", runtime.threads_for(choice.cost)
    if same_bits:
        threads = _STANDARD_THREADS if choice.cost > 10 * LAUNCH else 1
    plans: list[Plan]
    if choice.phases:
        plans = [Winograd(phase, tilings, threads, for_weight, choice.form) for phase, tilings in choice.phases]
    elif choice.name == "direct-depthwise":
        plans = [Depthwise(choice.correlation, threads, for_weight)]
    else:
        plans = [Direct(choice.correlation, item, threads, choice.name, for_weight, choice.form)]
    name = f"{choice.name} in bfloat16 x{choice.form.pieces}" if choice.form else choice.name
    return Recipe(name, tuple(plans), choice.correlation.covers_target, choice.correlation.is_backward)
