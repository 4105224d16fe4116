"""Traces a loss function on placeholder logits, eagerly or under torch.compile, and runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops import _torch
from torchops._codegen import service
from torchops._extension import native
from torchops._interop import split_axes
from torchops._loss import autograd
from torchops._loss.loss_program import LOGITS, PER_TOKEN, SHARED, LossProgram
from torchops._program.parser import parse
from torchops._trace import tracing


class LossCall(NamedTuple):
    """The operands of one loss. `logits`, a placeholder, and `per_token` are arguments of `fn`."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    logits: Tensor
    per_token: list[Tensor]
    find_kept: Callable[[], Tensor | None] | None
    is_summed: bool


def token_losses(fn: Callable[..., Any], args: tuple[Any, ...], call: LossCall) -> Tensor:
    args = (call.logits, *args)
    if is_dynamo_compiling():
        from torchops._interop import dynamo

        losses: Tensor = dynamo.traced(_compiled, fn, args, {}, tuple(call))
        return losses.flatten()
    try:
        trace, inputs = tracing.find(fn, args, {})
    except ValueError as error:
        error.add_note(
            "The logits of linear_loss exist only inside fn. Write what it does to them with "
            "log_softmax, logsumexp, gather, max and the other operations that transform takes."
        )
        raise
    return _run(trace, inputs, args, call)[0]


def _compiled(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """Returns the function that runs the loss, given the graph that Dynamo made of `fn`."""
    from torchops._interop import dynamo

    def run(*operands: Any) -> tuple[Tensor]:
        trace, call = dynamo.record_graph(graph, operands)
        losses, keeps_dim = _run(
            trace, tracing.inputs_of(trace, operands), operands, LossCall(*call)
        )
        return (losses.unsqueeze(-1) if keeps_dim else losses,)

    return run


def _run(
    trace: tracing.Trace, inputs: Sequence[Any], operands: Sequence[Any], call: LossCall
) -> tuple[Tensor, bool]:
    """Runs a traced loss. Returns the losses, and whether `fn` keeps their last dimension of 1."""
    origins = [operands[index] if index < len(operands) else None for index in trace.origins]
    roles = [
        LOGITS if x is call.logits else PER_TOKEN if any(x is y for y in call.per_token) else SHARED
        for x in origins
    ]
    tensors = [arguments.as_tensor(x) for x in inputs]
    is_differentiable = _check(trace, tensors, roles, call.logits)
    others = [x.detach() if x.requires_grad else x for x in tensors]
    del others[roles.index(LOGITS)]
    loss_program = LossProgram(trace.program, others, roles, call.logits.shape[1])
    with torch.set_grad_enabled(torch.is_grad_enabled() and is_differentiable):
        losses = autograd.token_losses(*call[:3], loss_program, call.find_kept, call.is_summed)
    return losses, loss_program.rank == 2


def _check(trace: tracing.Trace, inputs: list[Tensor], roles: list[int], logits: Tensor) -> bool:
    """Refuses a loss that chunking would change. Returns whether the logits get a gradient."""
    signature, read = service.signature(trace.program), _inputs_read(trace.program)
    if trace.returns_tuple or roles.count(LOGITS) != 1:
        raise _refusal("must return one tensor")
    if _torch.has_own_dispatch(logits):
        shape = tuple(torch.ops.torchops.transform.default(inputs, trace.program)[0].shape)
    else:
        shape = tuple(native.layout_sizes(inputs, trace.program)[signature.results[0].layout])
    if shape[:1] != logits.shape[:1] or shape[1:] not in ((), (1,)):
        raise _refusal(f"must give one value for each of {logits.shape[0]} rows, got shape {shape}")
    given, (result,) = split_axes.labels(trace.program, [x.shape for x in inputs])
    tokens = {given[k][0] for k, role in enumerate(roles) if role != SHARED and k in read}
    if logits.shape[0] != 1 and (tokens - {result[0]} or result[0] is None):
        raise _refusal(
            "combines the values of different tokens, or uses one for each token as a row; to "
            "apply it to the logits, write arg.unsqueeze(-1)"
        )
    reached = signature.results[0].gradient_reaches
    if torch.is_grad_enabled():
        if any(inputs[index].requires_grad for index in reached if roles[index] != LOGITS):
            raise ValueError(
                "torchops.linear_loss: only input, linear_weight and linear_bias get gradients, "
                "but fn reads another tensor that requires grad; pass its detach()"
            )
        if roles.index(LOGITS) in signature.refused_gradients:
            raise _refusal("quantises the logits, which has no derivative; detach them there")
    return roles.index(LOGITS) in reached


@functools.lru_cache(maxsize=64)
def _inputs_read(text: str) -> frozenset[int]:
    program = parse(text)
    return frozenset(program.needed([program.outputs[0].node])) & set(range(len(program.inputs)))


def _refusal(problem: str) -> ValueError:
    return ValueError(f"torchops.linear_loss: fn {problem}")
