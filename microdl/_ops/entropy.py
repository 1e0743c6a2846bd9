"""Binary cross-entropy of probabilities. It is an op because, at 0 and 1, its slope is not that of its formula."""

from __future__ import annotations

from typing import Any

from microdl._engine import pointwise
from microdl._errors import ShapeError
from microdl._kernels.backend import Array, check_range

_LOWEST_LOG, _LEAST_VARIANCE = -100, 1e-12  # PyTorch's limits, which keep a saturated sigmoid's loss and slope finite


def _kernel(xp: Any, input: Array, target: Array) -> Array:
    for role, values in (("input", input), ("target", target)):
        strays = (~xp.asarray((values >= 0) & (values <= 1))).sum(None, "int64")
        complaint = (
            f"binary_cross_entropy needs all elements of {role} between 0 and 1, got {{}} outside that range; "
            "binary_cross_entropy_with_logits takes raw scores"
        )
        check_range(xp, strays, 0, 1, complaint, ShapeError)
    return (target - 1) * xp.maximum(xp.log1p(-input), _LOWEST_LOG) - target * xp.maximum(xp.log(input), _LOWEST_LOG)


binary_entropy = pointwise(
    "binary_entropy", _kernel, floating=True,
    input=lambda g, input, target: g * (input - target) / (input * (1 - input)).clamp_min(_LEAST_VARIANCE),
    target=lambda g, input: g * ((-input).log1p() - input.log()),
)  # fmt: skip
