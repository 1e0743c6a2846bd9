"""The built-in optimizers. Each is its options and its state, around one of the formulas in `_ops/updates.py`.

`foreach`, `fused` and `capturable` choose among PyTorch's implementations. They are accepted and have no effect.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

from microdl._dtype import dtype as DType
from microdl._dtype import float32, promote_types
from microdl._engine import enable_grad, no_grad
from microdl._errors import ShapeError
from microdl._ops import updates
from microdl._ops.creation import full_like, tensor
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

    _update: updates.Update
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
        calls = []
        with no_grad():
            for group in self.param_groups:
                keeps_state = self._keeps_state(group)
                for parameter in group["params"]:
                    if (grad := parameter._grad) is not None:
                        state = self.state[parameter] if keeps_state else {}
                        if parameter._array.itemsize == 2:
                            state |= {
                                name: state[name].float() for name in self._moments if state.get(name) is not None
                            }
                        calls.append((parameter, grad, *self._arguments(parameter, state, group)))
            self._update.each(calls)
        return loss

    def _keeps_state(self, group: Options) -> bool:
        return True

    def _arguments(self, parameter: Tensor, state: State, group: Options) -> tuple[Any, ...]:
        """What the update takes after the parameter and its gradient. This counts the step, and starts the state."""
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


def only_updates(optimizer: Any) -> bool:
    """Whether this optimizer's step is a built-in update and nothing more, so that it heeds `watched_loss`."""
    if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(_Elementwise.step) or "step" in vars(optimizer):
        return False
    return not (optimizer._hooks("step", "pre") or optimizer._hooks("step", "post"))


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


def _full(parameter: Tensor, value: float) -> Tensor:
    return full_like(parameter, value, dtype=promote_types(parameter.dtype, float32))


def _moment(state: State, name: str, parameter: Tensor, start: float = 0) -> Tensor:
    """The running average or sum called `name`."""
    if name not in state:
        state[name] = _full(parameter, start)
    return state[name]


_options = operator.itemgetter("eps", "weight_decay", "maximize")
_adam_options = operator.itemgetter("eps", "weight_decay", "decoupled_weight_decay", "maximize")


class SGD(_Elementwise):
    """Stochastic gradient descent: v = momentum v + (1 - dampening) g, then p -= lr v. The first v is g.

    With `nesterov`, p -= lr (g + momentum v).
    """

    _update = updates.sgd_update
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

    def _arguments(self, parameter: Tensor, state: State, group: Options) -> tuple[Any, ...]:
        velocity, momentum, dampening = None, group["momentum"], group["dampening"]
        if momentum and (velocity := state.get("momentum_buffer")) is None:
            velocity = state["momentum_buffer"] = _full(parameter, 0)
            dampening = 0
        lr, weight_decay = float(group["lr"]), float(group["weight_decay"])
        return velocity, lr, momentum, dampening, weight_decay, group["nesterov"], group["maximize"]


class Adam(_Elementwise):
    """Adam: p -= lr m / (sqrt(v) + eps), where m and v are bias-corrected running averages of g and g²."""

    _update = updates.adam_update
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

    def _arguments(self, parameter: Tensor, state: State, group: Options) -> tuple[Any, ...]:
        step = _count_step(state)
        mean, square = _moment(state, "exp_avg", parameter), _moment(state, "exp_avg_sq", parameter)
        peak = _moment(state, "max_exp_avg_sq", parameter) if group["amsgrad"] else None
        return mean, square, peak, step, float(group["lr"]), *group["betas"], *_adam_options(group)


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

    _update = updates.adamax_update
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

    def _arguments(self, parameter: Tensor, state: State, group: Options) -> tuple[Any, ...]:
        step, moments = _count_step(state), [_moment(state, name, parameter) for name in self._moments]
        return *moments, step, float(group["lr"]), *group["betas"], *_options(group)


class NAdam(_Elementwise):
    """Adam with Nesterov's momentum (Dozat, 2016). The momentum rises from beta1 / 2 at the rate `momentum_decay`."""

    _update = updates.nadam_update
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

    def _arguments(self, parameter: Tensor, state: State, group: Options) -> tuple[Any, ...]:
        step, betas = _count_step(state), group["betas"]
        now, ahead = (betas[0] * (1 - 0.96 ** (each * group["momentum_decay"]) / 2) for each in (step, step + 1))
        if "mu_product" not in state:
            state["mu_product"] = _scalar(1)
        product = float(state["mu_product"].mul_(now))  # of all the momenta so far
        moments = [_moment(state, name, parameter) for name in self._moments]
        shares = (1 - now) / (1 - product), ahead / (1 - product * ahead)
        return *moments, *shares, step, float(group["lr"]), *betas, *_adam_options(group)


class RAdam(_Elementwise):
    """Rectified Adam (Liu et al., 2020): p -= lr m while v rests on too few steps, then Adam with a damped rate."""

    _update = updates.radam_update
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

    def _arguments(self, parameter: Tensor, state: State, group: Options) -> tuple[Any, ...]:
        step, moments = _count_step(state), [_moment(state, name, parameter) for name in self._moments]
        return *moments, step, float(group["lr"]), *group["betas"], *_adam_options(group)


class RMSprop(_Elementwise):
    """RMSprop: p -= lr g / (sqrt(v) + eps), where v is a running average of g², or g's variance if `centered`."""

    _update = updates.rmsprop_update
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

    def _arguments(self, parameter: Tensor, state: State, group: Options) -> tuple[Any, ...]:
        _count_step(state)
        square = _moment(state, "square_avg", parameter)
        mean = _moment(state, "grad_avg", parameter) if group["centered"] else None
        velocity = _moment(state, "momentum_buffer", parameter) if group["momentum"] > 0 else None
        return square, mean, velocity, float(group["lr"]), group["alpha"], group["momentum"], *_options(group)


class Adagrad(_Elementwise):
    """Adagrad: p -= lr g / (sqrt(s) + eps), where s sums g² and lr is divided by 1 + lr_decay (step - 1)."""

    _update = updates.adagrad_update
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

    def _arguments(self, parameter: Tensor, state: State, group: Options) -> tuple[Any, ...]:
        lr = float(group["lr"]) / (1 + (_count_step(state) - 1) * group["lr_decay"])
        return _moment(state, "sum", parameter, group["initial_accumulator_value"]), lr, *_options(group)


class Adadelta(_Elementwise):
    """Adadelta: p -= lr d with d = g sqrt((u + eps) / (v + eps)), where u and v are running averages of d² and g²."""

    _update = updates.adadelta_update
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

    def _arguments(self, parameter: Tensor, state: State, group: Options) -> tuple[Any, ...]:
        _count_step(state)
        moments = [_moment(state, name, parameter) for name in self._moments]
        return *moments, float(group["lr"]), group["rho"], *_options(group)
