"""The formats of quantize. Each is a class that owns its statistic, parameters, width and codec.

The arithmetic is in float32, and is written as parts of a program. So the kernels, the compilers
and the operators all learn a format from here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from torchops._dtypes import E8M0, FLOAT4
from torchops._program import casts
from torchops._program.graph import Value
from torchops._program.nodes import Node

# A block whose largest magnitude is below this gets a power of two for a scale, since on the GPU
# `divide_by_scale` is exact for tiny elements only with those. A block of zeros counts as having
# this magnitude.
_TINY = 1e-10
_MANTISSA, _FRACTION = 23, 2**23 - 1
# A sum with this number has the nearest integer in its low bits. Those of the number are zeros.
_ORIGIN, _ORIGIN_BITS = 1.5 * 2**_MANTISSA, 0x4B400000

# A scale is rounded to a power of two by a named rule, or else to the nearest value of a dtype.
ScaleRounding = str | torch.dtype | None


@dataclass(frozen=True)
class Format:
    """Float8 elements, with a float32 scale for each block. Other formats change parts of it."""

    name: str
    data: torch.dtype
    largest: float  # This is the largest finite value of an element.

    scale: ClassVar[torch.dtype] = torch.float32
    byte_scale: ClassVar[torch.dtype] = E8M0  # A one-byte scale is read as this dtype.
    block: ClassVar[int | None] = None  # This is a block's length, if the format fixes it.
    # This length serves when the caller names no block. If both are None, a block is a whole row.
    default_block: ClassVar[int | None] = None
    pairs: ClassVar[bool] = False  # A byte of the data holds two elements.
    has_tensor_scale: ClassVar[bool] = False
    has_zero_point: ClassVar[bool] = False
    # The first of these is the default.
    scale_roundings: ClassVar[tuple[str | None, ...]] = (None, "up", "dtype")

    @property
    def needs_row_kernel(self) -> bool:
        """Whether the operators take only blocks along the row."""
        return bool(self.block or self.pairs or self.has_zero_point)

    def of_input(self, dtype: torch.dtype) -> Format:
        """Returns the format that quantises a tensor of this dtype."""
        return self

    def statistic(self, x: Value) -> Value:
        """Returns the term whose maximum over a block decides that block's scale."""
        return abs(x)

    def parameters(
        self, largest: Value, rounding: ScaleRounding, tensor_scale: Value | None
    ) -> tuple[Value, Value]:
        """Returns the scale to store, and the factor for `encode`, which is NaN for a bad block."""
        return (self.float32_scale(largest, rounding),) * 2

    def float32_scale(self, largest: Value, rounding: ScaleRounding) -> Value:
        return _scale_within(self.largest, largest, rounding, 1)

    def encode(self, x: Value, factor: Value, random_bits: Value | None) -> Value:
        """Returns the quantised data; for float4, its codes. A NaN factor gives zeros."""
        return self.rounded(factor.eq(factor).where(self.scaled(x, factor), 0), random_bits)

    def encode_saturating(self, x: Value, scale: Value, random_bits: Value | None) -> Value:
        """Quantises under a given scale, with clamping. A non-finite x gives NaN, or 0 in int8."""
        scaled = (x / scale).maximum(-self.largest).minimum(self.largest)
        is_sound = (x.magnitude() < math.inf) & scale.eq(scale)
        missing = math.nan if self.data.is_floating_point else 0
        return self.rounded(is_sound.where(scaled, missing), random_bits)

    def scaled(self, x: Value, factor: Value) -> Value:
        return codec("divide_by_scale", torch.float32, x, factor, 1 / factor)

    def rounded(self, scaled: Value, random_bits: Value | None) -> Value:
        # No element lies so far past the largest value that e5m2 would make it infinite.
        return casts.converted(scaled, self.data, False, random_bits)

    def decode_element(self, data: Value) -> Value:
        return data.bits(self.data).to(torch.float32)

    def decode_scale(self, scale: Value) -> Value:
        if scale.dtype.itemsize > 1:
            return finite_or_nan(scale.to(torch.float32))
        if self.byte_scale != E8M0:
            return scale.bits(self.byte_scale).to(torch.float32)
        byte = scale.bits(torch.uint8).to(torch.int32)
        value = (byte << _MANTISSA).maximum(1 << _MANTISSA - 1).bits(torch.float32)
        return byte.eq(255).where(math.nan, value)  # type: ignore[no-any-return]


