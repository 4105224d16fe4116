"""AdamW8bit's one-byte moments, as parts of a program. docs/optim-8bit.md has the format.

Both codes are small floats whose values bfloat16 holds exactly. A block's grid always contains the
values that it decodes to, so encoding those again loses nothing. That is how a state_dict can hold
plain tensors, and still resume bit for bit.

The arithmetic is on the bits of float32, where adding random bits and truncating is an unbiased
stochastic rounding. Magnitudes are compared as integers, which takes the GPU one instruction.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchops._program import axes, formats, kernel_names, quantisation
from torchops._program.graph import Graph, Value
from torchops._program.quantisation import ValueWithLayout

BLOCK = 64
DECODED = torch.bfloat16

_F32, _I32 = torch.float32, torch.int32
_MANTISSA, _ONE, _TWO, _EXPONENT, _SIGN = 23, 0x3F800000, 0x40000000, 0x7F800000, -(2**31)

# A second moment's codes from 1 on are consecutive floats, less their last 16 + `coarseness` bits.
# On the coarsest grid those have 3 significant bits, and span 2^63. Code 0 is zero, so that an
# element without gradients does not make its block's grid coarse. Subnormals count as zero.
_STEPS, _MAX_COARSENESS, _SMALLEST = 254, 5, 2.0**-126
# A first moment's code is a sign and an e3m4 float, which counts units of 2^offset times the power
# of two below the second moment's root. Its smallest step is 1/8 of a unit.
_FIRST_DROPPED, _FIRST_LARGEST, _FIRST_LARGEST_BITS = 19, 248.0, 0x43780000
# The lower limit keeps every unit a normal float. The upper one keeps a step below half of the
# root, so that an outlier saturates, and does not make its neighbours' updates large.
_MIN_OFFSET, _MAX_OFFSET = -62, 2


def dtypes_of(moments: int) -> list[torch.dtype]:
    """Returns the dtypes of a *state* of two moments, or three for amsgrad.

    A state is each moment's codes, and then scales: the first two moments share theirs.
    """
    return [torch.int8, *[torch.uint8] * (moments - 1), *[_I32] * (moments - 1)]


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
        return [x if x.dtype == _I32 else self.flattened(x, at).to(_I32) for x, at in inputs]

    def stored(self, state: Sequence[Value]) -> list[ValueWithLayout]:
        """Is the inverse of `state`."""
        pairs = zip(state, dtypes_of(len(state) // 2 + 1), strict=True)
        return [(x, self.matrix) if to == _I32 else self.shaped(x.to(to)) for x, to in pairs]


def decoded(blocks: Blocks, state: Sequence[Value]) -> list[Value]:
    """Returns the float32 moments of a state."""
    (codes, *others), scales = state[: len(state) // 2 + 1], state[len(state) // 2 + 1 :]
    seconds = [_Grid.stored_in(y).bits_of(blocks, x) for x, y in zip(others, scales, strict=True)]
    offset = blocks.spread((scales[0] << 24 >> 24 << _MANTISSA) + _ONE // 2)
    unit = (seconds[0] >> 1) + offset & _EXPONENT | codes & _SIGN
    # The code's bits make a float y from 2 to 496. Below 4 it stands for y - 2, and else for y / 2.
    y = (codes << _FIRST_DROPPED & 127 << _FIRST_DROPPED | _TWO).bits(_F32)
    units = (y - 2).bits(_I32).minimum((y * 0.5).bits(_I32))
    seconds = [code.truth().where(x.bits(_F32), 0) for code, x in zip(others, seconds, strict=True)]
    return [units.bits(_F32) * unit.bits(_F32), *seconds]


def encoded(blocks: Blocks, moments: Sequence[Value], random_bits: Value | None) -> list[Value]:
    """Returns the state for float32 moments. Without `random_bits`, they round to nearest.

    No second moment may have its sign bit set. An element whose moments are not finite gets zeros,
    so that the rest of its block trains on. A first moment is zero wherever its second is.
    """
    is_sound = functools.reduce(Value.__add__, map(abs, moments)) < 2.0**127
    are_kept = [is_sound & (x >= _SMALLEST) for x in moments[1:]]
    first = are_kept[0].where(moments[0], 0)
    seconds = [is_kept.where(x, 0) for is_kept, x in zip(are_kept, moments[1:], strict=True)]
    grids = [_Grid.spanning(blocks, x) for x in seconds]
    codes = [grid.codes_of(blocks, x, random_bits) for grid, x in zip(grids, seconds, strict=True)]
    scales = [grid.stored() for grid in grids]

    # Negating the exponent that `decoded` takes from the second moment gives the reciprocal.
    halved = _Grid(_ONE * 3 // 2 + 2**_MANTISSA - 1 - (grids[0].base >> 1), -(grids[0].step >> 1))
    ratio = first * (halved.bits_of(blocks, codes[0]) & _EXPONENT).bits(_F32)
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
    top_byte = y << 24 - _FIRST_DROPPED & ~_SIGN | ratio.bits(_I32) & _SIGN
    return [top_byte >> 24, *codes, scales[0] | offset & 255, *scales[1:]]


def _exponent_within(limit: float, x: Value) -> Value:
    """Returns the least n, from -127 on, for which x is at most limit * 2^n."""
    return formats.scale_exponent(limit, x, True) - 127


class _Grid(NamedTuple):
    """A block's second moments: code c > 0 stands for the float with bits base + c * step."""

    base: Value
    step: Value
    coarseness: Value | None = None  # The step is 2^(16 + coarseness).

    @staticmethod
    def spanning(blocks: Blocks, x: Value) -> _Grid:
        """Returns each block's finest grid that spans it but for zeros, or else the coarsest."""
        high = blocks.largest(x).bits(_I32) + 65535 >> 16
        # This difference reverses the order of positive floats, and leaves a zero below them all.
        reverse = (_SIGN - x.bits(_I32)).bits(_F32)
        low = -blocks.largest(reverse).bits(_I32) >> 16 & 32767

        def top(coarseness: Value) -> Value:
            return -(-high >> coarseness)

        # This guess leaves out the rounding of the two ends, which can need one more doubling.
        guess = _exponent_within(_STEPS, (high - low).to(_F32)).maximum(0) & 15
        is_short = top(guess) - (low >> guess) > _STEPS
        coarseness = (guess + is_short.to(_I32)).minimum(_MAX_COARSENESS)
        step = high.like(65536) << coarseness
        lowest = (low >> coarseness).maximum(top(coarseness) - _STEPS).maximum(1)
        return _Grid((lowest - 1) * step, step, coarseness)

    @staticmethod
    def stored_in(scales: Value) -> _Grid:
        return _Grid(scales & -65536, scales.like(65536) << (scales >> 8 & 7))

    def stored(self) -> Value:
        assert self.coarseness
        return self.base | self.coarseness << 8

    def bits_of(self, blocks: Blocks, codes: Value) -> Value:
        return codes * blocks.spread(self.step) + blocks.spread(self.base)

    def codes_of(self, blocks: Blocks, x: Value, random_bits: Value | None) -> Value:
        """A moment below the grid rounds up, since one that is too small gives too large a step."""
        assert self.coarseness
        if random_bits:
            fraction = random_bits.bits(_I32) & blocks.spread(self.step - 1)
        else:
            fraction = blocks.spread(self.step >> 1)
        above = x.bits(_I32) + fraction - blocks.spread(self.base)
        return (above >> blocks.spread(self.coarseness + 16)).maximum(x.bits(_I32).minimum(1))  # type: ignore[no-any-return]


@functools.cache
def decoding(moments: int, rank: int) -> str:
    """Returns the program from a state to its moments, as DECODED."""
    graph = Graph()
    inputs = list(map(graph.input, dtypes_of(moments)))
    blocks = Blocks(graph, inputs[0][1], rank)
    outputs = [blocks.shaped(x.to(DECODED)) for x in decoded(blocks, blocks.state(inputs))]
    return kernel_names.register(graph.finish(outputs).text(), "decode moments")


@functools.cache
def encoding(dtypes: tuple[torch.dtype, ...], rank: int) -> str:
    """Returns the program from moments of these dtypes to their state, rounded to nearest."""
    graph = Graph()
    inputs = list(map(graph.input, dtypes))
    blocks = Blocks(graph, inputs[0][1], rank)
    first, *seconds = (blocks.flattened(*x).to(_F32) for x in inputs)
    state = encoded(blocks, [first, *map(abs, seconds)], None)
    return kernel_names.register(graph.finish(blocks.stored(state)).text(), "encode moments")
