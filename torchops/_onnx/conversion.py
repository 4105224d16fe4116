"""The conversion rules of `cast`, written in ONNX operators.

ONNX's Cast leaves overflow into an integer undefined, and ONNX Runtime's goes to a narrow float by
way of float32. So a value is clamped and rounded first, and Cast is left with nothing to decide.
"""

from __future__ import annotations

import math

import torch

from torchops._dtypes import compute_type, is_float8, is_narrow_float
from torchops._onnx.onnx_value import OnnxValue
from torchops._program import saturation
from torchops._program.saturation import MANTISSA

_E5M2_OVERFLOWS = 61440


def convert(x: OnnxValue, dtype: torch.dtype, *, saturate: bool = False) -> OnnxValue:
    if x.dtype == dtype and not saturate:
        return x
    x = x.to(compute_type(x.dtype))
    if dtype == torch.bool:
        return x if x.dtype == dtype else ~x.eq(0)
    if dtype.is_floating_point:
        return _to_float(x, dtype, saturate)
    if x.is_float:
        wide = x.to(torch.float64) if dtype.itemsize >= 4 else x
        return saturation.truncated(wide, dtype, dtype)  # type: ignore[no-any-return]
    return (saturation.within(x, dtype) if saturate and x.dtype != torch.bool else x).to(dtype)


def _to_float(x: OnnxValue, dtype: torch.dtype, saturate: bool) -> OnnxValue:
    if not x.is_float:
        if not is_narrow_float(dtype):
            return x.to(dtype)
        # What float32 cannot hold exactly overflows every narrow float but bfloat16.
        exact = dtype != torch.bfloat16 or x.dtype.itemsize <= 2
        x = x.to(torch.float32) if exact else saturation.sticky_float64(x)
    elif dtype == torch.float64:
        x = x.to(dtype)
    elif is_narrow_float(dtype) and not is_float8(dtype) and _was_rounded_by_a_cast(x):
        x = x.to(torch.float64)

    if saturate or (is_float8(dtype) and dtype != torch.float8_e5m2):
        largest = torch.finfo(dtype).max
        x = saturation.clamped(x, -largest, largest)
    if is_narrow_float(dtype) and x.dtype == torch.float64:
        x = _round_to_grid(x, dtype).to(torch.float32)
    if dtype == torch.float8_e5m2 and not saturate:
        # ONNX Runtime gives NaN for the values that round up to 65536.
        x = x * (abs(x) >= _E5M2_OVERFLOWS).where(math.inf, 1, x.dtype)
    return x.to(dtype)


def _was_rounded_by_a_cast(x: OnnxValue) -> bool:
    """Whether a rounding Cast made `x`. The exporter would merge it into the next, and lose it."""
    producer = x.value.producer()
    while producer is not None and producer.op_type in ("Identity", "Reshape"):
        producer = producer.inputs[0].producer()
    if producer is None or producer.op_type != "Cast":
        return False
    source = producer.inputs[0].dtype
    return source is None or source.itemsize >= 4


def _round_to_grid(x: OnnxValue, dtype: torch.dtype) -> OnnxValue:
    """Rounds to the nearest value of a narrow float, ties to even, as if it had no largest one."""
    info = torch.finfo(dtype)
    # The logarithm can be off by one only next to a power of two, which is on both grids.
    exponent = (abs(x).apply("Log") * math.log2(math.e)).apply("Floor")
    exponent = exponent.clip(math.log2(info.tiny), math.ceil(math.log2(info.max)))
    step = x.like(2).apply("Pow", exponent - MANTISSA[dtype])
    return (x / step).apply("Round") * step
