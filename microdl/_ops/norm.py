"""Batch, group, instance and layer normalisation: one formula over different axes.

Each op also returns the mean and the biased variance that it used, in float64.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine import Fused, derived, is_tensor, mutation, relaid, state, unrecorded, widened
from microdl._engine.call import Call
from microdl._engine.strides import same_format
from microdl._errors import ShapeError
from microdl._ops.gates import Gated
from microdl._size import Shape, integers

if TYPE_CHECKING:
    from microdl._tensor import Tensor

    Normalized = tuple[Tensor, Tensor, Tensor]  # the result, the mean and the variance

_AFFINE: dict[str, Any] = {"input": derived, "weight": derived, "bias": derived, "floating": True}
_STATISTICS = ("mean", "variance")


def _check_sizes(name: str, input: Shape, expected: Shape, **found: Shape | None) -> Shape:
    for role, shape in found.items():
        if shape is not None and shape != expected:
            raise ShapeError(f"{name} of input {input} needs its {role} to have shape {expected}, got {shape}")
    return input


def _check_channels(name: str, input: Shape, **found: Shape | None) -> Shape:
    if len(input) < 2:
        raise ShapeError(f"{name} needs an input (N, C, ...), got {input}")
    return _check_sizes(name, input, input[1:2], **found)


def _batch_shape(input: Shape, weight: Shape | None, bias: Shape | None, eps: float) -> Shape:
    _check_channels("batch_norm", input, weight=weight, bias=bias)
    if math.prod(input[2:], start=input[0]) == 1:
        raise ShapeError(
            f"Expected more than 1 value per channel when training, got input {input} for batch_norm. "
            "To predict, call model.eval(); to skip a last batch of one, use DataLoader(drop_last=True)"
        )
    return input


def _inference_shape(input: Shape, weight: Any, bias: Any, mean: Shape, variance: Shape, eps: float) -> Shape:
    return _check_channels("batch_norm", input, weight=weight, bias=bias, running_mean=mean, running_var=variance)


def _group_shape(input: Shape, weight: Shape | None, bias: Shape | None, groups: int, eps: float) -> Shape:
    _check_channels("group_norm", input, weight=weight, bias=bias)
    if groups < 1 or input[1] % groups:
        raise ShapeError(f"group_norm needs a number of groups that divides the channels, got {groups} for {input}")
    return input


def _layer_shape(input: Shape, weight: Shape | None, bias: Shape | None, shape: Shape, eps: float) -> Shape:
    if not shape or input[-len(shape) :] != shape:
        raise ShapeError(f"layer_norm needs an input whose last sizes are the normalized_shape {shape}, got {input}")
    return _check_sizes("layer_norm", input, shape, weight=weight, bias=bias)


def _standardized(input: Tensor, axes: Shape, eps: float) -> Normalized:
    # Far from zero, the mean's rounding error can outweigh the spread. Taking the mean twice removes it.
    rough = input.detach().mean(axes, True)
    shifted = input - rough
    error = shifted.mean(axes, True)
    deviation = shifted - error
    variance = deviation.square().mean(axes, True)
    mean = rough.double() + error.detach().double()
    return deviation * (variance + eps).rsqrt(), mean.flatten(), variance.detach().double().flatten()


def _by_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(len(vector), *[1] * (like.ndim - 2))


def _scaled(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    values = values if weight is None else values * _by_channel(weight, values)
    return values if bias is None else values + _by_channel(bias, values)


class _Norm(Gated):
    def vjp(self, call: Call, values: list[Any], gradient: Tensor, sources: Sequence[int]) -> Sequence[Tensor | None]:
        # The formula is run again, so a change that backward cannot see would have it differentiate another function.
        if self.extras and values[0]._storage.writes and state.observer is None and not values[0].is_meta:
            with unrecorded():
                pairs = zip(self.apply(tuple(values[: call.arity]))[1:], values[call.arity + 1 :], strict=True)
            if not all(now.allclose(then, 1e-4, 1e-6, equal_nan=True) for now, then in pairs):
                raise RuntimeError(
                    f"backward through {self.name} needs its input {call.shape}, which has been changed through "
                    ".data or NumPy since the forward pass; clone() it before changing it"
                )
        return super().vjp(call, values, gradient, sources)


def _norm(
    name: str, shape_rule: Callable[..., Shape], strides: Any = same_format, **rules: Any
) -> Callable[[Any], Fused]:
    return lambda definition: _Norm(name, definition, shape_rule, strides=strides, **_AFFINE, **rules)


@_norm("batch_norm", _batch_shape, extras=_STATISTICS)
def _batch_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Normalized:
    """Standardize each channel of input (N, C, ...). The statistics are (C,)."""
    values, mean, variance = _standardized(input, (0, *range(2, input.ndim)), eps)
    return _scaled(values, weight, bias), mean, variance


@_norm("batch_norm_inference", _inference_shape, mean=None, variance=None)
def _batch_norm_inference(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """Standardize each channel of input (N, C, ...) by given statistics."""
    deviation = input - _by_channel(mean.detach(), input)
    return _scaled(deviation * _by_channel((variance.detach() + eps).rsqrt(), input), weight, bias)


@_norm("group_norm", _group_shape, extras=_STATISTICS)
def _group_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> Normalized:
    """Standardize each group of channels in each sample of input (N, C, ...). The statistics are (N * groups,)."""
    grouped = input.unflatten(1, (groups, input.size(1) // groups))
    values, mean, variance = _standardized(grouped, tuple(range(2, grouped.ndim)), eps)
    return _scaled(values.reshape(input.shape), weight, bias), mean, variance


@_norm("layer_norm", _layer_shape, strides=None, extras=_STATISTICS)
def _layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape, eps: float) -> Normalized:
    """Standardize over the last axes, which have `shape`. The statistics are flattened over the other axes."""
    values, mean, variance = _standardized(input, tuple(range(-len(shape), 0)), eps)
    values = values if weight is None else values * weight
    return values if bias is None else values + bias, mean, variance


@mutation("track_statistics", writes=("running_mean", "running_var"))
def track_statistics(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, momentum: float, count: int
) -> None:
    """Move the running statistics toward those of `count` values, the variance made unbiased."""
    running_mean.copy_(running_mean.double() * (1 - momentum) + mean * momentum)
    running_var.copy_(running_var.double() * (1 - momentum) + variance * (momentum * count / (count - 1)))


def _apply(op: Fused, *args: Any) -> tuple[Tensor, ...]:
    if not is_tensor(args[0]):
        raise TypeError(f"{op.name} needs a Tensor, got {type(args[0]).__name__}")
    # Before the op's own check of types, as a 16-bit network often keeps its norms' parameters in float32.
    return widened(lambda *wide: op.apply(wide))(*args) if args[0]._array.itemsize == 2 else op.apply(args)


def _running(name: str, input: Tensor, mean: Tensor | None, variance: Tensor | None, required: bool) -> bool:
    """Check the running statistics, and tell whether there are any."""
    if mean is None and variance is None and not required:
        return False
    if not (is_tensor(input) and is_tensor(mean) and is_tensor(variance)):
        found = ", ".join(type(each).__name__ for each in (input, mean, variance))
        raise ShapeError(f"{name} needs Tensors for its input, running_mean and running_var, got {found}")
    _check_channels(name, input._array.shape, running_mean=mean._array.shape, running_var=variance._array.shape)
    return True


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each channel of input (N, C, ...), then scale by `weight` and shift by `bias`.

    Training uses the batch's statistics, and moves the running ones a fraction `momentum` of the way to them.
    Otherwise the running statistics are used.
    """
    if eps < 0:
        raise ShapeError(f"batch_norm needs an eps of at least 0, got {eps}")
    tracking = _running("batch_norm", input, running_mean, running_var, required=not training)
    if not training:
        return _apply(_batch_norm_inference, input, weight, bias, running_mean, running_var, eps)[0]
    result, mean, variance = _apply(_batch_norm, input, weight, bias, eps)
    if tracking and (size := input._array.size):
        track_statistics(running_mean, running_var, mean, variance, momentum, size // input._array.shape[1])
    return result


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each channel of each sample of input (N, C, *space), then scale and shift."""
    tracking = _running("instance_norm", input, running_mean, running_var, required=not use_input_stats)
    if not use_input_stats:
        return relaid(_apply(_batch_norm_inference, input, weight, bias, running_mean, running_var, eps)[0])
    shape = tuple(input.shape)
    if math.prod(shape[2:]) == 1:
        raise ShapeError(f"Expected more than 1 spatial element when training, got input {shape} for instance_norm")
    # Of a view, as in PyTorch, so that backward reads these values even if `input.data` is replaced.
    result, *statistics = _apply(_group_norm, input.view(shape), weight, bias, shape[1], eps)
    if tracking and input.numel():
        averages = [each.view(shape[:2]).mean(0) for each in statistics]
        track_statistics(running_mean, running_var, *averages, momentum, math.prod(shape[2:]))
    return relaid(result)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardize each group of channels in each sample of input (N, C, ...), then scale and shift each channel."""
    return _apply(_group_norm, input, weight, bias, operator.index(num_groups), eps)[0]


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize over the last axes, which have `normalized_shape`, then scale and shift each element."""
    return _apply(_layer_norm, input, weight, bias, integers("layer_norm", (normalized_shape,)), eps)[0]
