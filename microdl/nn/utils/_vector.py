"""All of a model's parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable

from microdl._ops.join import cat
from microdl._tensor import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The parameters, flattened and joined."""
    return cat([each.flatten() for each in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Make each parameter hold its part of `vec`."""
    parameters = list(parameters)
    for each, part in zip(parameters, vec.split([each.numel() for each in parameters]), strict=True):
        each.data = part.view_as(each)
