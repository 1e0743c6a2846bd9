"""Each optimizer's update of one parameter.

These definitions take several passes over memory. The CPU has kernels that do SGD's and Adam's in one. A GPU makes its
kernels from the definitions (`_kernels/cuda/lists.py` has the methods that they may use), and runs one on all the
parameters at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from microdl._engine import Mutation, state
from microdl._engine.writes import count_write
from microdl._kernels.backend import Array

if TYPE_CHECKING:
    from microdl._tensor import Tensor

# A float64 on the GPU. If it is not finite when their turn comes, updates there change nothing.
watched_loss: ContextVar[Array | None] = ContextVar("watched_loss", default=None)


class Update(Mutation):
    """A mutation of a parameter, given its gradient, then state tensors of its shape or None, then numbers.

    A 16-bit parameter is updated in float32, which its state must be too, and rounded once.
    """

    def each(self, calls: Sequence[tuple[Any, ...]]) -> None:
        """Apply the update to each of these tuples of arguments."""
        together = []
        for args in calls:
            parameter = args[0]
            if "update_each" in parameter._backend.kernels and self._matches(args):
                together.append(args)
            elif parameter._array.itemsize == 2:
                self(wide := parameter.float(), args[1].float(), *args[2:])
                parameter.copy_(wide)
            elif state.observer is None:
                self._run(args)
            else:
                self(*args)
        if state.observer is not None:
            for args in together:
                state.observer.op(self, args, functools.partial(self._run_together, [args]))
        elif together:
            self._run_together(together)

    def _matches(self, args: tuple[Any, ...]) -> bool:
        """Whether the tensors have one device and shape. The definition's ops know what to say of others."""
        tensors = (each for each in args[1 : self._tensors] if each is not None)
        return all(each._backend is args[0]._backend and each._array.shape == args[0]._array.shape for each in tensors)

    def _run_together(self, calls: Sequence[tuple[Any, ...]]) -> tuple[()]:
        prepared = []
        for args in calls:
            for place in self._written:
                if args[place] is not None:
                    count_write(args[place])
            arrays = [None if each is None else each._array for each in args[: self._tensors]]
            prepared.append((arrays, args[self._tensors :]))
        calls[0][0]._backend.kernels["update_each"](self.definition, prepared, watched_loss.get())
        return ()


def _update(*states: str) -> Callable[[Callable[..., None]], Update]:
    return lambda definition: Update(definition.__name__, ("parameter", *states), definition)


