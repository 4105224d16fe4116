"""The nodes of a program, and what each operation means.

Stored programs hold the operations' names, so these never change. Where the code has another word,
"noise" is random bits, "fold" a cross-row reduction, "pick" a gather, "spread" a block's broadcast,
and "steer" an override of derivatives.

Besides the operations of primitives.py there are:

    constant   a number that is a kernel argument; the text has floats in hexadecimal
    literal    a number that is compiled in
    cast       converts by the default rule; a second operand is stochastic rounding's random bits
    saturate   the same with overflow="saturate"
    noise      32 random bits from an int64 seed; its value is [stream, layout of the positions]
    bits       the operand's bits as another dtype of the same width; neither is bool

These operations work on rows. `Node.value` holds the layouts in brackets, and an operand is first
broadcast to its layout's length:

    row_sum, row_max, row_min
               one value for each row; [the operand's]
    pick       the element at the second operand, an int64, or 0 if there is none; [the first's]
    slice      [the operand's, the start, the result's]
    cat        [each operand's, the result's]
    length, column
               a row's length, and each element's index in it, as int64; [the row's]
    expand     the operand; [its own]
    fold       sums to a shape that broadcasts to the operand's, like Tensor.sum_to_size; [the
               operand's, the result's]. It may only be a result, or be cast to one

These serve quantisation, where a block is a fixed number of consecutive elements of a row:

    block_max  the largest of each block; [its length, the operand's layout, the result's]
    spread     for each element, its block's entry; [the length, the result's layout]
    pairs      float4 codes, two to a byte; [the operand's layout, the result's]
    unpairs    the reverse; [the result's]
    swizzle    a matrix under scale_layout="swizzled"; [the operand's, the result's]
    unswizzle  the reverse; [the result's]
    float4_code, float4_value, divide_by_scale
               as in csrc/numeric. None of these has a derivative

These record the backward of a torch.autograd.Function:

    unknown    stands for a value that only the backward has; its value is a serial number
    refusal    stands for a backward that could not be traced; its value is the error's message
    pullback   takes pairs: a value, and its gradient as computed from unknowns
    custom     the first operand's value, with the second, a pullback, as its backward. The third
               and fourth are the unknowns for its gradient and for itself. Its value is [1 if
               the backward is wrong for a broadcast value, else 0; its layout]
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from torchops._program.primitives import PRIMITIVES

MAX_STREAMS = 64
CASTS = ("cast", "saturate")
NUMBERS = ("constant", "literal")
REDUCTIONS = ("row_sum", "row_max", "row_min")
ROW_OPS = (*REDUCTIONS, "pick", "slice", "cat", "length", "column")
BLOCK_OPS = ("block_max", "spread", "pairs", "unpairs", "swizzle", "unswizzle")
# These are each codec's valid signatures: the operands' dtypes, and then the result's.
CODECS: dict[str, list[tuple[torch.dtype, ...]]] = {
    "float4_code": [(torch.float32, torch.uint32), (torch.float32, torch.uint32, torch.uint32)],
    "float4_value": [(torch.uint32, torch.float32)],
    "divide_by_scale": [(torch.float32,) * 4],
}
WITHOUT_DERIVATIVE = ("quantised", *BLOCK_OPS, *CODECS)
# For each operation that has layouts, this is the index in `Node.value` at which they begin.
FIRST_LAYOUT = dict.fromkeys((*ROW_OPS, *BLOCK_OPS, "expand", "fold"), 0)
FIRST_LAYOUT |= dict.fromkeys(("noise", "custom", "block_max", "spread"), 1)

Flow = Literal["value", "gradient", "tangent"]
# For the operations in which a flow does not involve every operand, this selects those that it
# does.
_FLOWS = {
    **{
        op: {"gradient": slice(0), "tangent": slice(0)}
        for op in ("detach", "bits", *WITHOUT_DERIVATIVE)
    },
    "steer": {"value": slice(1), "gradient": slice(1, 2), "tangent": slice(2, 3)},
    "custom": {"value": slice(1), "gradient": slice(1, 2), "tangent": slice(2)},
    "pullback": {"gradient": slice(0, None, 2), "tangent": slice(0, None, 2)},
}


class Node(NamedTuple):
    """One operation. `args` are indices of earlier nodes, and `value` is its static attribute."""

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    value: Any = None

    @property
    def layouts(self) -> tuple[int, ...]:
        return tuple(self.value[FIRST_LAYOUT[self.op] :]) if self.op in FIRST_LAYOUT else ()

    @property
    def is_identity(self) -> bool:
        """Whether the node computes nothing: its value is its first operand's."""
        if self.op in PRIMITIVES:
            return PRIMITIVES[self.op].source is None
        return self.op in ("custom", "expand")

    def with_layouts(self, change: Callable[[int], int]) -> Node:
        """Returns the node with `change` applied to each of its layouts."""
        if not self.layouts:
            return self
        others = self.value[: FIRST_LAYOUT[self.op]]
        return self._replace(value=(*others, *map(change, self.layouts)))

    def slot(self) -> int:
        """Returns the bits of a constant or literal, as an 8-byte kernel argument holds them."""
        if not self.dtype.is_floating_point:
            return int(self.value) % 2**64
        kind = ctypes.c_double if self.dtype == torch.float64 else ctypes.c_float
        return int.from_bytes(bytes(kind(self.value)), "little")

    def sources(self, flow: Flow) -> range:
        """Returns the indices into `args` that the value, gradient or tangent flows through."""
        return range(len(self.args))[_FLOWS.get(self.op, {}).get(flow, slice(None))]


class Output(NamedTuple):
    """A result of a program: the node that computes it, and the layout of its tensor."""

    node: int
    layout: int
