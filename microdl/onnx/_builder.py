"""An ONNX graph under construction, as plain data, and values that add nodes to it as they are combined."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from microdl.onnx._sizes import Formulas, Free, is_free

# What later opsets take as inputs was once attributes: the first such opset, and the attributes' names.
_ONCE_ATTRIBUTES = {
    "Slice": (10, ["starts", "ends", "axes", "steps"]),
    "TopK": (10, ["k"]),
    "Clip": (11, ["min", "max"]),
    "Pad": (11, ["pads"]),
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, ["axes"])),
    **dict.fromkeys(["ReduceMax", "ReduceMin"], (18, ["axes"])),
}


class OnnxExporterError(RuntimeError):
    """A model does something that cannot be exported."""


class Node(NamedTuple):
    """One ONNX node. `origin` is the op that it comes from."""

    type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    origin: str


class Builder:
    """The nodes and constants so far."""

    def __init__(self, opset: int) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.opset, self.origin, self.formulas = opset, "", Formulas()
        self.size_of = functools.cache(
            lambda name, axis: Value(self, name, np.dtype(np.int64))("Shape")("Gather", axis)
        )

    def constant(self, values: Any, dtype: Any = None) -> Value:
        """A value that is stored in the model."""
        name = f"/constant_{len(self.constants)}"
        array = self.constants[name] = np.asarray(values, dtype)
        return Value(self, name, array.dtype, array.shape)

    def computed(self, numbers: Any, dtype: Any = np.int64) -> Value:
        """A number or a list of them, in which a Free is worked out from the sizes when the model runs."""
        if not is_free(numbers):
            return self.constant(numbers, dtype)
        if not isinstance(numbers, Free):
            first, *others = (self.computed(each, dtype).reshape(1) for each in numbers)
            return first("Concat", *others, axis=0)
        if (value := self.formulas.explain(numbers)) is None:
            raise OnnxExporterError(
                f"a number that {self.origin} uses changes from call to call ({numbers.samples[:6].tolist()}), "
                "and not in step with the free sizes"
            )
        return value if value.dtype == dtype else value.cast(dtype)

    def range(self, count: Any, dtype: Any = np.int64) -> Value:
        """0, 1, and so on below `count`, which may be a Free or a Value."""
        if isinstance(count, int) and self.opset < 11:
            return self.constant(np.arange(count), dtype)
        return self.constant(0, dtype)("Range", count, 1)


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor in the ONNX graph. `shape`, which may hold Frees, and `dtype` are sure only for an op's arguments."""

    builder: Builder
    name: str
    dtype: np.dtype[Any]
    shape: tuple[Any, ...] = ()

    def publish_sizes(self) -> None:
        """Let formulas read this tensor's free sizes."""
        for axis, size in enumerate(self.shape):
            if isinstance(size, Free):
                self.builder.formulas.learn(size, functools.partial(self.builder.size_of, self.name, axis))

    def like(self, other: Any) -> Value:
        """`other` as a value: a number in this one's dtype, a tuple or list as int64, an array as it is."""
        if isinstance(other, Value):
            return other
        dtype = np.int64 if isinstance(other, (tuple, list)) else getattr(other, "dtype", self.dtype)
        return self.builder.computed(other, dtype)

    def __call__(self, type: str, *others: Any, output: int = 0, **attributes: Any) -> Value:
        """Add a node whose inputs are this value and `others`, where None leaves one out."""
        builder = self.builder
        since, names = _ONCE_ATTRIBUTES.get(type, (0, []))
        if builder.opset < since:
            others, attributes = (), attributes | dict(zip(names, others, strict=False))
        if is_free(*attributes.values()):
            raise OnnxExporterError(
                f"the options of {builder.origin} cannot follow a free size in opset {builder.opset}"
            )
        inputs = [self.name, *("" if each is None else self.like(each).name for each in others)]
        outputs = [f"/{type}_{len(builder.nodes)}_{place}" for place in range(output + 1)]
        builder.nodes.append(Node(type, inputs, outputs, attributes, builder.origin))
        return Value(builder, outputs[output], self.dtype)

    def cast(self, dtype: Any) -> Value:
        """The same in another NumPy dtype."""
        return dataclasses.replace(self("Cast", to=np.dtype(dtype)), dtype=np.dtype(dtype))

    def reshape(self, *shape: Any) -> Value:
        """The same elements under another shape."""
        return self("Reshape", shape)

    def where(self, chosen: Any, otherwise: Any) -> Value:
        """`chosen` where this is true, and `otherwise` elsewhere. One of them may be a number."""
        model = chosen if isinstance(chosen, Value) else otherwise
        return dataclasses.replace(self("Where", model.like(chosen), model.like(otherwise)), dtype=model.dtype)

    def __add__(self, other: Any) -> Value:
        return self("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self("Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self("Div", other)

    def __mod__(self, other: Any) -> Value:
        if self.dtype.kind in "iu":
            return self("Mod", other)
        rest, other = self("Mod", other, fmod=1), self.like(other)
        return (rest("Sign") * other("Sign"))("Less", 0).where(rest + other, rest)

    def __floordiv__(self, other: Any) -> Value:
        if self.dtype.kind in "iu":
            return (self - self % other) / other
        # 1 / 0.1 rounds to 10, but 0.1 fits into 1 only nine times: so take the remainder off first.
        rest, other = self("Mod", other, fmod=1), self.like(other)
        quotient = ((self - rest) / other)("Round") - (rest("Sign") * other("Sign"))("Less", 0).cast(self.dtype)
        return other("Equal", 0).where(self / other, quotient)
