"""From integer labels to vectors."""

from __future__ import annotations

from microdl import _dtype
from microdl._engine import no_grad, relaid
from microdl._errors import DTypeError, ShapeError
from microdl._ops.compare import where
from microdl._ops.creation import arange
from microdl._ops.gather import put_at
from microdl._tensor import Tensor


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last axis of int64, with a 1 at each label. By default it is as long as the largest label needs."""
    if tensor.dtype is not _dtype.int64:
        raise DTypeError(f"one_hot needs labels of microdl.int64, got {tensor.dtype}")
    if num_classes < 0:
        if not tensor.numel():
            raise ShapeError("one_hot needs num_classes when there are no labels to tell it from")
        num_classes = max(int(tensor.max()) + 1, 1)
    labels = tensor.flatten()
    rows, places = labels.new_zeros(len(labels), num_classes), arange(len(labels), device=labels.device)
    try:
        put_at(rows, labels.new_ones(len(labels)), 0, False, places, labels, out=rows)
    except IndexError:
        found = f"from {int(tensor.min())} to {int(tensor.max())}"
        raise ShapeError(f"one_hot needs labels in [0, {num_classes}), got labels {found}") from None
    return relaid(rows.view(*tensor.shape, num_classes))


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """`padding_idx`, counted from the start."""
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ShapeError(f"embedding needs a padding_idx among its {rows} rows, got {padding_idx}")
    return None if padding_idx is None else padding_idx % rows


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient.

    With `max_norm`, longer rows are first scaled down in `weight` itself.
    """
    if sparse:
        raise NotImplementedError("embedding has no sparse gradients; use sparse=False")
    if weight.ndim != 2:
        raise ShapeError(f"embedding needs a 2-D weight, got shape {tuple(weight.shape)}")
    if input.dtype not in (_dtype.int64, _dtype.int32):
        raise DTypeError(f"embedding needs indices of microdl.int64 or int32, got {input.dtype}")
    index, padding = input.reshape(-1).long(), padding_row(padding_idx, len(weight))
    if max_norm is not None:
        with no_grad():
            rows = weight.index_select(0, index)
            norms = rows.norm(norm_type, 1, keepdim=True)
            weight.index_copy_(0, index, where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))
    rows = weight.index_select(0, index)
    if scale_grad_by_freq:
        rows = rows.detach() + (rows - rows.detach()) / index.bincount()[index].unsqueeze(1)
    if padding is not None:
        rows = where((index == padding).unsqueeze(1), rows.detach(), rows)
    return rows.view(*input.shape, weight.shape[1])
