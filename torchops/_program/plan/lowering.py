"""Lowers a node, at an index, to a graph without views, in which the loads carry the strides.

Each view passes the question on to its operand: a slice scales and shifts the index, a cat picks
the operand that covers it, and an input becomes a load. A reduction adds loops along the row.

The lowered graph is never serialised. Its "reduce" has as its value the kind, and the node of its
loop's length. It has four operations of its own. Their values index the lists of the Lowering:

    load_segment     loads an access. With a column as its argument, it loads that one element, or
                     gives 0 for a column below 0. A gathered row's argument is its offset in bytes
    extent           a size or an offset, which the kernel gets as an argument
    random_bits_at   32 random bits from a seed and a position; its value is the stream
    group_max        the largest element of each quantisation group
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from torchops._dtypes import FLOAT4
from torchops._extension import native
from torchops._program.axes import identity
from torchops._program.graph import Graph, Value
from torchops._program.launch import Role
from torchops._program.layouts import size_of
from torchops._program.nodes import AXIS_OPS, Node
from torchops._program.plan import accesses
from torchops._program.plan import index as indices
from torchops._program.plan.accesses import Access, NotOneLoop
from torchops._program.plan.extents import Call, Memory, Shape, Size
from torchops._program.plan.index import Affine, Index, Kind, Refine, Region, Var, aligned
from torchops._program.program import Program

MAX_LOADS = 128  # This leaves room for stores among a kernel's operands.
SHORT_ROW, _MANY_ROWS = 2**14, 64  # A longer row leaves the GPU idle, unless there are so many.
_LONG_ROW = 2**20  # A longer reduction always runs across rows.
# A transposed block holds rows of up to this length, and pays from this many rows on.
_TRANSPOSED_LENGTH, _MANY_TRANSPOSED = 2**11, 2**12
# A reduction of up to this many gathered rows is unrolled, so that one thread loads them all.
_MAX_GATHERED_TERMS = 16
_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}
_POSITIONS = Memory(native.INDEX_POSITIONS, torch.uint64, (), ())


class NeedsBuffer(Exception):
    """An earlier kernel must store this node."""

    def __init__(self, node: int) -> None:
        self.node = node


class NotPerRow(NeedsBuffer):
    """A reduction of `length` elements varies with the variables `used`, not with the rows."""

    def __init__(self, node: int, used: list[Var], length: Size) -> None:
        self.node, self.used, self.length = node, used, length


class Lowering:
    """Builds one lowered graph for all the stores of a plan.

    Attributes:
        stored: the memory of each node that is loaded, and not computed.
        outer: the sizes of the outer variables. The caller sets these two for each store.
        reductions: for each lowered reduction or gather, its node, and whether it runs along a
            tensor's last axis. Such a row's bits must not depend on the strides or the other rows.
        unrolled: for each lowered reduction that has no loop, its node.
    """

    def __init__(self, program: Program, call: Call) -> None:
        self.program, self.call, self.graph = program, call, Graph()
        self.stored = {x.number: x for x in call.inputs if x.number not in call.scalar_inputs}
        self.outer: Shape = ()
        self.accesses, self.extents = list[Access](), list[Size]()
        self.reductions: dict[int, tuple[int, bool]] = {}
        self.unrolled: dict[int, int] = {}
        self._has_groups = any(node.op in ("blocks", "spread") for node in program.nodes)
        self._after_gathers = set[int]()
        for at, node in enumerate(program.nodes):
            if node.op == "take" or not self._after_gathers.isdisjoint(node.sources()):
                self._after_gathers.add(at)
        # The operator passes the functor's arguments in the program's order, so all inputs and
        # constants come first, whether or not they are used.
        self._slots = {k: self.graph.input(dtype)[0] for k, dtype in enumerate(program.inputs)}
        self._slots |= {k: self.graph.add(program.nodes[k]) for k in program.constants}
        self._values: dict[tuple[frozenset[int], Shape, Index], dict[int, Value]] = {}
        self._loads: dict[Any, Value] = {}

    def value(self, root: int, index: Index) -> Value:
        """Returns the lowered value of a node. Only views and reductions recurse."""
        if root in self.stored:
            return self._read(self.stored[root], index)
        known, pending = self._known(index), [root]
        while pending:
            node = self.program.nodes[at := pending[-1]]
            is_formula = at not in self.stored and (node.op not in AXIS_OPS or node.is_identity)
            operands = node.sources() if is_formula else ()
            if missing := [arg for arg in operands if arg not in known]:
                pending += reversed(missing)
            elif pending.pop() not in known:
                known[at] = self._lowered(at, node, index, [known[arg] for arg in operands])
        return known[root]

    def reached(self, *roots: Value) -> list[int]:
        """Returns the lowered nodes that these values need, in order."""
        found, pending = set[int](), [x.index for x in roots]
        while pending:
            if (at := pending.pop()) not in found:
                found.add(at)
                pending += self.graph.nodes[at].args
        return sorted(found)

    def loads(self, *roots: Value) -> list[Access]:
        nodes = (self.graph.nodes[at] for at in self.reached(*roots))
        return [self.accesses[node.value] for node in nodes if node.op == "load_segment"]

    def _known(self, index: Index) -> dict[int, Value]:
        return self._values.setdefault((frozenset(self.stored), self.outer, index), {})

    def _lowered(self, at: int, node: Node, index: Index, operands: list[Value]) -> Value:
        if at in self.stored:
            return self._read(self.stored[at], index)
        if at in self._slots:
            return self._slots[at]
        if node.is_identity and node.op != "derivative":
            return operands[0]
        if node.op == "noise":
            if Kind.GROUP in (var.kind for var in indices.variables(index)):
                raise NeedsBuffer(at)
            position = self._read(self.call.positions[node.layouts[0]], index, Role.position)
            args = (operands[0].index, position.index)
            return self.graph.add(Node("random_bits_at", node.dtype, args, node.value))
        if node.op in AXIS_OPS:
            shapes = [self.call.shapes[layout] for layout in node.layouts]
            return getattr(self, f"_{node.op}")(at, node, index, *shapes)  # type: ignore[no-any-return]
        # The gradients of n slices are padded with zeros, whose sum must not take n additions.
        if node.op == "add" and any(map(_is_padding, operands)):
            return operands[_is_padding(operands[0])]
        return self.graph.add(node._replace(args=tuple(x.index for x in operands)))

    def _read(self, memory: Memory, index: Index, role: Any = Role.input) -> Value:
        return self._load(accesses.access(role, memory, index, len(self.outer)))

    def _load(self, x: Access, dtype: torch.dtype | None = None) -> Value:
        column = (x.var.context,) if x.var and x.var.kind == Kind.GATHER else ()
        key = (self.outer, x.memory.number, x.offset, x.pattern, column, dtype or x.memory.dtype)
        if key not in self._loads:
            if x.gather:
                column = ((Value(self.graph, x.gather[0]) * self._extent(x.gather[1])).index,)
            node = Node("load_segment", key[-1], column, len(self.accesses))
            self._loads[key] = self.graph.add(node)
            self.accesses.append(x)
        return self._loads[key]

    def _extent(self, size: Size) -> Value:
        if type(size) is int:
            return self.graph.number("literal", size, torch.int64)
        if size not in self.extents:
            self.extents.append(size)
        return self.graph.add(Node("extent", torch.int64, (), self.extents.index(size)))

    # Each method below lowers the operation of its name. It gets the shapes of the node's layouts.

    def _length(self, at: int, node: Node, index: Index, shape: Shape) -> Value:
        return self._extent(size_of(shape, -1))

    def _index(self, at: int, node: Node, index: Index, shape: Shape) -> Value:
        x = _padded(aligned(index, shape), node.value)[node.value]
        if not x.terms:
            return self._extent(x.offset)
        if Kind.GROUP in (var.kind for var, _ in x.terms):
            raise NeedsBuffer(at)
        positions = accesses.flat_access(Role.position, _POSITIONS, x, len(self.outer))
        return self._load(positions).to(torch.int64)

    def _permute(self, at: int, node: Node, index: Index, source: Shape, result: Shape) -> Value:
        given = _padded(aligned(index, result), -len(node.value))
        moved = list(given)
        for place, axis in enumerate(node.value, -len(node.value)):
            moved[axis] = given[place]
        return self.value(node.args[0], tuple(moved))

    def _reshape(self, at: int, node: Node, index: Index, source: Shape, result: Shape) -> Value:
        memory = self.stored.get(node.args[0])
        try:
            moved = indices.reshaped(index, result, source)
        except Refine as refine:
            # A gathered index cannot be split, and quantisation groups would straddle the parts of
            # a row. Dense memory may take either whole.
            is_gathered = refine.var.kind == Kind.GATHER
            is_grouped = self._has_groups and refine.var.kind != Kind.OUTER
            if not (memory and (is_gathered or (is_grouped and memory.viewed(result)))):
                raise
            moved = None
        if moved is not None:
            return self.value(node.args[0], moved)
        if memory and memory.shape == source and (viewed := memory.viewed(result)):
            return self._read(viewed, index)
        raise NeedsBuffer(at)

    def _slice(
        self, at: int, node: Node, index: Index, source: Shape, start: Shape, result: Shape
    ) -> Value:
        (axis, step), moved = node.value, list(_padded(aligned(index, result), node.value[0]))
        moved[axis] = moved[axis].times(step, size_of(start, -1))
        return self.value(node.args[0], tuple(moved))

    def _cat(self, at: int, node: Node, index: Index, *shapes: Shape) -> Value:
        moved, start = list(_padded(aligned(index, shapes[-1]), node.value)), 0
        x = moved[node.value]
        for part, shape in zip(node.args, shapes, strict=False):
            if x.offset < (end := start + size_of(shape, node.value)):
                if x.last >= end:
                    raise indices.cut_at(x, end)
                moved[node.value] = x._replace(offset=x.offset - start)
                return self.value(part, tuple(moved))
            start = end
        raise ValueError("torchops.transform: program is not valid: a cat is too short")

    def _reduce(self, at: int, node: Node, index: Index, source: Shape, result: Shape) -> Value:
        """Reduces along the kernel's row, or raises NeedsBuffer if another kernel should do it."""
        operand, index = node.args[0], _padded(aligned(index, result), -len(source))
        if at in (known := self._known(index)):
            return known[at]
        buffered = at
        if (view := self.program.nodes[operand]).op == "blocks":
            (operand,), source = view.args, self.call.shapes[view.layouts[0]]
            # Under vmap the two shapes have their sizes of 1 in different places.
            index = (*(indices.reshaped(index[:-2], result[:-2], source[:-1]) or ()), *index[-2:-1])
            if view.value == 1:
                return self.value(operand, index)
            if size_of(result, -2) != 1:
                return self._group_max(at, operand, index, size_of(source, -1), view.value)
            # A row's only block cannot be reduced across rows, so its operand takes any buffer.
            result, buffered = (*source[:-1], 1), operand
        axes = [k for k in range(-len(source), 0) if size_of(result, k) == 1 and source[k] != 1]
        if not axes:
            return self.value(operand, index)
        length = math.prod(source[axis] for axis in axes)
        if length == 0:
            return self.graph.number("literal", identity(node), node.dtype)
        if axes[-1] != -1 and operand in self._after_gathers and length <= _MAX_GATHERED_TERMS:
            return self._unrolled(at, node, index, {axis: source[axis] for axis in axes})
        self._check_per_row(at, index, length)
        is_last_axis = axes == [-1] and len(result) >= len(source)
        if length > _LONG_ROW:
            raise NeedsBuffer(at)

        def part(region: Region) -> Value:
            x = self.value(operand, _replaced(index, axes, region.index()))
            args, value = (x.index,), (node.value, self._extent(region.length).index)
            return self.graph.add(Node("reduce", x.dtype, args, value)) if region.dims else x

        try:
            parts = self._regions([source[axis] for axis in axes], part)
        except NotOneLoop:
            raise NeedsBuffer(buffered) from None
        except NeedsBuffer as inner:  # A reduction across rows may have room for the inner node.
            raise NeedsBuffer(inner.node if is_last_axis else at) from None
        loads = self.loads(*parts)
        if len(loads) > MAX_LOADS:
            raise NeedsBuffer(operand)
        lead = accesses.lead_of(loads)
        # An axis that a view of the main input has moved last does not count as the last.
        is_moved = lead and lead.var and lead.row_index is None and not lead.gather
        is_last_axis = is_last_axis and not is_moved
        if not is_last_axis and not self._suits_row(lead, length):
            raise NeedsBuffer(buffered)
        known[at] = _combined(node, parts)
        self.reductions |= {x.index: (at, is_last_axis) for x in parts if x.op == "reduce"}
        return known[at]

    def _unrolled(self, at: int, node: Node, index: Index, sizes: dict[int, Size]) -> Value:
        """Lowers a reduction over the axes in `sizes` with a separate value for each term."""
        places = itertools.product(*(map(Affine, range(int(size))) for size in sizes.values()))
        terms = [self.value(node.args[0], _replaced(index, list(sizes), x)) for x in places]
        if len(self.loads(*terms)) > MAX_LOADS:
            raise NeedsBuffer(node.args[0])
        total = _combined(node, terms)
        self.unrolled[total.index] = at
        return total

    def _suits_row(self, lead: Access | None, length: Size) -> bool:
        """Whether a reduction along the row is faster than one across the rows."""
        rows = math.prod(self.outer)
        if lead and lead.var and any(0 < stride < lead.stride for stride in lead.outer):
            is_tiny = rows * length <= SHORT_ROW
            return is_tiny or (length <= _TRANSPOSED_LENGTH and rows >= _MANY_TRANSPOSED)  # type: ignore[no-any-return]
        return length <= SHORT_ROW or rows >= _MANY_ROWS  # type: ignore[no-any-return]

    def _pick(self, at: int, node: Node, index: Index, source: Shape, result: Shape) -> Value:
        """Lowers a gather. Each region of the row is read at the column, or else masked."""
        index = _padded(aligned(index, result), -1)
        self._check_per_row(at, index, size_of(source, -1))
        wanted = self._in_these_rows(node.args[1], index)

        def part(region: Region) -> tuple[Value, Value]:
            if len(region.dims) > 1 or any(dim.step != 1 for dim in region.dims):
                raise NeedsBuffer(node.args[0])
            column = wanted - self._extent(region.starts[0])
            inside = (column >= 0) & (column < self._extent(region.length))
            var = Var(Kind.GATHER, 0, region.length, context=inside.where(column, -1).index)
            moved = region.index([var]) if region.dims else region.index()
            return inside, self.value(node.args[0], (*index[:-1], *moved))

        found = self.graph.number("literal", 0, node.dtype)
        for inside, x in self._regions([size_of(source, -1)], part):
            found = inside.where(x, found)
        if len(self.loads(found)) > MAX_LOADS:
            raise NeedsBuffer(node.args[0])
        self.reductions[found.index] = (at, True)
        return found

    def _take(self, at: int, node: Node, index: Index, source: Shape, result: Shape) -> Value:
        """Lowers a gather along any axis. Its index must be the same for all of a kernel's row."""
        axis, size = node.value, size_of(source, node.value)
        if size == 0:
            return self.graph.number("literal", 0, node.dtype)
        index = _padded(aligned(index, result), axis)
        used = indices.variables(index)
        if any(var.kind not in (Kind.OUTER, Kind.COLUMN) for var in used):
            raise NeedsBuffer(at)
        later = list(range(axis + 1, 0))
        place = _replaced(index, later, (Affine(),) * len(later))
        if any(var.kind == Kind.COLUMN for var in indices.variables(place)):
            raise NotPerRow(at, used, 1)
        wanted = self._in_these_rows(node.args[1], place)
        safe = ((wanted >= 0) & (wanted < self._extent(size))).where(wanted, 0)
        entry = Affine(0, ((Var(Kind.GATHER, 0, size, context=safe.index), 1),))
        try:
            return self._in_these_rows(node.args[0], _replaced(index, [axis], (entry,)))
        except Refine as refine:
            if refine.var.kind == Kind.GATHER:
                raise NeedsBuffer(node.args[0]) from None
            raise

    def _scatter(self, at: int, node: Node, index: Index, source: Shape, result: Shape) -> Value:
        if 0 in source:
            return self.graph.number("literal", 0, node.dtype)
        raise NeedsBuffer(at)  # No kernel adds into rows: planner.py leaves that to torch.

    def _in_these_rows(self, root: int, index: Index) -> Value:
        """Lowers a gather's operand, in which no reduction may choose other rows for the kernel."""
        try:
            return self.value(root, index)
        except NotPerRow as inner:
            raise NeedsBuffer(inner.node) from None

    def _check_per_row(self, at: int, index: Index, length: Size) -> None:
        used = indices.variables(index)
        if len(used) != len(self.outer) or any(var.kind != Kind.OUTER for var in used):
            raise NotPerRow(at, used, length)

    def _regions(self, shape: list[Size], lower: Callable[[Region], Any]) -> list[Any]:
        """Calls `lower` for regions that cover a row of that shape, refined as it asks."""
        pending, results = Region.whole(tuple(shape), is_row=True), []
        while pending:
            region = pending.pop(0)
            try:
                results.append(lower(region))
            except NotPerRow as inner:
                raise NeedsBuffer(inner.node) from None
            except Refine as refine:
                if refine.how == "group":
                    raise NeedsBuffer(refine.node) from None
                if refine.var.kind == Kind.OUTER:
                    raise
                pending[:0] = region.refined(refine)
        return results

    def _blocks(self, at: int, node: Node, index: Index, *shapes: Shape) -> Value:
        raise ValueError("torchops.transform: program is not valid: blocks must be reduced")

    def _group_max(self, at: int, operand: int, index: Index, length: Size, block: int) -> Value:
        """Lowers the maximum of each block, for an index that counts the row's groups."""
        x = index[-1]
        var = x.terms[-1][0] if x.terms else None
        if var and var.each == 1 and var.kind != Kind.GATHER and x == Affine(0, ((var, 1),)):
            if var.size == (length + (block - 1)) // block:
                raise Refine(var, "group", length, at, block)
        if not var or (var.kind, var.each, x.terms[-1][1]) != (Kind.GROUP, block, 1):
            raise NeedsBuffer(at)
        first = x._replace(terms=x.terms[:-1]).times(block)
        elements = first._replace(terms=(*first.terms, (var._replace(kind=Kind.COLUMN, each=1), 1)))
        if var.size % block != 0 and (first.terms or elements.last + 1 != length):
            raise NeedsBuffer(at)  # Only the row's last group may be partial.
        try:
            value = self.value(operand, (*index[:-1], elements))
        except Refine as refine:
            if refine.var.kind == Kind.OUTER or refine.amount % block == 0:
                raise
            raise NeedsBuffer(operand) from None
        return self.graph.add(Node("group_max", value.dtype, (value.index,), block))

    def _spread(self, at: int, node: Node, index: Index, result: Shape) -> Value:
        *rows, x = _padded(aligned(index, result), -1)
        grouped = x if node.value == 1 else x.in_groups(node.value, Kind.GROUP)
        if (entry := grouped if size_of(result, -1) > node.value else Affine()) is None:
            raise NeedsBuffer(at)
        return self.value(node.args[0], (*rows, entry))

    def _unpairs(self, at: int, node: Node, index: Index, result: Shape) -> Value:
        source = self.program.bit_source(node.args[0])
        if self.program.nodes[source].op == "pairs":  # Packing and unpacking cancel.
            return self.value(self.program.nodes[source].args[0], index)
        if source not in self.stored:
            raise NeedsBuffer(source)
        memory = self.stored[source]._replace(dtype=FLOAT4)
        index, rank = aligned(index, result), len(self.outer)
        if not (found := accesses.paired_access(Role.input, memory, index, rank)):
            raise NeedsBuffer(at)
        return self._load(found, node.dtype)

    def _unswizzle(self, at: int, node: Node, index: Index, matrix: Shape) -> Value:
        source = self.program.bit_source(node.args[0])
        if self.program.nodes[source].op == "swizzle":
            return self.value(self.program.nodes[source].args[0], index).bits(node.dtype)
        if source not in self.stored:
            raise NeedsBuffer(source)
        memory, rank = self.stored[source]._replace(dtype=node.dtype), len(self.outer)
        if not (found := accesses.swizzled_access(Role.input, memory, index, matrix, rank)):
            raise NeedsBuffer(at)
        return self._load(found)

    def _pairs(self, at: int, node: Node, index: Index, *shapes: Shape) -> Value:
        raise NeedsBuffer(at)  # Only a store packs or swizzles.

    _swizzle = _pairs


def _combined(reduction: Node, parts: list[Value]) -> Value:
    return functools.reduce(lambda a, b: a.apply(_COMBINE[reduction.value], b), parts)


def _padded(index: Index, axis: int) -> Index:
    """Returns an index that reaches back to `axis`."""
    return (*[Affine()] * (-axis - len(index)), *index)


def _replaced(index: Index, axes: list[int], others: Index) -> Index:
    moved = dict(zip(axes, others, strict=True))
    return tuple(moved.get(axis, x) for axis, x in enumerate(index, -len(index)))


def _is_padding(x: Value) -> bool:
    return x.op == "derivative" and x.graph.nodes[x.graph.nodes[x.index].args[0]].value == 0
