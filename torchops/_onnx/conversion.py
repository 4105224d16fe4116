"""The conversion rules in ONNX.

ONNX's Cast leaves overflow into an integer undefined, and ONNX Runtime's goes to a narrow float by
way of float32. So a value is clamped and rounded first, and Cast is left with nothing to decide.
"""

from __future__ import annotations

import math

import torch

from torchops._dtypes import compute_type, is_float8, is_narrow_float
from torchops._onnx.term import Term

# The bits after the point. torch.finfo's eps is wrong for float8_e5m2fnuz.
MANTISSA = {
    torch.float64: 52,
    torch.float32: 23,
    torch.float16: 10,
    torch.bfloat16: 7,
    torch.float8_e4m3fn: 3,
    torch.float8_e4m3fnuz: 3,
    torch.float8_e5m2: 2,
    torch.float8_e5m2fnuz: 2,
}
_FLOAT64_DIGITS = 53
_E5M2_OVERFLOWS = 61440


def convert(x: Term, dtype: torch.dtype, *, saturate: bool = False) -> Term:
    if x.dtype == dtype and not saturate:
        return x
    x = x.to(compute_type(x.dtype))
    if dtype == torch.bool:
        return x if x.dtype == dtype else ~x.eq(0)
    if dtype.is_floating_point:
        return _to_float(x, dtype, saturate)
    if x.is_float:
        return _float_to_integer(x, dtype)
    if saturate and x.dtype != torch.bool:
        have, want = torch.iinfo(x.dtype), torch.iinfo(dtype)
        if want.min > have.min:
            x = (x < want.min).where(want.min, x)
        if want.max < have.max:
            x = (x > want.max).where(want.max, x)
    return x.to(dtype)


def _to_float(x: Term, dtype: torch.dtype, saturate: bool) -> Term:
    if not x.is_float:
        if not is_narrow_float(dtype):
            return x.to(dtype)
        # What float32 cannot hold exactly overflows every narrow float but bfloat16.
        exact = dtype != torch.bfloat16 or x.dtype.itemsize <= 2
        x = x.to(torch.float32) if exact else _sticky_float64(x)
    elif dtype == torch.float64:
        x = x.to(dtype)
    elif is_narrow_float(dtype) and not is_float8(dtype) and _was_rounded_by_a_cast(x):
        x = x.to(torch.float64)

    if saturate or (is_float8(dtype) and dtype != torch.float8_e5m2):
        largest = torch.finfo(dtype).max
        x = (x > largest).where(largest, (x < -largest).where(-largest, x))
    if is_narrow_float(dtype) and x.dtype == torch.float64:
        x = _round_to_grid(x, dtype).to(torch.float32)
    if dtype == torch.float8_e5m2 and not saturate:
        # ONNX Runtime gives NaN for the values that round up to 65536.
        x = x * (abs(x) >= _E5M2_OVERFLOWS).where(math.inf, 1, x.dtype)
    return x.to(dtype)


def _was_rounded_by_a_cast(x: Term) -> bool:
    """The exporter would merge that Cast with one that follows it, and lose its rounding."""
    producer = x.value.producer()
    while producer is not None and producer.op_type in ("Identity", "Reshape"):
        producer = producer.inputs[0].producer()
    if producer is None or producer.op_type != "Cast":
        return False
    source = producer.inputs[0].dtype
    return source is None or source.itemsize >= 4


def _round_to_grid(x: Term, dtype: torch.dtype) -> Term:
    """The nearest value of a narrow float, ties to even, as if it had no largest one."""
    info = torch.finfo(dtype)
    # The logarithm can be off by one only next to a power of two, which is on both grids.
    exponent = (abs(x).apply("Log") * math.log2(math.e)).apply("Floor")
    exponent = exponent.clip(math.log2(info.tiny), math.ceil(math.log2(info.max)))
    step = x.like(2).apply("Pow", exponent - MANTISSA[dtype])
    return (x / step).apply("Round") * step


def _sticky_float64(x: Term) -> Term:
    """An integer as a float64 whose last bit records whether any bit was dropped."""
    if x.dtype.itemsize == 8:
        low = (1 << 64 - _FLOAT64_DIGITS) - 1
        folded = (x | ((x & low) + low)) & ~low
        x = (abs(x.to(torch.float64)) < 2.0**_FLOAT64_DIGITS).where(x, folded)
    return x.to(torch.float64)


def _float_to_integer(x: Term, dtype: torch.dtype) -> Term:
    info = torch.iinfo(dtype)
    x = x.is_nan().where(0, x)
    if info.bits >= 32:
        x = x.to(torch.float64)
    if info.bits < 64:
        return x.clip(info.min, info.max).to(dtype)
    limit = float(info.max + 1)
    return (x >= limit).where(info.max, x.clip(info.min, math.nextafter(limit, 0)).to(dtype))
