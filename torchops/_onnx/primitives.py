"""The ONNX form of each primitive of torchops._program.primitives."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from torchops._onnx import floats, integers
from torchops._onnx.onnx_value import OnnxValue

Translation = Callable[..., OnnxValue]


def _standard(name: str) -> Translation:
    return lambda *operands: operands[0].apply(name, *operands[1:])


def _in_float64(formula: Translation) -> Translation:
    return lambda *operands: formula(*(x.to(torch.float64) for x in operands)).to(operands[0].dtype)


def _standard_in_float32(name: str, formula: Translation) -> Translation:
    return lambda x: x.apply(name) if x.dtype == torch.float32 else formula(x)


def _extreme(a: OnnxValue, b: OnnxValue, a_wins: OnnxValue) -> OnnxValue:
    """Selects `a` where it wins or is NaN. ONNX does not say what Max and Min do with NaN."""
    return (a_wins | a.is_nan() if a.is_float else a_wins).where(a, b)


PRIMITIVES: dict[str, Translation] = {
    "add": lambda a, b: a | b if a.dtype == torch.bool else a + b,
    "sub": operator.sub,
    "mul": lambda a, b: a & b if a.dtype == torch.bool else a * b,
    "div": operator.truediv,
    "neg": operator.neg,
    "magnitude": abs,
    "quotient": integers.quotient,
    "integer_power": integers.power,
    "maximum": lambda a, b: _extreme(a, b, a > b),
    "minimum": lambda a, b: _extreme(a, b, a < b),
    "where": OnnxValue.where,
    "eq": OnnxValue.eq,
    "ne": lambda a, b: ~a.eq(b),
    "lt": operator.lt,
    "le": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": integers.shift_left,
    "bitwise_right_shift": integers.shift_right,
    "sign_bit": floats.sign_bit,
    "copysign": floats.copysign,
    "floor": _standard("Floor"),
    "ceil": _standard("Ceil"),
    "trunc": floats.trunc,
    "rint": _standard("Round"),
    "float_remainder": lambda a, b: a.apply("Mod", b, fmod=1),
    "power": _standard("Pow"),
    "sqrt": _standard("Sqrt"),
    "rsqrt": lambda x: 1 / x.apply("Sqrt"),
    "hypot": _in_float64(floats.hypot),
    "exp": _standard("Exp"),
    "exp2": lambda x: x.like(2).apply("Pow", x),
    "expm1": _in_float64(floats.expm1),
    "log": floats.log,
    "log2": _in_float64(lambda x: floats.logarithm(x, 2)),
    "log10": _in_float64(lambda x: floats.logarithm(x, 10)),
    "log1p": _in_float64(floats.log1p),
    "sin": _standard("Sin"),
    "cos": _standard("Cos"),
    "tan": _standard_in_float32("Tan", floats.tan),
    "asin": _standard_in_float32("Asin", floats.asin),
    "acos": _standard_in_float32("Acos", floats.acos),
    "atan": _standard_in_float32("Atan", floats.atan),
    "atan2": _in_float64(floats.atan2),
    "sinh": _standard_in_float32("Sinh", floats.sinh),
    "cosh": _standard_in_float32("Cosh", floats.cosh),
    "tanh": _standard("Tanh"),
    "asinh": _standard_in_float32("Asinh", floats.asinh),
    "acosh": _standard_in_float32("Acosh", floats.acosh),
    "atanh": _standard_in_float32("Atanh", floats.atanh),
    "erf": _standard_in_float32("Erf", floats.erf),
    "erfc": _in_float64(floats.erfc),
    # ONNX Runtime's Sigmoid has no correct digit left at -17.
    "sigmoid": lambda x: 1 / ((-x).apply("Exp") + 1),
    "gate": lambda x, a: x / ((-a).apply("Exp") + 1),
}
