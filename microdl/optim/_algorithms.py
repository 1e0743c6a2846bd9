"""The built-in optimizers. Each is its options plus the update of one parameter.

`foreach`, `fused` and `capturable` choose among PyTorch's implementations. They are accepted and have no effect.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from microdl._dtype import dtype as DType
from microdl._dtype import float32, promote_types
from microdl._engine import enable_grad, no_grad
from microdl._errors import ShapeError
from microdl._ops.creation import full_like, tensor, zeros_like
from microdl._ops.updates import adam_update, descent_gradient, sgd_update
from microdl._tensor import Tensor
from microdl.optim.optimizer import Optimizer, Params

Options = dict[str, Any]  # a parameter group
State = dict[str, Any]  # of one parameter

_NOT_NEGATIVE = (
    "lr", "lr_decay", "eps", "weight_decay", "momentum", "momentum_decay", "alpha", "initial_accumulator_value",
)  # fmt: skip


class _Elementwise(Optimizer):
    """An optimizer that updates each parameter on its own, from state tensors of the parameter's shape.

    A 16-bit parameter is updated in float32 and rounded once. Its state is float32 too: in 16 bits the square of a
    small gradient would vanish, and a slow average would stand still.
    """

    _moments: tuple[str, ...]  # the names of those tensors

    def __init__(self, params: Params, **defaults: Any) -> None:
        name = type(self).__name__
        for option in _NOT_NEGATIVE:
            if option in defaults and not defaults[option] >= 0:
                raise ValueError(f"{name}: {option} must be at least 0, got {defaults[option]}")
        if (betas := defaults.get("betas")) is not None:
            if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
                raise ValueError(f"{name}: betas must be two numbers in [0, 1), got {betas}")
            defaults["betas"] = float(betas[0]), float(betas[1])
        if defaults["differentiable"]:
            raise NotImplementedError(f"{name}: differentiable=True is not supported; see func.functional_call")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure` recomputes the loss, which is then returned."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        with no_grad():
            for group in self.param_groups:
                keeps_state = self._keeps_state(group)
                for parameter in group["params"]:
                    if (grad := parameter._grad) is not None:
                        update = self._update_widened if parameter.itemsize == 2 else self._update
                        update(parameter, grad, self.state[parameter] if keeps_state else {}, group)
        return loss

    def _keeps_state(self, group: Options) -> bool:
        return True

    def _update_widened(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        state.update({name: state[name].float() for name in self._moments if state.get(name) is not None})
        self._update(wide := parameter.float(), grad.float(), state, group)
        parameter.copy_(wide)

    def _update(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        raise NotImplementedError

    def _adopt_state(self, saved: State, parameter: Tensor) -> State:
        state = super()._adopt_state(saved, parameter)
        for name in self._moments:
            if state.get(name) is not None and state[name].shape != parameter.shape:
                raise ShapeError(
                    f"{type(self).__name__}: the loaded {name} has shape {tuple(state[name].shape)}, "
                    f"but its parameter has {tuple(parameter.shape)}"
                )
        scalars = saved.keys() & {"step", "mu_product"}  # plain numbers in older PyTorch files
        return state | {name: _scalar(float(saved[name])) for name in scalars}

    def _state_dtype(self, parameter: Tensor) -> DType:
        return promote_types(parameter.dtype, float32)


def _scalar(value: float) -> Tensor:
    return tensor(value, dtype=float32, device="cpu")


def _count_step(state: State) -> float:
    """Add one to the step count and return it. The count is a Tensor, but a Tensor op would outlast a small update."""
    if "step" not in state:
        state["step"] = _scalar(0)
    counter = state["step"]._array
    step = counter.item() + 1
    counter.fill(step)
    return step


def _moment(state: State, name: str, parameter: Tensor) -> Tensor:
    """The running average called `name`, which starts at zero."""
    if name not in state:
        state[name] = zeros_like(parameter)
    return state[name]


class SGD(_Elementwise):
    """Stochastic gradient descent: v = momentum v + (1 - dampening) g, then p -= lr v. The first v is g.

    With `nesterov`, p -= lr (g + momentum v).
    """

    _moments = ("momentum_buffer",)

    def __init__(
        self, params: Params, lr: float = 1e-3, momentum: float = 0, dampening: float = 0, weight_decay: float = 0,
        nesterov: bool = False, *, maximize: bool = False, foreach: bool | None = None, differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:  # fmt: skip
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(f"SGD: nesterov needs a momentum and zero dampening, got {momentum} and {dampening}")
        super().__init__(
            params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov,
            maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused,
        )  # fmt: skip

    def _keeps_state(self, group: Options) -> bool:
        return bool(group["momentum"])

    def _update(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        velocity, momentum, dampening = None, group["momentum"], group["dampening"]
        if momentum and (velocity := state.get("momentum_buffer")) is None:
            velocity = state["momentum_buffer"] = zeros_like(parameter)
            dampening = 0
        lr, weight_decay = float(group["lr"]), float(group["weight_decay"])
        sgd_update(
            parameter, grad, velocity, lr, momentum, dampening, weight_decay, group["nesterov"], group["maximize"]
        )


class Adam(_Elementwise):
    """Adam: p -= lr m / (sqrt(v) + eps), where m and v are bias-corrected running averages of g and g²."""

    _moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, amsgrad: bool = False, *, foreach: bool | None = None, maximize: bool = False,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize,
            foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        step = _count_step(state)
        mean, square = _moment(state, "exp_avg", parameter), _moment(state, "exp_avg_sq", parameter)
        peak = _moment(state, "max_exp_avg_sq", parameter) if group["amsgrad"] else None
        beta1, beta2 = group["betas"]
        adam_update(
            parameter, grad, mean, square, peak, step, float(group["lr"]), beta1, beta2, group["eps"],
            group["weight_decay"], group["decoupled_weight_decay"], group["maximize"],
        )  # fmt: skip


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameter directly, p *= 1 - lr weight_decay, and stays out of g."""

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, foreach=foreach, capturable=capturable,
            differentiable=differentiable, fused=fused, decoupled_weight_decay=True,
        )  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # the state may be a plain Adam's
            group["decoupled_weight_decay"] = True


