"""Jacobians, Hessians and their products, for functions of a tensor or a tuple of tensors.

`microdl.func` does the same for any containers. Here the results can be differentiated only with `create_graph`, and
`strict` makes it an error for an output not to depend on an input.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from microdl._engine import is_tensor, switched
from microdl._errors import ShapeError
from microdl._tensor import Tensor
from microdl.autograd import _transforms
from microdl.autograd._reverse import as_tuple
from microdl.autograd._transforms import Pullback, filled, released

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Func = Callable[..., Any]


class _Flattened:
    """`func`, always returning a tuple."""

    def __init__(self, func: Func) -> None:
        self._func = func

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self.returned = self._func(*inputs)
        if not all(map(is_tensor, outputs := as_tuple(self.returned))):
            raise TypeError(f"the function must return Tensors, got {[type(each).__name__ for each in outputs]}")
        return outputs


def _like(model: Any, values: Sequence[Any]) -> Any:
    return values[0] if is_tensor(model) else tuple(values)


def _vectors(v: Any, like: Sequence[Tensor]) -> Sequence[Tensor]:
    if v is None and len(like) == 1 and like[0].numel() == 1:
        return [like[0].new_ones(like[0].shape)]
    if v is None or [each.shape for each in as_tuple(v)] != [each.shape for each in like]:
        raise ShapeError(f"v must hold tensors of shapes {[tuple(each.shape) for each in like]}")
    return as_tuple(v)


def _complete(derivatives: Sequence[Tensor | None], like: Sequence[Tensor], strict: bool) -> list[Tensor]:
    if strict and any(each is None for each in derivatives):
        raise RuntimeError("an output is independent of an input, which is an error with strict=True")
    return filled(derivatives, like)


def vjp(func: Func, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple[Any, Any]:
    """(the outputs, v times the Jacobian)."""
    with switched(grad_enabled=create_graph):
        pullback = Pullback(function := _Flattened(func), as_tuple(inputs))
        gradients = _complete(pullback(_vectors(v, pullback.outputs)), as_tuple(inputs), strict)
        return _like(function.returned, list(map(released, pullback.outputs))), _like(inputs, gradients)


def jvp(func: Func, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple[Any, Any]:
    """(the outputs, the Jacobian times v)."""
    function, primals = _Flattened(func), as_tuple(inputs)
    with switched(grad_enabled=create_graph):
        outputs, tangents = _transforms.push_forward(function, primals, _vectors(v, primals))
        return function.returned, _like(function.returned, _complete(tangents, outputs, strict))


def jacobian(
    func: Func,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The derivative of each output with respect to each input. `vectorize` changes nothing."""
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f"jacobian needs a strategy of 'reverse-mode' or 'forward-mode', got {strategy!r}")
    function, primals = _Flattened(func), as_tuple(inputs)
    with switched(grad_enabled=create_graph):
        pullback = Pullback(function, primals)
        for output in pullback.outputs if strict else ():
            ones = [each.new_ones(each.shape) if each is output else None for each in pullback.outputs]
            _complete(pullback(ones), primals, strict)
        if strategy == "reverse-mode":
            blocks = _transforms.reverse_jacobians(pullback, primals)
        else:
            blocks = _transforms.forward_jacobians(function, primals, pullback.outputs)
    return _like(function.returned, [_like(inputs, row) for row in blocks])


def _gradient_of(func: Func, inputs: Any, strict: bool, values: list[Tensor]) -> Func:
    """The gradient of a scalar function, as a function. Each call adds the scalar to `values`."""

    def gradient(*primals: Tensor) -> Any:
        pullback = Pullback(_Flattened(func), primals)
        if [each.numel() for each in pullback.outputs] != [1]:
            raise ShapeError(f"a Hessian needs one scalar, got {[tuple(each.shape) for each in pullback.outputs]}")
        values.extend(pullback.outputs)
        return _like(inputs, _complete(pullback(_vectors(None, pullback.outputs)), primals, strict))

    return gradient


def hessian(
    func: Func,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The second derivatives of a scalar function."""
    gradient = _gradient_of(func, inputs, strict, [])
    return jacobian(gradient, inputs, create_graph, strict, vectorize, outer_jacobian_strategy)


def vhp(func: Func, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple[Any, Any]:
    """(a scalar function's value, v times its Hessian)."""
    values: list[Tensor] = []
    product = vjp(_gradient_of(func, inputs, strict, values), inputs, v, create_graph, strict)[1]
    return values[0] if create_graph else values[0].detach(), product


def hvp(func: Func, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple[Any, Any]:
    """(a scalar function's value, its Hessian times v). A Hessian is symmetric, so this is `vhp`."""
    return vhp(func, inputs, v, create_graph, strict)
