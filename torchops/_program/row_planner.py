"""Plans the launch of a program that has rows or cross-row reductions.

A program has rows if it treats the last dimension specially, as by reducing or slicing along it. A
cross-row reduction sums over rows, as a weight's gradient does, or for quantisation takes their
maximum. schedule.py defines the Launch that results, and plans the purely elementwise programs.

Planning has three parts. For y = cat([-x[..., 4:], x[..., :4]], -1) * x.sum(-1, True), with rows
of 8 elements:

1. segments.py divides each row wherever a cat changes its source. So y has the segments 0:4
   and 4:8.
2. row_lowering.py finds the value of each segment of each result, in terms of loads:

       loop 0, of length 8:   s = row_sum(x[0:8])
       loop 1, of length 4:   y[0:4] = -x[4:8] * s;  y[4:8] = x[0:4] * s

3. This file makes a Launch of that. Each segment that is stored or loaded is an operand, so there
   are five here. It chooses between the row kernel and an elementwise one, and gives each value
   its domain: s is computed once for each row, and the others for each element.

Lengths are symbolic, and each comparison of them leaves a guard (extents.py). The extension reuses
the launch for every call that passes its guards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchops._extension import native
from torchops._program import stages
from torchops._program.extents import ExtentComparer
from torchops._program.granularity import unsupported_quantisation
from torchops._program.graph import Value
from torchops._program.nodes import REDUCTIONS, Node
from torchops._program.program import Program
from torchops._program.row_lowering import Location, RowLowering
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
from torchops._program.segments import Segments, TooManySegments


def launch(program: Program, request: Request, lengths: Sequence[int]) -> Launch:
    """Plans the one kernel that computes the requested outputs.

    `lengths` holds the last size of each of the program's layouts, in this call.

    If the chain of reductions is too long for one kernel, the result is an empty Launch with
    `needs_stages` set (stages.py). A derivative with too many segments gets stages too, so that
    a function that ran has a backward. A user's function with too many raises ValueError, unless
    its depth has already sent it to stages.
    """
    comparer = ExtentComparer(program, lengths)
    needed = program.needed([program.outputs[number].node for number in request.outputs])
    try:
        if stages.depth(program, needed) <= stages.MAX_DEPTH:
            segments = Segments(program, comparer, needed, request.scalar_inputs)
            return _single_kernel(RowLowering(segments, request.scalar_inputs), request)
    except TooManySegments:
        if not program.is_derivative:
            raise ValueError(
                f"torchops.transform: fn slices its rows into more than {native.MAX_OPERANDS} "
                "segments, counted over all inputs and results; split it into several transforms"
            ) from None
    return Launch(program, (), (), {}, guards=tuple(comparer.guards), needs_stages=True)


def _single_kernel(lowering: RowLowering, request: Request) -> Launch:
    """Lowers the requested outputs and builds their Launch, or raises TooManySegments."""
    program = lowering.program
    stores = dict(
        store for number in request.outputs for store in _stores(lowering, request, number)
    )
    lowered = Program(program.inputs, tuple(lowering.graph.nodes), (), ())
    results = [value.index for value in stores.values()]
    needed = lowered.needed(results)
    loads = [
        lowered.nodes[index].value for index in needed if lowered.nodes[index].op == "load_segment"
    ]
    # The kernel's operands are the stored segments, and then each distinct loaded one.
    operands = (*stores, *dict.fromkeys(loads))
    slots = len(lowering.slots) + len(lowering.extents)
    if max(len(operands), len(lowering.loops)) > native.MAX_OPERANDS or slots > native.MAX_SLOTS:
        raise TooManySegments

    uses_row_kernel = _needs_row_kernel(lowering, request, lowered, needed, operands)
    return Launch(
        lowered,
        operands,
        tuple(results),
        _domains(lowered, needed, uses_row_kernel),
        uses_row_kernel,
        bool(program.cross_row_reductions),
        tuple(lowering.loops),
        tuple(lowering.extents),
        tuple(lowering.comparer.guards),
        lowering.granularities.quant_group_size if lowering.loops else 0,
        request.cross_row_is_max,
    )


def _needs_row_kernel(
    lowering: RowLowering,
    request: Request,
    lowered: Program,
    needed: Sequence[int],
    operands: Sequence[Operand],
) -> bool:
    """Returns whether the launch needs the row kernel, which works through a row at a time.

    Otherwise its segments are just strided views of one shape, and an elementwise kernel serves.
    """
    stores = [x for x in operands if x.role == Role.output]
    loads = [x for x in operands if x.role != Role.output]
    return (
        len(lowering.loops) > 1
        or any(lowered.nodes[index].op in REDUCTIONS for index in needed)
        or any(
            x.cross_row != CrossRow.none or x.loop == GATHERED or x.unswizzled_layout >= 0
            for x in operands
        )
        or bool(lowering.granularities.quant_group_size)
        # An elementwise kernel's outputs share one shape, so it cannot store both a loop's columns
        # and a single element of each row (a per-row result, or a segment of length 1).
        or (bool(lowering.loops) and any(x.loop == PER_ROW for x in stores))
        # In place, as in x - x[..., :1], an elementwise kernel could read x[..., 0] after some
        # thread overwrote it. The row kernel loads it before any of the row's threads stores.
        or (request.in_place and any(x.loop == PER_ROW for x in loads))
    )


def _domains(lowered: Program, needed: Sequence[int], uses_row_kernel: bool) -> dict[int, Domain]:
    """Finds what each node varies over, which decides how often the kernel computes it."""
    domains: dict[int, Domain] = {}
    for index in needed:
        node = lowered.nodes[index]
        if node.op == "load_segment":
            # A PER_ROW or GATHERED load happens once for each row. An elementwise kernel has no
            # such level, and loads the value as a broadcast operand.
            is_per_row = uses_row_kernel and node.value.loop < 0
            loop_domain = (
                Domain.QUANT_GROUP
                if node.value.granularity == Granularity.quant_group
                else Domain.ELEMENT
            )
            domains[index] = Domain.ROW if is_per_row else loop_domain
        elif node.op in (*REDUCTIONS, "group_max"):
            domains[index] = Domain.ROW if node.op in REDUCTIONS else Domain.QUANT_GROUP
        else:
            domains[index] = max((domains[arg] for arg in node.args), default=Domain.SCALAR)
    return domains


def _stores(
    lowering: RowLowering, request: Request, number: int
) -> Iterator[tuple[Operand, Value]]:
    """Yields an Operand for each segment of output `number`, with the value to store there.

    For a cross-row reduction the value is one row's term. The kernel sums the terms, as the
    Operand's `cross_row` says, and only then converts to the output's dtype.
    """
    program = lowering.program
    index, layout = program.outputs[number]
    dtype = program.nodes[index].dtype
    if number in program.cross_row_reductions:
        index = program.cross_row_reductions[number].args[0]
    origin = program.nodes[program.bit_source(index)]
    if origin.op in ("pairs", "swizzle") or index in lowering.granularities.per_group:
        yield from _quantised_stores(lowering, number, index, origin)
        return
    for location in lowering.locations(index, layout):
        value, cross_row = lowering.value_at(index, location), CrossRow.none
        # A cross-row reduction that has nothing to sum in this call is an ordinary store.
        if number in request.summed:
            is_scalar = number in request.summed_along_row or location.loop == PER_ROW
            cross_row = CrossRow.scalar if is_scalar else CrossRow.per_column
        store = Operand(Role.output, number, dtype, *location[:3], cross_row)
        yield store, value.to(dtype) if cross_row == CrossRow.none else value


def _quantised_stores(
    lowering: RowLowering, number: int, index: int, origin: Node
) -> Iterator[tuple[Operand, Value]]:
    """Does the work of `_stores` for float4 data and for scales.

    Their entries are pairs of elements or quantisation groups, but they are stored in the loop over
    the elements that they come from. `origin` is the node that gives the output its bits.
    """
    program = lowering.program
    granularities, dtype, unswizzled_layout = lowering.granularities, program.nodes[index].dtype, -1
    if number in program.cross_row_reductions:
        raise unsupported_quantisation("needs a gradient that has the shape of a block's scales")
    if origin.op == "swizzle":
        unswizzled_layout = origin.layouts[0]
    if origin.op == "pairs":
        index, granularity = origin.args[0], Granularity.pair
        length = lowering.comparer.length(origin.layouts[0])
    elif index in granularities.per_group:
        granularity, length = Granularity.quant_group, granularities.per_group[index]
    elif lowering.segments.boundaries[index] is None:  # Each row has a single swizzled scale.
        yield (
            Operand(Role.output, number, dtype, PER_ROW, unswizzled_layout=unswizzled_layout),
            lowering.value_at(index, Location()),
        )
        return
    else:
        raise unsupported_quantisation("swizzles what are not scales")
    for start, segment_length in lowering.segments.spans(index, length):
        location = lowering.in_loop(start, segment_length)
        if granularity == Granularity.pair:
            granularities.check_pairs(start, segment_length)
        else:
            granularities.check_start(start, unswizzled_layout >= 0)
            location = location._replace(granularity=granularity)
        store = Operand(
            Role.output, number, dtype, *location[:3], CrossRow.none, granularity, unswizzled_layout
        )
        yield store, lowering.value_at(index, location)