class Adamax(_Elementwise):
    """Adam with a decaying maximum, u = max(beta2 u, |g| + eps), in place of sqrt(v): p -= lr m / u."""

    _moments = ("exp_avg", "exp_inf")

    def __init__(
        self, params: Params, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, foreach: bool | None = None, *, maximize: bool = False, differentiable: bool = False,
        capturable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, foreach=foreach, maximize=maximize,
            differentiable=differentiable, capturable=capturable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        step, (beta1, beta2) = _count_step(state), group["betas"]
        grad = descent_gradient(parameter, grad, group["weight_decay"], group["maximize"])
        mean = _moment(state, "exp_avg", parameter).lerp_(grad, 1 - beta1)
        peak = _moment(state, "exp_inf", parameter).mul_(beta2).clamp_min_(grad.abs().add_(group["eps"]))
        parameter.addcdiv_(mean, peak, value=-float(group["lr"]) / (1 - beta1**step))


def _adam_averages(parameter: Tensor, grad: Tensor, state: State, group: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Apply the weight decay, and return g and the running averages of g and g²."""
    (beta1, beta2), decay = group["betas"], group["weight_decay"]
    if decay and group["decoupled_weight_decay"]:
        parameter.mul_(1 - float(group["lr"]) * decay)
        decay = 0
    grad = descent_gradient(parameter, grad, decay, group["maximize"])
    mean = _moment(state, "exp_avg", parameter).lerp_(grad, 1 - beta1)
    return grad, mean, _moment(state, "exp_avg_sq", parameter).mul_(beta2).addcmul_(grad, grad, value=1 - beta2)


class NAdam(_Elementwise):
    """Adam with Nesterov's momentum (Dozat, 2016). The momentum rises from beta1 / 2 at the rate `momentum_decay`."""

    _moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self, params: Params, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, momentum_decay: float = 4e-3, decoupled_weight_decay: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay, maximize=maximize, foreach=foreach, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        step, lr, (beta1, beta2) = _count_step(state), float(group["lr"]), group["betas"]
        now, ahead = (beta1 * (1 - 0.96 ** (each * group["momentum_decay"]) / 2) for each in (step, step + 1))
        if "mu_product" not in state:
            state["mu_product"] = _scalar(1)
        product = float(state["mu_product"].mul_(now))  # of all the momenta so far
        grad, mean, square = _adam_averages(parameter, grad, state, group)
        spread = (square / (1 - beta2**step)).sqrt_().add_(group["eps"])
        direction = (grad * ((1 - now) / (1 - product))).add_(mean, alpha=ahead / (1 - product * ahead))
        parameter.addcdiv_(direction, spread, value=-lr)


class RAdam(_Elementwise):
    """Rectified Adam (Liu et al., 2020): p -= lr m while v rests on too few steps, then Adam with a damped rate."""

    _moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, decoupled_weight_decay: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize, foreach=foreach,
            capturable=capturable, decoupled_weight_decay=decoupled_weight_decay, differentiable=differentiable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        step, (beta1, beta2) = _count_step(state), group["betas"]
        _, mean, square = _adam_averages(parameter, grad, state, group)
        lr, limit = float(group["lr"]) / (1 - beta1**step), 2 / (1 - beta2) - 1
        span = limit - 2 * step * beta2**step / (1 - beta2**step)  # how many steps v averages, in effect
        if span <= 5:
            parameter.add_(mean, alpha=-lr)
            return
        damping = (span - 4) * (span - 2) * limit / ((limit - 4) * (limit - 2) * span)
        parameter.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-lr * math.sqrt(damping * (1 - beta2**step)))


class RMSprop(_Elementwise):
    """RMSprop: p -= lr g / (sqrt(v) + eps), where v is a running average of g², or g's variance if `centered`."""

    _moments = ("square_avg", "momentum_buffer", "grad_avg")

    def __init__(
        self, params: Params, lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8, weight_decay: float = 0,
        momentum: float = 0, centered: bool = False, capturable: bool = False, foreach: bool | None = None,
        maximize: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, momentum=momentum, alpha=alpha, eps=eps, centered=centered, weight_decay=weight_decay,
            capturable=capturable, foreach=foreach, maximize=maximize, differentiable=differentiable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        alpha = group["alpha"]
        _count_step(state)
        grad = descent_gradient(parameter, grad, group["weight_decay"], group["maximize"])
        square = _moment(state, "square_avg", parameter).mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
        if group["centered"]:
            mean = _moment(state, "grad_avg", parameter).lerp_(grad, 1 - alpha)
            square = square - mean * mean
        direction = grad / square.sqrt().add_(group["eps"])
        if group["momentum"] > 0:
            direction = _moment(state, "momentum_buffer", parameter).mul_(group["momentum"]).add_(direction)
        parameter.add_(direction, alpha=-float(group["lr"]))


class Adagrad(_Elementwise):
    """Adagrad: p -= lr g / (sqrt(s) + eps), where s sums g² and lr is divided by 1 + lr_decay (step - 1)."""

    _moments = ("sum",)

    def __init__(
        self, params: Params, lr: float = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, foreach: bool | None = None, *,
        maximize: bool = False, differentiable: bool = False, fused: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value, foreach=foreach, maximize=maximize,
            differentiable=differentiable, fused=fused,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        lr = float(group["lr"]) / (1 + (_count_step(state) - 1) * group["lr_decay"])
        if "sum" not in state:
            state["sum"] = full_like(parameter, group["initial_accumulator_value"])
        grad = descent_gradient(parameter, grad, group["weight_decay"], group["maximize"])
        parameter.addcdiv_(grad, state["sum"].addcmul_(grad, grad).sqrt().add_(group["eps"]), value=-lr)


class Adadelta(_Elementwise):
    """Adadelta: p -= lr d with d = g sqrt((u + eps) / (v + eps)), where u and v are running averages of d² and g²."""

    _moments = ("square_avg", "acc_delta")

    def __init__(
        self, params: Params, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0,
        foreach: bool | None = None, *, capturable: bool = False, maximize: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        if not 0 <= rho <= 1:
            raise ValueError(f"Adadelta: rho must be in [0, 1], got {rho}")
        super().__init__(
            params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize, capturable=capturable,
            foreach=foreach, differentiable=differentiable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, state: State, group: Options) -> None:
        rho, eps = group["rho"], group["eps"]
        _count_step(state)
        grad = descent_gradient(parameter, grad, group["weight_decay"], group["maximize"])
        square = _moment(state, "square_avg", parameter).mul_(rho).addcmul_(grad, grad, value=1 - rho)
        delta_square = _moment(state, "acc_delta", parameter)
        delta = (delta_square + eps).div_(square + eps).sqrt().mul_(grad)
        delta_square.mul_(rho).addcmul_(delta, delta, value=1 - rho)
        parameter.add_(delta, alpha=-float(group["lr"]))
