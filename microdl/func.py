"""Function transforms: each takes a function and gives one of its derivatives. They nest, in any order.

Arguments and results may be tensors, or nested tuples, lists and dicts of them. `argnums` picks the positional
arguments to differentiate. With `has_aux`, the function returns a pair whose second part is only passed through.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from microdl._engine import is_tensor
from microdl._errors import ShapeError, explain_missing_names
from microdl._ops.compare import equal
from microdl._ops.random import get_rng_state, set_rng_state
from microdl._tensor import Tensor
from microdl._tree import leaves_of, matching_leaves, rebuilt
from microdl.autograd import _transforms
from microdl.autograd._transforms import Pullback, filled, released
from microdl.nn.modules.module import Module

__all__ = ["functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "vjp"]
explain_missing_names(__name__)

Func = Callable[..., Any]
Argnums = int | tuple[int, ...]


class _Call:
    """A call of `func`, as a function from the flat tensors of the chosen arguments to those of its result."""

    def __init__(
        self, name: str, func: Func, args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums, has_aux: bool
    ) -> None:
        places = argnums if isinstance(argnums, tuple) else (argnums,)
        if not places or not all(isinstance(place, int) and -len(args) <= place < len(args) for place in places):
            raise RuntimeError(f"{name} needs argnums among its {len(args)} positional arguments, got {argnums!r}")
        self.places = [place % len(args) for place in places]
        if len(set(self.places)) < len(places):
            raise RuntimeError(f"{name} needs distinct argnums, got {argnums}")
        self.name, self.func, self.args, self.kwargs, self.has_aux = name, func, args, kwargs, has_aux
        self.input = tuple(args[place] for place in places) if isinstance(argnums, tuple) else args[argnums]
        self.primals = leaves_of(self.input)

    def __call__(self, *primals: Tensor) -> list[Tensor]:
        chosen = dict(zip(self.places, rebuilt([self.args[place] for place in self.places], primals), strict=True))
        self.output = self.func(*(chosen.get(place, arg) for place, arg in enumerate(self.args)), **self.kwargs)
        if self.has_aux:
            if not isinstance(self.output, tuple) or len(self.output) != 2:
                raise RuntimeError(f"with has_aux, {self.name} needs its function to return a tuple (output, aux)")
            self.output, self.aux = self.output
        if not all(map(is_tensor, outputs := leaves_of(self.output))) or not outputs:
            found = [type(each).__name__ for each in outputs]
            raise RuntimeError(f"{self.name} needs its function to return Tensors, got {found}")
        return outputs

    def results(self, *parts: Any) -> Any:
        """`parts`, followed by the aux if there is one; alone, if that makes only one."""
        parts = (*parts, _released(self.aux)) if self.has_aux else parts
        return parts if len(parts) > 1 else parts[0]

    def arranged(self, jacobians: _transforms.Jacobians) -> Any:
        return self.results(rebuilt(self.output, (rebuilt(self.input, row) for row in jacobians)))


def _released(tree: Any) -> Any:
    return rebuilt(tree, (released(leaf) if is_tensor(leaf) else leaf for leaf in leaves_of(tree)))


def _gradient(call: _Call) -> Any:
    pullback = Pullback(call, call.primals)
    if not is_tensor(value := call.output) or value.ndim:
        found = f"shape {tuple(value.shape)}" if is_tensor(value) else f"a {type(value).__name__}"
        raise ShapeError(f"{call.name} needs its function to return a 0-d Tensor, got {found}; see vjp and jacrev")
    return rebuilt(call.input, filled(pullback([value.new_ones(())], retain_graph=False), call.primals))


def grad(func: Func, argnums: Argnums = 0, has_aux: bool = False) -> Func:
    """A function that returns the gradient of the scalar `func`, or (gradient, aux)."""

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        call = _Call("grad", func, args, kwargs, argnums, has_aux)
        return call.results(_gradient(call))

    return gradient


def grad_and_value(func: Func, argnums: Argnums = 0, has_aux: bool = False) -> Func:
    """A function that returns (gradient, value), or (gradient, (value, aux))."""

    @functools.wraps(func, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        call = _Call("grad_and_value", func, args, kwargs, argnums, has_aux)
        return _gradient(call), call.results(released(call.output))

    return both


def vjp(func: Func, *primals: Any, has_aux: bool = False) -> Any:
    """(`func(*primals)`, a function from cotangents of that to a tuple of gradients[, aux])."""
    call = _Call("vjp", func, primals, {}, tuple(range(len(primals))), has_aux)
    pullback = Pullback(call, call.primals)

    def vjp_fn(cotangents: Any, retain_graph: bool = True) -> Any:
        gradients = pullback(matching_leaves("vjp's cotangents", call.output, cotangents), retain_graph)
        return rebuilt(call.input, filled(gradients, call.primals))

    return call.results(_released(call.output), vjp_fn)


def jvp(func: Func, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> Any:
    """(`func(*primals)`, its derivative along `tangents`[, aux]). With `strict`, a constant output is an error."""
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp needs a tuple of primals, got {type(primals).__name__}")
    call = _Call("jvp", func, primals, {}, tuple(range(len(primals))), has_aux)
    outputs, found = _transforms.push_forward(call, call.primals, matching_leaves("jvp's tangents", primals, tangents))
    if strict and any(each is None for each in found):
        raise RuntimeError("an output of jvp's function is independent of the inputs, which is an error with strict")
    return call.results(call.output, rebuilt(call.output, filled(found, outputs)))


def jacrev(func: Func, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Func:
    """A function that returns the Jacobian of `func`, by one backward pass for each element of its output.

    Rows are computed one at a time, which is within any `chunk_size`.
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"jacrev needs a positive chunk_size, got {chunk_size}")

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = _Call("jacrev", func, args, kwargs, argnums, has_aux)
        return call.arranged(_transforms.reverse_jacobians(Pullback(call, call.primals), call.primals))

    return jacobian


