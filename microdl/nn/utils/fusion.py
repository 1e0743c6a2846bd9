"""Folding a batch norm into the convolution before it, for inference."""

from __future__ import annotations

import copy

from microdl._engine import no_grad
from microdl.nn.modules.module import Module
from microdl.nn.parameter import Parameter
from microdl.nn.utils.parametrize import Layer

__all__ = ["fuse_conv_bn_eval"]


@no_grad()
def fuse_conv_bn_eval(conv: Layer, bn: Module, transpose: bool = False) -> Layer:
    """A new convolution that computes bn(conv(x)). Both must be in eval mode. `transpose` is for a ConvTranspose."""
    if conv.training or bn.training or bn.running_mean is None:
        raise ValueError("fuse_conv_bn_eval needs two layers in eval mode, and a norm that has running statistics")
    scale = (bn.running_var + bn.eps).rsqrt() * (1 if bn.weight is None else bn.weight)
    bias = ((0 if conv.bias is None else conv.bias) - bn.running_mean) * scale + (0 if bn.bias is None else bn.bias)
    # The weight is (outputs, inputs / groups, *kernel), or if transposed (inputs, outputs / groups, *kernel).
    scale = scale.view(conv.groups, -1).repeat_interleave(len(conv.weight) // conv.groups, 0) if transpose else scale
    weight = conv.weight * scale.view(*scale.shape, *[1] * (conv.weight.ndim - scale.ndim))
    fused = copy.deepcopy(conv)
    fused.weight, fused.bias = (Parameter(each.to(conv.weight), conv.weight.requires_grad) for each in (weight, bias))
    return fused
