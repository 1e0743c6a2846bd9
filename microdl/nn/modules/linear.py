"""Fully connected layers."""

from __future__ import annotations

import math
from typing import Any

from microdl._device import DeviceLike
from microdl._dtype import dtype as DType
from microdl._errors import ShapeError
from microdl._ops.creation import empty
from microdl._size import integers
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn import init
from microdl.nn.modules.module import Module
from microdl.nn.parameter import Parameter


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class _Weighted(Module):
    """A layer with a weight (outputs, inputs, ...) and perhaps a bias."""

    def _make_parameters(self, shape: tuple[int, ...], biases: int | None, **factory: Any) -> None:
        if min(integers(name := type(self).__name__, shape)) < 0:
            raise ShapeError(f"{name} needs sizes of at least 0, got a weight of shape {shape}")
        self.weight = Parameter(empty(shape, **factory))
        self.register_parameter("bias", None if biases is None else Parameter(empty(biases, **factory)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly from ±1 / sqrt(fan in)."""
        fan_in = math.prod(self.weight.shape[1:])
        bound = fan_in and 1 / math.sqrt(fan_in)
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)


class Linear(_Weighted):
    """input @ weight.T + bias, over the last axis."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._make_parameters((out_features, in_features), out_features if bias else None, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


NonDynamicallyQuantizableLinear = Linear  # what PyTorch, and so its pickles, call the last layer of attention