def jacfwd(func: Func, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error") -> Func:
    """A function that returns the Jacobian of `func`, by one call of `func` for each element of its input.

    If `func` draws random numbers, say whether those calls get the "same" ones or "different" ones.
    """
    if randomness not in ("error", "same", "different"):
        raise RuntimeError(f"jacfwd needs a randomness of 'error', 'same' or 'different', got {randomness!r}")

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call, start = _Call("jacfwd", func, args, kwargs, argnums, has_aux), get_rng_state()

        def repeat(*primals: Tensor) -> list[Tensor]:
            if randomness == "same":
                set_rng_state(start)
            return call(*primals)

        outputs = call(*call.primals)
        if randomness == "error" and not equal(start, get_rng_state()):
            raise RuntimeError("jacfwd's function draws random numbers; pass randomness='same' or 'different'")
        return call.arranged(_transforms.forward_jacobians(repeat, call.primals, outputs))

    return jacobian


def hessian(func: Func, argnums: Argnums = 0) -> Func:
    """A function that returns the second derivatives of `func`: forward mode over reverse mode."""
    return jacfwd(jacrev(func, argnums), argnums)


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with other tensors in place of the parameters and buffers named, and then put its own back.

    With `tie_weights`, a replacement serves under every name that the original has. With `strict`, every name must be
    given, and no others.
    """
    parts = parameter_and_buffer_dicts
    parts = [parts] if isinstance(parts, Mapping) else parts
    given = {name: tensor for part in parts for name, tensor in part.items()}
    if len(given) < sum(map(len, parts)):
        raise ValueError("functional_call got the same name in more than one dict")
    slots = {
        f"{path}.{name}".lstrip("."): (table, name, tensor)
        for path, owner in module.named_modules(remove_duplicate=False)
        for table in (vars(owner), owner._parameters, owner._buffers)
        for name, tensor in table.items()
        if is_tensor(tensor) or (tensor is None and table is not vars(owner))
    }
    if tie_weights:
        replacements: dict[int, Tensor] = {}
        for path, tensor in given.items():
            original = slots[path][2] if path in slots else None
            if original is not None and replacements.setdefault(id(original), tensor) is not tensor:
                raise ValueError(f"functional_call got different tensors for {path} and a name that it is tied to")
        given |= {path: replacements[id(tensor)] for path, (*_, tensor) in slots.items() if id(tensor) in replacements}
    if strict:
        named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        missing, unexpected = sorted(dict(named).keys() - given.keys()), sorted(given.keys() - slots.keys())
        if missing or unexpected:
            raise RuntimeError(f"functional_call is missing {missing} and did not expect {unexpected}")
    swapped = [(*slots[path], tensor) for path, tensor in given.items() if path in slots]
    try:
        for table, name, _, tensor in swapped:
            table[name] = tensor
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
    finally:
        for table, name, original, _ in swapped:
            table[name] = original
