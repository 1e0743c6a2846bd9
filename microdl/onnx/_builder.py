"""An ONNX graph under construction, as plain data, and values that add nodes to it as they are combined."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from microdl._size import Shape

OPSET = 13  # old enough for any runtime, and converts upward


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

    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.prefix, self.origin = prefix, ""

    def constant(self, values: Any, dtype: Any = None) -> Value:
        """A value that is stored in the model."""
        name = f"{self.prefix}/constant_{len(self.constants)}"
        array = self.constants[name] = np.asarray(values, dtype)
        return Value(self, name, array.dtype, array.shape)


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor in the ONNX graph. `shape` and `dtype` are sure only for an op's arguments and result."""

    builder: Builder
    name: str
    dtype: np.dtype[Any]
    shape: Shape = ()

    def like(self, other: Any) -> Value:
        """`other` as a value: a number in this one's dtype, a tuple or list as int64, an array as it is."""
        if isinstance(other, Value):
            return other
        dtype = np.int64 if isinstance(other, (tuple, list)) else getattr(other, "dtype", self.dtype)
        return self.builder.constant(other, dtype)

    def __call__(self, type: str, *others: Any, output: int = 0, **attributes: Any) -> Value:
        """Add a node whose inputs are this value and `others`, where None leaves one out."""
        builder = self.builder
        inputs = [self.name, *("" if each is None else self.like(each).name for each in others)]
        outputs = [f"{builder.prefix}/{type}_{len(builder.nodes)}_{place}" for place in range(output + 1)]
        builder.nodes.append(Node(type, inputs, outputs, attributes, builder.origin))
        return Value(builder, outputs[output], self.dtype)

    def cast(self, dtype: Any) -> Value:
        """The same in another NumPy dtype."""
        return dataclasses.replace(self("Cast", to=np.dtype(dtype)), dtype=np.dtype(dtype))

    def reshape(self, *shape: int) -> Value:
        """The same elements under another shape."""
        return self("Reshape", shape)

    def __add__(self, other: Any) -> Value:
        return self("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self("Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self("Div", other)