class Int8(Format):
    def rounded(self, scaled: Value, random_bits: Value | None) -> Value:
        return (scaled + _ORIGIN).bits(torch.int32).to(torch.int8)  # type: ignore[no-any-return]


class ClampedInteger(Format):
    """Integers whose whole range a block spans. `largest` is half of that range."""

    def encode(
        self, x: Value, factor: Value, random_bits: Value | None, zero_point: Value | None = None
    ) -> Value:
        origin = _ORIGIN if zero_point is None else zero_point + _ORIGIN
        word = (self.scaled(x, factor) + origin).bits(torch.int32)
        if zero_point is None:  # Only the positive end of a symmetric block needs a clamp.
            word = word.minimum(_ORIGIN_BITS + int(self.largest))
        else:
            word = word.minimum(_ORIGIN_BITS + int(2 * self.largest)).maximum(_ORIGIN_BITS)
        # One product moves a 4-bit code to the top of its word, and clears those of a bad block.
        unit = x.graph.number("literal", 1 << 28 * self.pairs, torch.uint32)
        code: Value = word.bits(torch.uint32) * factor.eq(factor).where(unit, 0)
        return code if self.pairs else code.to(self.data)

    def encode_saturating(
        self, x: Value, scale: Value, random_bits: Value | None, zero_point: Value | None = None
    ) -> Value:
        x = (x.magnitude() < math.inf).where(x, 0)
        if zero_point is None:
            x = x.maximum(scale * -math.ceil(self.largest))
        return self.encode(x, scale, random_bits, zero_point)

    def scaled(self, x: Value, factor: Value) -> Value:
        return x * (1 / factor)


@dataclass(frozen=True)
class Int4(ClampedInteger):
    """The quotient is rounded to the input's dtype, as in compressed-tensors.

    A block's largest element is then a tie, and a negative one reaches -8. Without that, SmolLM2's
    loss is 0.014 higher.
    """

    source: torch.dtype = torch.float32

    pairs, default_block, scale_roundings = True, 128, ("dtype", "up")

    def of_input(self, dtype: torch.dtype) -> Format:
        return replace(self, source=dtype)

    def scaled(self, x: Value, factor: Value) -> Value:
        return super().scaled(x, factor).to(self.source).to(torch.float32)

    def decode_element(self, data: Value) -> Value:
        return (data.bits(torch.int32) >> 28).to(torch.float32)  # type: ignore[no-any-return]


class UInt8(ClampedInteger):
    has_zero_point = True

    def affine_parameters(
        self, below: Value, above: Value, rounding: ScaleRounding
    ) -> tuple[Value, Value]:
        """Returns the scale and the zero point of a block whose maxima of -x and x are given."""
        below = below.maximum(0)
        scale = self.float32_scale(below * 0.5 + above.maximum(0) * 0.5, rounding)
        steps = ((below / scale + _ORIGIN) - _ORIGIN).minimum(2 * self.largest)
        return scale, scale.eq(scale).where(steps, 0)


class UInt4(UInt8):
    pairs, default_block = True, 128

    def decode_element(self, data: Value) -> Value:
        return (data >> 28).bits(torch.int32).to(torch.float32)  # type: ignore[no-any-return]


class Float4(Format):
    pairs = True

    def rounded(self, scaled: Value, random_bits: Value | None) -> Value:
        return codec("float4_code", torch.uint32, scaled, *filter(None, [random_bits]))

    def decode_element(self, data: Value) -> Value:
        return codec("float4_value", torch.float32, data)


class Microscaled(Format):
    """The OCP MX formats, whose scales are powers of two."""

    scale, block = E8M0, 32
    scale_roundings: ClassVar[tuple[str | None, ...]] = ("up", "floor")

    def parameters(
        self, largest: Value, rounding: ScaleRounding, tensor_scale: Value | None
    ) -> tuple[Value, Value]:
        # "even" goes up only from where the largest magnitude would round to the next power of two.
        limit = math.nextafter(7, 0) if rounding == "even" else self.largest
        byte, is_sound = scale_exponent(limit, largest, rounding != "floor"), largest < math.inf
        reciprocal = ((254 - byte) << _MANTISSA).bits(torch.float32)
        stored = is_sound.where(byte, 255).to(torch.uint8).bits(E8M0)
        return stored, is_sound.where(reciprocal, math.nan)

    def scaled(self, x: Value, factor: Value) -> Value:
        return x * factor


