"""Records unsqueeze and squeeze, which add and remove dimensions of size 1.

A program knows only rows, so a result that has lost its last dimension is computed with it: its
proxy is marked `squeezed`, and the result is squeezed after the call. A value is unsqueezed by
unsqueezing, before the call, the inputs that it is computed from.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops._program.graph import Value
from torchops._trace import lengths, names, promotion, proxy_number
from torchops._trace.trace_state import OpResult, ProxyTensor, TraceState

_OTHER_DIMENSION = (
    "a transform works along the last dimension, so pass a view that has that one last, such as "
    "x.transpose(dim, -1) or x.flatten(dim)"
)


def row_of(state: TraceState, name: str, tensor: Any, dim: Any) -> ProxyTensor:
    """Returns the proxy for `tensor`, after checking that `dim` is its last dimension."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"torchops.transform: fn calls {name} on a {type(tensor).__name__}")
    x = state.proxy(tensor)
    dims = [proxy_number.specialize(d) for d in (dim if isinstance(dim, tuple | list) else [dim])]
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
    if x.squeezed:
        raise names.refused(
            f"calls {name} on a tensor whose rows are reduced already", "do that outside"
        )
    return x


def alias(x: ProxyTensor, value: Value, layout: int, rank: int, squeezed: bool = False) -> OpResult:
    """Returns a result that is a view of `x` in eager torch, so neither may be overwritten."""
    x.is_aliased = True
    return OpResult(value, x.dtype, rank, layout, is_alias=True, squeezed=squeezed)


def unsqueeze(state: TraceState, input: Tensor, dim: Any) -> OpResult:
    x, dim = state.proxy(input), proxy_number.specialize(dim)
    if not -x.rank - 1 <= dim <= x.rank:
        raise names.refused(f"unsqueezes dimension {dim} of {x.rank}", "pass one in range")
    back = x.rank - dim % (x.rank + 1)
    if x.squeezed and back == 0:
        return alias(x, x.value, x.layout, x.rank + 1)
    if x.rank == 0:
        return alias(x, x.value, state.graph.layout([x.layout, state.graph.size(1)]), 1)
    return alias(x, *_with_dimension(state, x, back + x.squeezed), x.rank + 1, x.squeezed)


def squeeze(state: TraceState, input: Tensor, dim: Any = None) -> OpResult:
    if dim is None:
        raise names.refused("calls squeeze without dim", "pass dim=-1")
    x = row_of(state, "squeeze", input, dim)
    drops = x.rank > 0 and (
        lengths.static_length(state, x.layout) == 1 or lengths.size(state, x.layout) == 1
    )
    return alias(x, x.value, x.layout, x.rank - drops, drops)


def aligned(state: TraceState, operands: Sequence[Any]) -> tuple[list[Any], bool]:
    """Makes squeezed and other operands broadcast. Also returns whether the result is squeezed."""
    proxies = [state.proxy(x) for x in operands if isinstance(x, Tensor)]
    squeezed_rank = max((x.rank for x in proxies if x.squeezed), default=-1)
    unsqueezed_rank = max((x.rank for x in proxies if not x.squeezed), default=0)
    if squeezed_rank < 0 or (squeezed_rank == 0 and unsqueezed_rank > 0):
        return list(operands), False
    if unsqueezed_rank > squeezed_rank:
        raise names.refused(
            "broadcasts a row's statistic along the rows, as its last dimension was dropped",
            "pass keepdim=True",
        )

    def lifted(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or (x := state.proxy(tensor)).squeezed or x.rank == 0:
            return tensor
        dummy_tensor = promotion.dummy_tensor(x.dtype, False)
        return state.new_proxy(dummy_tensor, *_with_dimension(state, x, 0), x.rank, True).tensor

    return [lifted(x) for x in operands], True


def _with_dimension(state: TraceState, x: ProxyTensor, back: int) -> tuple[Value, int]:
    """Returns the value and layout of `x` unsqueezed at `-1 - back`, by unsqueezing inputs."""
    graph = state.graph
    used, pending = set(), [x.value.index]
    while pending:
        if (index := pending.pop()) not in used:
            used.add(index)
            pending += graph.nodes[index].args
    nodes = [graph.nodes[index] for index in used]
    layouts = graph.with_sources([x.layout, *(each for node in nodes for each in node.layouts)])
    layout_ops = {each: layout_op for each in layouts if (layout_op := graph.layout_op_of(each))}
    has_rows = any(layout_op.op != "broadcast" for layout_op in layout_ops.values())
    if has_rows or any(node.layouts or node.op == "unknown" for node in nodes):
        raise names.refused(
            "adds a dimension to a value that comes from rows, random bits or an autograd.Function",
            "unsqueeze the arguments that it is computed from, or pass keepdim=True",
        )

    values, moved = {}, {}
    for layout, tape_index in enumerate(list(state.tape_indices)):
        value = state.input_at(tape_index)[0]
        if (value.index in used or layout in layouts) and state.rank_at(tape_index) >= max(back, 1):
            values[value.index], moved[layout] = state.input(
                state.view(tape_index, back), value.dtype
            )
    for layout in sorted(layout_ops, reverse=True):
        moved[layout] = graph.layout([moved.get(each, each) for each in layout_ops[layout].args])
    return graph.substituted([x.value.index], values)[0], moved[x.layout]
