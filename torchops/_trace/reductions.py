"""The torch functions that reduce, and those built on them. Each has torch's parameters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import CPP_NAMES, compute_type
from torchops._program import axes
from torchops._program.graph import Value
from torchops._trace import names, promotion, proxy_number, sizes, views
from torchops._trace.functions import FUNCTIONS
from torchops._trace.trace_state import OpResult, TraceState


class _Reduction:
    """A reduction's operand, `x`, in the compute type, with helpers that reduce it over `axes`.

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
        self.state, self.proxy = state, state.proxy(tensor)
        dims = list(dim) if isinstance(dim, tuple | list) else [] if dim is None else [dim]
        named = [sizes.axis_of(name, each, self.proxy.rank) for each in dims]
        if len(set(named)) < len(named):
            raise names.invalid(name, "dim must name each dimension once")
        is_all = not dims and (dim is None or name not in ("any", "all"))
        self.axes = [k for k in range(-self.proxy.rank, 0) if is_all or k in named]
        self._is_all = is_all
        options = {"dim": -1} | ({} if dtype is None else {"dtype": dtype})
        try:
            self.dtype = promotion.result_of(model, [state.example(tensor)], options).dtype
        except RuntimeError as error:
            raise names.not_allowed(name, error) from None
        if self.dtype not in CPP_NAMES:
            raise names.unsupported_result(name, self.dtype)
        value = self.proxy.value if self.dtype.is_floating_point else self.proxy.eager_rounded()
        value = value if dtype in (None, tensor.dtype) else value.to(dtype)
        self.x, self.layout = value.to(compute_type(self.dtype)), self.proxy.layout

    def number(self, given: Any) -> Value:
        return self.state.value(given, self.x.dtype)

    @property
    def reduced(self) -> int:
        """The layout of a statistic. That of a whole tensor is 0-d, unlike that of a single row."""
        graph, layout = self.state.graph, self.layout
        for axis in self.axes:
            layout = graph.resized(layout, axis, graph.size(1))
        count = len(self.axes)
        return graph.layout_op("reshape", layout, numbers=(count,)) if self._is_all else layout

    def count(self) -> Value:
        graph = self.state.graph
        dims = [graph.dim(self.layout, axis) for axis in self.axes] or [graph.size(1)]
        product = functools.reduce(functools.partial(graph.layout_op, "mul"), dims)
        return axes.length(graph, product).to(self.x.dtype)

    def sum(self, x: Value) -> Value:
        return axes.total(x, self.layout, self.reduced)

    def mean(self, x: Value) -> Value:
        return self.sum(x) / self.count()

    def extreme(self, op: str, x: Value) -> Value:
        return axes.apply("reduce", _reducible(x), op, self.layout, self.reduced).to(x.dtype)

    def first_extreme(self, op: str) -> tuple[Value, Value]:
        """Returns each element's row-major index over the axes, and the first max's or min's."""
        graph, x = self.state.graph, self.eager_rounded()
        indices = [axes.index(graph, axis, self.layout) for axis in self.axes]
        index = indices[0] if indices else graph.number("literal", 0, torch.int64)
        for axis, inner in zip(self.axes[1:], indices[1:], strict=True):
            index = index * axes.length(graph, graph.dim(self.layout, axis)) + inner
        return index, self.extreme("min", axes.attains(x, self.extreme(op, x)).where(index, 2**62))

    def eager_rounded(self) -> Value:
        return self.proxy.eager_rounded().to(self.dtype).to(self.x.dtype)

    def tied_extreme(self, op: str, key: Callable[[Value], Value] = lambda x: x) -> Value:
        """Returns the max or min. Elements that tie once rounded share its gradient."""
        value = self.extreme(op, key(self.x))
        if not self.proxy.is_unrounded:
            return value
        formula = self.extreme(op, key(self.eager_rounded()))
        return value.with_derivative_of(formula)

    def require_non_empty(self) -> None:
        """Makes each call check that there is something to reduce."""
        for axis in self.axes:
            self.layout = self.state.graph.layout_op("filled", self.layout, numbers=(axis,))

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
        shrink, largest = 2.0 ** (-20 * exponent), self.extreme("max", abs(self.x)).detach()
        is_large, is_small = largest > 2.0 ** (11 * exponent), largest < 2.0 ** (-9 * exponent)
        scale = is_large.where(shrink, is_small.where(largest.like(1 / shrink), 1))
        total = is_large.where(self.sum(self.x * shrink), self.sum(self.x) * scale)
        return scale, total / self.count()

    def statistic(self, value: Value, keepdim: Any, dtype: torch.dtype | None = None) -> OpResult:
        """Wraps a reduced value as the call's result."""
        graph, rank = self.state.graph, 0 if self._is_all else self.proxy.rank
        result = OpResult(value, dtype or self.dtype, rank, graph.row_major(self.reduced))
        if not (self._is_all or keepdim):
            result = views.without(self.state, result, self.axes)
        if self._is_all and keepdim:
            result = views.reshaped(self.state, result, [1] * self.proxy.rank)
        result.is_aliased = False
        return result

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
    group = _Reduction(state, "sum", input, dim, torch.sum, dtype)
    return group.statistic(group.sum(_reducible(group.x)).to(group.x.dtype), keepdim)


