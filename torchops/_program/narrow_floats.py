"""Repeats the narrow floats and stochastic rounding of csrc/numeric in basic operations."""

from __future__ import annotations

import math

import torch

from torchops._program import saturation
from torchops._program.graph import Value
from torchops._program.saturation import MANTISSA

F32, I32, U32, U64 = torch.float32, torch.int32, torch.uint32, torch.uint64

_STREAM_SHIFT = 40
_WITHOUT_MINUS_ZERO = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def words(x: Value) -> Value:
    """Returns a float's bits as a signed integer."""
    return x.bits(I32 if x.dtype == F32 else torch.int64)


def with_sign_of(size: Value, x: Value) -> Value:
    return (words(size) | (words(x) & 1 << 8 * x.dtype.itemsize - 1)).bits(x.dtype)


def before_narrowing(x: Value) -> Value:
    """Returns a float32 that rounds to every narrow float as `x` would, without double rounding."""
    if x.dtype == F32:
        return x
    wide = x if x.is_float else saturation.sticky_float64(x)
    return saturation.rounded_to_odd(words(wide), 52 - 13).bits(wide.dtype).to(F32)  # type: ignore[no-any-return]


def _least_exponent(dtype: torch.dtype) -> int:
    """Returns the exponent of the least normal value, with float32's bias."""
    return 127 + round(math.log2(torch.finfo(dtype).tiny))


def float8_code(x: Value, dtype: torch.dtype) -> Value:
    """Returns the byte of the float8 value that is nearest to `x`, as an int32."""
    dropped, least = 23 - MANTISSA[dtype], _least_exponent(dtype) << 23
    limit = 2.0**16 if dtype == torch.float8_e5m2 else torch.finfo(dtype).max
    size = (abs(x) < limit).where(abs(x), limit)
    # The float addition rounds, and leaves a count of the target's ulps in the sum's low bits.
    exponent = (words(size) & 0x7F800000).maximum(least)
    anchor = exponent + (dropped << 23)
    code = words(size + anchor.bits(F32)) - anchor + (exponent - least >> dropped)
    sign = words(x) >> 24 & 0x80
    if dtype in _WITHOUT_MINUS_ZERO:
        return x.eq(x).where(code | (sign & code + 0x7F), 0x80)  # type: ignore[no-any-return]
    return x.eq(x).where(code | sign, 0x7F)  # type: ignore[no-any-return]


def float8_value(code: Value, dtype: torch.dtype) -> Value:
    """Returns the float32 value of a float8 byte."""
    mantissa, least, size = MANTISSA[dtype], _least_exponent(dtype), code & 0x7F
    normal = ((size << 23 - mantissa) + (least - 1 << 23)).bits(F32)
    value = (size < 1 << mantissa).where(size.to(F32) * 2.0 ** (least - 127 - mantissa), normal)
    if dtype == torch.float8_e5m2:
        value = size.eq(0x7C).where(math.inf, (size > 0x7C).where(math.nan, value))
    else:
        is_nan = code.eq(0x80) if dtype in _WITHOUT_MINUS_ZERO else size.eq(0x7F)
        value = is_nan.where(math.nan, value)
    return (words(value) | (code & 0x80) << 24).bits(F32)


def random_bits(seed: Value, position: Value, stream: int) -> Value:
    """Returns 32 uniform bits for each int64 position."""
    key = seed.to(U64) + 0x9E3779B97F4A7C15
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key, position = key ^ key >> 31, position.to(U64) + (stream << _STREAM_SHIFT)
    x = (position.to(U32) + key.to(U32)) * 0x9E3779B1
    x = ((x ^ x >> 16) + ((key >> 32).to(U32) + (position >> 32).to(U32) * 0x85EBCA6B)) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


def neighbour(x: Value, dtype: torch.dtype, random: Value) -> Value:
    """Rounds `x` stochastically to one of its two neighbours in `dtype`, but keeps x's dtype.

    The nearer one is proportionally likelier. NaN and values that overflow are left unchanged.
    """
    if dtype.itemsize >= x.dtype.itemsize:
        return x
    info, dropped = torch.finfo(dtype), MANTISSA[x.dtype] - MANTISSA[dtype]
    bits, size = words(x), abs(x)
    fraction = (random >> max(32 - dropped, 0)).to(bits.dtype) << max(dropped - 32, 0)
    picked = (bits + fraction & -1 << dropped).bits(x.dtype)
    if info.tiny > torch.finfo(x.dtype).tiny:
        step = info.tiny / 2 ** MANTISSA[dtype]
        steps = size * (1 / step)
        uniform = (random >> 8 | 1).to(I32).to(x.dtype) * 2.0**-24
        count = (uniform < steps - steps.floor()).where(steps.floor() + 1, steps.floor())
        picked = (size < info.tiny).where(with_sign_of(count * step, x), picked)
    return (size <= info.max).where(picked, x)  # type: ignore[no-any-return]
