"""The torch functions that are written in terms of others, and run under the tracer as fn does.

Each has torch's parameters. torch's own decomposition serves where it reads no strides or values,
and where the result's dtype is its only rounding.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from torchops import _torch
from torchops._trace import names, proxy_number, slicing, views

_REDUCTIONS = ("none", "mean", "sum")
# GroupNorm finds a channel's variance in one pass, about the mean of its first 1/32. That pivot is
# within sqrt(32) standard deviations of the true mean, so little is lost to cancellation.
_SAMPLE_DIVISOR = 32


def keep(x: Tensor) -> Tensor:
    """Has a small value computed once, and saved for the backward (_program/nodes.py)."""
    return handle_torch_function(keep, (x,), x)  # type: ignore[no-any-return]


def stored_like(y: Tensor, x: Tensor) -> Tensor:
    """Gives `y` the dtype of `x`, without rounding it yet, and the order of its dimensions."""
    return handle_torch_function(stored_like, (y, x), y, x)  # type: ignore[no-any-return]


def _require(holds: Any, name: str, problem: str) -> None:
    if not holds:
        raise names.invalid(name, problem)


def _transpose(input: Tensor, dim0: Any, dim1: Any) -> Tensor:
    order = list(range(max(input.dim(), 1)))
    _require(all(-len(order) <= d < len(order) for d in (dim0, dim1)), "transpose", "no such dim")
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return input.permute(order[: input.dim()])


def _t(input: Tensor) -> Tensor:
    _require(input.dim() <= 2, "t", "it takes at most two dimensions")
    return input.transpose(0, -1)


def _require_divisible(name: str, x: Tensor, dim: int, parts: Any) -> None:
    if not (-x.dim() <= dim < x.dim() and parts > 0 and x.shape[dim] % parts == 0):
        raise names.invalid(name, f"dimension {dim} of {tuple(x.shape)} must divide by {parts}")


def _flatten(input: Tensor, start_dim: Any = 0, end_dim: Any = -1) -> Tensor:
    shape, dims = tuple(input.shape), range(max(input.dim(), 1))
    first, last = dims[start_dim], dims[end_dim]
    _require(first <= last, "flatten", "start_dim cannot come after end_dim")
    merged = functools.reduce(lambda a, b: a * b, shape[first : last + 1] or (1,))
    return input.reshape([*shape[:first], merged, *shape[last + 1 :]])


def _unflatten(input: Tensor, dim: Any, sizes: Sequence[Any]) -> Tensor:
    shape, dim = tuple(input.shape), range(input.dim())[dim]
    # A size of -1 must follow from this dimension alone, as the others may be 0.
    others = math.prod(size for size in sizes if not views.is_wildcard(size))
    sizes = [shape[dim] // others if views.is_wildcard(size) else size for size in sizes]
    return input.reshape([*shape[:dim], *sizes, *shape[dim + 1 :]])


def _select(input: Tensor, dim: Any, index: Any) -> Tensor:
    return input[(*[slice(None)] * range(input.dim())[dim], index)]


def _unbind(input: Tensor, dim: Any = 0) -> tuple[Tensor, ...]:
    return tuple(input.select(dim, at) for at in range(slicing.part_count(input.shape[dim])))


def _glu(input: Tensor, dim: Any = -1) -> Tensor:
    _require_divisible("glu", input, dim, 2)
    value, gate = input.unflatten(dim, (2, -1)).unbind(range(input.dim())[dim])
    return value * gate.sigmoid()  # type: ignore[no-any-return]


def _pixel_shuffle(input: Tensor, upscale_factor: Any) -> Tensor:
    _require_divisible("pixel_shuffle", input, -3, upscale_factor * abs(upscale_factor))
    x = input.unflatten(-3, (-1, upscale_factor, upscale_factor)).movedim((-4, -3), (-3, -1))
    return stored_like(x.flatten(-2).flatten(-3, -2), input)


def _pixel_unshuffle(input: Tensor, downscale_factor: Any) -> Tensor:
    for dim in (-2, -1):
        _require_divisible("pixel_unshuffle", input, dim, downscale_factor)
    x = input.unflatten(-1, (-1, downscale_factor)).unflatten(-3, (-1, downscale_factor))
    return stored_like(x.movedim((-3, -1), (-4, -3)).flatten(-5, -3), input)


def _channel_shuffle(input: Tensor, groups: Any) -> Tensor:
    _require_divisible("channel_shuffle", input, 1, groups)
    return stored_like(input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2), input)


def _cat_shuffle(tensors: Sequence[Tensor], chunks: Any = None) -> list[Tensor]:
    joined = torch.stack(list(tensors), 2).flatten(1, 2)
    parts = joined.unflatten(1, (chunks, -1)).unbind(1) if chunks else [joined]
    return [stored_like(x, tensors[0].to(x.dtype)) for x in parts]


def _group_norm(
    input: Tensor, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *_: Any
) -> Tensor:
    """Finds each channel's moments, which any memory format gives in one pass, and merges them."""
    _require_divisible("group_norm", input, 1, num_groups)
    _require(input.is_floating_point(), "group_norm", "it takes floats")
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    x = x if x.dim() > 2 else x.unsqueeze(-1)
    pixels, count = tuple(range(2, x.dim())), math.prod(x.shape[3:], start=x.shape[2])
    sample = x[:, :, : (x.shape[2] + (_SAMPLE_DIVISOR - 1)) // _SAMPLE_DIVISOR]
    # The pivot is kept in the input's dtype, since every later kernel loads it.
    pivot = keep(sample.detach().mean(pixels, keepdim=True).to(input.dtype)).to(x.dtype)
    centred = x - pivot
    shift = keep(centred.sum(pixels, keepdim=True)) / count
    squares = keep((centred * centred).sum(pixels, keepdim=True)) / count

    def of_groups(y: Tensor) -> Tensor:
        grouped = y.unflatten(1, (num_groups, -1))
        return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)  # type: ignore[no-any-return]

    offset = pivot - of_groups(pivot + shift)
    variance = of_groups((squares - shift * shift).clamp_min(0) + (offset + shift) ** 2)
    scale, channels = (variance + eps).rsqrt(), [x.shape[1], *[1] * len(pixels)]
    scale = scale if weight is None else scale * weight.reshape(channels)
    intercept = offset * scale + (0 if bias is None else bias.reshape(channels))
    y = centred * keep(scale) + keep(intercept)
    return stored_like(y if input.dim() > 2 else y[..., 0], input)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: Any = 1, eps: Any = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / (norm + (norm.clamp_min(eps) - norm).detach())  # type: ignore[no-any-return]

    first, second = torch.broadcast_tensors(x1, x2)
    return (unit(first) * unit(second)).sum(dim)


