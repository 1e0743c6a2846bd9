"""Einstein summation, as a chain of batched matrix products from left to right."""

from __future__ import annotations

import collections
import math
import re
from typing import TYPE_CHECKING, Any

from microdl._errors import ShapeError

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["einsum"]

Labels = list[str | int]  # letters; the axes under an ellipsis are numbered -1, -2, ... from the right
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def einsum(equation: str, *operands: Any) -> Tensor:
    """Multiply the operands and sum over the letters missing from the result, as in "bij,bjk->bik"."""
    tensors = list(operands[0] if len(operands) == 1 and isinstance(operands[0], (list, tuple)) else operands)
    problem = ShapeError(f"einsum {equation!r} does not fit operands of shapes {[tuple(x.shape) for x in tensors]}")
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    *terms, output_term = matches = [_TERM.fullmatch(term) for term in (*inputs.split(","), output)]
    if len(terms) != len(tensors) or not all(matches):
        raise problem

    labels = [_labels(term, tensor.ndim) for term, tensor in zip(terms, tensors, strict=True)]
    counts = collections.Counter(label for each in labels for label in each)
    spare = sum(isinstance(label, int) for label in counts)
    if arrow:
        wanted = _labels(output_term, len(output.replace(".", "")) + spare)
    else:
        wanted = [*range(-spare, 0), *sorted(each for each in counts if isinstance(each, str) and counts[each] == 1)]
    if [len(each) for each in labels] != [each.ndim for each in tensors] or len(set(wanted) & set(counts)) < len(
        wanted
    ):
        raise problem
    sizes: dict[str | int, int] = {}
    for tensor, names in zip(tensors, labels, strict=True):
        for name, size in zip(names, tensor.shape, strict=True):
            if size != 1 and sizes.setdefault(name, size) != size:
                raise problem

    parts = [_on_diagonals(tensor, names, sizes) for tensor, names in zip(tensors, labels, strict=True)]
    result, names = parts.pop(0)
    while parts:
        other, other_names = parts.pop(0)
        later = {*wanted, *(label for _, each in parts for label in each)}
        result, names = _contract(result, names, other, other_names, later)
    return _arranged(result, names, wanted)


def _labels(term: Any, rank: int) -> Labels:
    before, ellipsis, after = term.groups()
    return [*before, *(range(len(before) + len(after) - rank, 0) if ellipsis else ()), *after]


def _on_diagonals(tensor: Tensor, names: Labels, sizes: dict[str | int, int]) -> tuple[Tensor, Labels]:
    """The operand at full size, with each repeated label reduced to its diagonal."""
    tensor = tensor.expand([sizes.get(name, 1) for name in names])
    while repeated := next((name for name in names if names.count(name) > 1), None):
        first, second = [axis for axis, name in enumerate(names) if name == repeated][:2]
        tensor = tensor.diagonal(0, first, second)
        names = [*(name for axis, name in enumerate(names) if axis not in (first, second)), repeated]
    return tensor, names


def _arranged(tensor: Tensor, names: Labels, order: Labels) -> Tensor:
    """The axes in `order`, with all the others summed away."""
    if unwanted := [axis for axis, name in enumerate(names) if name not in order]:
        tensor, names = tensor.sum(unwanted), [name for name in names if name in order]
    return tensor.permute([names.index(name) for name in order])


def _contract(
    left: Tensor, left_names: Labels, right: Tensor, right_names: Labels, later: set[str | int]
) -> tuple[Tensor, Labels]:
    """The product of two operands, keeping only the labels needed `later`."""
    sizes = dict(zip([*left_names, *right_names], [*left.shape, *right.shape], strict=True))
    batch = [name for name in left_names if name in right_names and name in later]
    inner = [name for name in left_names if name in right_names and name not in later]
    rows = [name for name in left_names if name not in right_names and name in later]
    columns = [name for name in right_names if name not in left_names and name in later]

    if not inner:  # nothing is summed
        left, right = _arranged(left, left_names, batch + rows), _arranged(right, right_names, batch + columns)
        left, right = left[(..., *[None] * len(columns))], right[(*[slice(None)] * len(batch), *[None] * len(rows))]
        return left * right, batch + rows + columns

    def matrices(tensor: Tensor, names: Labels, *groups: Labels) -> Tensor:
        arranged = _arranged(tensor, names, [name for group in groups for name in group])
        return arranged.reshape([math.prod(sizes[name] for name in group) for group in groups])

    product = matrices(left, left_names, batch, rows, inner) @ matrices(right, right_names, batch, inner, columns)
    return product.view([sizes[name] for name in batch + rows + columns]), batch + rows + columns
