"""The one-byte codes of AdamW8bit's moments, as parts of a program. docs/optim.md has the format.

Both codes are small floats whose values bfloat16 holds exactly. A block's grid always contains the
values that it decodes to, so encoding those again loses nothing. That is how a state_dict can hold
plain tensors, and still resume bit for bit.

The arithmetic is on the bits of float32, where adding random bits and truncating is an unbiased
stochastic rounding. Magnitudes are compared as integers, which takes the GPU one instruction.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from torchops._program import axes, formats, kernel_names, quantisation
from torchops._program.graph import Graph, Value
from torchops._program.quantisation import ValueWithLayout

BLOCK = 64
# These are the dtypes of a state's tensors: both moments' codes, and their blocks' scales; and for
# amsgrad, the codes and scales of the largest second moment.
DTYPES = (torch.int16, torch.int32, torch.uint8, torch.int32)
DECODED = torch.bfloat16

_F32, _I32 = torch.float32, torch.int32
_MANTISSA, _ONE, _TWO, _EXPONENT, _SIGN = 23, 0x3F800000, 0x40000000, 0x7F800000, -(2**31)

# A second moment's codes from 1 to 255 are consecutive floats, less their last 16 + j bits. With
# j = 5 those have 3 significant bits, and span 2^63.
_STEPS, _MAX_COARSENESS = 254, 5
# A first moment's code is a sign and an e3m4 float, which counts units of 2^offset times the power
# of two below the second moment's root. Its smallest step is 1/8 of a unit.
_FIRST_DROPPED, _FIRST_LARGEST, _FIRST_LARGEST_BITS = 19, 248.0, 0x43780000
# The lower limit keeps every unit a normal float. The upper one keeps a step below half of the
# root, so that an outlier saturates, and does not make its neighbours' updates large.
_MIN_OFFSET, _MAX_OFFSET = -62, 2


class Blocks:
    """The elements of tensors of one shape, in row-major order, in blocks of BLOCK."""

    def __init__(self, graph: Graph, layout: int, rank: int) -> None:
        """`rank` is at least that of `layout`."""
        self._shaped, self._rank = layout, rank
        sizes = (graph.dim(layout, axis) for axis in range(-rank, 0))
        self._count = functools.reduce(
            functools.partial(graph.layout_op, "mul"), sizes, graph.size(1)
        )
        self.flat = graph.layout_op("reshape", layout, self._count, numbers=(rank,))
        self.matrix = quantisation.scale_matrix(graph, self.flat, BLOCK)

    def flattened(self, x: Value, layout: int) -> Value:
        flat = x.graph.layout_op("reshape", layout, self._count, numbers=(self._rank,))
        return axes.apply("reshape", x, None, layout, flat)

    def shaped(self, x: Value) -> ValueWithLayout:
        return axes.apply("reshape", x, None, self.flat, self._shaped), self._shaped

    def largest(self, x: Value) -> Value:
        return quantisation.block_maxima(x, BLOCK, self.flat, self.matrix)

    def spread(self, x: Value) -> Value:
        """Repeats an int32 of each block for its elements. The view itself takes only floats."""
        return axes.apply("spread", x.bits(_F32), BLOCK, self.flat).bits(_I32)

    def state(self, inputs: Sequence[ValueWithLayout]) -> list[Value]:
        """Returns a state's inputs as int32s, with the codes flattened."""
        return [
            (x if index % 2 else self.flattened(x, layout)).to(_I32)
            for index, (x, layout) in enumerate(inputs)
        ]

    def stored(self, state: Sequence[Value]) -> list[ValueWithLayout]:
        """Is the inverse of `state`."""
        return [
            (x, self.matrix) if index % 2 else self.shaped(x.to(DTYPES[index]))
            for index, x in enumerate(state)
        ]


def decoded(blocks: Blocks, state: Sequence[Value]) -> list[Value]:
    """Returns the float32 moments of a state: two, or three for amsgrad."""
    codes, scales = state[:2]
    seconds = [_second(blocks, x & 255, y) for x, y in zip(state[::2], state[1::2], strict=True)]
    offset = blocks.spread(scales << 24 >> 24 << _MANTISSA)
    unit = _unit(seconds[0], offset) | codes & _SIGN
    # The code's bits make a float y from 2 to 496. Below 4 it stands for y - 2, and else for y / 2.
    y = (codes << _FIRST_DROPPED - 8 & 127 << _FIRST_DROPPED | _TWO).bits(_F32)
    units = (y - 2).bits(_I32).minimum((y * 0.5).bits(_I32))
    return [units.bits(_F32) * unit.bits(_F32), *(x.bits(_F32) for x in seconds)]


