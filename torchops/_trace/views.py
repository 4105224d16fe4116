"""Adds and drops dimensions of size 1.

A program knows only rows, so a result without its last dimension is computed with it: its symbol is
*dropped*, and the result is squeezed after the call. A dimension is added to a value by adding it
to the inputs that the value is computed from, before the call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops._program.graph import Value
from torchops._trace import lengths, names, number, promotion
from torchops._trace.recording import Outcome, Recording, Symbol

_OTHER_DIMENSION = (
    "a transform works along the last dimension, so pass a view that has that one last, such as "
    "x.transpose(dim, -1) or x.flatten(dim)"
)


def row_of(trace: Recording, name: str, tensor: Any, dim: Any) -> Symbol:
    """The symbol, once `dim` is known to be its rows."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"torchops.transform: fn calls {name} on a {type(tensor).__name__}")
    x = trace.symbol(tensor)
    dims = [number.pinned(d) for d in (dim if isinstance(dim, tuple | list) else [dim])]
    if dim is None or not dims or isinstance(dims[0], bool):
        raise names.refused(
            f"calls {name}, a reduction, without dim",
            "pass dim=-1, or compute it outside and pass the result as an argument",
        )
    if dims not in ([-1], [max(x.rank - 1, 0)]):
        raise names.refused(
            f"calls {name} with dim={dims[0] if len(dims) == 1 else dims} on a tensor of "
            f"{x.rank} dimensions",
            _OTHER_DIMENSION,
        )
    if x.dropped:
        raise names.refused(
            f"calls {name} on a tensor whose rows are reduced already", "do that outside"
        )
    return x


def alias(x: Symbol, value: Value, layout: int, rank: int, dropped: bool = False) -> Outcome:
    x.is_aliased = True
    return Outcome(value, x.dtype, rank, layout, is_alias=True, dropped=dropped)


def unsqueeze(trace: Recording, input: Tensor, dim: Any) -> Outcome:
    x, dim = trace.symbol(input), number.pinned(dim)
    if not -x.rank - 1 <= dim <= x.rank:
        raise names.refused(f"unsqueezes dimension {dim} of {x.rank}", "pass one in range")
    back = x.rank - dim % (x.rank + 1)
    if x.dropped and back == 0:
        return alias(x, x.value, x.layout, x.rank + 1)
    if x.rank == 0:
        return alias(x, x.value, trace.graph.layout([x.layout, trace.graph.size(1)]), 1)
    return alias(x, *_with_dimension(trace, x, back + x.dropped), x.rank + 1, x.dropped)


def squeeze(trace: Recording, input: Tensor, dim: Any = None) -> Outcome:
    if dim is None:
        raise names.refused("calls squeeze without dim", "pass dim=-1")
    x = row_of(trace, "squeeze", input, dim)
    drops = x.rank > 0 and (
        lengths.fixed(trace, x.layout) == 1 or lengths.size(trace, x.layout) == 1
    )
    return alias(x, x.value, x.layout, x.rank - drops, drops)


def aligned(trace: Recording, operands: Sequence[Any]) -> tuple[list[Any], bool]:
    """An elementwise call's operands, so that they broadcast; and whether its result is dropped."""
    symbols = [trace.symbol(x) for x in operands if isinstance(x, Tensor)]
    reduced = max((x.rank for x in symbols if x.dropped), default=-1)
    whole = max((x.rank for x in symbols if not x.dropped), default=0)
    if reduced < 0 or (reduced == 0 and whole > 0):
        return list(operands), False
    if whole > reduced:
        raise names.refused(
            "broadcasts a row's statistic along the rows, as its last dimension was dropped",
            "pass keepdim=True",
        )

    def lifted(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or (x := trace.symbol(tensor)).dropped or x.rank == 0:
            return tensor
        stand_in = promotion.stand_in(x.dtype, False)
        return trace.new_symbol(stand_in, *_with_dimension(trace, x, 0), x.rank, True).tensor

    return [lifted(x) for x in operands], True


def _with_dimension(trace: Recording, x: Symbol, back: int) -> tuple[Value, int]:
    """With a new dimension that has `back` others after it."""
    graph = trace.graph
    used, pending = set(), [x.value.index]
    while pending:
        if (at := pending.pop()) not in used:
            used.add(at)
            pending += graph.nodes[at].args
    nodes = [graph.nodes[at] for at in used]
    layouts = graph.with_sources([x.layout, *(each for node in nodes for each in node.layouts)])
    steps = {each: step for each in layouts if (step := graph.step_of(each))}
    has_rows = any(step.op != "broadcast" for step in steps.values())
    if has_rows or any(node.layouts or node.op == "unknown" for node in nodes):
        raise names.refused(
            "adds a dimension to a value that comes from rows, noise or an autograd.Function",
            "unsqueeze the arguments that it is computed from, or pass keepdim=True",
        )

    values, moved = {}, {}
    for layout, place in enumerate(list(trace.places)):
        value = trace.input_at(place)[0]
        if (value.index in used or layout in layouts) and trace.rank_at(place) >= max(back, 1):
            values[value.index], moved[layout] = trace.input(trace.view(place, back), value.dtype)
    for layout in sorted(steps, reverse=True):
        moved[layout] = graph.layout([moved.get(each, each) for each in steps[layout].args])
    return graph.substituted([x.value.index], values)[0], moved[x.layout]
