"""The integer primitives that ONNX lacks, or leaves undefined for some operands."""

from __future__ import annotations

import torch

from torchops._onnx.onnx_value import OnnxValue


def quotient(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    """Divides, truncating. It avoids x / 0 and INT_MIN / -1, which would stop the runtime."""
    by_zero = b.eq(0)
    if not a.dtype.is_signed:
        return by_zero.where(0, a / by_zero.where(1, b))
    # For a divisor of 0 or -1, the product is the answer.
    special = by_zero | b.eq(-1)
    return special.where(a * b, a / special.where(1, b))


def power(base: OnnxValue, exponent: OnnxValue) -> OnnxValue:
    """Exponentiates by squaring, as ONNX Runtime's Pow goes through float64 and does not wrap."""
    known = exponent.known
    steps = torch.iinfo(base.dtype).max.bit_length()
    if known is not None:
        steps = max(int(known), 1).bit_length()
    result, factor = base.like(1), base
    for bit in range(steps):
        result = result * (exponent & (1 << bit)).eq(0).where(1, factor)
        factor = factor * factor
    if not base.dtype.is_signed:
        return result
    of_unit = (exponent & 1).eq(0).where(1, base)
    return (exponent < 0).where((base.eq(1) | base.eq(-1)).where(of_unit, 0), result)


def shift_left(a: OnnxValue, count: OnnxValue) -> OnnxValue:
    return _shift(a, count, "LEFT")


def shift_right(a: OnnxValue, count: OnnxValue) -> OnnxValue:
    if not a.dtype.is_signed:
        return _shift(a, count, "RIGHT")
    sign = -(a < 0).to(a.dtype)
    return _shift(a ^ sign, count, "RIGHT") ^ sign


def _shift(a: OnnxValue, count: OnnxValue, direction: str) -> OnnxValue:
    """Shifts logically. A count that is negative, or at least the width, gives 0."""
    unsigned = torch.uint64 if a.dtype.itemsize == 8 else torch.uint32
    count, last = count.to(unsigned), 8 * a.dtype.itemsize - 1
    shifted = a.to(unsigned).apply("BitShift", count & last, direction=direction)
    return (count <= last).where(shifted.to(a.dtype), 0)
