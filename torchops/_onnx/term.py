"""Term: a value in the ONNX graph being recorded, with its dtype and Python's operators.

What is written with terms runs in ONNX Runtime for every type that programs compute in, and keeps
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

# Their annotations describe scripts, not the values that the exporter records.
op: Any = opset18
_op19: Any = opset19

_FLOAT8_OPSET = 19


@dataclass(frozen=True, eq=False)
class Term:
    """It has at least one dimension. The exporter would drop ``x + 1e-9`` with a 0-d constant.

    Attributes:
        known: its value, if it is a number.
        single: whether it has one element, and so may become a constant later.
    """

    value: Any
    dtype: torch.dtype
    known: float | None = None
    single: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def like(self, other: Operand) -> Term:
        return other if isinstance(other, Term) else number(other, self.dtype)

    def apply(self, name: str, *others: Operand, **attributes: Any) -> Term:
        """An ONNX operator whose result has the type of its operands."""
        terms = [self, *map(self.like, others)]
        value = getattr(op, name)(*(term.value for term in terms), **attributes)
        return Term(value, self.dtype, single=all(term.single for term in terms))

    def to(self, dtype: torch.dtype) -> Term:
        """ONNX's own Cast: only for what that defines, such as exact and wrapping conversions."""
        if dtype == self.dtype:
            return self
        if is_float8(dtype) or is_float8(self.dtype):
            _require_float8()
            saturate = int(not is_float8(dtype))  # it may be off only for a float8 target
            value = _op19.Cast(self.value, to=CODES[dtype], saturate=saturate)
        else:
            value = op.Cast(self.value, to=CODES[dtype])
        return Term(value, dtype, single=self.single)

    def moved(self, name: str, *arguments: Any) -> Term:
        """Reshape or Expand, which ONNX Runtime does not have for every narrow float."""
        wide = self.to(compute_type(self.dtype))
        return Term(getattr(op, name)(wide.value, *arguments), wide.dtype).to(self.dtype)

    def shape(self) -> Any:
        # ONNX Runtime has no Shape for float8 before opset 21, and removes a Cast just before one.
        return op.Shape((-self.to(torch.float32) if is_float8(self.dtype) else self).value)

    def clip(self, low: float, high: float) -> Term:
        """For floats. ONNX does not say what becomes of NaN."""
        bounds = (_constant(bound, self.dtype) for bound in (low, high))
        return Term(op.Clip(self.value, *bounds), self.dtype, single=self.single)

    def where(self, chosen: Operand, other: Operand, dtype: torch.dtype | None = None) -> Term:
        """`chosen` where this is true. `dtype` is needed if both are numbers."""
        dtype = dtype or next(x.dtype for x in (chosen, other) if isinstance(x, Term))
        a, b = (x if isinstance(x, Term) else number(x, dtype) for x in (chosen, other))
        if dtype == torch.bool:
            return (self & a) | (~self & b)
        if not dtype.is_floating_point:
            # ONNX Runtime's Where takes few integer types.
            carrier = torch.int64 if dtype.itemsize == 8 else torch.int32
            return self._where(a.to(carrier), b.to(carrier)).to(dtype)
        # It also turns -0 into 0 in its first branch, though not in its second.
        if _is_never_minus_zero(a):
            return self._where(a, b)
        if _is_never_minus_zero(b):
            return (~self)._where(b, a)
        return self._where(a.like(1), b) * (~self)._where(a.like(1), a)

    def _where(self, a: Term, b: Term) -> Term:
        single = self.single and a.single and b.single
        return Term(op.Where(self.value, a.value, b.value), a.dtype, single=single)

    def _arithmetic(self, name: str, other: Operand) -> Term:
        other = self.like(other)
        return self._guarded(other).apply(name, other._guarded(self))

    def _guarded(self, other: Term) -> Term:
        """ONNX Runtime drops an operation with one constant that, as a float32, is 0 or 1."""
        if self.dtype != torch.float64 or not self.single or other.single:
            return self
        if self.known is not None:
            rounded = torch.tensor(self.known, dtype=torch.float32, device="cpu").item()
            if rounded == self.known or rounded not in (0, 1):
                return self
        return self.moved("Expand", other.shape())

    def _test(self, name: str, other: Operand) -> Term:
        a, b = self, self.like(other)
        if a.dtype == torch.bool:
            a, b = a.to(torch.uint8), b.to(torch.uint8)
        result = a.apply(name, b)
        return Term(result.value, torch.bool, single=result.single)

    def _bitwise(self, name: str, other: Operand) -> Term:
        return self.apply(name if self.dtype == torch.bool else f"Bitwise{name}", other)

    def __add__(self, other: Operand) -> Term:
        return self._arithmetic("Add", other)

    def __sub__(self, other: Operand) -> Term:
        return self._arithmetic("Sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self._arithmetic("Mul", other)

    def __truediv__(self, other: Operand) -> Term:
        return self._arithmetic("Div", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.apply("Neg") if self.dtype.is_signed else 0 - self

    def __abs__(self) -> Term:
        return self.apply("Abs")

    def __and__(self, other: Operand) -> Term:
        return self._bitwise("And", other)

    def __or__(self, other: Operand) -> Term:
        return self._bitwise("Or", other)

    def __xor__(self, other: Operand) -> Term:
        return self._bitwise("Xor", other)

    def __invert__(self) -> Term:
        """For bools. Given a Not, ONNX Runtime would swap the branches of a Where after it."""
        return self ^ True

    def eq(self, other: Operand) -> Term:
        return self._test("Equal", other)

    def is_nan(self) -> Term:
        return Term(op.IsNaN(self.value), torch.bool, single=self.single)

    def __lt__(self, other: Operand) -> Term:
        return self._test("Less", other)

    def __le__(self, other: Operand) -> Term:
        return self._test("LessOrEqual", other)

    def __gt__(self, other: Operand) -> Term:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Term:
        return self.like(other) <= self


Operand = Term | float


def number(value: float, dtype: torch.dtype) -> Term:
    """An integer wraps into `dtype`."""
    if not dtype.is_floating_point and dtype != torch.bool:
        value = wrap(int(value), dtype)
    return Term(_constant([value], dtype), dtype, known=value, single=True)


def sizes(*values: int) -> Any:
    return _constant(values, torch.int64)


def _constant(values: Any, dtype: torch.dtype) -> Any:
    with numpy.errstate(over="ignore"):
        return op.Constant(value=ir.tensor(numpy.array(values, dtype=name_of(dtype))))


def _is_never_minus_zero(x: Term) -> bool:
    return x.known is not None and (x.known != 0 or math.copysign(1, x.known) > 0)


def _require_float8() -> None:
    opset = getattr(evaluator.default(), "opset", None)
    if opset is not None and opset.version < _FLOAT8_OPSET:
        raise ValueError(
            f"torchops.onnx: float8 needs opset_version={_FLOAT8_OPSET} or later, "
            f"got {opset.version}"
        )
