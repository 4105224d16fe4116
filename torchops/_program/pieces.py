"""Plans the launch of a program that has rows or folds.

Each row is cut wherever a `cat` changes its source. Within a piece, slices and cats then come down
to offsets of the loads, and cost nothing. Pieces of one length share a *loop*, and with it
the values that they have in common. The launch's program has these operations in their place:

    piece      an operand of the launch; with an index, its element there, or 0 for an index below 0
    extent     the launch's extent of that number
    noise_at   32 random bits from a seed and a position; its value is the stream
    group_max  the largest of each group (grains.py)

and its reductions name a loop where they named a layout.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import torch

from torchops._dtypes import FLOAT4
from torchops._extension import native
from torchops._program import rows, stages
from torchops._program.extents import ONE, ZERO, Extent, Ruler
from torchops._program.grains import Grains, refused
from torchops._program.graph import Graph, Value
from torchops._program.program import ON_BLOCKS, REDUCTIONS, Node, Program
from torchops._program.schedule import (
    GATHERED,
    PER_ROW,
    CrossRow,
    Domain,
    Granularity,
    Launch,
    Operand,
    Request,
    Role,
)

_COLUMNS = -1  # in place of a layout: the positions are the columns of each row
_MAX_VALUES = 80_000  # of nodes at places
_MERGES = {"row_sum": "add", "row_max": "maximum", "row_min": "minimum"}


class _Place(NamedTuple):
    """Where along its row a value is wanted."""

    loop: int = PER_ROW
    start: Extent = ZERO
    length: Extent = ONE
    column: int | None = None  # for ANYWHERE, the node that counts from `start`
    granularity: object = Granularity.element


# Yields each node and place whose value it needs. A program can be too deep for recursion.
_Steps = Generator[tuple[int, _Place], Value, Value]


def launch(program: Program, request: Request, lengths: Sequence[int]) -> Launch:
    """A function with too many pieces is refused. Its derivatives never are: they run in stages."""
    ruler = Ruler(program, lengths)
    needed = program.needed([program.outputs[number].node for number in request.outputs])
    try:
        if stages.depth(program, needed) <= stages.MAX_DEPTH:
            return _Planner(program, request, ruler, needed).launch()
    except _TooManyPieces:
        if not program.is_derivative:
            raise ValueError(
                f"torchops.transform: fn cuts its rows into more than {native.MAX_OPERANDS} "
                "pieces, counted over all inputs and results; split it into several transforms"
            ) from None
    return Launch(program, (), (), {}, guards=tuple(ruler.guards), needs_stages=True)


class _TooManyPieces(Exception):
    pass


class _Planner:
    def __init__(self, program: Program, request: Request, ruler: Ruler, needed: list[int]) -> None:
        self.program, self.request, self.ruler = program, request, ruler
        self.loads: set[Operand] = set()
        self.graph, self.grains = Graph(), Grains(program, self.ruler)
        self.loops: list[Extent] = []
        self.starts, self.extents = [ZERO], list[Extent]()
        # Inputs and constants keep their order, and so their slots.
        self.slots = {at: self.graph.input(dtype)[0] for at, dtype in enumerate(program.inputs)}
        self.slots |= {at: self.graph.add(program.nodes[at]) for at in program.constants}
        self.values: dict[tuple[int, _Place], Value] = {}
        # Where each node changes its source; None if it is the same all along its row.
        self.cuts: dict[int, list[Extent] | None] = {}
        for at in needed:
            node = program.nodes[at]
            if node.op not in ON_BLOCKS:
                self.grains.follow(at, node, self.cuts)
            self.cuts[at] = self._cuts(at, node)

    def launch(self) -> Launch:
        stores = dict(store for number in self.request.outputs for store in self._stores(number))
        flat = Program(self.program.inputs, tuple(self.graph.nodes), (), ())
        results = [value.index for value in stores.values()]
        needed = flat.needed(results)
        loads = [flat.nodes[at].value for at in needed if flat.nodes[at].op == "piece"]
        operands = (*stores, *dict.fromkeys(loads))
        slots = len(self.slots) + len(self.extents)
        if max(len(operands), len(self.loops)) > native.MAX_OPERANDS or slots > native.MAX_SLOTS:
            raise _TooManyPieces

        # Without any of these, the pieces are views, and an elementwise walk serves.
        uses_row_kernel = (
            len(self.loops) > 1
            or any(flat.nodes[at].op in REDUCTIONS for at in needed)
            or any(
                x.cross_row != CrossRow.none or x.loop == GATHERED or x.swizzles >= 0
                for x in operands
            )
            or bool(self.grains.group)
            or (bool(self.loops) and any(x.loop == PER_ROW for x in stores))
            or (self.request.in_place and any(x.loop == PER_ROW for x in loads))
        )
        domains: dict[int, Domain] = {}
        for at in needed:
            node = flat.nodes[at]
            if node.op == "piece":
                is_row = uses_row_kernel and node.value.loop < 0
                in_loop = (
                    Domain.GROUP
                    if node.value.granularity == Granularity.quant_group
                    else Domain.ELEMENT
                )
                domains[at] = Domain.ROW if is_row else in_loop
            elif node.op in (*REDUCTIONS, "group_max"):
                domains[at] = Domain.ROW if node.op in REDUCTIONS else Domain.GROUP
            else:
                domains[at] = max((domains[arg] for arg in node.args), default=Domain.SCALAR)
        return Launch(
            flat,
            operands,
            tuple(results),
            domains,
            uses_row_kernel,
            bool(self.program.folds),
            tuple(self.loops),
            tuple(self.extents),
            tuple(self.ruler.guards),
            self.grains.group if self.loops else 0,
            self.request.cross_row_is_max,
        )

    def _stores(self, number: int) -> Iterator[tuple[Operand, Value]]:
        at, layout = self.program.outputs[number]
        dtype = self.program.nodes[at].dtype
        if number in self.program.folds:
            at = self.program.folds[number].args[0]
        origin = self.program.nodes[self.program.origin(at)]
        if origin.op in ("pairs", "swizzle") or at in self.grains.grouped:
            yield from self._quantised_stores(number, at, origin)
            return
        for place in self._places(at, layout):
            value, cross_row = self._value(at, place), CrossRow.none
            if number in self.request.summed:
                is_scalar = number in self.request.along or place.loop == PER_ROW
                cross_row = CrossRow.scalar if is_scalar else CrossRow.per_column
            piece = Operand(Role.output, number, dtype, *place[:3], cross_row)
            yield piece, value.to(dtype) if cross_row == CrossRow.none else value

    def _quantised_stores(
        self, number: int, at: int, origin: Node
    ) -> Iterator[tuple[Operand, Value]]:
        grains, dtype, swizzles = self.grains, self.program.nodes[at].dtype, -1
        if number in self.program.folds:
            raise refused("needs a gradient that has the shape of a block's scales")
        if origin.op == "swizzle":
            swizzles = origin.layouts[0]
        if origin.op == "pairs":
            at, granularity = origin.args[0], Granularity.pair
            length = self.ruler.length(origin.layouts[0])
        elif at in grains.grouped:
            granularity, length = Granularity.quant_group, grains.grouped[at]
        elif self.cuts[at] is None:
            yield (
                Operand(Role.output, number, dtype, PER_ROW, swizzles=swizzles),
                self._value(at, _Place()),
            )
            return
        else:
            raise refused("swizzles what are not scales")
        for start, part in self._bounds(at, length):
            place = self._swept(start, part)
            if granularity == Granularity.pair:
                grains.check_pairs(start, part)
            else:
                grains.check_start(start, swizzles >= 0)
                place = place._replace(granularity=granularity)
            piece = Operand(
                Role.output, number, dtype, *place[:3], CrossRow.none, granularity, swizzles
            )
            yield piece, self._value(at, place)

    def _cuts(self, at: int, node: Node) -> list[Extent] | None:
        ruler = self.ruler
        if node.op in ("input", "noise", "column", "slice", "cat"):
            layout = at if node.op == "input" else node.layouts[-1]
            if (node.op == "input" and at in self.request.numbers) or (
                self.program.has_rows and ruler.equal(ruler.length(layout), ONE)
            ):
                return None
        operands = [node.args[position] for position in node.sources("value")]
        sources = [self.cuts[operand] for operand in operands]
        if node.op in ON_BLOCKS:
            return self.grains.cuts(at, node, sources[0])
        if node.op in (*REDUCTIONS, "pick", "length"):
            return None
        cuts: list[Extent] = []
        if node.op == "slice":
            if sources[0] is None:
                return None
            start, length = map(ruler.length, node.layouts[1:])
            moved = (cut.minus(start) for cut in sources[0])
            cuts = [cut for cut in moved if ruler.less(ZERO, cut) and ruler.less(cut, length)]
        elif node.op == "cat":
            for position, start, _ in self._parts(node):
                cuts += [start.plus(cut) for cut in (ZERO, *(sources[position] or ()))]
            del cuts[:1]
        elif node.op not in ("input", "noise", "column"):
            if all(each is None for each in sources):
                return None
            for cut in itertools.chain.from_iterable(filter(None, sources)):
                ruler.insert(cuts, cut)
        if len(cuts) > native.MAX_OPERANDS:
            raise _TooManyPieces
        return cuts

    def _parts(self, cat: Node) -> Iterator[tuple[int, Extent, Extent]]:
        """The position, start and end of each operand that is not empty."""
        start = ZERO
        for position, length in enumerate(map(self.ruler.length, cat.layouts[:-1])):
            if self.ruler.less(ZERO, length):
                yield position, start, (start := start.plus(length))

    def _bounds(self, at: int, length: Extent) -> list[tuple[Extent, Extent]]:
        """The start and length of each piece of a node, in a row of that length."""
        if not self.ruler.less(ZERO, length):
            return []
        edges = [ZERO, *(self.cuts[at] or ()), length]
        return [(start, end.minus(start)) for start, end in itertools.pairwise(edges)]

    def _places(self, at: int, layout: int) -> list[_Place]:
        if not self.program.has_rows:  # the operator picks the dimension of the one loop
            self.loops = [ZERO]
            return [_Place(0, ZERO, ZERO)]
        return [
            _Place(PER_ROW, start) if self.ruler.equal(length, ONE) else self._swept(start, length)
            for start, length in self._bounds(at, self.ruler.length(layout))
        ]

    def _swept(self, start: Extent, length: Extent) -> _Place:
        loop = self.ruler.place_in(self.loops, length)
        return _Place(loop, start, self.loops[loop])

    def _value(self, at: int, place: _Place) -> Value:
        pending: list[tuple[tuple[int, _Place], _Steps]] = []
        wanted: tuple[int, _Place] | None = (at, place)
        answer = None
        while True:
            if wanted:
                key = (wanted[0], self._settled(*wanted))
                if (answer := self.values.get(key)) is None:
                    pending.append((key, self._compute(*key)))
            if not pending:
                assert answer is not None
                return answer
            try:
                wanted = pending[-1][1].send(answer)  # type: ignore[arg-type]
            except StopIteration as done:
                answer = self.values[pending.pop()[0]] = done.value
                wanted = None
            if len(self.values) > _MAX_VALUES or len(self.starts) > 2 * native.MAX_OPERANDS:
                raise _TooManyPieces

    def _settled(self, at: int, place: _Place) -> _Place:
        """The one form of all the places where the node has that value."""
        if self.cuts[at] is None:
            return _Place()
        return place._replace(start=self.starts[self.ruler.place_in(self.starts, place.start)])

    def _compute(self, at: int, place: _Place) -> _Steps:
        node, graph, ruler = self.program.nodes[at], self.graph, self.ruler
        if node.op == "constant" or (node.op == "input" and at in self.request.numbers):
            return self.slots[at]
        if node.op == "input":
            return self._piece(Role.input, at, node.dtype, place)
        if node.op in ON_BLOCKS:
            return (yield from self._on_blocks(at, node, place))
        if place.granularity == Granularity.quant_group and node.op in ("column", "noise", "cat"):
            raise refused("makes scales with cat, noise or indices")
        if node.op == "length":
            return self._extent(ruler.length(node.layouts[0]))
        if node.op == "column":
            return self._piece(Role.position, _COLUMNS, torch.uint64, place).to(torch.int64)
        if node.op == "noise":
            seed = yield node.args[0], place
            counter = self._piece(Role.position, node.value[1], torch.uint64, place)
            args = (seed.index, counter.index)
            return graph.add(Node("noise_at", node.dtype, args, node.value[0]))
        if node.op == "slice":
            per = self.grains.group if place.granularity == Granularity.quant_group else 1
            start = place.start.plus(ruler.length(node.layouts[1]), per)
            return (yield node.args[0], place._replace(start=start))
        if node.op == "cat":
            for position, start, end in self._parts(node):
                if ruler.less(place.start, end):
                    inside = place._replace(start=place.start.minus(start))
                    return (yield node.args[position], inside)
            raise ValueError("torchops.transform: program is not valid: a cat is too short")
        if node.op in REDUCTIONS:
            return (yield from self._reduced(node))
        if node.op == "pick":
            return (yield from self._picked(node))
        operands = []
        for position in node.sources("value"):
            operands.append((yield node.args[position], place))
        if node.passes_on:
            return operands[0]
        return graph.add(node._replace(args=tuple(x.index for x in operands)))

    def _on_blocks(self, at: int, node: Node, place: _Place) -> _Steps:
        (operand,), grains = node.args, self.grains
        source = self.program.origin(operand)
        origin = self.program.nodes[source]
        if self.cuts[at] is not None and place.loop < 0:
            raise refused("takes single elements of a quantised row")
        if node.op == "block_max":
            if self.cuts[at] is None:
                return (
                    yield from self._reduced(node._replace(op="row_max", value=node.layouts[:1]))
                )
            grains.check_whole(place.start, place.length, grains.grouped[at])
            x = yield operand, place._replace(granularity=Granularity.element)
            return self.graph.add(Node("group_max", node.dtype, (x.index,), (place.loop,)))
        if node.op == "spread" and self.cuts[at] is not None:
            grains.check_start(place.start)
            place = place._replace(granularity=Granularity.quant_group)
        elif node.op == "unpairs":
            if origin.op == "pairs":
                return (yield origin.args[0], place)
            grains.check_pairs(place.start, place.length)
            piece = Operand(Role.input, source, FLOAT4, *place[:3], granularity=Granularity.pair)
            return self.graph.add(Node("piece", node.dtype, (), piece))
        elif node.op == "unswizzle" and origin.op == "input":
            if place.loop >= 0:
                grains.check_start(place.start, True)
            piece = Operand(
                Role.input,
                source,
                node.dtype,
                *place[:3],
                CrossRow.none,
                place.granularity,
                node.layouts[0],
            )
            return self.graph.add(Node("piece", node.dtype, (), piece))
        return (yield operand, place)

    def _reduced(self, node: Node) -> _Steps:
        result = None
        for place in self._places(node.args[0], node.layouts[0]):
            part = yield node.args[0], place
            part = part if place.loop == PER_ROW else rows.reduce(node.op, part, place.loop)
            result = part if result is None else result.apply(_MERGES[node.op], part)
        return result or self.graph.number("literal", _of_nothing(node), node.dtype)

    def _picked(self, node: Node) -> _Steps:
        index = yield node.args[1], _Place()
        result = self.graph.number("literal", 0, node.dtype)
        for start, length in self._bounds(node.args[0], self.ruler.length(node.layouts[0])):
            column = index - self._extent(start)
            inside = (column >= 0) & (column < self._extent(length))
            place = _Place(GATHERED, start, length, inside.where(column, -1).index)
            result = inside.where((yield node.args[0], place), result)
        return result

    def _piece(self, role: object, number: int, dtype: torch.dtype, place: _Place) -> Value:
        args = () if place.column is None else (place.column,)
        piece = Operand(role, number, dtype, *place[:3], granularity=place.granularity)
        self.loads.add(piece)
        if len(self.loads) > native.MAX_OPERANDS:
            raise _TooManyPieces
        return self.graph.add(Node("piece", dtype, args, piece))

    def _extent(self, extent: Extent) -> Value:
        if extent == ZERO:
            return self.graph.number("literal", 0, torch.int64)
        number = self.ruler.place_in(self.extents, extent)
        return self.graph.add(Node("extent", torch.int64, (), number))


def _of_nothing(reduction: Node) -> float:
    if reduction.op == "row_sum":
        return 0
    if reduction.dtype.is_floating_point:
        return math.inf if reduction.op == "row_min" else -math.inf
    limits = torch.iinfo(reduction.dtype)
    return limits.max if reduction.op == "row_min" else limits.min
