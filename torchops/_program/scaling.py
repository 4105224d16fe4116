"""The formats' arithmetic, in float32: from a block's largest magnitude to its scale and back."""

from __future__ import annotations

import math

import torch

from torchops._dtypes import E8M0
from torchops._program import casts
from torchops._program.graph import Value
from torchops._program.program import Node
from torchops._program.schemes import Format, Scheme

_LEAST_MAGNITUDE = 1e-10
_E4M3_NORMAL = (2.0**-6, 448.0)
_MANTISSA, _FRACTION = 23, 2**23 - 1


def plain_scale(format: Format, largest: Value) -> Value:
    """The scale of a format that has only one; or else its tensor scale."""
    limit = format.largest * (_E4M3_NORMAL[1] if format.has_tensor_scale else 1)
    return (largest < math.inf).where(largest.maximum(_LEAST_MAGNITUDE) / limit, math.nan)  # type: ignore[no-any-return]


def scales(scheme: Scheme, largest: Value, tensor_scale: Value | None) -> tuple[Value, Value]:
    """The scale as it is stored, and the factor for `elements`, which is NaN in a spoiled block."""
    format = scheme.format
    if format.scale == E8M0:
        return _powers_of_two(scheme, largest)
    if tensor_scale is None:
        return (plain_scale(format, largest),) * 2
    low, high = _E4M3_NORMAL
    wanted = largest / format.largest / tensor_scale
    stored = (wanted < high).where((wanted > low).where(wanted, low), high).to(format.scale)
    factor = 1 / tensor_scale / stored.to(torch.float32)
    is_sound = (largest < math.inf) & (factor > 0) & (factor < math.inf)
    stored = is_sound.where(stored.bits(torch.uint8), 0x7F).bits(format.scale)
    return stored, is_sound.where(factor, math.nan)


def _powers_of_two(scheme: Scheme, largest: Value) -> tuple[Value, Value]:
    fraction, exponent = math.frexp(scheme.format.largest)
    # The exponent grows by one where the mantissa is above that of the format's largest value.
    carry = _FRACTION - int((2 * fraction - 1) * 2**_MANTISSA) if scheme.rounds_scale_up else 0
    biased = (largest.bits(torch.int32) + carry).bitwise_right_shift(_MANTISSA)
    byte, is_sound = (biased - (exponent - 1)).maximum(0), largest < math.inf
    reciprocal = (254 - byte).bitwise_left_shift(_MANTISSA).bits(torch.float32)
    stored = is_sound.where(byte, 255).to(torch.uint8).bits(E8M0)
    return stored, is_sound.where(reciprocal, math.nan)


def elements(format: Format, x: Value, factor: Value, noise: Value | None) -> Value:
    """The data; for float4, its codes."""
    if format.block:
        scaled = x * factor
    else:
        scaled = _codec("divide_by_scale", torch.float32, x, factor, 1 / factor)
    scaled = factor.apply("eq", factor).apply("where", scaled, 0)
    if format.pairs:
        return _codec("float4_code", torch.uint32, scaled, *filter(None, [noise]))
    if format.data == torch.int8:  # this sum has the nearest integer in its low bits
        total: Value = scaled + 1.5 * 2**_MANTISSA
        return total.bits(torch.int32).to(torch.int8)
    # No element lies so far past the largest value that e5m2 would make it infinite.
    return casts.converted(scaled, format.data, False, noise)


def decoded_element(format: Format, data: Value) -> Value:
    return _codec("float4_value", torch.float32, data) if format.pairs else data.to(torch.float32)


def decoded_scale(scale: Value) -> Value:
    if scale.dtype != E8M0:
        return scale.to(torch.float32)
    byte = scale.bits(torch.uint8).to(torch.int32)
    value = byte.bitwise_left_shift(_MANTISSA).maximum(1 << _MANTISSA - 1).bits(torch.float32)
    return byte.eq(255).where(math.nan, value)  # type: ignore[no-any-return]


def _codec(op: str, dtype: torch.dtype, *operands: Value) -> Value:
    return operands[0].graph.add(Node(op, dtype, tuple(x.index for x in operands)))
