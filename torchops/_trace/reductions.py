"""The torch functions that reduce rows, and those built on them. Each has torch's parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import CPP_NAMES, compute_type
from torchops._program import rows
from torchops._program.graph import Value
from torchops._trace import lengths, names, promotion, proxy_number, views
from torchops._trace.functions import FUNCTIONS
from torchops._trace.trace_state import OpResult, TraceState


class _Row:
    """A reduction's operand, `x`, in the compute type, with helpers that reduce along its rows.

    `model` is a torch function with the same dtype rule. Calling it gives the result's dtype.
    """

    def __init__(
        self,
        state: TraceState,
        name: str,
        tensor: Tensor,
        dim: Any,
        model: Callable[..., Any],
        dtype: torch.dtype | None = None,
    ) -> None:
        self.state, self.proxy = state, views.row_of(state, name, tensor, dim)
        options = {"dim": -1} | ({} if dtype is None else {"dtype": dtype})
        try:
            self.dtype = promotion.result_of(model, [state.example(tensor)], options).dtype
        except RuntimeError as error:
            raise names.not_allowed(name, error) from None
        if self.dtype not in CPP_NAMES:
            raise TypeError(
                f"torchops.transform: {name} gives {self.dtype}, which is not supported"
            )
        value = self.proxy.value if self.dtype.is_floating_point else self.proxy.eager_rounded()
        value = value if dtype in (None, tensor.dtype) else value.to(dtype)
        self.x, self.layout = value.to(compute_type(self.dtype)), self.proxy.layout

    def number(self, given: Any) -> Value:
        return self.state.value(given, self.x.dtype)

    def count(self) -> Value:
        return rows.length(self.state.graph, self.layout).to(self.x.dtype)

    def sum(self, x: Value) -> Value:
        return rows.row_sum(x, self.layout)

    def mean(self, x: Value) -> Value:
        return self.sum(x) / self.count()

    def extreme(self, op: str, x: Value) -> Value:
        return rows.reduce(op, _reducible(x), self.layout).to(x.dtype)

    def eager_rounded(self) -> Value:
        return self.proxy.eager_rounded().to(self.dtype).to(self.x.dtype)

    def tied_extreme(self, op: str, key: Callable[[Value], Value] = lambda x: x) -> Value:
        """Returns a row's max or min. Elements that tie once rounded share its gradient."""
        value = self.extreme(op, key(self.x))
        if not self.proxy.is_unrounded:
            return value
        formula = self.extreme(op, key(self.eager_rounded()))
        return value.with_derivative_of(formula)

    def require_non_empty(self) -> None:
        """Makes each call check that the rows are not empty."""
        self.layout = self.state.graph.layout_op("filled", self.layout)

    def moments(self, x: Value, mean: Value) -> tuple[Value, Value]:
        """Returns each element's deviation from the mean, and the sum of their squares.

        The second pass also finds the rounding error of `mean`, so a constant row gives zeros.
        """
        near = x - mean.detach()
        error = self.mean(near)
        squares = self.sum(near * near) - error * error * self.count()
        return near - error, (squares < 0).where(0, squares)

    def rescaled(self) -> tuple[Value, Value]:
        """Returns a power of two that keeps the row's squares in range, and the scaled row's mean.

        The scale is 1 unless the row's largest magnitude is above 2^44 or below 2^-36, in float32.
        """
        exponent = math.frexp(torch.finfo(self.x.dtype).max)[1] // 32
        shrink, largest = 2.0 ** (-20 * exponent), self.extreme("row_max", abs(self.x)).detach()
        is_large, is_small = largest > 2.0 ** (11 * exponent), largest < 2.0 ** (-9 * exponent)
        scale = is_large.where(shrink, is_small.where(largest.like(1 / shrink), 1))
        return scale, is_large.where(
            self.sum(self.x * shrink), self.sum(self.x) * scale
        ) / self.count()

    def statistic(self, value: Value, keepdim: Any, dtype: torch.dtype | None = None) -> OpResult:
        """Wraps a value that has one entry for each row as the call's result."""
        graph, rank = self.state.graph, self.proxy.rank
        drops = rank > 0 and not keepdim
        layout = graph.row_major(graph.layout_op("resize", self.layout, graph.size(1)))
        return OpResult(value, dtype or self.dtype, rank - drops, layout, squeezed=drops)

    def elements(self, value: Value) -> OpResult:
        """Wraps a value that has one entry for each element as the call's result."""
        return OpResult(value, self.dtype, self.proxy.rank, self.state.graph.row_major(self.layout))


