"""linear_cross_entropy: cross-entropy written as a row function for the chunked loss."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._loss import chunks
from torchops._loss.linear import LinearOperands, Reduction

_OP = "linear_cross_entropy"
_LOG2_E = math.log2(math.e)

# A prologue is a sequence of increasing functions that are applied to the logits before the loss,
# such as a soft cap. Each comes with its further arguments.
Prologue = tuple[tuple[Callable[..., Tensor], tuple[Any, ...]], ...]


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Computes the cross-entropy of a linear layer's logits, holding only a chunk at a time.

    It is ``F.cross_entropy(F.linear(input, linear_weight, linear_bias).float(), target, ...)``,
    except that float64 stays float64.

    `input` may have any leading shape. `target` holds integer labels in that shape, or a row of
    probabilities for each token.

    Args:
        softcap: replaces each logit z by ``softcap * tanh(z / softcap)``.
    """
    prologue: Prologue = ()
    if softcap is not None:
        softcap = _number("softcap", softcap)
        if not 0 < softcap < math.inf:
            raise ValueError(f"torchops.{_OP}: softcap must be positive and finite, got {softcap}")
        prologue = ((torch.mul, (1 / softcap,)), (torch.tanh, ()), (torch.mul, (softcap,)))
    layer = LinearOperands(_OP, input, linear_weight, linear_bias, reduction)
    return cross_entropy(layer, prologue, target, weight, ignore_index, label_smoothing)


def cross_entropy(
    layer: LinearOperands,
    prologue: Prologue,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Computes the reduced cross-entropy of the layer's logits after `prologue`."""
    smoothing = _number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"torchops.{_OP}: label_smoothing must lie from 0 to 1, got {smoothing}")
    ignore_index = -100 if ignore_index is None else arguments.plain_number(ignore_index)
    arguments.check(_OP, "ignore_index", ignore_index, arguments.INTEGERS, "an int")
    _check(layer, target, weight)
    if target.is_floating_point():
        rows = target.reshape(layer.tokens, layer.classes)
        losses = layer.token_losses(
            _cross_entropy_of_probabilities,
            (prologue, rows, weight, smoothing),
            [rows],
            layer.classes,
        )
        return layer.reduced(losses)

    labels = target.reshape(layer.tokens, 1).long()
    counts = labels != ignore_index
    per_token, label_weights, is_class = [labels], None, None
    if weight is not None:
        # An index out of range would be a device-side assert. Its token gets a NaN loss anyway.
        label_weights = weight[labels.clamp(0, layer.classes - 1)].where(counts, 0)
        per_token.append(label_weights)
        weight = torch.nn.functional.pad(weight, (0, layer.width - layer.classes))
    if layer.width != layer.classes:
        is_class = torch.arange(layer.width, device=labels.device) < layer.classes
    tensors = (labels, label_weights, weight, is_class)
    args = (prologue, *tensors, ignore_index, layer.classes, smoothing)
    find_kept = functools.partial(_kept, layer, labels, counts)
    losses = layer.token_losses(_cross_entropy_of_labels, args, per_token, layer.width, find_kept)
    return layer.reduced(losses, counts if label_weights is None else label_weights)


def _number(name: str, value: Any) -> float:
    value = arguments.plain_number(value)
    arguments.check(_OP, name, value, arguments.NUMBERS, "a number")
    return value * 1.0  # type: ignore[no-any-return]


def _check(layer: LinearOperands, target: Tensor, weight: Tensor | None) -> None:
    layer.check_operand("target", target)
    if target.dtype == torch.bool or target.is_complex():
        raise TypeError(f"torchops.{_OP}: target must be integers or floats, got {target.dtype}")
    shape = (*layer.leading, layer.classes) if target.is_floating_point() else tuple(layer.leading)
    if target.shape != shape:
        kind = "probabilities" if target.is_floating_point() else "labels"
        raise ValueError(
            f"torchops.{_OP}: target must have shape {shape} for {kind}, got {tuple(target.shape)}"
        )
    if weight is not None:
        layer.check_operand("weight", weight)
        if not weight.is_floating_point():
            raise TypeError(f"torchops.{_OP}: weight must be a float tensor, got {weight.dtype}")
        if weight.shape != (layer.classes,):
            raise ValueError(
                f"torchops.{_OP}: weight must have shape ({layer.classes},), got "
                f"{tuple(weight.shape)}"
            )
    for name, x in (("target", target), ("weight", weight)):
        if x is not None and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"torchops.{_OP}: {name} gets no gradient; pass {name}.detach()")


