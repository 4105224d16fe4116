"""The nodes of a program, and what each operation means.

Stored programs hold the operations' names. Where the code has another word, "noise" is random bits,
"pick" and "take" gathers, and "steer" an override of derivatives.

Besides the operations of primitives.py there are:

    constant   a number that is a kernel argument; the text has floats in hexadecimal
    literal    a number that is compiled in
    cast       converts by the default rule; a second operand is stochastic rounding's random bits
    saturate   the same with overflow="saturate"
    noise      32 random bits from an int64 seed; its value is the stream, and its layout numbers
               the elements
    bits       the operand's bits as another dtype of the same width; neither is bool

These operations work on axes, which are negative and so count from the last. Their layouts are in
brackets. The last is always the result's, and an operand is first broadcast to its own.

    reduce     the "sum", "max" or "min", as the value says, over the axes that the result lacks or
               has with size 1; [operand, result]
    reshape    the same elements in row-major order; [operand, result]
    permute    the value lists, for each of the last axes, the operand's axis; [operand, result]
    slice      the value is (axis, step); [operand, the start as a number, result]
    cat        the value is the axis; [each operand, result]
    expand     the operand, broadcast; [result]
    keep       the same, but computed once, stored in memory, and saved for the backward; [result]
    index      each element's index along the axis that is the value, as int64; [result]
    length     a layout's last size, as a 0-d int64; [that layout]
    pick       from each row, the element at the second operand, an int64, or 0 if there is none;
               [first operand, result]
    take       along the axis that is the value, the entries at the second operand, an int64 that
               does not vary along later axes. One out of range counts as 0, and an empty axis gives
               zeros; [first operand, result]
    scatter    the transpose of take: each entry of the result is the sum of the first operand's
               entries whose index names it; [first operand, result]

These views serve quantisation, and have no derivative:

    blocks     splits the last axis into blocks of the value's length, padded with zeros. Only a
               reduction to each block's maximum may read it; [operand, result]
    spread     repeats each entry of the last axis for such a block's elements; [result]
    pairs      4-bit codes, two to a byte; [operand, result]
    unpairs    the reverse; [result]
    swizzle    a matrix under scale_layout="swizzled"; [operand, result]
    unswizzle  the reverse; [result]

Nor do the codecs of csrc/numeric: float4_code, float4_value, divide_by_scale and divide_by_root.

These record the backward of a torch.autograd.Function:

    unknown    stands for a value that only the backward has; its value is a serial number
    refusal    stands for a backward that could not be traced; its value is the error's message
    pullback   takes pairs: a value, and its gradient as computed from unknowns
    custom     the first operand's value, with the second, a pullback, as its backward. The third
               and fourth are the unknowns for its gradient and for itself; [result]
"""

from __future__ import annotations

import ctypes
from typing import Any, Literal, NamedTuple

import torch

from torchops._program.primitives import PRIMITIVES

MAX_STREAMS = 64
CASTS = ("cast", "saturate")
NUMBERS = ("constant", "literal")
VIEWS = ("reshape", "permute", "slice", "cat")
QUANT_VIEWS = ("blocks", "spread", "pairs", "unpairs", "swizzle", "unswizzle")
INDEXED = ("pick", "take", "scatter")  # The second operand of these is an index.
AXIS_OPS = ("reduce", *VIEWS, "keep", "index", "length", *INDEXED, *QUANT_VIEWS)
# These are each codec's valid signatures: the operands' dtypes, and then the result's.
CODECS: dict[str, list[tuple[torch.dtype, ...]]] = {
    "float4_code": [(torch.float32, torch.uint32), (torch.float32, torch.uint32, torch.uint32)],
    "float4_value": [(torch.uint32, torch.float32)],
    "divide_by_scale": [(torch.float32,) * 4],
    "divide_by_root": [(torch.float32,) * 5],
}
WITHOUT_DERIVATIVE = ("quantised", *QUANT_VIEWS, *CODECS)

Flow = Literal["value", "gradient", "tangent"]
# For the operations in which a flow does not involve every operand, this selects those that it
# does.
_NO_FLOW = {"gradient": slice(0), "tangent": slice(0)}
_FLOWS = {
    **dict.fromkeys(("detach", "bits", *WITHOUT_DERIVATIVE), _NO_FLOW),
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
    layouts: tuple[int, ...] = ()

    @property
    def is_identity(self) -> bool:
        """Whether the node computes nothing: its value is its first operand's."""
        if self.op in PRIMITIVES:
            return PRIMITIVES[self.op].source is None
        return self.op in ("custom", "expand", "keep")

    def slot(self) -> int:
        """Returns the bits of a constant or literal, as an 8-byte kernel argument holds them."""
        if not self.dtype.is_floating_point:
            return int(self.value) % 2**64
        kind = ctypes.c_double if self.dtype == torch.float64 else ctypes.c_float
        return int.from_bytes(bytes(kind(self.value)), "little")

    def sources(self, flow: Flow = "value") -> tuple[int, ...]:
        """Returns the operands that the value, gradient or tangent flows through."""
        return self.args[_FLOWS[self.op].get(flow, slice(None))] if self.op in _FLOWS else self.args

    def flows(self, flow: Flow) -> range:
        """Returns the positions in `args` of the `sources`."""
        return range(len(self.args))[_FLOWS.get(self.op, {}).get(flow, slice(None))]


class Output(NamedTuple):
    """A result of a program: the node that computes it, and the layout of its tensor."""

    node: int
    layout: int