def _reducible(x: Value) -> Value:
    """Widens a bool or an integer to a type that the row reductions take."""
    if x.is_float or x.dtype == torch.uint64:
        return x
    return x.to(torch.int64 if x.dtype in (torch.int64, torch.uint32) else torch.int32)


def _root(x: Value, root: Callable[[Value], Value] = lambda x: x.sqrt()) -> Value:
    """Takes a root whose gradient at 0 is 0, as in torch's norms."""
    return x.eq(0).where(0, root(x.eq(0).where(1, x)))  # type: ignore[no-any-return]


def total(
    state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False, *, dtype: Any = None
) -> OpResult:
    row = _Row(state, "sum", input, dim, torch.sum, dtype)
    return row.statistic(row.sum(_reducible(row.x)).to(row.x.dtype), keepdim)


def mean(
    state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False, *, dtype: Any = None
) -> OpResult:
    row = _Row(state, "mean", input, dim, torch.mean, dtype)
    return row.statistic(row.mean(row.x), keepdim)


def extreme(
    name: str, state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False
) -> Any:
    """Records amax and amin; or max and min, whose gradient goes to the first of equal elements."""
    row = _Row(state, name, input, dim, torch.amax)
    row.require_non_empty()
    op = f"row_{name[-3:]}"
    if name.startswith("a"):
        return row.statistic(row.tied_extreme(op), keepdim)
    eager_rounded = row.eager_rounded()
    value, best = row.extreme(op, row.x), row.extreme(op, eager_rounded)
    columns = rows.column(state.graph, row.layout)
    index = row.extreme(
        "row_min", (eager_rounded.eq(best) | eager_rounded.ne(eager_rounded)).where(columns, 2**62)
    )
    if value.is_float:
        first = row.sum(columns.eq(index).where(row.x, 0))
        value = value.with_derivative_of(first)
    results = (row.statistic(value, keepdim), row.statistic(index, keepdim, torch.int64))
    return getattr(torch.return_types, name)(results)


def truth(
    name: str, state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False
) -> OpResult:
    """Records any and all."""
    row = _Row(state, name, input, dim, torch.any)
    flags = row.proxy.rounded_once().truth().to(torch.int32)
    found = row.extreme("row_max" if name == "any" else "row_min", flags) > 0
    return row.statistic(found.to(row.dtype), keepdim)


def variance(
    name: str,
    state: TraceState,
    input: Tensor,
    dim: Any = None,
    unbiased: Any = None,
    keepdim: Any = False,
    *,
    correction: Any = None,
) -> OpResult | tuple[OpResult, OpResult]:
    """Records var, std, var_mean and std_mean."""
    row = _Row(state, name, input, dim, torch.mean)
    if correction is None:
        correction = int(unbiased is None or bool(unbiased))
    freedom = row.count() - row.number(correction)
    freedom = (freedom < 0).where(0, freedom)
    scale, mean = row.rescaled()
    scaled = row.moments(row.x * scale, mean)[1] / freedom
    mean = (mean / scale).with_derivative_of(row.mean(row.x))
    if name.startswith("std"):
        value = _root(scaled) / scale
    else:  # The gradient would overflow or underflow on its way through the square of the scale.
        value = (scaled / scale / scale).with_derivative_of(row.moments(row.x, mean)[1] / freedom)
    result = row.statistic(value, keepdim)
    return (result, row.statistic(mean, keepdim)) if name.endswith("mean") else result


def logsumexp(state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False) -> OpResult:
    row = _Row(state, "logsumexp", input, dim, torch.logsumexp)
    largest = row.extreme("row_max", row.x).detach()
    shift = largest.magnitude().eq(math.inf).where(0, largest)
    return row.statistic(row.sum((row.x - shift).exp()).log() + shift, keepdim)


def softmax(
    name: str,
    state: TraceState,
    input: Tensor,
    dim: Any = None,
    dtype: Any = None,
    _stacklevel: Any = None,
) -> OpResult:
    row = _Row(state, name, input, dim, torch.softmax, dtype)
    shifted = row.x - row.extreme("row_max", row.x).detach()
    weights = row.sum(shifted.exp())
    return row.elements(
        shifted.exp() * (1 / weights) if name == "softmax" else shifted - weights.log()
    )


