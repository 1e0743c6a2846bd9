"""Dropout layers. They act only in training."""

from __future__ import annotations

from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn.functional._dropout import check_probability
from microdl.nn.modules.utils import _Layer


class _DropoutNd(_Layer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(p)
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Tensor:
        return self._function(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


class Dropout(_DropoutNd, function=F.dropout):
    """Zero each element with probability `p`, and scale the rest by 1 / (1 - p)."""


class Dropout1d(_DropoutNd, function=F.dropout1d):
    """Dropout of whole channels of ([N,] C, L)."""


class Dropout2d(_DropoutNd, function=F.dropout2d):
    """Dropout of whole channels of (N, C, H, W)."""


class Dropout3d(_DropoutNd, function=F.dropout3d):
    """Dropout of whole channels of ([N,] C, D, H, W)."""


class AlphaDropout(_DropoutNd, function=F.alpha_dropout):
    """The dropout for SELU networks: it keeps a mean of 0 and a variance of 1."""


class FeatureAlphaDropout(_DropoutNd, function=F.feature_alpha_dropout):
    """AlphaDropout of whole channels of (N, C, ...)."""