def mean(
    state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False, *, dtype: Any = None
) -> OpResult:
    group = _Reduction(state, "mean", input, dim, torch.mean, dtype)
    return group.statistic(group.mean(group.x), keepdim)


def extreme(
    name: str, state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False
) -> Any:
    """Records amax and amin; or max and min, whose gradient along `dim` goes to the first."""
    group, op = _Reduction(state, name, input, dim, torch.amax), name[-3:]
    group.require_non_empty()
    if name.startswith("a") or dim is None:
        return group.statistic(group.tied_extreme(op), keepdim)
    value, (columns, index) = group.extreme(op, group.x), group.first_extreme(op)
    if value.is_float:
        value = value.with_derivative_of(group.sum(columns.eq(index).where(group.x, 0)))
    results = (group.statistic(value, keepdim), group.statistic(index, keepdim, torch.int64))
    return getattr(torch.return_types, name)(results)


def position(
    name: str, state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False
) -> OpResult:
    """Records argmax and argmin."""
    group = _Reduction(state, name, input, dim, torch.amax)
    group.require_non_empty()
    return group.statistic(group.first_extreme(name[-3:])[1], keepdim, torch.int64)


def truth(
    name: str, state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False
) -> OpResult:
    """Records any and all."""
    group = _Reduction(state, name, input, dim, torch.any)
    flags = group.proxy.rounded_once().truth().to(torch.int32)
    found = group.extreme("max" if name == "any" else "min", flags) > 0
    return group.statistic(found.to(group.dtype), keepdim)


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
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    group = _Reduction(state, name, input, dim, torch.mean)
    if correction is None:
        correction = int(unbiased is None or bool(unbiased))
    freedom = group.count() - group.number(correction)
    freedom = (freedom < 0).where(0, freedom)
    scale, mean = group.rescaled()
    scaled = group.moments(group.x * scale, mean)[1] / freedom
    mean = (mean / scale).with_derivative_of(group.mean(group.x))
    if name.startswith("std"):
        value = _root(scaled) / scale
    else:  # The gradient would overflow or underflow on its way through the square of the scale.
        formula = group.moments(group.x, mean)[1] / freedom
        value = (scaled / scale / scale).with_derivative_of(formula)
    result = group.statistic(value, keepdim)
    return (result, group.statistic(mean, keepdim)) if name.endswith("mean") else result


def logsumexp(state: TraceState, input: Tensor, dim: Any = None, keepdim: Any = False) -> OpResult:
    group = _Reduction(state, "logsumexp", input, dim, torch.logsumexp)
    largest = group.extreme("max", group.x).detach()
    shift = largest.magnitude().eq(math.inf).where(0, largest)
    return group.statistic(group.sum((group.x - shift).exp()).log() + shift, keepdim)