def _descent_gradient(parameter: Tensor, grad: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    """The gradient to step against, with the L2 penalty's added. It may be `grad` itself, so do not write to it."""
    if maximize:
        grad = -grad
    return grad.add(parameter, alpha=weight_decay) if weight_decay else grad


def _adam_averages(
    parameter: Tensor, grad: Tensor, mean: Tensor, square: Tensor, lr: float, beta1: float, beta2: float,
    weight_decay: float, decoupled: bool, maximize: bool,
) -> Tensor:  # fmt: skip
    """Apply the weight decay, move the running averages of g and g², and return g."""
    grad = _descent_gradient(parameter, grad, 0 if decoupled else weight_decay, maximize)
    if decoupled and weight_decay:
        parameter.mul_(1 - lr * weight_decay)
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    return grad


@_update("velocity")
def sgd_update(
    parameter: Tensor, grad: Tensor, velocity: Tensor | None, lr: float, momentum: float, dampening: float,
    weight_decay: float, nesterov: bool, maximize: bool,
) -> None:  # fmt: skip
    """One step of gradient descent, with momentum if there is a `velocity`."""
    grad = _descent_gradient(parameter, grad, weight_decay, maximize)
    if velocity is not None:
        velocity.mul_(momentum).add_(grad, alpha=1 - dampening)
        grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
    parameter.add_(grad, alpha=-lr)


@_update("mean", "square", "peak")
def adam_update(
    parameter: Tensor, grad: Tensor, mean: Tensor, square: Tensor, peak: Tensor | None, step: float, lr: float,
    beta1: float, beta2: float, eps: float, weight_decay: float, decoupled: bool, maximize: bool,
) -> None:  # fmt: skip
    """Step number `step` of Adam, counted from 1. `peak` is AMSGrad's running maximum of `square`."""
    _adam_averages(parameter, grad, mean, square, lr, beta1, beta2, weight_decay, decoupled, maximize)
    if peak is not None:
        square = peak.copy_(peak.maximum(square))
    spread = square.sqrt().div_(math.sqrt(1 - beta2**step)).add_(eps)
    parameter.addcdiv_(mean, spread, value=-lr / (1 - beta1**step))


@_update("mean", "peak")
def adamax_update(
    parameter: Tensor, grad: Tensor, mean: Tensor, peak: Tensor, step: float, lr: float, beta1: float, beta2: float,
    eps: float, weight_decay: float, maximize: bool,
) -> None:  # fmt: skip
    """Step number `step` of Adamax."""
    grad = _descent_gradient(parameter, grad, weight_decay, maximize)
    mean.lerp_(grad, 1 - beta1)
    peak.mul_(beta2).clamp_min_(grad.abs().add_(eps))
    parameter.addcdiv_(mean, peak, value=-lr / (1 - beta1**step))


@_update("mean", "square")
def nadam_update(
    parameter: Tensor, grad: Tensor, mean: Tensor, square: Tensor, grad_share: float, mean_share: float, step: float,
    lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, decoupled: bool, maximize: bool,
) -> None:  # fmt: skip
    """Step number `step` of NAdam, in a direction that has these shares of g and of its average."""
    grad = _adam_averages(parameter, grad, mean, square, lr, beta1, beta2, weight_decay, decoupled, maximize)
    spread = (square / (1 - beta2**step)).sqrt_().add_(eps)
    parameter.addcdiv_((grad * grad_share).add_(mean, alpha=mean_share), spread, value=-lr)


@_update("mean", "square")
def radam_update(
    parameter: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: float, lr: float, beta1: float, beta2: float,
    eps: float, weight_decay: float, decoupled: bool, maximize: bool,
) -> None:  # fmt: skip
    """Step number `step` of RAdam."""
    _adam_averages(parameter, grad, mean, square, lr, beta1, beta2, weight_decay, decoupled, maximize)
    rate, limit = lr / (1 - beta1**step), 2 / (1 - beta2) - 1
    span = limit - 2 * step * beta2**step / (1 - beta2**step)  # how many steps `square` averages, in effect
    if span <= 5:
        parameter.add_(mean, alpha=-rate)
        return
    damping = (span - 4) * (span - 2) * limit / ((limit - 4) * (limit - 2) * span)
    parameter.addcdiv_(mean, square.sqrt().add_(eps), value=-rate * math.sqrt(damping * (1 - beta2**step)))


@_update("square", "mean", "velocity")
def rmsprop_update(
    parameter: Tensor, grad: Tensor, square: Tensor, mean: Tensor | None, velocity: Tensor | None, lr: float,
    alpha: float, momentum: float, eps: float, weight_decay: float, maximize: bool,
) -> None:  # fmt: skip
    """One step of RMSprop: centred if there is a `mean`, and with momentum if there is a `velocity`."""
    grad = _descent_gradient(parameter, grad, weight_decay, maximize)
    square.mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
    if mean is not None:
        square = square - mean.lerp_(grad, 1 - alpha) * mean
    direction = grad / square.sqrt().add_(eps)
    if velocity is not None:
        direction = velocity.mul_(momentum).add_(direction)
    parameter.add_(direction, alpha=-lr)


@_update("total")
def adagrad_update(
    parameter: Tensor, grad: Tensor, total: Tensor, lr: float, eps: float, weight_decay: float, maximize: bool
) -> None:
    """One step of Adagrad. `total` sums g²."""
    grad = _descent_gradient(parameter, grad, weight_decay, maximize)
    parameter.addcdiv_(grad, total.addcmul_(grad, grad).sqrt().add_(eps), value=-lr)


@_update("square", "delta_square")
def adadelta_update(
    parameter: Tensor, grad: Tensor, square: Tensor, delta_square: Tensor, lr: float, rho: float, eps: float,
    weight_decay: float, maximize: bool,
) -> None:  # fmt: skip
    """One step of Adadelta."""
    grad = _descent_gradient(parameter, grad, weight_decay, maximize)
    square.mul_(rho).addcmul_(grad, grad, value=1 - rho)
    delta = (delta_square + eps).div_(square + eps).sqrt().mul_(grad)
    delta_square.mul_(rho).addcmul_(delta, delta, value=1 - rho)
    parameter.add_(delta, alpha=-lr)
