"""The formats' arithmetic, in float32: from a block's largest magnitude to its scale and back."""

from __future__ import annotations

import math

import torch

from torchops._dtypes import E8M0
from torchops._program import casts
from torchops._program.graph import Value
from torchops._program.nodes import Node
from torchops._program.schemes import Format, Scheme

# A block whose largest magnitude is below this gets a power of two for a scale, since on the GPU
# `divide_by_scale` is exact for tiny elements only with those. A block of zeros counts as having
# this magnitude.
_TINY = 1e-10
_E4M3_NORMAL = (2.0**-6, 448.0)
_MANTISSA, _FRACTION = 23, 2**23 - 1


def float32_scale(scheme: Scheme, largest: Value) -> Value:
    """Returns the float32 scale for a largest magnitude; for NVFP4, the tensor scale."""
    format = scheme.format
    limit = format.largest * (_E4M3_NORMAL[1] if format.has_tensor_scale else 1)
    size = (largest > 0).where(largest, _TINY)
    # The least scale is normal, and for NVFP4 so is its product with the least scale of a block.
    byte = _exponent(limit, size, True).maximum(7 if format.has_tensor_scale else 1)
    scale = byte.bitwise_left_shift(_MANTISSA).bits(torch.float32)
    if not scheme.scale_rounding:
        scale = (size < _TINY).where(scale, size / limit)
    return (largest < math.inf).where(scale, math.nan)  # type: ignore[no-any-return]


def scales(scheme: Scheme, largest: Value, tensor_scale: Value | None) -> tuple[Value, Value]:
    """Returns the scale to store, and the factor for `elements`.

    The factor is NaN if the block is not finite, or if the tensor scale makes it unusable.
    """
    format = scheme.format
    if format.scale == E8M0:
        return _powers_of_two(scheme, largest)
    if tensor_scale is None:
        return (float32_scale(scheme, largest),) * 2
    low, high = _E4M3_NORMAL
    wanted = largest / format.largest / tensor_scale
    stored = (wanted < high).where((wanted > low).where(wanted, low), high).to(format.scale)
    factor = 1 / tensor_scale / stored.to(torch.float32)
    is_sound = (largest < math.inf) & (factor > 0) & (factor < math.inf)
    stored = is_sound.where(stored.bits(torch.uint8), 0x7F).bits(format.scale)
    return stored, is_sound.where(factor, math.nan)


def _exponent(limit: float, largest: Value, rounds_up: bool) -> Value:
    """Returns the float32-biased exponent of the power-of-two scale from `largest` to `limit`."""
    fraction, exponent = math.frexp(limit)
    # The exponent grows by one where the mantissa is above that of the format's largest value.
    carry = _FRACTION - int((2 * fraction - 1) * 2**_MANTISSA)
    bits = largest.bits(torch.int32) + carry * rounds_up
    return (bits.bitwise_right_shift(_MANTISSA) - (exponent - 1)).maximum(0)  # type: ignore[no-any-return]


def _powers_of_two(scheme: Scheme, largest: Value) -> tuple[Value, Value]:
    """Returns an E8M0 scale, and its reciprocal in float32."""
    byte = _exponent(scheme.format.largest, largest, scheme.scale_rounding != "floor")
    is_sound = largest < math.inf
    reciprocal = (254 - byte).bitwise_left_shift(_MANTISSA).bits(torch.float32)
    stored = is_sound.where(byte, 255).to(torch.uint8).bits(E8M0)
    return stored, is_sound.where(reciprocal, math.nan)


def elements(format: Format, x: Value, factor: Value, random_bits: Value | None) -> Value:
    """Returns the quantised data; for float4, its codes. A NaN factor gives zeros.

    `factor` is a multiplier for a format with a fixed block, and a divisor for the others.
    """
    if format.block:
        scaled = x * factor
    else:
        scaled = _codec("divide_by_scale", torch.float32, x, factor, 1 / factor)
    return _rounded(format, factor.apply("eq", factor).apply("where", scaled, 0), random_bits)


def given_scale(scale: Value) -> Value:
    """Returns a caller's scale, or NaN unless it is positive and finite."""
    return ((scale > 0) & (scale < math.inf)).where(scale, math.nan)  # type: ignore[no-any-return]


def saturated_elements(format: Format, x: Value, scale: Value, random_bits: Value | None) -> Value:
    """Quantises under a given scale, with clamping. A non-finite x gives NaN, or 0 in int8."""
    scaled = (x / scale).maximum(-format.largest).minimum(format.largest)
    is_sound = (x.magnitude() < math.inf) & scale.eq(scale)
    missing = math.nan if format.data.is_floating_point else 0
    return _rounded(format, is_sound.where(scaled, missing), random_bits)


def _rounded(format: Format, scaled: Value, random_bits: Value | None) -> Value:
    if format.pairs:
        return _codec("float4_code", torch.uint32, scaled, *filter(None, [random_bits]))
    if format.data == torch.int8:  # The sum below has the nearest integer in its low bits.
        total: Value = scaled + 1.5 * 2**_MANTISSA
        return total.bits(torch.int32).to(torch.int8)
    # No element lies so far past the largest value that e5m2 would make it infinite.
    return casts.converted(scaled, format.data, False, random_bits)


def decoded_element(format: Format, data: Value) -> Value:
    if format.pairs:
        return _codec("float4_value", torch.float32, data)
    return data.bits(format.data).to(torch.float32)


def decoded_scale(format: Format, scale: Value) -> Value:
    if scale.dtype.itemsize > 1:
        return finite_or_nan(scale.to(torch.float32))
    if format.byte_scale != E8M0:
        return scale.bits(format.byte_scale).to(torch.float32)
    byte = scale.bits(torch.uint8).to(torch.int32)
    value = byte.bitwise_left_shift(_MANTISSA).maximum(1 << _MANTISSA - 1).bits(torch.float32)
    return byte.eq(255).where(math.nan, value)  # type: ignore[no-any-return]


def finite_or_nan(scale: Value) -> Value:
    """Turns an infinite scale into NaN, as its products would saturate and so pass for finite."""
    return (scale.magnitude() < math.inf).where(scale, math.nan)  # type: ignore[no-any-return]


def _codec(op: str, dtype: torch.dtype, *operands: Value) -> Value:
    return operands[0].graph.add(Node(op, dtype, tuple(x.index for x in operands)))
