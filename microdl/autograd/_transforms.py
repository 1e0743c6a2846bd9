"""Derivatives of functions of flat lists of tensors. `func`, `functional` and `gradcheck` are faces on these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from microdl._engine import forward, is_tensor, reverse, state, switched
from microdl._engine.storage import without_node
from microdl._errors import DTypeError, ShapeError
from microdl._ops.creation import zeros_like
from microdl._ops.join import stack
from microdl._tensor import Tensor

Flat = Callable[..., Sequence[Tensor]]
Jacobians = list[list[Tensor]]  # for each output and each input, of shape (*output.shape, *input.shape)


def _check_primals(primals: Sequence[Any]) -> None:
    if not all(is_tensor(each) and each.is_floating_point() for each in primals):
        found = [getattr(each, "dtype", type(each).__name__) for each in primals]
        raise DTypeError(f"only floating-point Tensors can be differentiated with respect to, got {found}")


def _is_followed(tensor: Tensor) -> bool:
    """Whether an enclosing computation may yet differentiate this tensor in reverse."""
    return state.grad_enabled and any(is_tensor(step) and step._requires_grad for step in reverse.tape(tensor))


def released(tensor: Tensor) -> Tensor:
    """A tensor computed inside a `Pullback`, without its history if no one else can use that."""
    return tensor if not tensor.requires_grad or _is_followed(tensor) else without_node(tensor)


class Pullback:
    """`function(*primals)`, and when called, its vector-Jacobian product."""

    def __init__(self, function: Flat, primals: Sequence[Tensor]) -> None:
        _check_primals(primals)
        followed = [state.grad_enabled and each.requires_grad for each in primals]
        with switched(grad_enabled=True):
            # Each primal gets a place of its own in the graph, so that uses by other names count as constants.
            self._anchors = [
                each.clone() if tracked else without_node(each).requires_grad_()
                for each, tracked in zip(primals, followed, strict=True)
            ]
            self.outputs = function(*(each.clone() for each in self._anchors))
        for anchor, tracked in zip(self._anchors, followed, strict=True):
            anchor._requires_grad = tracked  # any leaf that still requires grad belongs to an enclosing computation
        self._followed = any(map(_is_followed, self.outputs))

    def __call__(self, cotangents: Sequence[Tensor | None], retain_graph: bool = True) -> list[Tensor | None]:
        """The gradient of each primal, or None if it is unused. A cotangent of None leaves its output out."""
        seeds = [
            reverse.seed_for(output, cotangent)
            for output, cotangent in zip(self.outputs, cotangents, strict=True)
            if cotangent is not None and output.requires_grad
        ]
        create_graph = state.grad_enabled and (self._followed or any(seed.requires_grad for _, seed in seeds))
        return reverse.gradients(seeds, self._anchors, retain_graph or create_graph, create_graph)


def push_forward(
    function: Flat, primals: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> tuple[Sequence[Tensor], list[Tensor | None]]:
    """`function(*primals)` and its Jacobian-vector product: a tangent for each output, or None if it is constant."""
    _check_primals(primals)
    for primal, tangent in zip(primals, tangents, strict=True):
        if tangent is not None and (not is_tensor(tangent) or tangent.shape != primal.shape):
            found = tuple(tangent.shape) if is_tensor(tangent) else type(tangent).__name__
            raise ShapeError(f"jvp needs a tangent of its primal's shape, {tuple(primal.shape)}, got {found}")
    with forward.new_level() as level:
        duals = (
            primal if tangent is None else forward.with_tangent(primal, tangent.to(primal.dtype), level)
            for primal, tangent in zip(primals, tangents, strict=True)
        )
        outputs = function(*duals)
        return outputs, [forward.tangent_of(each, level) for each in outputs]


def filled(derivatives: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    """The derivatives as tensors of the caller's own, with zeros for those that are missing."""
    pairs = zip(derivatives, like, strict=True)
    return [zeros_like(model) if each is None else each.clone() for each, model in pairs]


def _sweep(
    derivative: Callable[[list[Tensor | None]], Sequence[Tensor | None]],
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    axis: int,
) -> Jacobians:
    """Feed `derivative` a unit vector for each element of each source, and stack its results along `axis`."""
    blocks = []
    for place, source in enumerate(sources):
        rows = []
        for index in range(source.numel()):
            unit = source.new_zeros(source.numel())
            unit[index] = 1
            units = [unit.view(source.shape) if at == place else None for at in range(len(sources))]
            rows.append(filled(derivative(units), targets))
        shapes = [(*source.shape, *each.shape) if axis == 0 else (*each.shape, *source.shape) for each in targets]
        blocks.append([
            stack([row[at] for row in rows], axis).view(shape) if rows else source.new_zeros(shape)
            for at, shape in enumerate(shapes)
        ])  # fmt: skip
    return blocks


def reverse_jacobians(pullback: Pullback, primals: Sequence[Tensor]) -> Jacobians:
    """One backward pass for each element of the outputs."""
    return _sweep(pullback, pullback.outputs, primals, 0)


def forward_jacobians(function: Flat, primals: Sequence[Tensor], outputs: Sequence[Tensor]) -> Jacobians:
    """One forward pass for each element of the inputs."""
    _check_primals(primals)
    blocks = _sweep(lambda tangents: push_forward(function, primals, tangents)[1], primals, outputs, -1)
    return [[block[at] for block in blocks] for at in range(len(outputs))]
