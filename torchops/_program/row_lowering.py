"""Lowers a program with rows to one without slices and cats, in which loads carry the offsets.

This is the second part of planning a launch (row_planner.py). The lowering works backwards from a
result, and asks for its value at a *location*: a segment of its row (segments.py), together with
the kernel's loop over those columns. Each node passes the question on to its operands. A slice adds
its start to the location, a cat picks the operand that covers it, and an input becomes a load.
For y = cat([-x[..., 4:], x[..., :4]], -1), with rows of 8:

    y at 0:4  ->  -x[..., 4:] at 0:4  ->  neg(x at 4:8)  ->  neg(load_segment(x, 4:8))
    y at 4:8  ->   x[..., :4] at 0:4  ->      x at 0:4   ->      load_segment(x, 0:4)

So slices and cats copy nothing. Segments of equal length share a loop, as both do here, and a node
is lowered once for each location. The lowered program lives in the Launch, and is never serialised.
Its reductions name a loop in place of a layout, and it has four operations of its own:

    load_segment     loads the Operand in `Node.value`. With a column as its argument, it loads
                     that one element, or gives 0 for a column below 0
    extent           `Launch.extents[Node.value]`: a length or an offset, known at run time
    random_bits_at   32 random bits from a seed and a position; `Node.value` is the stream
    group_max        the largest element of each quantisation group (granularity.py)
"""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch

from torchops._dtypes import FLOAT4
from torchops._extension import native
from torchops._program import rows
from torchops._program.extents import ONE, ZERO, Extent
from torchops._program.granularity import unsupported_quantisation
from torchops._program.graph import Graph, Value
from torchops._program.nodes import BLOCK_OPS, REDUCTIONS, Node
from torchops._program.schedule import GATHERED, PER_ROW, CrossRow, Granularity, Operand, Role
from torchops._program.segments import Segments, TooManySegments

# An element's position is its index within some layout, and the kernel loads it as it would an
# input. With this in place of the layout, the position is the element's column.
_COLUMNS = -1
_MAX_VALUES = 80_000  # The lowering gives up after this many pairs of a node and a location.
# These operations combine the results of a reduction over several segments.
_COMBINE_OPS = {"row_sum": "add", "row_max": "maximum", "row_min": "minimum"}


class Location(NamedTuple):
    """The columns of a node's row at which its value is wanted.

    `Location()` is for a node that has one value for the whole row. The first three fields are also
    an Operand's `loop`, `start` and `length`, and are passed on as `location[:3]`.

    Attributes:
        loop: an index into `RowLowering.loops`. Two negative values mean a single element, outside
            any loop: PER_ROW is the one at `start`, and GATHERED the one at `start` + `column`.
        start: the first column, in the row of the node that is asked. It always counts elements.
        length: the number of columns.
        column: for GATHERED, the index of the lowered node that computes the column at run time.
        granularity: whether a value is wanted for each element, or for each quantisation group.
    """

    loop: int = PER_ROW
    start: Extent = ZERO
    length: Extent = ONE
    column: int | None = None
    granularity: object = Granularity.element


# A task lowers one node. Its `x = yield index, location` stands for a recursive call of `value_at`.
# Tasks are generators because a program can be deeper than Python's recursion limit.
_LoweringTask = Generator[tuple[int, Location], Value, Value]