def _broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = functools.reduce(torch.logical_or, map(torch.zeros_like, tensors)).shape
    return tuple(x.expand(shape) for x in tensors)


def _loss(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Has torch check a loss's dtypes, ranks and options, and gives it `reduction` by name."""

    def loss(*args: Any, reduction: Any = "mean", **named: Any) -> Tensor:
        size_average, reduce = named.pop("size_average", None), named.pop("reduce", None)
        if size_average is not None or reduce is not None:
            reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        given, options = _torch.tree_map(_example, (args, named))
        with _torch.DisableTorchFunction(), warnings.catch_warnings(action="ignore"):
            getattr(torch.nn.functional, function.__name__[1:])(
                *given, **options, reduction=reduction
            )
        return function(*args, reduction=reduction, **named)

    return loss


def _example(x: Any) -> Any:
    """Returns a real number, or a real tensor of one element with the same dtype and rank."""
    if not isinstance(x, Tensor):
        return proxy_number.current(x)
    shape, dtype = [1] * x.dim(), x.dtype
    with _torch.DisableTorchFunction():
        return torch.zeros(shape, dtype=dtype)


def _reduced(loss: Tensor, reduction: str) -> Tensor:
    return loss if reduction == "none" else loss.mean() if reduction == "mean" else loss.sum()


def _mse_loss(input: Tensor, target: Tensor, *, reduction: str, weight: Any = None) -> Tensor:
    if weight is None:
        return _torch.decomposition("mse_loss")(input, target, _REDUCTIONS.index(reduction))
    loss = _reduced((input - target).square() * weight, reduction.replace("mean", "sum"))
    return loss / weight.sum() if reduction == "mean" else loss


def _binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Any = None, *, reduction: str, pos_weight: Any = None
) -> Tensor:
    decomposed = _torch.decomposition("binary_cross_entropy_with_logits")
    wide = target.to(torch.promote_types(target.dtype, torch.float32)).expand_as(input)
    loss = decomposed(
        input.expand_as(target), wide, weight, pos_weight, _REDUCTIONS.index(reduction)
    )
    return stored_like(loss, loss.to(target.dtype))


