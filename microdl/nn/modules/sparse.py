"""The embedding layer."""

from __future__ import annotations

from typing import Self

from microdl._device import DeviceLike
from microdl._dtype import dtype as DType
from microdl._errors import ShapeError
from microdl._ops.creation import empty
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn import init
from microdl.nn.functional._lookup import padding_row
from microdl.nn.modules.utils import _Layer
from microdl.nn.parameter import Parameter


class Embedding(_Layer, function=F.embedding):
    """A table with a learned vector for each index. The vector at `padding_idx` starts as zeros and is not learned."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = shape = num_embeddings, embedding_dim
        if _weight is not None and _weight.shape != shape:
            raise ShapeError(f"Embedding needs a weight of shape {shape}, got {tuple(_weight.shape)}")
        self._keep(
            weight=Parameter(empty(shape, device=device, dtype=dtype) if _weight is None else _weight, not _freeze),
            padding_idx=padding_row(padding_idx, num_embeddings),
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
        )
        if _weight is None:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the vectors from the standard normal distribution."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """An Embedding over the rows of a matrix."""
        rows, width = embeddings.size(0), embeddings.size(-1)
        return cls(rows, width, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, embeddings, freeze)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