def encoded(blocks: Blocks, moments: Sequence[Value], random_bits: Value | None) -> list[Value]:
    """Returns the state for float32 moments. Without `random_bits`, they round to nearest.

    An element whose moments are not finite gets zeros, so that its block keeps its precision.
    """
    is_sound = functools.reduce(Value.__add__, map(abs, moments)) < 2.0**127
    first, second, *largest = (is_sound.where(x, 0) for x in moments)
    random = random_bits and random_bits.bits(_I32)
    codes, scales, rounded = _encoded_second(blocks, second, random)
    ratio = first * (2 * _ONE - _unit(rounded, 0)).bits(_F32)
    offset = _exponent_within(_FIRST_LARGEST, blocks.largest(abs(ratio)))
    offset = offset.maximum(_MIN_OFFSET).minimum(_MAX_OFFSET)
    units = abs(ratio) * blocks.spread(_ONE - (offset << _MANTISSA)).bits(_F32)
    units = units.bits(_I32).minimum(_FIRST_LARGEST_BITS)
    y = (units.bits(_F32) + units.maximum(_TWO).bits(_F32)).bits(_I32)
    # The second moment uses the word's low bits. A product with an odd number mixes them with the
    # others, so that the two roundings are independent.
    if random_bits:
        y += (random_bits * 0x9E3779B1 >> 32 - _FIRST_DROPPED).bits(_I32)
    else:
        y += 1 << _FIRST_DROPPED - 1
    codes |= y >> _FIRST_DROPPED - 8 & 0x7F00 | ratio.bits(_I32) >> 16 & -0x8000
    state = [codes, scales | offset & 255]
    return state + [x for each in largest for x in _encoded_second(blocks, each, random)[:2]]


def _exponent_within(limit: float, x: Value) -> Value:
    """Returns the least n, from -127 on, for which x is at most limit * 2^n."""
    return formats.scale_exponent(limit, x, True) - 127


def _unit(second: Value, offset: Value | int) -> Value:
    """Returns the bits of 2^floor(log2(second) / 2), with `offset` added to the exponent's."""
    return (second >> 1) + (offset + _ONE // 2) & _EXPONENT


def _second(blocks: Blocks, codes: Value, scales: Value) -> Value:
    """Returns the bits of second moments."""
    step = scales.like(1 << 16) << (scales >> 8 & 7)
    return codes.eq(0).where(
        0, codes * blocks.spread(step) + blocks.spread((scales & -65536) - step)
    )  # type: ignore[no-any-return]


def _encoded_second(blocks: Blocks, x: Value, random: Value | None) -> tuple[Value, Value, Value]:
    """Returns the codes of second moments, their scales, and the bits that they decode to.

    A block takes the finest grid that spans its moments other than 0. If none does, the smallest
    round up, since a moment that is too small would give too large an update.
    """
    bits = abs(x).bits(_I32)
    high = blocks.largest(abs(x)).bits(_I32) + 65535 >> 16
    low = (-blocks.largest(bits.eq(0).where(-math.inf, -abs(x)))).bits(_I32) >> 16
    low = low.minimum(high)

    def span(coarseness: Value) -> Value:
        return -(-high >> coarseness) - (low >> coarseness)

    # This first guess leaves out the rounding of the two ends, which can need one more doubling.
    guess = _exponent_within(_STEPS, (high - low).to(_F32)).maximum(0) & 15
    coarseness = (guess + (span(guess) > _STEPS).to(_I32)).minimum(_MAX_COARSENESS)
    lowest = (low >> coarseness).maximum(-(-high >> coarseness) - _STEPS)
    dropped, step = coarseness + 16, high.like(1 << 16) << coarseness
    noise = random & blocks.spread(step - 1) if random else blocks.spread(step >> 1)
    counted = (bits + noise >> blocks.spread(dropped)).maximum(blocks.spread(lowest))
    is_zero = bits.eq(0)
    codes = is_zero.where(0, counted - blocks.spread(lowest - 1))
    rounded = is_zero.where(0, counted * blocks.spread(step))
    return codes, lowest * step | coarseness << 8, rounded


@functools.cache
def decoding(count: int, rank: int) -> str:
    """Returns the program from a state's `count` tensors to its moments, as DECODED."""
    graph = Graph()
    inputs = list(map(graph.input, DTYPES[:count]))
    blocks = Blocks(graph, inputs[0][1], rank)
    outputs = [blocks.shaped(x.to(DECODED)) for x in decoded(blocks, blocks.state(inputs))]
    return kernel_names.register(graph.finish(outputs).text(), "decode moments")


@functools.cache
def encoding(dtypes: tuple[torch.dtype, ...], rank: int) -> str:
    """Returns the program from moments of these dtypes to their state, rounded to nearest."""
    graph = Graph()
    inputs = list(map(graph.input, dtypes))
    blocks = Blocks(graph, inputs[0][1], rank)
    state = encoded(blocks, [blocks.flattened(*x).to(_F32) for x in inputs], None)
    return kernel_names.register(graph.finish(blocks.stored(state)).text(), "encode moments")
