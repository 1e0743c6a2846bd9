"""Sampling an image at computed positions, as spatial transformers and optical flow do."""

from __future__ import annotations

from collections.abc import Sequence

from microdl._engine import widened
from microdl._errors import DTypeError, ShapeError
from microdl._ops.creation import linspace, ones_like
from microdl._ops.join import meshgrid, stack
from microdl._ops.warping import sample
from microdl._size import integers
from microdl._tensor import Tensor
from microdl.nn.functional._variants import check_rank


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that applies the matrices theta (N, 2, 3) or (N, 3, 4) to a result of `size`."""
    check_rank("affine_grid", theta, 3)
    shape = integers("affine_grid", (size,))
    space, rank = shape[2:], len(shape) - 2
    if rank not in (2, 3) or theta.shape != (shape[0], rank, rank + 1) or min(space) < 1:
        found = f"{tuple(theta.shape)} for {shape}"
        raise ShapeError(f"affine_grid needs theta (N, 2, 3) for (N, C, H, W), or (N, 3, 4) for 5-D, got {found}")
    if not theta.is_floating_point():
        raise DTypeError(f"affine_grid needs a floating-point theta, got {theta.dtype}")
    reaches = [1 if align_corners and length > 1 else 1 - 1 / length for length in space]
    steps = (linspace(-reach, reach, n, dtype=theta.dtype) for reach, n in zip(reaches, space, strict=True))
    axes = meshgrid(*steps, indexing="ij")
    points = stack([*reversed(axes), ones_like(axes[0])], -1).flatten(0, -2)  # (pixels, rank + 1): x, y, [z,] 1
    return (points.to(theta.device) @ theta.mT).unflatten(1, space)


@widened  # 16 bits are too coarse to number the pixels
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Read input (N, C, [D,] H, W) at the points (x, y[, z]) of grid (N, *space, 2 or 3), whose edges are -1 and 1.

    `mode` is "bilinear", "nearest" or "bicubic". Beyond the edges lie "zeros", the "border" or a "reflection".
    """
    check_rank("grid_sample", input, 4, 5)
    check_rank("grid_sample's grid", grid, input.ndim)
    if not input.is_floating_point() or grid.dtype is not input.dtype:
        found = f"{input.dtype} and {grid.dtype}"
        raise DTypeError(f"grid_sample needs an input and a grid of one floating-point type, got {found}")
    return sample(input, grid, mode, padding_mode, bool(align_corners))
