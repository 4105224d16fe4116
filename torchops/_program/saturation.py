"""Clamps and rounds a value before a cast, so that any backend's plain cast follows our rules.

The functions take any value with Python's operators, `to` and `where`: a program's, or ONNX's.
"""

from __future__ import annotations

from typing import Any

import torch

# These are the numbers of fraction bits. torch.finfo's eps is wrong for float8_e5m2fnuz.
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


def clamped(x: Any, low: float, high: float) -> Any:
    """Clamps `x`, and leaves NaN unchanged."""
    return (x > high).where(high, (x < low).where(low, x))


def within(x: Any, dtype: torch.dtype) -> Any:
    """Clamps an integer to the range of an integer dtype."""
    have, want = torch.iinfo(x.dtype), torch.iinfo(dtype)
    if want.min > have.min:
        x = (x < want.min).where(want.min, x)
    return (x > want.max).where(want.max, x) if want.max < have.max else x


def truncated(x: Any, dtype: torch.dtype, result: torch.dtype) -> Any:
    """Truncates a float, saturating to the range of `dtype`, and gives it as `result`. NaN is 0."""
    info, digits = torch.iinfo(dtype), MANTISSA[x.dtype] + 1
    x, limit = x.eq(x).where(x, 0), float(info.max + 1)
    if info.max < 2**digits:
        return clamped(x, info.min, info.max).to(result)
    return (x >= limit).where(info.max, clamped(x, info.min, limit * (1 - 2**-digits)).to(result))


def rounded_to_odd(x: Any, bits: int) -> Any:
    """Clears an integer's low `bits`, and sets the next bit if any of them was set."""
    low = (1 << bits) - 1
    return (x | ((x & low) + low)) & ~low


def sticky_float64(x: Any) -> Any:
    """Converts an integer to a float64 that rounds to every narrower float as the integer would."""
    if x.dtype.itemsize == 8:
        digits = MANTISSA[torch.float64] + 1
        x = (abs(x.to(torch.float64)) < 2.0**digits).where(x, rounded_to_odd(x, 64 - digits))
    return x.to(torch.float64)
