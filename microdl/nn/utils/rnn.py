"""Batches of sequences of different lengths: padded into one tensor, or packed for the recurrent layers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from microdl import _dtype
from microdl._errors import ShapeError
from microdl._ops.creation import arange, as_tensor
from microdl._ops.join import cat, stack
from microdl._tensor import Tensor

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence", "unpack_sequence",
    "unpad_sequence",
]  # fmt: skip


class PackedSequence(NamedTuple):
    """Sequences with no padding. `data` holds all their first steps, then all their second steps, and so on.

    The longest comes first, and `batch_sizes` counts those still running at each step. `sorted_indices` is the
    permutation that put them in that order, if one was needed, and `unsorted_indices` is its inverse.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """`Tensor.to` of the data. `batch_sizes` stays on the CPU."""
        data = self.data.to(*args, **kwargs)
        orders = (None if each is None else each.to(data.device) for each in self[2:])
        return PackedSequence(data, self.batch_sizes, *orders)

    def cpu(self) -> PackedSequence:
        """This batch on the CPU."""
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> PackedSequence:
        """This batch on the GPU."""
        return self.to("cuda" if device is None else device)


def restore_order(batch: Tensor, sequence: PackedSequence, dim: int) -> Tensor:
    """Undo, along `dim`, the sorting that packed `sequence`."""
    order = sequence.sorted_indices
    return batch if order is None else batch.index_select(dim, order.argsort().to(batch.device))


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack (T, N, ...), or (N, T, ...) if `batch_first`. With `enforce_sorted`, `lengths` must be falling already."""
    lengths = as_tensor(lengths, dtype=_dtype.int64, device="cpu")
    padded = input.transpose(0, 1) if batch_first else input
    steps, batch = padded.size(0), padded.size(1)
    if lengths.shape != (batch,) or not batch or lengths.min() < 1 or lengths.max() > steps:
        raise ShapeError(f"pack_padded_sequence needs {batch} lengths from 1 to {steps}, got {lengths.tolist()}")
    falling, order = lengths.sort(descending=True, stable=True)
    if enforce_sorted and not falling.equal(lengths):
        raise ShapeError(f"pack_padded_sequence needs falling lengths or enforce_sorted=False, got {lengths.tolist()}")
    times = arange(int(falling[0])).unsqueeze(1)
    running = times < falling  # (T, N)
    data = padded.flatten(0, 1).index_select(0, (times * batch + order)[running].to(input.device))
    orders = () if enforce_sorted else (order.to(input.device), order.argsort().to(input.device))
    return PackedSequence(data, running.sum(1), *orders)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: the padded batch, and the lengths."""
    data, sizes = sequence[:2]
    steps, batch = len(sizes) if total_length is None else total_length, int(sizes[0])
    if steps < len(sizes):
        raise ShapeError(f"pad_packed_sequence needs a total_length of at least {len(sizes)}, got {steps}")
    running = arange(batch) < sizes.unsqueeze(1)  # (T, N)
    places = running.flatten().nonzero().flatten().to(data.device)
    padded = data.new_full((steps * batch, *data.shape[1:]), padding_value).index_copy(0, places, data)
    padded = restore_order(padded.unflatten(0, (steps, batch)), sequence, 1)
    return padded.transpose(0, 1).contiguous() if batch_first else padded, restore_order(running.sum(0), sequence, 0)


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stack tensors (length, ...) into (T, N, ...), or (N, T, ...) if `batch_first`. T is the greatest length."""
    if padding_side not in ("left", "right"):
        raise ShapeError(f"pad_sequence needs a padding_side of 'left' or 'right', got {padding_side!r}")
    if not (sequences := list(sequences)):
        raise ShapeError("pad_sequence needs at least one sequence")
    first, steps, rows = sequences[0], max(map(len, sequences)), []
    for each in sequences:
        parts = [each.to(first), first.new_full((steps - len(each), *each.shape[1:]), padding_value)]
        rows.append(cat(parts if padding_side == "right" else parts[::-1]))
    return stack(rows, 0 if batch_first else 1)


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """The inverse of `pad_sequence`."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[: int(length)].clone() for row, length in zip(rows, lengths, strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of tensors (length, ...)."""
    return pack_padded_sequence(pad_sequence(sequences), [len(each) for each in sequences], False, enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
