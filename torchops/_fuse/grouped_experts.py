"""Runs stacked experts around torch's grouped matrix product, and differentiates them.

A *row* is one token's visit to one expert, and the rows are sorted by expert. Tokens become rows by
a gather, and rows become tokens by a gather through the inverse permutation and a sum. Each is the
other's backward, so nothing is scattered. The routing weights multiply the gate's result, before
the down projection, so the backward needs only the tokens and the up projection's result.

A row whose expert is past the last, as expert parallelism marks another rank's, sorts to the end.
The grouped product leaves such rows uninitialised, so both gathers mask them.

Both backwards are made of differentiable calls, and so give second derivatives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops import _arguments as arguments
from torchops._fuse import program_backward
from torchops._fuse.snapshots import snapshot
from torchops._ops.transform import transform

ALIGNMENT = 16  # The grouped product needs addresses and strides that are multiples of this.

# Given the up projection's rows, their routing weights and their experts, this returns the gate's
# program and its inputs, which begin with the first two. It returns None if there is no program.
GateTracer = Callable[[Tensor, Tensor, Tensor], tuple[str, Sequence[Any]] | None]


class Weights(NamedTuple):
    """Stacked matrices and biases. A matrix is (outputs, inputs), unless it `is_transposed`."""

    is_transposed: bool
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None


class _Routing(NamedTuple):
    order: Tensor  # For each row, its place among the tokens' choices.
    inverse: Tensor  # For each token and choice, its row.
    ends: Tensor  # For each expert, the end of its rows.


def forward(
    x: Tensor, chosen: Tensor, scores: Tensor, weights: Weights, trace_gate: GateTracer
) -> Tensor | None:
    """Returns each token's weighted sum of its `chosen` experts, or None if the gate is refused."""
    if not weights.is_transposed:
        weights = weights._replace(is_transposed=True, up=weights.up.mT, down=weights.down.mT)
    count = len(weights.up)
    keys = transform(_sort_keys, chosen, count, torch.int16 if count < 2**15 else torch.int32)
    experts, order = keys.sort(stable=True)
    numbers = torch.arange(len(order), device=x.device)
    inverse = torch.empty_like(order).scatter_(0, order, numbers).view(chosen.shape)
    each = torch.arange(count, dtype=keys.dtype, device=x.device)
    ends = torch.searchsorted(experts, each, right=True, out_int32=True)
    routing, records = _Routing(order, inverse, ends), torch.is_grad_enabled()

    if records:
        kept = snapshot(x) if weights.up.requires_grad else x
        up, row_scores = _Up.apply(kept, scores, weights.up, routing)
    else:
        up, row_scores = _up(x, scores, weights.up, routing)
    if (gate := trace_gate(up, row_scores, experts)) is None:
        return None
    program, inputs = gate
    if records:
        tensors = map(arguments.as_tensor, inputs)
        y: Tensor = _Down.apply(program, routing, x.dtype, weights.down, *tensors)
    else:
        y = _down(program, routing, x.dtype, weights.down, inputs)
    if weights.down_bias is None:
        return y
    with torch.autocast(x.device.type, enabled=False):
        dense = transform(_score_of_each_expert, chosen, scores, weights.down_bias)
        return y.add_(dense @ weights.down_bias)


