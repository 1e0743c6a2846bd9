"""One description for both directions of a convolution, so that every algorithm is written once.

A correlation reads a channels-last `source` and writes a channels-last `target`:

    target[n, origin + q * target_stride, k] = sum over taps i and channels c of
        source[n, shift + q * source_stride + i * shift_step, c] * weight[k, c, tap + i * tap_step]

The forward pass is one with the input as its source. The input gradient is one with the upstream gradient as its
source, whose target falls into phases: positions a stride apart meet the same few taps, so no zeros are multiplied.
The weight gradient is the derivative of either, given its source and its target.
"""

import itertools
import math
from typing import NamedTuple

from microdl._kernels.geometry import ConvGeometry


class Phase(NamedTuple):
    """The target positions along one axis that meet the same taps."""

    origin: int
    positions: int
    tap: int
    taps: int
    shift: int


class Axis(NamedTuple):
    """One axis of space. Taps that only ever meet padding, and phases left without taps, are not listed."""

    source_size: int = 1
    target_size: int = 1
    kernel: int = 1
    source_stride: int = 1
    target_stride: int = 1
    tap_step: int = 1
    shift_step: int = 1
    phases: tuple[Phase, ...] = (Phase(0, 1, 0, 1, 0),)

    @property
    def positions(self) -> int:
        """The most positions in any phase."""
        return max(phase.positions for phase in self.phases)

    @property
    def reach(self) -> int:
        """How far past a position, in positions, its last tap can read."""
        last = max(phase.shift + (phase.taps - 1) * self.shift_step for phase in self.phases)
        return max(last // self.source_stride, 0)

    @property
    def meets_padding(self) -> bool:
        """Whether any tap reads outside the source."""
        return any(
            shift < 0 or shift + (positions - 1) * self.source_stride + (taps - 1) * self.shift_step >= self.source_size
            for _, positions, _, taps, shift in self.phases
        )

    @property
    def is_pointwise(self) -> bool:
        """Whether each target position reads the same source position and no other."""
        return self == _pointwise(self.source_size)


class Correlation(NamedTuple):
    """Always has three axes: lower ranks gain leading axes of size 1."""

    batch: int
    axes: tuple[Axis, ...]
    groups: int
    inputs: int  # source channels in a group
    outputs: int  # target channels in a group
    is_backward: bool  # the weight is then (inputs, outputs, taps) within a group

    @property
    def batch_axis(self) -> Axis:
        """The batch, as one more axis."""
        return _pointwise(self.batch)

    @property
    def taps(self) -> int:
        """The size of the whole kernel."""
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def covers_target(self) -> bool:
        """Whether every target position belongs to a phase."""
        return all(sum(phase.positions for phase in axis.phases) == axis.target_size for axis in self.axes)

    def windows(self, count: int) -> "Correlation":
        """One phase's filters, applied to `count` images that each hold just what one target pixel reads."""
        axes = [
            Axis(taps, 1, axis.kernel, tap_step=axis.tap_step, phases=(Phase(0, 1, tap, taps, 0),))
            for axis in self.axes
            for _, _, tap, taps, _ in axis.phases
        ]
        return self._replace(batch=count, axes=tuple(axes))

    def unpadded(self) -> "Correlation":
        """The same sums, in phases so short that no tap meets the padding."""
        return self._replace(axes=tuple(map(_unpadded, self.axes)))

    def fold(self, lanes: int) -> int:
        """How many adjacent pixels can share a pair of vectors. Only a depthwise filter on a few channels lets them."""
        width = self.axes[2]
        steps = self.inputs, self.outputs, width.source_stride, width.target_stride, width.shift_step
        return max(2 * lanes // self.groups, 1) if max(steps) == 1 else 1


def correlate(geometry: ConvGeometry, backward: bool) -> Correlation:
    """The convolution as seen from its input or, if `backward`, from its upstream gradient."""
    batch, groups = geometry.input_shape[0], geometry.groups
    sizes = (shape[2:] for shape in (geometry.input_shape, geometry.output_shape, geometry.weight_shape))
    options = zip(*sizes, geometry.stride, (before for before, _ in geometry.padding), geometry.dilation, strict=True)
    axes = [_trim((_backward_axis if backward else _forward_axis)(*values)) for values in options]
    if all(axis.is_pointwise for axis in axes):  # a 1x1 convolution is one long row of pixels
        batch, axes = 1, [_pointwise(batch * math.prod(geometry.input_shape[2:]))]
    channels = geometry.weight_shape[1], geometry.weight_shape[0] // groups
    inputs, outputs = reversed(channels) if backward else channels
    return Correlation(batch, (*[Axis()] * (3 - len(axes)), *axes), groups, inputs, outputs, backward)


def _pointwise(size: int) -> Axis:
    return Axis(size, size, phases=(Phase(0, size, 0, 1, 0),))


def _forward_axis(size: int, output: int, kernel: int, stride: int, padding: int, dilation: int) -> Axis:
    return Axis(size, output, kernel, stride, 1, 1, dilation, (Phase(0, output, 0, kernel, -padding),))


def _backward_axis(size: int, output: int, kernel: int, stride: int, padding: int, dilation: int) -> Axis:
    # Tap t carries output o to the input position o * stride + t * dilation - padding.
    if output == 1:  # any stride will do, and a long one gives each tap a phase to itself
        stride = size + padding + (kernel - 1) * dilation
    common = math.gcd(stride, dilation)
    period = stride // common  # taps this far apart share a phase
    phases = []
    for last in range(max(kernel - period, 0), kernel):  # taps are listed backwards, so that their shifts ascend
        lead, origin = divmod(last * dilation - padding, stride)
        if origin < size:
            phases.append(Phase(origin, len(range(origin, size, stride)), last, last // period + 1, -lead))
    return Axis(output, size, kernel, 1, stride, -period, dilation // common, tuple(phases))


def _trim(axis: Axis) -> Axis:
    """Drops the taps that never meet the source, and resets the steps that are then never taken."""
    phases = []
    for origin, positions, tap, taps, shift in axis.phases:
        first = max(0, -((shift + (positions - 1) * axis.source_stride) // axis.shift_step))
        last = min(taps - 1, (axis.source_size - 1 - shift) // axis.shift_step)
        if first <= last:
            tap, shift = tap + first * axis.tap_step, shift + first * axis.shift_step
            phases.append(Phase(origin, positions, tap, last - first + 1, shift))
    if all(phase.taps == 1 for phase in phases):
        axis = axis._replace(tap_step=1, shift_step=1)
    if all(phase.positions == 1 for phase in phases):
        axis = axis._replace(source_stride=1, target_stride=1)
    return axis._replace(phases=tuple(phases))


def _unpadded(axis: Axis) -> Axis:
    """Starts a new phase wherever a tap enters the source or leaves it."""
    phases = []
    for origin, positions, tap, taps, shift in axis.phases:
        reads = range(shift, shift + taps * axis.shift_step, axis.shift_step)
        crossings = {-((read - edge) // axis.source_stride) for read in reads for edge in (0, axis.source_size)}
        for start, stop in itertools.pairwise([0, *sorted(at for at in crossings if 0 < at < positions), positions]):
            moved = origin + start * axis.target_stride, stop - start, tap, taps, shift + start * axis.source_stride
            phases.append(Phase(*moved))
    return _trim(axis._replace(phases=tuple(phases)))
