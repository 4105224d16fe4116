"""Finds where the rows of each node must be divided into segments.

A segment is a range of columns within which every `cat` that a node depends on reads from one
operand. Take x with rows of 8, and y = cat([-x[..., 4:], x[..., :4]], -1):

    node            boundaries   segments
    x               []           0:8
    y               [4]          0:4 and 4:8
    y * w           [4]          an elementwise node has the boundaries of all its operands
    y[..., 1:]      [3]          a slice shifts them, and drops those outside it
    y.sum(-1, True) None         it has one value for each row

Columns are symbolic (extents.py), so the result holds for every call that passes the same guards.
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
    """One kernel cannot hold all the operands, loops or values that the segments need."""


class Segments:
    """The segments of the `needed` nodes. `numbers` are the inputs that are kernel arguments.

    Attributes:
        boundaries: for each node, the columns other than 0 at which a segment starts, in order;
            or None if the node has the same value all along its row.
        granularities: which nodes have one entry for each quantisation group.
    """

    def __init__(
        self,
        program: Program,
        comparer: ExtentComparer,
        needed: Sequence[int],
        numbers: Sequence[int],
    ) -> None:
        self.program, self.comparer, self._numbers = program, comparer, numbers
        self.granularities = Granularities(program, comparer)
        self.boundaries: dict[int, Boundaries] = {}
        for index in needed:
            node = program.nodes[index]
            if node.op not in BLOCK_OPS:
                self.granularities.propagate(index, node, self.boundaries)
            self.boundaries[index] = self._find_boundaries(index, node)

    def _find_boundaries(self, index: int, node: Node) -> Boundaries:
        comparer = self.comparer
        if node.op in ("input", "noise", "column", "slice", "cat"):
            layout = index if node.op == "input" else node.layouts[-1]
            if (node.op == "input" and index in self._numbers) or (
                self.program.has_rows and comparer.equal(comparer.length(layout), ONE)
            ):
                return None
        operands = [node.args[position] for position in node.sources("value")]
        sources = [self.boundaries[operand] for operand in operands]
        if node.op in BLOCK_OPS:
            return self.granularities.boundaries(index, node, sources[0])
        if node.op in (*REDUCTIONS, "pick", "length"):
            return None
        boundaries: list[Extent] = []
        if node.op == "slice":
            if sources[0] is None:
                return None
            start, length = map(comparer.length, node.layouts[1:])
            moved = (boundary.minus(start) for boundary in sources[0])
            boundaries = [
                boundary
                for boundary in moved
                if comparer.less(ZERO, boundary) and comparer.less(boundary, length)
            ]
        elif node.op == "cat":
            for position, start, _ in self.cat_parts(node):
                boundaries += [
                    start.plus(boundary) for boundary in (ZERO, *(sources[position] or ()))
                ]
            del boundaries[:1]
        elif node.op not in ("input", "noise", "column"):
            if all(each is None for each in sources):
                return None
            for boundary in itertools.chain.from_iterable(filter(None, sources)):
                comparer.insert(boundaries, boundary)
        if len(boundaries) > native.MAX_OPERANDS:
            raise TooManySegments
        return boundaries

    def cat_parts(self, cat: Node) -> Iterator[tuple[int, Extent, Extent]]:
        """Yields the position, start and end of each operand of `cat` that is not empty."""
        start = ZERO
        for position, length in enumerate(map(self.comparer.length, cat.layouts[:-1])):
            if self.comparer.less(ZERO, length):
                yield position, start, (start := start.plus(length))

    def spans(self, index: int, length: Extent) -> list[tuple[Extent, Extent]]:
        """The start and length of each segment of a node, in a row of that length."""
        if not self.comparer.less(ZERO, length):
            return []
        edges = [ZERO, *(self.boundaries[index] or ()), length]
        return [(start, end.minus(start)) for start, end in itertools.pairwise(edges)]