def _sort_keys(chosen: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Narrows the experts' numbers, since a radix sort takes a launch for each byte of a key."""
    return chosen.clamp(-1, count).to(dtype).flatten()


def _score_of_each_expert(chosen: Tensor, scores: Tensor, bias: Tensor) -> Tensor:
    experts = torch.arange(bias.shape[0], device=bias.device)
    return (
        torch.where(chosen[:, None] == experts[:, None], scores[:, None], 0).sum(-1).to(bias.dtype)
    )


def _to_rows(x: Tensor, order: Tensor, ends: Tensor, each: int, dtype: torch.dtype) -> Tensor:
    """Gathers the rows of `x`, of which `each` come from one of its own."""
    has_expert = torch.arange(order.shape[0], device=order.device) < ends[-1]
    return torch.where(has_expert[:, None], x[order // each], 0).to(dtype).contiguous()


def _to_rows_with_scores(
    x: Tensor, scores: Tensor, order: Tensor, ends: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows = _to_rows(x, order, ends, scores.shape[1], dtype)
    return rows, _to_rows(scores.reshape(-1, 1), order, ends, 1, torch.float32)


def _to_choices(rows: Tensor, inverse: Tensor, ends: Tensor) -> Tensor:
    return torch.where((inverse < ends[-1])[..., None], rows[inverse], 0)


def _to_tokens(rows: Tensor, inverse: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    return _to_choices(rows, inverse, ends).sum(1).to(dtype)


def _to_scores(rows: Tensor, inverse: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    return _to_choices(rows, inverse, ends)[..., 0].to(dtype)


def _gathered(x: Tensor, routing: _Routing, dtype: torch.dtype) -> Tensor:
    return transform(_to_rows, x, routing.order, routing.ends, routing.inverse.shape[1], dtype)


def _weight_gradient(weight: Tensor, rows: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    """Returns the gradient in the weight's own layout, so that autograd need not copy it."""
    if weight.is_contiguous():
        return F.grouped_mm(rows.t(), grad, offs=ends)
    return F.grouped_mm(grad.t(), rows, offs=ends).mT


def _bias_gradient(grad: Tensor, ends: Tensor) -> Tensor:
    """Sums each expert's rows, as a product with as few columns of ones as stay aligned."""
    ones = grad.new_ones(len(grad), ALIGNMENT // grad.itemsize)
    return F.grouped_mm(ones.t(), grad, offs=ends)[:, 0]


def _up(x: Tensor, scores: Tensor, weight: Tensor, routing: _Routing) -> tuple[Tensor, Tensor]:
    order, _, ends = routing
    rows, row_scores = transform(_to_rows_with_scores, x, scores, order, ends, weight.dtype)
    return F.grouped_mm(rows, weight, offs=ends), row_scores


def _down(
    program: str, routing: _Routing, dtype: torch.dtype, weight: Tensor, inputs: Sequence[Any]
) -> Tensor:
    rows = F.grouped_mm(program_backward.run(program, inputs)[0], weight, offs=routing.ends)
    return transform(_to_tokens, rows, routing.inverse, routing.ends, dtype)


class _Up(torch.autograd.Function):
    """Gathers the tokens and their routing weights, and applies the up projection."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scores: Tensor, weight: Tensor, routing: _Routing
    ) -> tuple[Tensor, Tensor]:
        up, row_scores = _up(x, scores, weight, routing)
        for_x, for_scores, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight, *routing)
        ctx.dtypes = (x.dtype, scores.dtype)
        ctx.set_materialize_grads(False)
        unused = [up] * (not (for_x or for_weight)) + [row_scores] * (not for_scores)
        ctx.mark_non_differentiable(*unused)
        return up, row_scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_scores: Tensor | None) -> Any:
        x, weight, *rest = ctx.saved_tensors
        routing, of_x, of_weight = _Routing(*rest), None, None
        _, inverse, ends = routing
        if grad is not None and ctx.needs_input_grad[0]:
            rows = F.grouped_mm(grad, weight.mT, offs=ends)
            of_x = transform(_to_tokens, rows, inverse, ends, ctx.dtypes[0])
            del rows
        if grad is not None and ctx.needs_input_grad[2]:
            of_weight = _weight_gradient(weight, _gathered(x, routing, weight.dtype), grad, ends)
        if of_scores is not None:
            of_scores = transform(_to_scores, of_scores, inverse, ends, ctx.dtypes[1])
        return of_x, of_scores, of_weight, None


class _Down(torch.autograd.Function):
    """Applies the gate and the down projection, and sums each token's rows.

    The gate's inputs are the up projection's rows, their routing weights, and then the up
    projection's bias, if there is one. No other input gets a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        program: str,
        routing: _Routing,
        dtype: torch.dtype,
        weight: Tensor,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.program, ctx.has_fresh_results = program, True
        ctx.save_for_backward(*routing, weight, *inputs)
        return _down(program, routing, dtype, weight, inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        order, inverse, ends, weight, *inputs = ctx.saved_tensors
        for_weight, for_up, for_scores, *for_others = ctx.needs_input_grad[3:]
        for_bias = any(for_others)
        wanted = (0,) * (for_up or for_bias) + (1,) * for_scores
        rows = _gathered(grad, _Routing(order, inverse, ends), weight.dtype)
        of_gate = F.grouped_mm(rows, weight.mT, offs=ends) if wanted else None
        found, gated = program_backward.gradients(
            ctx.program, inputs, {}, [of_gate], wanted, (0,) * for_weight
        )
        del of_gate
        if for_bias and 0 in found:
            found[2] = _bias_gradient(found[0], ends)
        of_weight = _weight_gradient(weight, gated[0], rows, ends) if for_weight else None
        return None, None, None, of_weight, *map(found.get, range(len(inputs)))
