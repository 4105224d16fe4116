"""Reinterprets a value's bits as another dtype, by arithmetic: ONNX Runtime has no bitcast.

A NaN's sign and payload are lost.
"""

from __future__ import annotations

import math

import torch

from torchops._dtypes import is_float8
from torchops._onnx import floats
from torchops._onnx.conversion import convert
from torchops._onnx.onnx_value import OnnxValue
from torchops._program.saturation import MANTISSA


def reinterpret(x: OnnxValue, dtype: torch.dtype) -> OnnxValue:
    if is_float8(dtype) or is_float8(x.dtype):
        raise ValueError("torchops.onnx: a view to or from float8 cannot be exported")
    word = _bits_of(x) if x.is_float else x.to(torch.int64)
    return _float_of(word, dtype) if dtype.is_floating_point else word.to(dtype)


def _format(dtype: torch.dtype) -> tuple[int, int, int]:
    """Returns the exponent field's lowest bit, that field's largest value, and the sign bit."""
    width = 8 * dtype.itemsize
    return 2 ** MANTISSA[dtype], 2 ** (width - 1 - MANTISSA[dtype]) - 1, 2 ** (width - 1)


def _power(exponent: OnnxValue) -> OnnxValue:
    return exponent.like(2).apply("Pow", exponent)


def _bits_of(x: OnnxValue) -> OnnxValue:
    """Returns the IEEE bit pattern of a float, as an int64."""
    unit, top, sign = _format(x.dtype)
    wide = convert(x, torch.float64)
    special = ~(abs(wide) < math.inf)
    size = special.where(1, abs(wide))
    guess = (floats.log(size) * math.log2(math.e)).apply("Floor").clip(1 - top // 2, top // 2)
    guess = (
        guess + (size >= _power(guess + 1)).to(guess.dtype) - (size < _power(guess)).to(guess.dtype)
    )
    exponent = guess.clip(1 - top // 2, top // 2)
    # The leading 1 of a normal number carries into the exponent's field.
    word = (size / _power(exponent) * unit).to(torch.int64)
    word = word + (exponent.to(torch.int64) + (top // 2 - 1)) * unit
    word = wide.is_nan().where(top * unit + unit // 2, special.where(top * unit, word))
    return floats.sign_bit(wide).where(word | -sign, word)


def _float_of(word: OnnxValue, dtype: torch.dtype) -> OnnxValue:
    """Returns the float of `dtype` whose IEEE bit pattern is the int64 `word`."""
    unit, top, sign = _format(dtype)
    field = (word & (sign - 1)).apply("Div", unit).to(torch.float64)
    fraction = (word & (unit - 1)).to(torch.float64) / unit
    size = field.eq(0).where(fraction, fraction + 1) * _power(field.clip(1, top - 1) - top // 2)
    size = field.eq(top).where(fraction.eq(0).where(math.inf, math.nan, size.dtype), size)
    return convert(size * (word & sign).eq(0).where(1, -1, size.dtype), dtype)
