"""Finds where the rows of each node must be divided into segments.

A segment is a range of columns within which every `cat` that a node depends on reads from one
operand. Within a segment the kernel can thus load each input at a fixed offset, with no branch.
This is the first part of planning a launch (row_planner.py). A row is a tensor's last dimension.

Take x with rows of 8, and y = cat([-x[..., 4:], x[..., :4]], -1):

    node            boundaries   segments
    x               []           0:8
    y               [4]          0:4 and 4:8
    y * w           [4]          an elementwise node has the boundaries of all its operands
    y[..., 1:]      [3]          a slice shifts them, and drops those outside it
    y.sum(-1, True) None         it has one value for each row

A layout is a symbolic shape, and its length is its last size. Integers, such as a slice's start,
are layouts too (layouts.py). nodes.py lists the layouts that each operation has.

Columns are symbolic `Extent`s. Each comparison of two uses this call's lengths and records a guard
(extents.py), so the result holds for every call that passes the same guards.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from torchops._extension import native
from torchops._program.extents import ONE, ZERO, Extent, ExtentComparer
from torchops._program.granularity import Boundaries, Granularities
from torchops._program.nodes import BLOCK_OPS, REDUCTIONS, Node
from torchops._program.program import Program


class TooManySegments(Exception):
    """The segments need more operands, loops or values than one kernel can hold.

    row_planner.py catches this, and either refuses the program or has it run in stages.
    """


class Segments:
    """Finds the segment boundaries of a program's nodes, in one forward pass.

    Args:
        needed: the indices of the nodes to analyse, operands first.
        scalar_inputs: the inputs that are scalars passed by value, rather than tensors in memory.

    Attributes:
        boundaries: for each node, the columns other than 0 at which a segment starts, in order. An
            empty list means one segment. None means that the value is the same all along the row,
            so that any segment can use it.
        granularities: which nodes have one entry for each quantisation group, not for each element.
    """

    def __init__(
        self,
        program: Program,
        comparer: ExtentComparer,
        needed: Sequence[int],
        scalar_inputs: Sequence[int],
    ) -> None:
        self.program, self.comparer, self._scalar_inputs = program, comparer, scalar_inputs
        self.granularities = Granularities(program, comparer)
        self.boundaries: dict[int, Boundaries] = {}
        for index in needed:
            node = program.nodes[index]
            if node.op not in BLOCK_OPS:
                # This node inherits its granularity. BLOCK_OPS set theirs in `_find_boundaries`.
                self.granularities.propagate(index, node, self.boundaries)
            self.boundaries[index] = self._find_boundaries(index, node)

    def _find_boundaries(self, index: int, node: Node) -> Boundaries:
        """Returns the boundaries of one node, given those of its operands."""
        comparer = self.comparer
        # A scalar argument, or a row of length 1, is broadcast along the row. An input's layout has
        # the input's own index, and the other operations list their result's layout last.
        if node.op in ("input", "noise", "column", "slice", "cat"):
            layout = index if node.op == "input" else node.layouts[-1]
            if (node.op == "input" and index in self._scalar_inputs) or (
                self.program.has_rows and comparer.equal(comparer.length(layout), ONE)
            ):
                return None
        operands = [node.args[position] for position in node.sources("value")]
        operand_boundaries = [self.boundaries[operand] for operand in operands]
        if node.op in BLOCK_OPS:
            return self.granularities.boundaries(index, node, operand_boundaries[0])
        # A reduction, a gather ("pick") and a row's length each give one value for the whole row.
        if node.op in (*REDUCTIONS, "pick", "length"):
            return None
        # For inputs, random bits ("noise") and column indices, this list stays empty.
        boundaries: list[Extent] = []
        if node.op == "slice":
            if operand_boundaries[0] is None:
                return None
            start, length = map(comparer.length, node.layouts[1:])
            shifted = (boundary.minus(start) for boundary in operand_boundaries[0])
            boundaries = [
                boundary
                for boundary in shifted
                if comparer.less(ZERO, boundary) and comparer.less(boundary, length)
            ]
        elif node.op == "cat":
            # Each operand starts a segment, and brings its own boundaries, shifted to its place.
            for position, start, _ in self.cat_parts(node):
                boundaries += [
                    start.plus(boundary)
                    for boundary in (ZERO, *(operand_boundaries[position] or ()))
                ]
            del boundaries[:1]  # The first is column 0, which is not listed.
        elif node.op not in ("input", "noise", "column"):
            # The node is elementwise, so it takes the sorted union of its operands' boundaries.
            if all(each is None for each in operand_boundaries):
                return None
            for boundary in itertools.chain.from_iterable(filter(None, operand_boundaries)):
                comparer.insert(boundaries, boundary)
        if len(boundaries) > native.MAX_OPERANDS:
            raise TooManySegments
        return boundaries

    def cat_parts(self, cat: Node) -> Iterator[tuple[int, Extent, Extent]]:
        """Yields each non-empty operand of `cat` as (index in `args`, start column, end column)."""
        start = ZERO
        for position, length in enumerate(map(self.comparer.length, cat.layouts[:-1])):
            if self.comparer.less(ZERO, length):
                yield position, start, (start := start.plus(length))

    def spans(self, index: int, length: Extent) -> list[tuple[Extent, Extent]]:
        """Returns (start, length) for each segment of node `index`, in a row of that `length`."""
        if not self.comparer.less(ZERO, length):
            return []
        edges = [ZERO, *(self.boundaries[index] or ()), length]
        return [(start, end.minus(start)) for start, end in itertools.pairwise(edges)]
