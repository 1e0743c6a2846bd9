"""`Function`: an operation with a forward and a backward method, as in PyTorch."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from microdl._engine import Node, forward, is_tensor, state, switched
from microdl._engine.graph import freed_error, modified_error
from microdl._engine.plan import Spec
from microdl._tensor import Tensor
from microdl.autograd._anomaly import note_origin
from microdl.autograd._reverse import as_tuple
from microdl.autograd._rules import alias_of, conformed, spec_of, zeros_for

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
        node = _Call(cls, ctx, args)
        tangents = forward.tangents_of(args)
        with switched(grad_enabled=False, levels=()):
            returned = cls.forward(*args, **kwargs) if separate_context else cls.forward(ctx, *args, **kwargs)
            if separate_context:
                cls.setup_context(ctx, args, returned)
        if not node.edges and not (state.levels and tangents):
            return returned
        outputs = node.attach(args, returned if isinstance(returned, tuple) else (returned,), tangents)
        return outputs if isinstance(returned, tuple) else outputs[0]


class _Gradients(dict[int, Tensor]):
    """The gradients of some of a call's outputs, by place."""

    def __add__(self, other: _Gradients) -> _Gradients:
        return _Gradients({**self, **{at: self[at] + each if at in self else each for at, each in other.items()}})


class _Output(Node):
    """One of several outputs. A node has one result, so these pass their gradients to the call as one sum."""

    def __init__(self, call: _Call, place: int) -> None:
        super().__init__([call])
        self.call, self.place = call, place

    def name(self) -> str:
        return self.call.name()

    def backward(self, gradient: Tensor, wanted: Sequence[bool] | None, expendable: bool) -> Sequence[Any]:
        return [_Gradients({self.place: gradient})]


class _Call(Node):
    """An applied Function."""

    def __init__(self, function: type[Function], ctx: FunctionCtx, args: tuple[Any, ...]) -> None:
        self.sources = [place for place, need in enumerate(ctx.needs_input_grad) if need and state.grad_enabled]
        super().__init__([args[place]._node or args[place] for place in self.sources])
        self.function, self.ctx = function, ctx
        self.inputs = [spec_of(arg) if is_tensor(arg) else None for arg in args]
        self.outputs: list[Spec | None] = []
        self.branches: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
        self.saved: list[tuple[Tensor | None, int | None, int]] | None = []  # (tensor, place as an output, version)

    def name(self) -> str:
        return f"{self.function.__name__}Backward"

    def attach(self, args: tuple[Any, ...], returned: tuple[Any, ...], tangents: dict[int, Any]) -> tuple[Any, ...]:
        """The outputs, with their history in both modes."""
        ctx, inputs = self.ctx, {id(arg) for arg in args}
        dirty, constant = set(map(id, ctx._dirty)), set(map(id, ctx._constant))
        if not dirty <= inputs & set(map(id, returned)):
            raise RuntimeError(f"{self.function.__name__} may mark_dirty only inputs that its forward also returns")
        self.outputs = [spec_of(each) if is_tensor(each) else None for each in returned]
        outputs, places, taken = list(returned), [], {arg._memory for arg in args if is_tensor(arg)}
        for place, each in enumerate(returned):
            if is_tensor(each) and each.is_floating_point() and id(each) not in constant:
                # A write to an output must not reach another tensor behind the graph's back.
                with switched(grad_enabled=False, levels=()):
                    outputs[place] = each.clone() if each._memory in taken else alias_of(each)
                outputs[place]._tangents = {} if state.levels else None
                taken.add(each._memory)
                places.append(place)
                if self.edges:
                    self._adopt(outputs[place], place)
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
        # Holding an output would be a cycle, so keep an alias, and give it its history back when it is needed.
        self.saved = [
            (alias_of(each) if id(original) in own else each, own.get(id(original)), _version(each))
            for original, each in zip(ctx._for_backward, saved, strict=True)
        ]
        ctx._for_backward, ctx._for_forward, ctx._dirty, ctx._constant = (), None, (), ()
        note_origin(self)
        return tuple(outputs)

    def _adopt(self, output: Tensor, place: int) -> Tensor:
        node = self if len(self.outputs) == 1 else self.branches.setdefault(place, _Output(self, place))
        output._node, output._requires_grad = node, True
        return output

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

    def backward(self, gradient: Any, wanted: Sequence[bool] | None, expendable: bool) -> Sequence[Tensor | None]:
        if self.saved is None:
            raise freed_error(self.function.__name__)
        for index, (tensor, _, version) in enumerate(self.saved):
            if tensor is not None and _version(tensor) != version:
                what = f"saved tensor {index} {tuple(tensor.shape)}"
                raise modified_error(self.function.__name__, what, tensor._memory, version)
        saved = tuple(each if at is None else self._adopt(alias_of(each), at) for each, at, _ in self.saved)
        gradients = gradient if isinstance(gradient, _Gradients) else {0: gradient}
        return list(self._vjp(gradients, saved, self.sources).values())

    def _vjp(self, gradients: dict[int, Tensor], saved: Any, sources: list[int]) -> dict[int, Tensor | None]:
        needs, name = self.ctx.needs_input_grad, self.function.__name__
        self.ctx.needs_input_grad = tuple(place in sources for place in range(len(needs)))
        # A gradient may be shared or expanded, and users' code may write into the one that it gets.
        copies = {place: each.clone() for place, each in gradients.items()}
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

    def release(self) -> None:
        if self.saved:
            self.saved = None


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor._memory.version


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
