"""The ONNX forms of the elementwise ops."""

from __future__ import annotations

import math
import operator

import numpy as np

from microdl.onnx._builder import OnnxExporterError, Value
from microdl.onnx._general import Form, node

_ONE_NODE = {
    "sub": "Sub", "div": "Div", "neg": "Neg", "reciprocal": "Reciprocal", "sqrt": "Sqrt", "exp": "Exp", "log": "Log",
    "sin": "Sin", "cos": "Cos", "tan": "Tan", "asin": "Asin", "acos": "Acos", "atan": "Atan", "sinh": "Sinh",
    "cosh": "Cosh", "tanh": "Tanh", "asinh": "Asinh", "acosh": "Acosh", "atanh": "Atanh", "erf": "Erf",
    "sigmoid": "Sigmoid", "pow": "Pow", "abs": "Abs",
}  # fmt: skip
_OF_BOOLS = {"Add": "Or", "Mul": "And", "Max": "Or", "Min": "And"}


def _is_float(x: Value) -> bool:
    return x.dtype.kind not in "biu"


def _arithmetic(type: str) -> Form:
    def form(x: Value, y: Value) -> Value:
        if type in ("Max", "Min") and x.builder.opset < 8 and x.shape != y.shape:
            raise OnnxExporterError(f"{x.builder.origin} needs opset 8 or later to broadcast")
        return x(_OF_BOOLS[type] if x.dtype == bool else type, y)

    return form


def _comparison(*types: str) -> Form:
    def form(x: Value, y: Value) -> Value:
        x, y = (each.cast(np.int32) if each.dtype == bool else each for each in (x, y))
        return x(types[0], y) if len(types) == 1 else x(types[0], y)("Or", x(types[1], y))

    return form


def _logical(type: str) -> Form:
    return lambda first, *others: first.cast(bool)(type, *(each.cast(bool) for each in others))


def _bitwise(type: str) -> Form:
    return lambda first, *others: first(type if first.dtype == bool else f"Bitwise{type}", *others)


def _rounding(form: Form) -> Form:
    return lambda x: form(x) if _is_float(x) else x


def _float_test(form: Form, otherwise: bool) -> Form:
    return lambda x: form(x) if _is_float(x) else x.builder.constant(otherwise)("Expand", x.shape)


def _round(x: Value, decimals: int) -> Value:
    if not _is_float(x):
        return _round(x.cast(np.float64), decimals).cast(x.dtype) if decimals < 0 else x
    scale = 10.0 ** abs(decimals)
    return (x * scale)("Round") / scale if decimals >= 0 else (x / scale)("Round") * scale


def _log1p(x: Value) -> Value:
    """The rounding of 1 + x would lose a small x. Dividing by what was really added puts it back."""
    total = x + 1
    added = total - 1
    return x("Abs")("Less", 0.5).where(added("Abs")("Greater", 0).where(total("Log") * (x / added), x), total("Log"))


def _expm1(x: Value) -> Value:
    series = x.like(1)
    for order in range(18 if x.dtype == np.float64 else 9, 1, -1):
        series = series * x / order + 1
    return x("Abs")("Less", 0.5).where(series * x, x("Exp") - 1)


def _hardsigmoid(x: Value) -> Value:
    return x("HardSigmoid", alpha=1 / 6, beta=0.5)


def _gelu_tanh(x: Value) -> Value:
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))("Tanh") + 1)


def _softplus(x: Value, beta: float, limit: float) -> Value:
    scaled = x * beta
    return scaled("Greater", limit).where(x, scaled("Softplus") / beta)


def _where(condition: Value, x: Value, y: Value) -> Value:
    if x.dtype == bool:  # which ONNX Runtime's Where does not take
        return condition("And", x)("Or", condition("Not")("And", y))
    return condition.where(x, y)


def _lerp(x: Value, end: Value, weight: Value) -> Value:
    gap = end - x
    if x.builder.opset < 9:  # which has no Where
        return x + gap * weight
    return weight("Abs")("Less", 0.5).where(x + gap * weight, end + gap * (weight - 1))


FORMS: dict[str, Form] = {
    **{name: node(type) for name, type in _ONE_NODE.items()},
    **{f"logical_{type.lower()}": _logical(type) for type in ("And", "Or", "Xor", "Not")},
    **{f"bitwise_{type.lower()}": _bitwise(type) for type in ("And", "Or", "Xor", "Not")},
    "add": _arithmetic("Add"),
    "mul": _arithmetic("Mul"),
    **dict.fromkeys(["maximum", "clamp_min"], _arithmetic("Max")),
    **dict.fromkeys(["minimum", "clamp_max"], _arithmetic("Min")),
    "eq": _comparison("Equal"),
    "ne": lambda x, y: x("Equal", y)("Not"),
    "lt": _comparison("Less"),
    "le": _comparison("Less", "Equal"),
    "gt": _comparison("Greater"),
    "ge": _comparison("Greater", "Equal"),
    "isnan": _float_test(node("IsNaN"), False),
    "isinf": _float_test(lambda x: x("Abs")("Equal", math.inf), False),
    "isfinite": _float_test(lambda x: x("Abs")("Less", math.inf), True),
    "sign": lambda x: x("Greater", 0).cast(x.dtype) - x("Less", 0).cast(x.dtype),  # 0 for a NaN, unlike Sign
    "floor": _rounding(node("Floor")),
    "ceil": _rounding(node("Ceil")),
    "trunc": _rounding(lambda x: x("Abs")("Floor") * x("Sign")),
    "round": _round,
    "add_scaled": lambda x, y, alpha: x + y * alpha,
    "addcmul": lambda x, first, second, value: x + value * first * second,
    "addcdiv": lambda x, first, second, value: x + value * first / second,
    "lerp": _lerp,
    "square": lambda x: x * x,
    "rsqrt": lambda x: x("Sqrt")("Reciprocal"),
    "exp2": lambda x: x.like(2)("Pow", x),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: x("Log") / math.log(2),
    "log10": lambda x: x("Log") / math.log(10),
    "where": _where,
    "remainder": operator.mod,
    "fmod": lambda x, y: x("Mod", y, fmod=1) if _is_float(x) else x - x / y * y,
    "floor_divide": operator.floordiv,
    # Activations
    "relu": lambda x: x("Relu") if _is_float(x) else x("Max", 0),
    **dict.fromkeys(["leaky_relu", "leaky_relu_inplace"], lambda x, slope: x("LeakyRelu", alpha=float(slope))),
    **dict.fromkeys(["clamp", "hardtanh", "hardtanh_inplace"], lambda x, low, high: x("Clip", low * 1.0, high * 1.0)),
    **dict.fromkeys(["elu", "elu_inplace"], lambda x, alpha: x("Elu", alpha=float(alpha))),
    "gelu": lambda x: x * ((x / math.sqrt(2))("Erf") + 1) * 0.5,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * x("Sigmoid"),
    "softplus": _softplus,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "logsigmoid": lambda x: x("Neg")("Softplus")("Neg"),
}