class RowLowering:
    """Builds the lowered program of one launch, as `value_at` is called for each of its results.

    Args:
        scalar_inputs: the inputs that are scalars passed by value, rather than tensors in memory.

    Attributes:
        graph: the lowered nodes.
        loops: the length of each loop along the row. No two are equal.
        extents: the lengths and offsets that the kernel gets as arguments.
        slots: the lowered node of each input and constant, by its index in the original program.
        values: the lowered value of each (node, location) so far.
        starts: the distinct starts of those locations.
        loads: the distinct operands loaded so far, which are counted to give up early.
    """

    def __init__(self, segments: Segments, scalar_inputs: Sequence[int]) -> None:
        program = self.program = segments.program
        self.segments, self.comparer, self.granularities = (
            segments,
            segments.comparer,
            segments.granularities,
        )
        self._scalar_inputs = scalar_inputs
        self.graph = Graph()
        self.loads: set[Operand] = set()
        self.loops: list[Extent] = []
        self.starts, self.extents = [ZERO], list[Extent]()
        # The operator fills the functor's 8-byte argument slots in the original program's order, so
        # all inputs and constants are copied first, whether or not they are used.
        self.slots = {
            index: self.graph.input(dtype)[0] for index, dtype in enumerate(program.inputs)
        }
        self.slots |= {index: self.graph.add(program.nodes[index]) for index in program.constants}
        self.values: dict[tuple[int, Location], Value] = {}

    def locations(self, index: int, layout: int) -> list[Location]:
        """Returns a location for each segment of node `index`, whose row has the layout's length.

        A segment of one element needs no loop, and is PER_ROW.
        """
        if not self.program.has_rows:
            # The program is here only for its cross-row reductions. It has one loop, whose
            # dimension the operator picks at run time, so this length is a placeholder.
            self.loops = [ZERO]
            return [Location(0, ZERO, ZERO)]
        return [
            Location(PER_ROW, start)
            if self.comparer.equal(length, ONE)
            else self.in_loop(start, length)
            for start, length in self.segments.spans(index, self.comparer.length(layout))
        ]

    def in_loop(self, start: Extent, length: Extent) -> Location:
        """Returns a segment's location in the loop of its length, adding that loop if it is new."""
        loop = self.comparer.index_in(self.loops, length)
        return Location(loop, start, self.loops[loop])

    def value_at(self, index: int, location: Location) -> Value:
        """Returns the lowered value of node `index` at a location.

        This is a memoised recursion over `_lower`, with an explicit stack. The task on top runs
        until it asks for an operand, which is either known already or gets a task of its own.
        """
        pending: list[tuple[tuple[int, Location], _LoweringTask]] = []
        wanted: tuple[int, Location] | None = (index, location)
        answer = None
        while True:
            if wanted:
                key = (wanted[0], self._canonical(*wanted))
                if (answer := self.values.get(key)) is None:
                    pending.append((key, self._lower(*key)))
            if not pending:
                assert answer is not None
                return answer
            try:
                wanted = pending[-1][1].send(answer)  # type: ignore[arg-type]
            except StopIteration as done:
                answer = self.values[pending.pop()[0]] = done.value
                wanted = None
            if len(self.values) > _MAX_VALUES or len(self.starts) > 2 * native.MAX_OPERANDS:
                raise TooManySegments

    def _canonical(self, index: int, location: Location) -> Location:
        """Returns one form for equivalent locations, so that the node is lowered once for them.

        A value that is constant along its row is the same at every location. And two starts may be
        different expressions that are equal in this call.
        """
        if self.segments.boundaries[index] is None:
            return Location()
        return location._replace(
            start=self.starts[self.comparer.index_in(self.starts, location.start)]
        )

    def _lower(self, index: int, location: Location) -> _LoweringTask:
        """Lowers one node. Each `yield` asks `value_at` for an operand at some location."""
        node, graph, comparer = self.program.nodes[index], self.graph, self.comparer
        if node.op == "constant" or (node.op == "input" and index in self._scalar_inputs):
            return self.slots[index]
        if node.op == "input":
            return self._load(Role.input, index, node.dtype, location)
        if node.op in BLOCK_OPS:
            return (yield from self._lower_block_op(index, node, location))
        if location.granularity == Granularity.quant_group and node.op in (
            "column",
            "noise",
            "cat",
        ):
            raise unsupported_quantisation("makes scales with cat, random bits or indices")
        if node.op == "length":
            return self._extent(comparer.length(node.layouts[0]))
        if node.op == "column":
            return self._load(Role.position, _COLUMNS, torch.uint64, location).to(torch.int64)
        if node.op == "noise":  # These are random bits; `node.value` is (stream, layout).
            seed = yield node.args[0], location
            counter = self._load(Role.position, node.value[1], torch.uint64, location)
            args = (seed.index, counter.index)
            return graph.add(Node("random_bits_at", node.dtype, args, node.value[0]))
        if node.op == "slice":
            # A slice of scales counts groups, but a location counts elements.
            elements_per_entry = (
                self.granularities.quant_group_size
                if location.granularity == Granularity.quant_group
                else 1
            )
            start = location.start.plus(comparer.length(node.layouts[1]), elements_per_entry)
            return (yield node.args[0], location._replace(start=start))
        if node.op == "cat":
            # No segment crosses a boundary, so the operand that holds its start holds all of it.
            for position, start, end in self.segments.cat_parts(node):
                if comparer.less(location.start, end):
                    inside = location._replace(start=location.start.minus(start))
                    return (yield node.args[position], inside)
            raise ValueError("torchops.transform: program is not valid: a cat is too short")
        if node.op in REDUCTIONS:
            return (yield from self._lower_reduction(node))
        if node.op == "pick":
            return (yield from self._lower_gather(node))
        # Any other node is elementwise, and needs its operands at the same location.
        operands = []
        for position in node.sources("value"):
            operands.append((yield node.args[position], location))
        if node.is_identity:
            return operands[0]
        return graph.add(node._replace(args=tuple(x.index for x in operands)))

    def _lower_block_op(self, index: int, node: Node, location: Location) -> _LoweringTask:
        """Lowers an operation of quantisation (BLOCK_OPS in nodes.py).

        Only "block_max" computes anything. "spread" asks for its operand once for each group, and
        "unpairs" and "unswizzle" of an input become loads that know its format. "pairs" and
        "swizzle" pass their operand on, since the store does their work (row_planner.py).
        """
        (operand,), granularities = node.args, self.granularities
        source = self.program.bit_source(operand)
        origin = self.program.nodes[source]
        if self.segments.boundaries[index] is not None and location.loop < 0:
            raise unsupported_quantisation("takes single elements of a quantised row")
        if node.op == "block_max":
            if self.segments.boundaries[index] is None:  # The block is the whole row.
                return (
                    yield from self._lower_reduction(
                        node._replace(op="row_max", value=node.layouts[:1])
                    )
                )
            granularities.check_whole_groups(
                location.start, location.length, granularities.per_group[index]
            )
            x = yield operand, location._replace(granularity=Granularity.element)
            return self.graph.add(Node("group_max", node.dtype, (x.index,), (location.loop,)))
        if node.op == "spread" and self.segments.boundaries[index] is not None:
            granularities.check_start(location.start)
            location = location._replace(granularity=Granularity.quant_group)
        elif node.op == "unpairs":
            if origin.op == "pairs":  # Packing and unpacking cancel.
                return (yield origin.args[0], location)
            granularities.check_pairs(location.start, location.length)
            load = Operand(Role.input, source, FLOAT4, *location[:3], granularity=Granularity.pair)
            return self.graph.add(Node("load_segment", node.dtype, (), load))
        elif node.op == "unswizzle" and origin.op == "input":
            if location.loop >= 0:
                granularities.check_start(location.start, True)
            load = Operand(
                Role.input,
                source,
                node.dtype,
                *location[:3],
                CrossRow.none,
                location.granularity,
                node.layouts[0],
            )
            return self.graph.add(Node("load_segment", node.dtype, (), load))
        return (yield operand, location)

    def _lower_reduction(self, node: Node) -> _LoweringTask:
        """Reduces each segment of the operand separately, and combines the results."""
        result = None
        for location in self.locations(node.args[0], node.layouts[0]):
            part = yield node.args[0], location
            part = part if location.loop == PER_ROW else rows.reduce(node.op, part, location.loop)
            result = part if result is None else result.apply(_COMBINE_OPS[node.op], part)
        return result or self.graph.number("literal", _identity_of(node), node.dtype)

    def _lower_gather(self, node: Node) -> _LoweringTask:
        """Lowers a gather ("pick"), whose index is known only at run time.

        Every segment of the operand is evaluated at the index, and a chain of `where` selects the
        one that contains it. The others get column -1, which masks their loads. Each row has one
        index. One outside the row gives 0 here, which the trace turns into NaN for the user.
        """
        index = yield node.args[1], Location()
        result = self.graph.number("literal", 0, node.dtype)
        for start, length in self.segments.spans(
            node.args[0], self.comparer.length(node.layouts[0])
        ):
            column = index - self._extent(start)
            inside = (column >= 0) & (column < self._extent(length))
            location = Location(GATHERED, start, length, inside.where(column, -1).index)
            result = inside.where((yield node.args[0], location), result)
        return result

    def _load(self, role: object, number: int, dtype: torch.dtype, location: Location) -> Value:
        """Adds a load of a segment of input `number`, or of the positions in layout `number`."""
        args = () if location.column is None else (location.column,)
        load = Operand(role, number, dtype, *location[:3], granularity=location.granularity)
        self.loads.add(load)
        if len(self.loads) > native.MAX_OPERANDS:
            raise TooManySegments
        return self.graph.add(Node("load_segment", dtype, args, load))

    def _extent(self, extent: Extent) -> Value:
        """Gives a length or an offset as an int64, which the kernel gets as an argument."""
        if extent == ZERO:
            return self.graph.number("literal", 0, torch.int64)
        number = self.comparer.index_in(self.extents, extent)
        return self.graph.add(Node("extent", torch.int64, (), number))


def _identity_of(reduction: Node) -> float:
    """Gives the reduction's result for an empty row."""
    if reduction.op == "row_sum":
        return 0
    if reduction.dtype.is_floating_point:
        return math.inf if reduction.op == "row_min" else -math.inf
    limits = torch.iinfo(reduction.dtype)
    return limits.max if reduction.op == "row_min" else limits.min