class MXFP4(Float4, Microscaled):
    scale_roundings = ("up", "floor", "even")


class NVFP4(Float4):
    """Float4 with an e4m3 scale for each block, under a float32 scale for the tensor."""

    scale = byte_scale = torch.float8_e4m3fn
    block, has_tensor_scale, scale_roundings = 16, True, (None,)
    _LOW, _HIGH = 2.0**-6, 448.0  # These are the least normal scale and the largest.

    def float32_scale(self, largest: Value, rounding: ScaleRounding) -> Value:
        # With this least exponent, the product with a block's least scale is normal too.
        return _scale_within(self.largest * self._HIGH, largest, rounding, 7)

    def parameters(
        self, largest: Value, rounding: ScaleRounding, tensor_scale: Value | None
    ) -> tuple[Value, Value]:
        wanted, low, high = largest / self.largest / tensor_scale, self._LOW, self._HIGH
        stored = (wanted < high).where((wanted > low).where(wanted, low), high).to(self.scale)
        factor = largest.like(1) / tensor_scale / stored.to(torch.float32)
        is_sound = (largest < math.inf) & (factor > 0) & (factor < math.inf)
        stored = is_sound.where(stored.bits(torch.uint8), 0x7F).bits(self.scale)
        return stored, is_sound.where(factor, math.nan)

    def scaled(self, x: Value, factor: Value) -> Value:
        return x * factor


FORMATS = {
    each.name: each
    for each in (
        Format("fp8", torch.float8_e4m3fn, 448),
        Format("fp8_e5m2", torch.float8_e5m2, 57344),
        Int8("int8", torch.int8, 127),
        Int4("int4", torch.uint8, 7.5),
        UInt4("uint4", torch.uint8, 7.5),
        UInt8("uint8", torch.uint8, 127.5),
        Microscaled("mxfp8", torch.float8_e4m3fn, 448),
        MXFP4("mxfp4", FLOAT4, 6),
        NVFP4("nvfp4", FLOAT4, 6),
    )
}


def finite_or_nan(scale: Value) -> Value:
    """Turns an infinite scale into NaN, as its products would saturate and so pass for finite."""
    return (scale.magnitude() < math.inf).where(scale, math.nan)  # type: ignore[no-any-return]


def _scale_within(
    limit: float, largest: Value, rounding: ScaleRounding, least_exponent: int
) -> Value:
    """Returns the float32 scale that brings `largest` to `limit`, or NaN if it is not finite."""
    size = (largest > 0).where(largest, _TINY)
    byte = scale_exponent(limit, size, True).maximum(least_exponent)
    scale = (byte << _MANTISSA).bits(torch.float32)
    if not isinstance(rounding, str):
        scale = (size < _TINY).where(scale, size / limit)
    if isinstance(rounding, torch.dtype):
        # Half of float16's least value makes a subnormal scale round up, so that it cannot clip.
        scale = scale + 2.0**-25 if rounding == torch.float16 else scale
        scale = scale.to(rounding).to(torch.float32)
    return (largest < math.inf).where(scale, math.nan)  # type: ignore[no-any-return]


def scale_exponent(limit: float, largest: Value, rounds_up: bool) -> Value:
    """Returns the float32-biased exponent of the power-of-two scale from `largest` to `limit`."""
    fraction, exponent = math.frexp(limit)
    # The exponent grows by one where the mantissa is above that of the format's largest value.
    carry = _FRACTION - int((2 * fraction - 1) * 2**_MANTISSA)
    bits = largest.bits(torch.int32) + carry * rounds_up
    return ((bits >> _MANTISSA) - (exponent - 1)).maximum(0)  # type: ignore[no-any-return]


def codec(op: str, dtype: torch.dtype, *operands: Value) -> Value:
    return operands[0].graph.add(Node(op, dtype, tuple(x.index for x in operands)))
