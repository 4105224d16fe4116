"""Records the functions that read a tensor at the indices in another. Each has torch's parameters.

An index out of range gives NaN and no gradient.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import compute_type
from torchops._program import axes
from torchops._program.graph import Value
from torchops._program.nodes import Node
from torchops._trace import names, proxy_number, sizes, views
from torchops._trace.trace_state import OpResult, TraceState
from torchops._trace.views import Traced

_INDEX_DTYPES = (torch.int64, torch.int32)


def is_index(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype in _INDEX_DTYPES


def _check_dtypes(name: str, x: Traced, indices: Traced) -> None:
    if not x.dtype.is_floating_point or indices.dtype not in _INDEX_DTYPES:
        raise TypeError(
            f"torchops.transform: {name} takes a float tensor and an int64 or int32 index, got "
            f"{x.dtype} and {indices.dtype}"
        )


def _gathered(op: str, x: Traced, index: Value, axis: int, layout: int) -> Value:
    """Adds a "pick" or a "take", whose result has that layout."""
    graph, value = index.graph, x.value.to(compute_type(x.dtype))
    inside = (index >= 0) & (index < axes.length(graph, graph.dim(x.layout, axis)))
    operands, attribute = (value.index, index.index), axis if op == "take" else None
    found = graph.add(Node(op, value.dtype, operands, attribute, (x.layout, layout)))
    return inside.where(found, math.nan)  # type: ignore[no-any-return]


def gather(
    state: TraceState, input: Tensor, dim: Any, index: Tensor, *, sparse_grad: Any = False
) -> OpResult:
    x, indices, graph = state.proxy(input), state.proxy(index), state.graph
    if sizes.axis_of("gather", dim, x.rank) != -1:
        raise names.refused("gathers along another dimension than the last", "move that one last")
    _check_dtypes("gather", x, indices)
    checked = graph.layout_op("aligned", indices.layout, x.layout)
    layout = graph.row_major(graph.layout([checked, graph.resized(x.layout, -1, checked)]))
    picked = _gathered("pick", x, indices.value.to(torch.int64), -1, layout)
    return OpResult(picked, x.dtype, indices.rank, layout)


def taken(
    state: TraceState, name: str, x: Traced, axis: int, indices: Traced, *, wraps: bool = False
) -> OpResult:
    """Replaces an axis by the dimensions of `indices`. With `wraps`, -1 is the last entry."""
    _check_dtypes(name, x, indices)
    graph, wanted = state.graph, sizes.shape(state, indices.layout)
    # The gather is of a flat list of indices, which lies along the axis.
    listed = OpResult(indices.value.to(torch.int64), torch.int64, indices.rank, indices.layout)
    count = wanted[0] if indices.rank == 1 else -1
    listed = views.reshaped(state, listed, [count, *[1] * (-1 - axis)])
    index = listed.value
    if wraps:
        index = (index < 0).where(index + axes.length(graph, graph.dim(x.layout, axis)), index)
    layout = graph.row_major(graph.resized(x.layout, axis, graph.dim(listed.layout, axis)))
    result = OpResult(_gathered("take", x, index, axis, layout), x.dtype, x.rank, layout)
    if indices.rank != 1:
        shape = list(sizes.shape(state, layout))
        shape[x.rank + axis : x.rank + axis + 1] = wanted
        result = views.reshaped(state, result, shape)
    return OpResult(result.value, x.dtype, result.rank, result.layout, widened_from=x.widened_from)


def index_select(state: TraceState, input: Tensor, dim: Any, index: Tensor) -> OpResult:
    x, indices = state.proxy(input), state.proxy(index)
    if x.rank == 0:
        raise names.refused("calls index_select on a 0-d tensor", "pass one with a dimension")
    if indices.rank > 1:
        raise names.invalid("index_select", "index must have at most one dimension")
    listed = indices if indices.rank else views.reshaped(state, indices, [1])
    return taken(state, "index_select", x, sizes.axis_of("index_select", dim, x.rank), listed)


def embedding(
    state: TraceState,
    input: Tensor,
    weight: Tensor,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: Any = False,
    sparse: Any = False,
) -> OpResult:
    indices, table = state.proxy(input), state.proxy(weight)
    if input.is_floating_point() and is_index(weight):
        raise names.refused("calls torch.embedding", "call torch.nn.functional.embedding")
    if max_norm is not None or scale_grad_by_freq or sparse:
        problem = "calls embedding with max_norm, scale_grad_by_freq or sparse"
        raise names.refused(problem, "do that outside, and pass the result as an argument")
    if table.rank != 2:
        raise names.invalid("embedding", "weight must have two dimensions")
    result = taken(state, "embedding", table, -2, indices)
    if padding_idx is not None:
        rows, padding = sizes.shape(state, table.layout)[0], proxy_number.specialize(padding_idx)
        if padding >= rows or padding < -rows:
            raise names.invalid("embedding", "padding_idx must be within the rows of weight")
        padding = sizes.layout_of(state, padding + rows if padding < 0 else padding)
        column = views.unsqueezed(state, indices, -1).value.to(torch.int64)
        # The padding row gets no gradient, but torch passes its tangent on.
        frozen = result.value.with_derivatives(None, result.value)
        result.value = column.eq(axes.length(state.graph, padding)).where(frozen, result.value)
    return result
