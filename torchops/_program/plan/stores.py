"""Divides the writing of one tensor into stores, each with its own region and choice of row."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection
from typing import NamedTuple

from torchops._program.graph import Value
from torchops._program.launch import Granularity, Role
from torchops._program.layouts import size_of
from torchops._program.nodes import Node
from torchops._program.plan import accesses
from torchops._program.plan.accesses import Access, NotOneLoop
from torchops._program.plan.extents import Memory, Shape, Size, non_unit
from torchops._program.plan.index import Index, Kind, Refine, Region, Var
from torchops._program.plan.lowering import MAX_LOADS, Lowering, NeedsBuffer, NotPerRow

_MAX_OPERANDS, _MAX_TWO_ROW_OPERANDS = MAX_LOADS + 24, 16


class Target(NamedTuple):
    """A tensor to write, seen in the shape of the iteration space that computes it.

    Attributes:
        node: the node that is evaluated over `space`.
        casts: the nodes of one operand that are then applied, last first.
        finish: a node that the store itself carries out: "pairs", "swizzle", or a "reduce" across
            the rows.
    """

    memory: Memory
    space: Shape
    node: int
    casts: tuple[Node, ...] = ()
    finish: Node | None = None


class Store(NamedTuple):
    """One region of a target. If it `is_bound`, a reduction or a format has decided its row."""

    target: Target
    region: Region
    access: Access
    value: Value
    loads: list[Access]
    is_bound: bool
    group_sizes: set[int]  # These are the sizes of its quantisation groups.
    has_pairs: bool
    stored: dict[int, Memory]  # It may load these nodes, and no later ones.

    @property
    def number(self) -> int:
        return self.access.memory.number

    @property
    def outer(self) -> Shape:
        return self.region.sizes(False)

    @property
    def length(self) -> Size | None:
        return self.region.length if self.region.sizes(True) else None

    @property
    def reduction(self) -> Node | None:
        finish = self.target.finish
        return finish if finish and finish.op == "reduce" else None


def target_of(lowering: Lowering, memory: Memory, root: int) -> Target:
    """Finds the iteration space, by looking through casts and the reshapes that memory can undo."""
    nodes, shapes = lowering.program.nodes, lowering.call.shapes
    target, at, casts = Target(memory, memory.shape, root), root, list[Node]()
    while at not in lowering.stored:
        node = nodes[at]
        if node.op in ("cast", "bits") and len(node.args) == 1:
            casts.append(node)
        elif node.op in ("pairs", "swizzle") and all(x.op == "bits" for x in casts):
            source, result = (shapes[layout] for layout in node.layouts)
            is_whole = memory.shape == result
            return Target(memory, source, node.args[0], finish=node) if is_whole else target
        elif node.op in ("reshape", "reduce"):
            source, result = (shapes[layout] for layout in node.layouts)
            if non_unit(memory.shape) != non_unit(result):
                break
            target = Target(memory.viewed(result) or memory, result, at, tuple(casts))
            reduces = node.op == "reduce" and non_unit(source) != non_unit(result)
            is_opaque = reduces or nodes[node.args[0]].op == "blocks"
            if is_opaque or not (viewed := memory.viewed(source)):
                break
            memory = viewed
            target = Target(memory, source, node.args[0], tuple(casts))
        elif not node.is_identity:
            return target._replace(node=at, casts=tuple(casts))
        at = node.args[0]
    return target


def across_rows(lowering: Lowering, target: Target) -> Target | None:
    """Returns the target as a cross-row reduction, if it is one, or a mean, with at most a cast."""
    nodes, shapes = lowering.program.nodes, lowering.call.shapes
    at, divisor = nodes[target.node].args if nodes[target.node].op == "div" else (target.node, None)
    node = nodes[at]
    if node.op != "reduce" or at in lowering.stored or nodes[node.args[0]].op == "blocks":
        return None
    source, result = (shapes[layout] for layout in node.layouts)
    is_plain = [x.op for x in target.casts] in ([], ["cast"]) and target.memory.shape == result
    if not is_plain or 0 in source or non_unit(source) == non_unit(result):
        return None
    if divisor is not None:
        count = nodes[nodes[divisor].args[0]] if nodes[divisor].op == "cast" else node
        is_sum = (node.value, count.op) == ("sum", "length")
        terms = math.prod(source) // math.prod(result)
        if not is_sum or size_of(shapes[count.layouts[0]], -1) != terms:
            return None
        node = node._replace(value="mean")
    return Target(target.memory, source, node.args[0], finish=node)


def stores_of(lowering: Lowering, target: Target) -> list[Store]:
    """Returns stores that cover the target, or raises NeedsBuffer."""
    # Each region comes with the reduction that chose its row. Until one does, that is the last
    # axis.
    pending: list[tuple[Region, int | None]] = [(x, None) for x in Region.whole(target.space)]
    stores = []
    while pending:
        region, chooser = pending.pop(0)
        last = len(region.dims) - 1
        if chooser is None:
            ends_row = region.dims and region.dims[-1].axis == len(target.space) - 1
            region = region.with_row([last] if ends_row else [])
        try:
            stores.append(store(lowering, target, region))
        except Refine as refine:
            if refine.how == "group":
                if region.position_of(refine.var) != last or chooser is not None:
                    raise NeedsBuffer(refine.node if chooser is None else chooser) from None
                region, chooser = region.with_row([last]), refine.node
                refine.var = region.variables()[last]
            axis = region.dims[region.position_of(refine.var)].axis - len(target.space)
            is_summed = target.finish and target.finish.op == "reduce"
            if is_summed and refine.how == "cut" and size_of(target.memory.shape, axis) == 1:
                raise NeedsBuffer(target.node) from None  # Two regions would write one element.
            pending[:0] = [(each, chooser) for each in region.refined(refine)]
        except NotPerRow as reduction:
            used = {region.position_of(var) for var in reduction.used}
            row = [at for at in range(last + 1) if at not in used]
            # The row must be no longer than the reduction, or that would be repeated in each part.
            is_short = math.prod(region.dims[at].size for at in row) <= reduction.length
            is_packed = target.finish and target.finish.op != "reduce" and row != [last]
            is_grouped = Kind.GROUP in (x.kind for x in reduction.used)
            if chooser is not None or not is_short or is_packed or is_grouped:
                raise
            pending.insert(0, (region.with_row(row), reduction.node))
        except NotOneLoop:
            assert chooser is not None
            raise NeedsBuffer(chooser) from None
    return stores


def store(lowering: Lowering, target: Target, region: Region) -> Store:
    lowering.outer, index = region.sizes(False), region.index()
    value = lowering.value(target.node, index)
    for cast in reversed(target.casts):
        value = lowering.graph.add(cast._replace(args=(value.index,)))
    access, loads = _access(target, index, len(lowering.outer)), lowering.loads(value)
    reached = lowering.reached(value)
    reductions = [lowering.reductions[at][0] for at in reached if at in lowering.reductions]
    heavy = reductions or [lowering.unrolled[at] for at in reached if at in lowering.unrolled]
    if heavy and len(loads) > _MAX_OPERANDS:
        raise NeedsBuffer(heavy[-1])
    nodes = (lowering.graph.nodes[at] for at in reached)
    groups = {node.value for node in nodes if node.op == "group_max"}
    groups |= {x.var.each for x in (access, *loads) if x.var and x.var.kind == Kind.GROUP}
    has_pairs = any(x.granularity == Granularity.pair for x in (access, *loads))
    is_bound = reductions or groups or has_pairs or any(x.is_swizzled for x in (access, *loads))
    stored = lowering.stored
    return Store(target, region, access, value, loads, bool(is_bound), groups, has_pairs, stored)


def _access(target: Target, index: Index, rank: int) -> Access:
    finish = target.finish.op if target.finish else None
    if finish == "swizzle":
        found = accesses.swizzled_access(Role.output, target.memory, index, target.space, rank)
    else:
        make = accesses.paired_access if finish == "pairs" else accesses.access
        found = make(Role.output, target.memory, index, rank)
    if found is None:
        raise NeedsBuffer(target.node)
    return found


def relowered(
    lowering: Lowering, x: Store, region: Region, inlined: Collection[int] = ()
) -> Store | None:
    """Lowers a store for another region or with fewer loads, unless it would need refining."""
    earlier = {node: y for node, y in x.stored.items() if node not in inlined}
    found, current, lowering.stored = None, lowering.stored, earlier
    with contextlib.suppress(Refine, NeedsBuffer, NotOneLoop):
        found = store(lowering, x.target, region)
    lowering.stored = current
    return found


def with_row(lowering: Lowering, x: Store, positions: list[int]) -> Store:
    """Returns an unbound store with other loops as its row, if it can have those."""
    return relowered(lowering, x, x.region.with_row(positions)) or x


def two_rows_each(lowering: Lowering, group: list[Store]) -> list[Store]:
    """Gives each thread two rows, if rows of two-byte elements lie side by side in memory.

    interleaving.py then merges their accesses, which halves a transposed kernel's loads and stores.
    """
    loads = [y for x in group for y in x.loads]
    lead = accesses.lead_of([x for x in loads if x.row_index is None])
    if not (lead and lead.var and lead.outer and lead.memory.dtype.itemsize == 2):
        return group
    is_plain = all(x.is_bound and not (x.reduction or x.group_sizes or x.has_pairs) for x in group)
    if not is_plain or len(loads) + len(group) > _MAX_TWO_ROW_OPERANDS:
        return group
    if lead.outer[-1] != 1 or group[0].outer[-1] % 2 != 0 or group[0].outer[-1] == 2:
        return group
    last = Var(Kind.OUTER, len(lead.outer) - 1, 0)
    halves = [
        relowered(lowering, x, half)
        for x in group
        for pairs in x.region.refined(Refine(last, "split", 2))
        for half in pairs.refined(Refine(last._replace(position=last.position + 1), "cut", 1))
    ]
    return list(filter(None, halves)) if all(halves) else group


def along_memory(lowering: Lowering, x: Store) -> Store:
    """Returns an unbound store with its row along the smallest stride of its largest load."""
    if (lead := accesses.lead_of(x.loads)) is None:
        return x
    outer = iter(lead.outer)
    strides = [lead.stride if dim.is_row else next(outer) for dim in x.region.dims]
    moving = [at for at, stride in enumerate(strides) if stride != 0]
    return with_row(lowering, x, [min(moving[::-1], key=strides.__getitem__)]) if moving else x
