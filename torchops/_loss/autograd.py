"""Decides when the gradients of a chunked loss are computed, and records that for autograd.

Where the losses are only summed, their gradients are known up to one factor. The forward then
computes them *early*, while it has each chunk, and the backward scales them: three matmuls in all.
Otherwise the backward recomputes the logits of all chunks but the last. A call with few tokens is
left to autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._dtypes import compute_type
from torchops._loss import chunks
from torchops._loss.chunks import ChunkedLinear, Gradients
from torchops._loss.loss_program import LossProgram
from torchops._ops.transform import transform


def token_losses(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    loss_program: LossProgram,
    find_kept: Callable[[], Tensor | None] | None,
    is_summed: bool,
) -> Tensor:
    """Returns each token's loss, as a 1-d tensor.

    Args:
        find_kept: returns the indices of the tokens that are not ignored. It may synchronise, and
            the GPU is then idle until the first matmul, so it is called last.
        is_summed: the caller's promise that every loss gets the same gradient.
    """
    tensors = (input, weight, bias)
    needs = tuple(x is not None and x.requires_grad and torch.is_grad_enabled() for x in tensors)
    # A float16 gradient would underflow without the loss scale, which only the backward has.
    is_early = is_summed and loss_program.logits_dtype != torch.float16
    if _torch.is_compiling() or input.is_meta or _torch.has_own_dispatch(input):
        early = [is_early and need for need in needs]
        return _losses_operator(*tensors, *loss_program, early)[0]  # type: ignore[no-any-return]
    kept = None if find_kept is None else find_kept()
    is_padded = chunks.padded_width(weight) != weight.shape[0]
    if kept is None and 0 < input.shape[0] <= chunks.FEW_TOKENS and not is_padded:
        return loss_program.losses(F.linear(input, weight, bias), None, 0).view(-1)
    return _TokenLosses.apply(*tensors, loss_program, kept, needs, is_early)  # type: ignore[no-any-return]


def _early_gradients(
    head: ChunkedLinear, loss_program: LossProgram, needs: Sequence[bool]
) -> tuple[Tensor, Gradients]:
    """Returns the tokens' losses, and the gradients of their sum."""
    one = torch.ones((), dtype=loss_program.loss_dtype, device="cpu")
    parts, grads = head.gradients(one, tuple(needs))
    return head.joined(parts), grads


def _scale_gradient(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales a gradient. Zeros stay, as in torch, under the infinite factor of an empty mean."""
    wide = x.to(compute_type(x.dtype))
    return torch.where(wide == 0, wide, wide * factor).to(dtype)


class _TokenLosses(torch.autograd.Function):
    """The eager chunked loss. `ctx.held` has early Gradients, or else the ChunkedLinear."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        loss_program: LossProgram,
        kept: Tensor | None,
        needs: tuple[bool, ...],
        is_early: bool,
    ) -> Tensor:
        with arguments.without_autocast(input):
            head = ChunkedLinear(input, weight, bias, loss_program, kept)
            if not any(needs):
                return head.losses().detach()
            ctx.save_for_backward(input, weight, bias, kept, *loss_program.operands)
            ctx.loss_program = loss_program._replace(operands=())
            # A single chunk is held until the backward, which saves the pass that scales gradients.
            if is_early and head.chunks > 1:
                losses, ctx.held = _early_gradients(head, loss_program, needs)
            else:
                losses, ctx.held = head.losses(), head
        return losses.detach()  # Autograd would forbid writing to a view that was made in here.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, kept, *operands = ctx.saved_tensors
        tensors, needs = (input, weight, bias), ctx.needs_input_grad[:3]
        # The first backward uses up what the forward left. A later one starts from the inputs.
        held, ctx.held = ctx.held, None
        grads: Sequence[Tensor | None]
        with arguments.without_autocast(input):
            if isinstance(held, Gradients) and not torch.is_grad_enabled():
                grads = [
                    None
                    if x is None
                    else transform(
                        _scale_gradient, x, grad[0], y.dtype, out=x if x.dtype == y.dtype else None
                    )
                    for x, y in zip(held, tensors, strict=True)
                ]
            else:
                if not isinstance(held, ChunkedLinear):
                    held = ChunkedLinear(
                        *tensors, ctx.loss_program._replace(operands=operands), kept
                    )
                if torch.is_grad_enabled():
                    grads = _differentiable_gradients(held, tensors, needs, grad)
                else:
                    grads = held.gradients(grad, needs)[1]
        return *grads, None, None, None, None


