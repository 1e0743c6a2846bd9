"""What the distributions have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._engine import no_grad
from microdl._ops.creation import as_tensor
from microdl._ops.views import broadcast_tensors
from microdl._size import Size
from microdl._tensor import Tensor


class Distribution:
    """A batch of distributions, of `batch_shape`, over values of `event_shape`.

    Parameters and values are checked unless `validate_args` is False.
    """

    has_rsample = False
    _parameters: tuple[str, ...] = ()  # the names to print

    if TYPE_CHECKING:  # attributes of some subclasses, and properties of others
        mean: Any
        variance: Any

    def __init__(
        self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = (), validate_args: bool | None = None
    ) -> None:
        self.batch_shape, self.event_shape = Size(batch_shape), Size(event_shape)
        self._validate_args = validate_args is not False

    @property
    def stddev(self) -> Tensor:
        """The standard deviation."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws of shape (*sample_shape, *batch_shape, *event_shape), with no gradient."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws through which a gradient reaches the parameters."""
        raise NotImplementedError(f"{type(self).__name__} has no rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the probability, or of its density, at `value`."""
        raise NotImplementedError(f"{type(self).__name__} has no log_prob")

    def entropy(self) -> Tensor:
        """The entropy, in nats."""
        raise NotImplementedError(f"{type(self).__name__} has no entropy")

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _require(self, holds: Tensor, what: str, found: Tensor) -> None:
        if self._validate_args and not holds.all():
            culprit = found.expand_as(holds)[~holds].flatten()[0].item()
            raise ValueError(f"{type(self).__name__} needs {what}, got {culprit}")

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in self._parameters}
        shown = (f"{name}: {each.item() if each.numel() == 1 else each.shape}" for name, each in values.items())
        return f"{type(self).__name__}({', '.join(shown)})"


def broadcast_all(*values: Tensor | float) -> Sequence[Tensor]:
    """Tensors of one shape. Numbers take the type and device of the first tensor."""
    model = next((each for each in values if isinstance(each, Tensor)), as_tensor(0.0))
    dtype = model.dtype if model.is_floating_point() else _dtype.get_default_dtype()
    return broadcast_tensors(
        *(each if isinstance(each, Tensor) else model.new_tensor(each, dtype=dtype) for each in values)
    )


def one_of(name: str, probs: Any, logits: Any) -> Tensor:
    """Whichever of the two was given."""
    if (probs is None) == (logits is None):
        raise ValueError(f"{name} needs either probs or logits, and not both")
    return broadcast_all(logits if probs is None else probs)[0]


def inside_unit_interval(probs: Tensor) -> Tensor:
    """Probabilities moved just clear of 0 and 1, so that their logarithms are finite."""
    eps = _dtype.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)