def _kl_div(input: Tensor, target: Tensor, *, reduction: str, log_target: Any = False) -> Tensor:
    loss = target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    total = _reduced(loss, reduction)
    return total / input.shape[0] if reduction == "batchmean" and input.dim() else total


def _nll_loss(
    input: Tensor, target: Tensor, weight: Any, reduction: str, ignore_index: Any, smooth: Any = 0
) -> Tensor:
    x, is_kept = input.movedim(min(1, input.dim() - 1), -1), target != ignore_index
    label, factor = target.long().where(is_kept, 0).unsqueeze(-1), is_kept
    if weight is not None:
        weight = weight.view(x.shape[-1])
        factor = weight.expand_as(x).gather(-1, label).squeeze(-1) * is_kept
    loss = -x.gather(-1, label).squeeze(-1) * factor
    if smooth:
        uniform = -(x if weight is None else x * weight).sum(-1) / x.shape[-1]
        loss = loss * (1 - smooth) + uniform * smooth
    total = _reduced(loss.where(is_kept, 0), reduction.replace("mean", "sum"))
    return total / factor.sum() if reduction == "mean" else total


def _cross_entropy(
    input: Tensor, target: Tensor, weight: Any, reduction: str, label_smoothing: Any, **named: Any
) -> Tensor:
    _require(0 <= label_smoothing <= 1, "cross_entropy", "label_smoothing must be from 0 to 1")
    x = input.log_softmax(classes := min(1, input.dim() - 1))
    if not target.is_floating_point():
        return _nll_loss(x, target, weight, reduction, smooth=label_smoothing, **named)
    shares = target.view_as(x) * (1 - label_smoothing) + label_smoothing / x.shape[classes]
    terms = (x * shares).movedim(classes, -1)
    terms = terms if weight is None else terms * weight.view(terms.shape[-1])
    return _reduced(-terms.sum(-1), reduction)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), _transpose),
    **dict.fromkeys(("movedim", "moveaxis"), _torch.decomposition("movedim")),
    "T": lambda input: input.permute(list(reversed(range(input.dim())))),
    "mT": lambda input: input.transpose(-2, -1),
    "reshape_as": lambda input, other: input.reshape(other.shape),
    "expand_as": lambda input, other: input.expand(other.shape),
    "broadcast_to": lambda input, size: input.expand(size),
    "stack": lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    "numel": lambda input: math.prod(input.shape),
    "torchops::shuffle_channel": _channel_shuffle,
    "torchops::cat_shuffle": _cat_shuffle,
    **{
        f.__name__[1:]: f
        for f in (_t, _flatten, _unflatten, _select, _unbind, _glu, _broadcast_tensors, _group_norm)
        + (_pixel_shuffle, _pixel_unshuffle, _channel_shuffle, _cosine_similarity)
    },
    **{
        f.__name__[1:]: _loss(f)
        for f in (_mse_loss, _binary_cross_entropy_with_logits, _kl_div, _nll_loss, _cross_entropy)
    },
}