def softmax(
    name: str,
    state: TraceState,
    input: Tensor,
    dim: Any = None,
    dtype: Any = None,
    _stacklevel: Any = None,
) -> OpResult:
    dim = int(state.proxy(input).rank not in (0, 1, 3)) if dim is None else dim  # as torch guesses
    group = _Reduction(state, name, input, dim, torch.softmax, dtype)
    shifted = group.x - group.extreme("max", group.x).detach()
    weights = group.sum(shifted.exp())
    value = shifted.exp() * (1 / weights) if name == "softmax" else shifted - weights.log()
    return group.elements(value)


def norm(
    name: str,
    state: TraceState,
    input: Tensor,
    p: Any = None,
    dim: Any = None,
    keepdim: Any = False,
    *,
    dtype: Any = None,
) -> OpResult:
    group = _Reduction(state, "norm", input, dim, torch.linalg.vector_norm, dtype)
    if name == "linalg_norm" and len(group.axes) > 1 and p not in (None, "fro"):
        raise names.refused(f"takes the {p!r} norm of matrices", "do that outside")
    return group.statistic(_norm(group, p), keepdim)


def _norm(group: _Reduction, p: Any) -> Value:
    p, x = proxy_number.specialize(p), group.x
    if p in (2, None, "fro"):
        return _root(group.sum(x * x))
    if isinstance(p, str):
        raise names.refused(f"takes the {p!r} norm, which is of matrices", "do that outside")
    if p < 0 or p == math.inf:
        group.require_non_empty()
    if math.isinf(p):
        return group.tied_extreme("max" if p > 0 else "min", abs)
    if p == 0:
        return group.sum(group.proxy.rounded_once().to(x.dtype).eq(0).where(x - x, x.like(1)))
    if p == 1:
        return group.sum(x.magnitude())
    powers = x.eq(0).where(0 if p > 0 else math.inf, x.eq(0).where(1, x).magnitude().power(p))
    return _root(group.sum(powers), lambda total: total.power(1 / p))


def normalize(
    state: TraceState, input: Tensor, p: Any = 2, dim: Any = 1, eps: Any = 1e-12
) -> OpResult:
    group = _Reduction(state, "normalize", input, dim, torch.linalg.vector_norm)
    value = group.x / FUNCTIONS["clamp_min"](_norm(group, p), group.number(eps))
    return OpResult(value, group.dtype, group.proxy.rank, state.graph.layout([group.layout]))


def layer_norm(
    state: TraceState,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Any = 1e-5,
    cudnn_enable: Any = None,
) -> OpResult:
    group = _normalised(state, "layer_norm", input, normalized_shape, weight, bias)
    centred, squares = group.moments(group.x, group.mean(group.x))
    value = centred * (squares / group.count() + group.number(eps)).rsqrt()
    value = value if weight is None else value * group.number(weight)
    return group.elements(value if bias is None else value + group.number(bias))


def rms_norm(
    state: TraceState,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    eps: Any = None,
) -> OpResult:
    group = _normalised(state, "rms_norm", input, normalized_shape, weight)
    eps = torch.finfo(group.x.dtype).eps if eps is None else eps
    value = group.x * (group.mean(group.x * group.x) + group.number(eps)).rsqrt()
    return group.elements(value if weight is None else value * group.number(weight))


def _normalised(
    state: TraceState, name: str, input: Tensor, shape: Any, *weights: Tensor | None
) -> _Reduction:
    """Returns a norm's operand, in a layout that checks the sizes of `shape` and the weights."""
    wanted = list(shape) if isinstance(shape, tuple | list) else [shape]
    group = _Reduction(state, name, input, list(range(-len(wanted), 0)), torch.softmax)
    given = [state.proxy(x) for x in weights if x is not None]
    if not 0 < len(wanted) <= group.proxy.rank or any(x.rank != len(wanted) for x in given):
        problem = "the input must end with normalized_shape, and a weight or bias must have it"
        raise names.invalid(name, problem)
    layouts = [group.layout, *(x.layout for x in given)]
    for axis, size in enumerate(wanted, -len(wanted)):
        number = sizes.layout_of(state, size)
        layouts = [state.graph.layout_op("same", x, number, numbers=(axis,)) for x in layouts]
    group.layout = state.graph.layout(layouts)
    return group
