"""OnnxValue: a value in the ONNX graph being recorded, with its dtype and Python's operators.

Code that uses it runs in ONNX Runtime for every dtype that programs compute in, and keeps
its meaning under the optimisers of the exporter and of the runtime.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from onnxscript import evaluator, ir, opset18, opset19

from torchops._dtypes import compute_type, is_float8, name_of, wrap
from torchops._ort.dtypes import CODES

# The opsets are typed Any, as their annotations describe scripts and not recorded values.
op: Any = opset18
_op19: Any = opset19

_FLOAT8_OPSET = 19


@dataclass(frozen=True, eq=False)
class OnnxValue:
    """A graph value of rank 1 or more: the exporter would drop ``x + 1e-9`` with a 0-d constant.

    Attributes:
        known: its value, if it is a number.
        is_single: whether it has one element, and so may become a constant later.
    """

    value: Any
    dtype: torch.dtype
    known: float | None = None
    is_single: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def like(self, other: Operand) -> OnnxValue:
        """Returns `other` as an OnnxValue. A number becomes a constant of this dtype."""
        return other if isinstance(other, OnnxValue) else number(other, self.dtype)

    def apply(self, name: str, *others: Operand, **attributes: Any) -> OnnxValue:
        """Applies the ONNX operator `name`, whose result must have the dtype of its operands."""
        operands = [self, *map(self.like, others)]
        value = getattr(op, name)(*(x.value for x in operands), **attributes)
        return OnnxValue(value, self.dtype, is_single=all(x.is_single for x in operands))

    def to(self, dtype: torch.dtype) -> OnnxValue:
        """Applies ONNX's Cast, for the conversions that it defines, such as exact ones."""
        if dtype == self.dtype:
            return self
        if is_float8(dtype) or is_float8(self.dtype):
            _require_float8()
            saturate = int(not is_float8(dtype))  # Only a float8 target may have it off.
            value = _op19.Cast(self.value, to=CODES[dtype], saturate=saturate)
        else:
            value = op.Cast(self.value, to=CODES[dtype])
        return OnnxValue(value, dtype, is_single=self.is_single)

    def reshaped(self, name: str, *arguments: Any) -> OnnxValue:
        """Applies Reshape or Expand in the compute type: ONNX Runtime lacks some narrow floats."""
        wide = self.to(compute_type(self.dtype))
        return OnnxValue(getattr(op, name)(wide.value, *arguments), wide.dtype).to(self.dtype)

    def shape(self) -> Any:
        # ONNX Runtime has no Shape for float8 before opset 21, and removes a Cast just before one.
        return op.Shape((-self.to(torch.float32) if is_float8(self.dtype) else self).value)

    def clip(self, low: float, high: float) -> OnnxValue:
        """Clamps a float. ONNX does not say what becomes of NaN."""
        bounds = (_constant(bound, self.dtype) for bound in (low, high))
        return OnnxValue(op.Clip(self.value, *bounds), self.dtype, is_single=self.is_single)

    def where(self, chosen: Operand, other: Operand, dtype: torch.dtype | None = None) -> OnnxValue:
        """Selects `chosen` where this is true, or else `other`. Two numbers need a `dtype`."""
        dtype = dtype or next(x.dtype for x in (chosen, other) if isinstance(x, OnnxValue))
        a, b = (x if isinstance(x, OnnxValue) else number(x, dtype) for x in (chosen, other))
        if dtype == torch.bool:
            return (self & a) | (~self & b)
        if not dtype.is_floating_point:
            # ONNX Runtime's Where takes few integer types.
            wide_dtype = torch.int64 if dtype.itemsize == 8 else torch.int32
            return self._where(a.to(wide_dtype), b.to(wide_dtype)).to(dtype)
        # ONNX Runtime's Where turns -0 into 0 in its first branch, though not in its second.
        if _is_never_minus_zero(a):
            return self._where(a, b)
        if _is_never_minus_zero(b):
            return (~self)._where(b, a)
        return self._where(a.like(1), b) * (~self)._where(a.like(1), a)

    def _where(self, a: OnnxValue, b: OnnxValue) -> OnnxValue:
        is_single = self.is_single and a.is_single and b.is_single
        return OnnxValue(op.Where(self.value, a.value, b.value), a.dtype, is_single=is_single)

    def _arithmetic(self, name: str, other: Operand) -> OnnxValue:
        other = self.like(other)
        return self._kept_from_folding(other).apply(name, other._kept_from_folding(self))

    def _kept_from_folding(self, other: OnnxValue) -> OnnxValue:
        """Expands a float64 scalar to the shape of `other`, where it might be optimised away.

        ONNX Runtime drops an operation with a scalar constant that, as a float32, is 0 or 1.
        """
        if self.dtype != torch.float64 or not self.is_single or other.is_single:
            return self
        if self.known is not None:
            rounded = torch.tensor(self.known, dtype=torch.float32, device="cpu").item()
            if rounded == self.known or rounded not in (0, 1):
                return self
        return self.reshaped("Expand", other.shape())

    def _test(self, name: str, other: Operand) -> OnnxValue:
        a, b = self, self.like(other)
        if a.dtype == torch.bool:
            a, b = a.to(torch.uint8), b.to(torch.uint8)
        result = a.apply(name, b)
        return OnnxValue(result.value, torch.bool, is_single=result.is_single)

    def _bitwise(self, name: str, other: Operand) -> OnnxValue:
        return self.apply(name if self.dtype == torch.bool else f"Bitwise{name}", other)

    def __add__(self, other: Operand) -> OnnxValue:
        return self._arithmetic("Add", other)

    def __sub__(self, other: Operand) -> OnnxValue:
        return self._arithmetic("Sub", other)

    def __rsub__(self, other: float) -> OnnxValue:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> OnnxValue:
        return self._arithmetic("Mul", other)

    def __truediv__(self, other: Operand) -> OnnxValue:
        return self._arithmetic("Div", other)

    def __rtruediv__(self, other: float) -> OnnxValue:
        return self.like(other) / self

    def __neg__(self) -> OnnxValue:
        return self.apply("Neg") if self.dtype.is_signed else 0 - self

    def __abs__(self) -> OnnxValue:
        return self.apply("Abs")

    def __and__(self, other: Operand) -> OnnxValue:
        return self._bitwise("And", other)

    def __or__(self, other: Operand) -> OnnxValue:
        return self._bitwise("Or", other)

    def __xor__(self, other: Operand) -> OnnxValue:
        return self._bitwise("Xor", other)

    def __invert__(self) -> OnnxValue:
        """Negates a bool by Xor. Given a Not, ONNX Runtime would swap a later Where's branches."""
        return self ^ True

    def eq(self, other: Operand) -> OnnxValue:
        return self._test("Equal", other)

    def is_nan(self) -> OnnxValue:
        return OnnxValue(op.IsNaN(self.value), torch.bool, is_single=self.is_single)

    def __lt__(self, other: Operand) -> OnnxValue:
        return self._test("Less", other)

    def __le__(self, other: Operand) -> OnnxValue:
        return self._test("LessOrEqual", other)

    def __gt__(self, other: Operand) -> OnnxValue:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> OnnxValue:
        return self.like(other) <= self


Operand = OnnxValue | float


def number(value: float, dtype: torch.dtype) -> OnnxValue:
    """Returns a constant of one element. An integer wraps into `dtype`."""
    if not dtype.is_floating_point and dtype != torch.bool:
        value = wrap(int(value), dtype)
    return OnnxValue(_constant([value], dtype), dtype, known=value, is_single=True)


def sizes(*values: int) -> Any:
    """Returns a raw 1-d int64 constant, such as ONNX takes for shapes and axes."""
    return _constant(values, torch.int64)


def _constant(values: Any, dtype: torch.dtype) -> Any:
    with numpy.errstate(over="ignore"):
        return op.Constant(value=ir.tensor(numpy.array(values, dtype=name_of(dtype))))


def _is_never_minus_zero(x: OnnxValue) -> bool:
    return x.known is not None and (x.known != 0 or math.copysign(1, x.known) > 0)


def _require_float8() -> None:
    opset = getattr(evaluator.default(), "opset", None)
    if opset is not None and opset.version < _FLOAT8_OPSET:
        raise ValueError(
            f"torchops.onnx: float8 needs opset_version={_FLOAT8_OPSET} or later, "
            f"got {opset.version}"
        )
