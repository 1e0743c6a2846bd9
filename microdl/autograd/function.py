"""`Function`: an operation with a forward and a backward method, as in PyTorch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from microdl._engine import Node, forward, is_tensor, relaid, spec_of, state, unrecorded
from microdl._engine.saved import Saved
from microdl._engine.storage import alias
from microdl._engine.strides import Spec
from microdl._engine.variable import edge_of
from microdl._tensor import Tensor
from microdl.autograd._anomaly import note_origin
from microdl.autograd._reverse import as_tuple
from microdl.autograd._rules import conformed, zeros_for

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx:
    """What a Function's forward pass leaves for its derivatives. Set any attribute on it for values that are not
    tensors. `needs_input_grad` says, for each argument, whether it requires a gradient.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._for_backward: Sequence[Tensor | None] = ()
        self._for_forward: Sequence[Tensor | None] | None = None
        self._dirty: Sequence[Tensor] = ()
        self._constant: Sequence[Tensor] = ()
        self._materialize = True
        self._lent: tuple[Tensor | None, ...] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`, which will raise if one has been changed in the meantime."""
        if not all(each is None or is_tensor(each) for each in tensors):
            found = [type(each).__name__ for each in tensors]
            raise TypeError(f"save_for_backward needs Tensors or None, got {found}; set other values as attributes")
        self._for_backward = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `jvp`. By default it sees those saved for `backward`."""
        self._for_forward = tensors

    def mark_dirty(self, *args: Tensor) -> None:
        """Name the inputs that `forward` has changed in place. It must return them."""
        self._dirty = args

    def mark_non_differentiable(self, *args: Tensor) -> None:
        """Name the outputs through which no gradient flows."""
        self._constant = args

    def set_materialize_grads(self, value: bool) -> None:
        """Whether a derivative that is missing arrives as zeros, the default, or as None."""
        self._materialize = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """The saved tensors, inside `backward` and `jvp`."""
        if self._lent is None:
            raise RuntimeError("saved_tensors can be read only while the Function's backward or jvp is running")
        return self._lent

    saved_variables = saved_tensors


class Function:
    """An operation with a derivative of your own. Subclass it with static methods, and call it with `apply`.

    Write `forward(ctx, *args)`, or else `forward(*args)` and `setup_context(ctx, inputs, output)`; and
    `backward(ctx, *grad_outputs)`, which returns a gradient or None for each argument. If `backward` is made of Tensor
    operations, higher orders and forward mode follow from it; otherwise forward mode needs `jvp(ctx, *tangents)`.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. Nothing done here is recorded."""
        raise NotImplementedError("a Function needs a forward method")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Save what the derivatives need, if `forward` takes no `ctx`."""
        raise NotImplementedError

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """A gradient for each argument, given one for each output."""
        raise NotImplementedError("differentiating a Function needs its backward method")

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        """A tangent for each output, given one for each argument."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"a Function is not instantiated; call {type(self).__name__}.apply(...)")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and record the step."""
        separate_context = cls.setup_context is not Function.setup_context
        if separate_context or kwargs:
            bound = inspect.signature(cls.forward).bind(*([] if separate_context else [None]), *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[0 if separate_context else 1 :], bound.kwargs
        ctx = FunctionCtx(tuple(is_tensor(arg) and arg.requires_grad for arg in args))
        node = _Application(cls, ctx, args)
        tangents = forward.tangents_of(args)
        with unrecorded():
            returned = cls.forward(*args, **kwargs) if separate_context else cls.forward(ctx, *args, **kwargs)
            if separate_context:
                cls.setup_context(ctx, args, returned)
        if not node.edges and not (state.levels and tangents):
            return returned
        outputs = node.attach(args, returned if isinstance(returned, tuple) else (returned,), tangents)
        return outputs if isinstance(returned, tuple) else outputs[0]


class _Application(Node):
    """An applied Function."""

    def __init__(self, function: type[Function], ctx: FunctionCtx, args: tuple[Any, ...]) -> None:
        self.sources = [place for place, need in enumerate(ctx.needs_input_grad) if need and state.grad_enabled]
        super().__init__([edge_of(args[place]) for place in self.sources])
        self.function, self.ctx, self.title = function, ctx, function.__name__
        self.inputs = [spec_of(arg) if is_tensor(arg) else None for arg in args]
        self.outputs: list[Spec | None] = []

    def outline(self) -> tuple[Any, ...]:
        return self.function, self.inputs, self.sources

    def attach(self, args: tuple[Any, ...], returned: tuple[Any, ...], tangents: dict[int, Any]) -> tuple[Any, ...]:
        """The outputs, with their history in both modes."""
        ctx, inputs = self.ctx, {id(arg) for arg in args}
        dirty, constant = set(map(id, ctx._dirty)), set(map(id, ctx._constant))
        if not dirty <= inputs & set(map(id, returned)):
            raise RuntimeError(f"{self.function.__name__} may mark_dirty only inputs that its forward also returns")
        self.outputs = [spec_of(each) if is_tensor(each) else None for each in returned]
        outputs, places, taken = list(returned), [], {arg._storage for arg in args if is_tensor(arg)}
        for place, each in enumerate(returned):
            if is_tensor(each) and each.is_floating_point() and id(each) not in constant:
                # A write to an output must not reach another tensor behind the graph's back.
                with unrecorded():
                    outputs[place] = each.clone() if each._storage in taken else alias(each, type(each))
                outputs[place]._tangents = {} if state.levels else None
                taken.add(each._storage)
                places.append(place)
                if self.edges:
                    self.adopt(outputs[place], place)
            elif is_tensor(each) and each.requires_grad:
                outputs[place] = each.detach()

        own = {id(returned[place]): place for place in places if id(returned[place]) not in inputs - dirty}

        def as_output(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
            return tuple(outputs[own[id(each)]] if id(each) in own else each for each in tensors)

        saved = as_output(ctx._for_backward)
        jvp = functools.partial(self._jvp, outputs, places, saved, as_output(ctx._for_forward or saved))
        forward.propagate(tangents, [outputs[place] for place in places], jvp)
        for place in places:
            if id(returned[place]) in dirty:  # through a write, so that the tensors it is a view of follow
                outputs[place] = returned[place].copy_(outputs[place])
        results = {at: own[id(each)] for at, each in enumerate(ctx._for_backward) if id(each) in own}
        self.saved = Saved(list(saved), [at for at, each in enumerate(saved) if each is not None], results)
        ctx._for_backward, ctx._for_forward, ctx._dirty, ctx._constant = (), None, (), ()
        note_origin(self)
        return tuple(outputs)

    def _jvp(
        self, outputs: list[Any], places: list[int], saved: Any, saved_for_jvp: Any, given: dict[int, Tensor]
    ) -> list[Tensor | None]:
        def vjp(*seeds: Tensor) -> dict[int, Tensor | None]:
            return self._vjp(dict(zip(places, seeds, strict=True)), saved, list(given))

        name = self.function.__name__
        if self.function.jvp is Function.jvp:
            return forward.transposed(name, vjp, [outputs[place] for place in places], given)
        found = self._run(self.function.jvp, given, self.inputs, saved_for_jvp, len(outputs))
        return [conformed(f"{name}'s tangent of output {at}", found[at], spec_of(outputs[at])) for at in places]

    def backward(self, gradients: dict[int, Any], wanted: Sequence[bool] | None, expendable: bool) -> Sequence[Any]:
        return list(self._vjp(gradients, tuple(self.saved.unpack(self)), self.sources).values())

    def _vjp(self, gradients: dict[int, Tensor], saved: Any, sources: list[int]) -> dict[int, Tensor | None]:
        needs, name = self.ctx.needs_input_grad, self.function.__name__
        self.ctx.needs_input_grad = tuple(place in sources for place in range(len(needs)))
        # A gradient may be shared or expanded, and users' code may view the one that it gets, and write into it.
        copies = {place: relaid(each.clone()) for place, each in gradients.items()}
        found = self._run(self.function.backward, copies, self.outputs, saved, len(needs))
        if any(spec is None and each is not None for spec, each in zip(self.inputs, found, strict=True)):
            raise RuntimeError(f"{name}.backward must return None for each argument that is not a Tensor")
        specs: list[Any] = self.inputs
        return {at: conformed(f"{name}'s gradient of argument {at}", found[at], specs[at]) for at in sources}

    def _run(
        self, method: Callable[..., Any], given: dict[int, Tensor], specs: list[Spec | None], saved: Any, count: int
    ) -> tuple[Any, ...]:
        """Call the user's `backward` or `jvp`, which must return `count` derivatives."""
        derivatives = [
            zeros_for(spec) if spec and place not in given and self.ctx._materialize else given.get(place)
            for place, spec in enumerate(specs)
        ]
        self.ctx._lent = saved
        try:
            found = as_tuple(method(self.ctx, *derivatives))
        finally:
            self.ctx._lent = None
        if len(found) < count or any(each is not None for each in found[count:]):  # defaults may add trailing Nones
            raise RuntimeError(
                f"{self.function.__name__}.{method.__name__} must return {count} values, got {len(found)}"
            )
        return found[:count]


class _Undifferentiable(Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *dependencies: Any) -> Any:
        return as_tuple(compute())

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise RuntimeError("trying to differentiate twice a Function whose backward is marked @once_differentiable")


def once_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a `backward` as not itself differentiable, so that a higher order raises rather than comes out wrong."""

    @functools.wraps(fn)
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _Undifferentiable.apply(functools.partial(fn, ctx, *gradients), *gradients, *ctx.saved_tensors)

    return backward
