"""Tracks the granularity of values while a launch is planned, and refuses unsupported mixtures.

Most values have an entry for each element. A scale has one for each quantisation group of a row,
and float4 data one for each pair of elements. Both are computed in the loop over those elements, so
their segments' starts and lengths are counted in elements too.
"""

from __future__ import annotations

from collections.abc import Mapping

from torchops._program.extents import ONE, Extent, ExtentComparer
from torchops._program.nodes import Node
from torchops._program.program import Program

Boundaries = list[Extent] | None

_GROUP_FOR_PAIRS = 32  # Float4 data without scales needs a group size; any even one would do.
_SWIZZLED_COLUMNS = 4  # A tile of swizzled scales has this many columns.


class Granularities:
    """The granularity of each node of one launch, which has at most one group size.

    Attributes:
        per_group: for each node with an entry for each group, the length of its row of elements.
    """

    def __init__(self, program: Program, comparer: ExtentComparer) -> None:
        self._program, self._comparer = program, comparer
        self.per_group: dict[int, Extent] = {}
        self._size, self._has_pairs = 0, False

    @property
    def quant_group_size(self) -> int:
        """The number of elements in a group; 0 if the launch has neither groups nor pairs."""
        if self._has_pairs and self._size % 2:
            raise unsupported_quantisation(f"has float4 data beside blocks of {self._size}")
        return self._size or _GROUP_FOR_PAIRS * self._has_pairs

    def boundaries(self, index: int, node: Node, source: Boundaries) -> Boundaries:
        """Records the granularity of a node in BLOCK_OPS, and returns its segment boundaries.

        `source` is the boundaries of its operand.
        """
        (operand,), comparer = node.args, self._comparer
        origin = self._program.nodes[self._program.bit_source(operand)]
        if node.op in ("unpairs", "unswizzle"):
            if origin.op not in ("input", node.op.removeprefix("un")):
                raise unsupported_quantisation(
                    "computes with float4 data or swizzled scales before dequantize"
                )
        else:
            self._check_unpacked(operand)
        if node.op in ("pairs", "block_max") and operand in self.per_group:
            raise unsupported_quantisation("quantises scales")
        if node.op in ("pairs", "unpairs"):
            self._has_pairs = True
            return source or []
        if node.op in ("swizzle", "unswizzle"):
            if operand in self.per_group:
                self.per_group[index] = self.per_group[operand]
            return None if comparer.equal(comparer.length(node.layouts[0]), ONE) else source
        size, length = node.value[0], comparer.length(node.layouts[0])
        if (
            comparer.equal(comparer.length(node.layouts[1]), ONE)
            if node.op == "block_max"
            else source is None
        ):
            return None  # The block is the whole row.
        if self._size not in (0, size):
            raise unsupported_quantisation(f"has blocks of both {self._size} and {size} elements")
        self._size = size
        if node.op == "block_max":
            self.per_group[index] = length
        elif source and operand not in self.per_group:
            raise unsupported_quantisation("concatenates scales")
        return source or []

    def propagate(self, index: int, node: Node, boundaries: Mapping[int, Boundaries]) -> None:
        """Records the granularity of a node outside BLOCK_OPS, which follows from its operands'."""
        operands = [node.args[position] for position in node.sources("value")]
        for operand in operands if self._program.bit_source(index) == index else ():
            self._check_unpacked(operand)
        lengths = [self.per_group[operand] for operand in operands if operand in self.per_group]
        if not lengths:
            return
        others = (boundaries[operand] for operand in operands if operand not in self.per_group)
        if (node.layouts and not node.is_identity) or any(others):
            raise unsupported_quantisation("reduces, slices or concatenates the scales of blocks")
        if not all(self._comparer.equal(length, lengths[0]) for length in lengths):
            raise unsupported_quantisation("combines the scales of rows of different lengths")
        self.per_group[index] = lengths[0]

    def check_start(self, start: Extent, is_swizzled: bool = False) -> None:
        """Checks that a segment starts at a group's start, or at a tile's for swizzled scales."""
        self._check_bound(start, self._size * (_SWIZZLED_COLUMNS if is_swizzled else 1))

    def check_whole_groups(self, start: Extent, length: Extent, row: Extent) -> None:
        """Checks that a segment splits no group. Only the row's last group may be partial."""
        self.check_start(start)
        if not self._comparer.equal(start.plus(length), row):
            self._check_bound(length, self._size)

    def check_pairs(self, start: Extent, length: Extent) -> None:
        self._check_bound(start, 2)
        self._check_bound(length, 2)

    def _check_bound(self, bound: Extent, multiple: int) -> None:
        if not self._comparer.divides(multiple, bound):
            raise unsupported_quantisation(
                f"slices or concatenates a quantised row at other than a multiple of {multiple}"
            )

    def _check_unpacked(self, index: int) -> None:
        if self._program.nodes[self._program.bit_source(index)].op in ("pairs", "swizzle"):
            raise unsupported_quantisation("computes with float4 data or swizzled scales")


def unsupported_quantisation(what: str) -> ValueError:
    return ValueError(f"torchops.transform: fn {what}; do that, or the quantising, outside")
