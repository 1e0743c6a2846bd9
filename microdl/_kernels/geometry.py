"""The geometry of a convolution: everything about it but the numbers."""

import math
from dataclasses import dataclass, field

from microdl._errors import ShapeError

MAX_SIZE = 2**31 - 1  # of one axis, stride, dilation or padding; offsets are 64-bit
MAX_ELEMENTS = 2**48


@dataclass(frozen=True)
class ConvGeometry:
    """A validated convolution, shared by its forward pass and both of its gradients.

    A transposed convolution is the input gradient of the convolution described here, so its result has
    `input_shape`. Its output padding takes away from the trailing padding, which may then be negative.
    """

    input_shape: tuple[int, ...]  # (batch, channels, *space)
    weight_shape: tuple[int, ...]  # (filters, channels / groups, *kernel)
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # (before, after) for each axis of space
    dilation: tuple[int, ...]
    groups: int = 1
    transposed: bool = False  # only names the op; kernels ignore it
    output_shape: tuple[int, ...] = field(init=False, compare=False)  # (batch, filters, *space)
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        self._check_options()
        self._check_channels()
        object.__setattr__(self, "output_shape", (self.input_shape[0], self.weight_shape[0], *self._output_space()))
        if max(map(math.prod, (self.input_shape, self.weight_shape, self.output_shape))) > MAX_ELEMENTS:
            raise self._error(f"would need an impossibly large array (output {self.output_shape})")
        # Every call looks its plan up by this record, so hash it once.
        object.__setattr__(self, "_hash", hash((self.input_shape, self.weight_shape, self.stride, self.padding)))

    def __hash__(self) -> int:
        return self._hash

    @property
    def rank(self) -> int:
        """The number of axes of space."""
        return len(self.stride)

    @property
    def name(self) -> str:
        """What a user calls this convolution."""
        return f"conv{'_transpose' if self.transposed else ''}{self.rank}d"

    @property
    def multiply_adds(self) -> int:
        """The work in one pass of the direct algorithm."""
        return math.prod(self.output_shape) * math.prod(self.weight_shape[1:])

    def _check_options(self) -> None:
        rank = self.rank
        if not 1 <= rank <= 3 or len(self.padding) != rank or len(self.dilation) != rank:
            raise self._error("needs a stride, padding and dilation for each of 1 to 3 axes")
        if len(self.input_shape) != rank + 2 or len(self.weight_shape) != rank + 2:
            raise self._error(f"needs a {rank + 2}-D input and weight")
        if min(*self.stride, *self.dilation, self.groups) < 1:
            raise self._error(
                f"needs positive stride, dilation and groups, got {self.stride}, {self.dilation} and {self.groups}"
            )
        if any(before < 0 for before, _ in self.padding):
            raise self._error(f"needs padding of at least 0, got {self.padding}")
        if self.input_shape[0] < 0 or min(*self.input_shape[1:], *self.weight_shape) < 1:
            raise self._error("needs every size but the batch's to be positive")
        margins = (abs(side) for sides in self.padding for side in sides)
        if max(*self.input_shape, *self.weight_shape, *self.stride, *self.dilation, *margins) > MAX_SIZE:
            raise self._error(f"needs sizes, stride, padding and dilation of at most {MAX_SIZE}")

    def _check_channels(self) -> None:
        filters, group_channels = self.weight_shape[:2]
        if filters % self.groups:
            raise self._error(f"needs the weight's first size to be divisible by groups={self.groups}")
        if self.input_shape[1] != group_channels * self.groups:
            raise self._error(f"needs {group_channels * self.groups} input channels with groups={self.groups}")

    def _output_space(self) -> list[int]:
        padded = tuple(size + sum(sides) for size, sides in zip(self.input_shape[2:], self.padding, strict=True))
        extent = tuple((size - 1) * step + 1 for size, step in zip(self.weight_shape[2:], self.dilation, strict=True))
        if any(reach > size for reach, size in zip(extent, padded, strict=True)):
            raise self._error(f"needs the kernel's extent {extent} to fit in the padded input {padded}")
        if max(padded) > MAX_SIZE:
            raise self._error(f"needs padded sizes of at most {MAX_SIZE}, got {padded}")
        return [(size - reach) // step + 1 for size, reach, step in zip(padded, extent, self.stride, strict=True)]

    def _error(self, expectation: str) -> ShapeError:
        role = "output" if self.transposed else "input"
        return ShapeError(f"{self.name} {expectation}: {role} is {self.input_shape}, weight is {self.weight_shape}")