def _kept(layer: LinearOperands, labels: Tensor, counts: Tensor) -> Tensor | None:
    """Returns the indices of the tokens that are not ignored, or None to compute all tokens."""
    if not _torch.has_readable_data(labels):
        return None
    is_few = layer.tokens <= chunks.FEW_TOKENS
    if labels.is_cuda and (is_few or torch.cuda.is_current_stream_capturing()):
        return None
    if labels.is_cpu and (wrong := counts & ((labels < 0) | (labels >= layer.classes))).any():
        raise IndexError(
            f"torchops.{_OP}: target must lie from 0 to {layer.classes - 1} or be ignore_index, "
            f"got {int(labels[wrong][0])}"
        )
    kept = counts.view(-1).nonzero().view(-1)
    return None if len(kept) == layer.tokens else kept


def _shifted(logits: Tensor, prologue: Prologue, is_class: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the logits minus their row's maximum, and the logsumexp of those differences."""
    # The prologue keeps the logits' order, so it can be applied after the maximum is found.
    largest = _masked(logits.detach(), is_class).amax(-1, keepdim=True)
    shifted = _masked(_apply_prologue(prologue, logits), is_class) - _apply_prologue(
        prologue, largest
    )
    # With exp, the pass over the logits is bound by its instructions; exp2 takes half as many.
    return shifted, (shifted * _LOG2_E).exp2().sum(-1, True).log()


def _apply_prologue(prologue: Prologue, logits: Tensor) -> Tensor:
    """Applies the prologue, and widens the result to at least float32."""
    for function, operands in prologue:
        logits = function(logits, *operands)
    return logits if logits.dtype == torch.float64 else logits.float()


def _masked(logits: Tensor, is_class: Tensor | None) -> Tensor:
    """Sets the logits of the padding columns to -inf."""
    return logits if is_class is None else logits.where(is_class, -math.inf)


def _cross_entropy_of_labels(
    logits: Tensor,
    prologue: Prologue,
    labels: Tensor,
    label_weights: Tensor | None,
    weight: Tensor | None,
    is_class: Tensor | None,
    ignore_index: int,
    classes: int,
    smoothing: float,
) -> Tensor:
    shifted, log_total = _shifted(logits, prologue, is_class)
    # gather gives NaN for a label out of range, and must do so for one in the padding too.
    label_logit = shifted.gather(-1, labels.where(labels < classes, -1))
    loss = log_total - label_logit
    loss = loss if label_weights is None else loss * label_weights.to(loss.dtype)
    if smoothing:
        terms = shifted if is_class is None else shifted.where(is_class, 0)
        if weight is None:
            uniform = log_total - terms.sum(-1, True) / classes
        else:
            weight = weight.to(loss.dtype)
            uniform = (log_total * weight.sum(-1, True) - (terms * weight).sum(-1, True)) / classes
        loss = loss * (1 - smoothing) + uniform * smoothing
    return loss.where(labels != ignore_index, 0)


def _cross_entropy_of_probabilities(
    logits: Tensor, prologue: Prologue, target: Tensor, weight: Tensor | None, smoothing: float
) -> Tensor:
    shifted, log_total = _shifted(logits, prologue, None)
    shares = target.to(shifted.dtype) * (1 - smoothing) + smoothing / logits.shape[-1]
    shares = shares if weight is None else shares * weight.to(shares.dtype)
    return log_total * shares.sum(-1, True) - (shares * shifted).sum(-1, True)