def _differentiable_gradients(
    head: ChunkedLinear, tensors: Sequence[Any], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Computes gradients for `create_graph=True`. Views keep a tied weight from counting twice."""
    views = [x.view_as(x) if need else x for x, need in zip(tensors, needs, strict=True)]
    wanted = [x for x, need in zip(views, needs, strict=True) if need]
    if not head.chunks:
        found = [torch.zeros_like(x) for x in wanted]
    else:
        losses = head.differentiable_losses(*views)
        found = list(torch.autograd.grad(losses, wanted, grad, create_graph=True))
    return [found.pop(0) if need else None for need in needs]


# Compilers see two custom operators. Otherwise they would unroll the loop over the chunks, and hold
# all the chunks at once.


def _as_results(grads: Gradients, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    pairs = zip(grads, tensors, strict=True)
    return [x.to(y.dtype).contiguous() for x, y in pairs if x is not None and y is not None]


def _fake_gradients(tensors: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(tensors, needs, strict=True) if need]


@torch.library.custom_op("torchops::_token_losses", mutates_args=())
def _losses_operator(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    program: str,
    operands: Sequence[Tensor],
    roles: Sequence[int],
    width: int,
    early: Sequence[bool],
) -> list[Tensor]:
    """Returns the losses, then their sum's gradient for each tensor that `early` marks."""
    arguments.refuse_forward_mode("linear_loss")
    loss_program = LossProgram(program, operands, roles, width)
    with arguments.without_autocast(input):
        head = ChunkedLinear(input, weight, bias, loss_program)
        if not any(early):
            return [head.losses()]
        losses, grads = _early_gradients(head, loss_program, early)
    return [losses, *_as_results(grads, (input, weight, bias))]


@torch.library.custom_op("torchops::_token_losses_backward", mutates_args=())
def _gradients_operator(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    program: str,
    operands: Sequence[Tensor],
    roles: Sequence[int],
    width: int,
    needs: Sequence[bool],
) -> list[Tensor]:
    with arguments.without_autocast(input):
        head = ChunkedLinear(input, weight, bias, LossProgram(program, operands, roles, width))
        return _as_results(head.gradients(grad, tuple(needs))[1], (input, weight, bias))


@_losses_operator.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    *loss_program, early = rest
    losses = input.new_empty(input.shape[:1], dtype=LossProgram(*loss_program).loss_dtype)
    return [losses, *_fake_gradients((input, weight, bias), early)]


@_gradients_operator.register_fake
def _(grad: Tensor, *rest: Any) -> list[Tensor]:
    return _fake_gradients(rest[:3], rest[-1])


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    *tensors, program, operands, roles, width, early = inputs
    ctx.loss_program, ctx.early = LossProgram(program, (), roles, width), list(early)
    ctx.needs = [x is not None and x.requires_grad for x in tensors]
    ctx.operands = len(operands)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*(output[1:] if ctx.early == ctx.needs else (*tensors, *operands)))


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("torchops: a compiled or exported linear loss has no second derivative")
    saved, grad = ctx.saved_tensors, grads[0]
    if ctx.early == ctx.needs:
        factor = grad[:1].sum()  # There may be no token.
        computed = [_scale_gradient(x, factor, x.dtype) for x in saved]
    else:
        loss_program = ctx.loss_program._replace(operands=saved[3:])
        computed = _gradients_operator(grad, *saved[:3], *loss_program, ctx.needs)
    tensor_grads = [computed.pop(0) if need else None for need in ctx.needs]
    return *tensor_grads, None, [None] * ctx.operands, None, None, None


_losses_operator.register_autograd(_backward, setup_context=_save)
