"""The SGD and Adam updates of one parameter.

These definitions take several passes over memory. A device that has a kernel of the same name does it in one.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from microdl._engine import mutation

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def descent_gradient(parameter: Tensor, grad: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    """The gradient to step against, with the L2 penalty's added. It may be `grad` itself, so do not write to it."""
    if maximize:
        grad = -grad
    return grad.add(parameter, alpha=weight_decay) if weight_decay else grad


@mutation("sgd_update", writes=("parameter", "velocity"))
def sgd_update(
    parameter: Tensor,
    grad: Tensor,
    velocity: Tensor | None,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    """One step of gradient descent, with momentum if there is a `velocity`."""
    grad = descent_gradient(parameter, grad, weight_decay, maximize)
    if velocity is not None:
        velocity.mul_(momentum).add_(grad, alpha=1 - dampening)
        grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
    parameter.add_(grad, alpha=-lr)


@mutation("adam_update", writes=("parameter", "mean", "square", "peak"))
def adam_update(
    parameter: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    peak: Tensor | None,
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
) -> None:
    """Step number `step` of Adam, counted from 1. `peak` is AMSGrad's running maximum of `square`."""
    grad = descent_gradient(parameter, grad, 0 if decoupled else weight_decay, maximize)
    if decoupled and weight_decay:
        parameter.mul_(1 - lr * weight_decay)
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    if peak is not None:
        square = peak.copy_(peak.maximum(square))
    spread = square.sqrt().div_(math.sqrt(1 - beta2**step)).add_(eps)
    parameter.addcdiv_(mean, spread, value=-lr / (1 - beta1**step))