def vector_norm(
    state: TraceState,
    input: Tensor,
    p: Any = 2,
    dim: Any = None,
    keepdim: Any = False,
    *,
    dtype: Any = None,
) -> OpResult:
    row = _Row(state, "norm", input, dim, torch.linalg.vector_norm, dtype)
    return row.statistic(_norm(row, p), keepdim)


def _norm(row: _Row, p: Any) -> Value:
    p, x = proxy_number.specialize(p), row.x
    if p in (2, None, "fro"):
        return _root(row.sum(x * x))
    if isinstance(p, str):
        raise names.refused(f"takes the {p!r} norm, which is of matrices", "do that outside")
    if p < 0 or p == math.inf:
        row.require_non_empty()
    if math.isinf(p):
        return row.tied_extreme("row_max" if p > 0 else "row_min", abs)
    if p == 0:
        return row.sum(row.proxy.rounded_once().to(x.dtype).eq(0).where(x - x, x.like(1)))
    if p == 1:
        return row.sum(x.magnitude())
    powers = x.eq(0).where(0 if p > 0 else math.inf, x.eq(0).where(1, x).magnitude().power(p))
    return _root(row.sum(powers), lambda total: total.power(1 / p))


def normalize(
    state: TraceState, input: Tensor, p: Any = 2, dim: Any = 1, eps: Any = 1e-12
) -> OpResult:
    row = _Row(state, "normalize", input, dim, torch.linalg.vector_norm)
    value = row.x / FUNCTIONS["clamp_min"](_norm(row, p), row.number(eps))
    return OpResult(value, row.dtype, row.proxy.rank, state.graph.layout([row.layout]))


def layer_norm(
    state: TraceState,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Any = 1e-5,
    cudnn_enable: Any = None,
) -> OpResult:
    row = _normalised(state, "layer_norm", input, normalized_shape, weight, bias)
    centred, squares = row.moments(row.x, row.mean(row.x))
    value = centred * (squares / row.count() + row.number(eps)).rsqrt()
    value = value if weight is None else value * row.number(weight)
    return row.elements(value if bias is None else value + row.number(bias))


def rms_norm(
    state: TraceState,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    eps: Any = None,
) -> OpResult:
    row = _normalised(state, "rms_norm", input, normalized_shape, weight)
    eps = torch.finfo(row.x.dtype).eps if eps is None else eps
    value = row.x * (row.mean(row.x * row.x) + row.number(eps)).rsqrt()
    return row.elements(value if weight is None else value * row.number(weight))


def _normalised(
    state: TraceState, name: str, input: Tensor, shape: Any, *weights: Tensor | None
) -> _Row:
    """Returns a norm's operand, in a layout that checks the lengths of `shape` and the weights."""
    sizes = list(shape) if isinstance(shape, tuple | list) else [shape]
    row = _Row(state, name, input, list(range(-len(sizes), 0)), torch.softmax)
    graph = state.graph
    row.layout = graph.layout_op("same", row.layout, lengths.layout_of(state, sizes[0]))
    for weight in (state.proxy(x) for x in weights if x is not None):
        if weight.rank != 1 or weight.squeezed or row.proxy.rank == 0:
            raise names.refused(
                f"gives {name} a weight or bias that is not one row", "pass one of a row's length"
            )
        row.layout = graph.layout([row.layout, graph.layout_op("same", weight.layout, row.layout)])
    return row


def gather(
    state: TraceState, input: Tensor, dim: Any, index: Tensor, *, sparse_grad: Any = False
) -> OpResult:
    x = views.row_of(state, "gather", input, dim)
    indices = views.row_of(state, "gather", index, dim)
    if not x.dtype.is_floating_point or indices.dtype not in (torch.int64, torch.int32):
        raise TypeError(
            "torchops.transform: gather takes a float tensor and an int64 or int32 index, got "
            f"{x.dtype} and {indices.dtype}"
        )
    graph, column = state.graph, indices.value.to(torch.int64)
    inside = (column >= 0) & (column < rows.length(graph, x.layout))
    picked = rows.gather(x.value.to(compute_type(x.dtype)), column, x.layout)
    checked = graph.layout_op("aligned", indices.layout, x.layout)
    layout = graph.row_major(graph.layout([checked, graph.layout_op("resize", x.layout, checked)]))
    return OpResult(inside.where(picked, math.nan), x.dtype, indices.rank, layout)
