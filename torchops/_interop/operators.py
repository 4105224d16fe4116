"""Defines operators in Python, and calls torch.ops.torchops with numbers converted to tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops import _torch

_library = torch.library.Library("torchops", "FRAGMENT")


def define(
    name: str, schema: str, kernel: Any, fake: Any, derivative: tuple[Any, Any] | None = None
) -> Any:
    """Defines an operator in Python, and returns it. `derivative` is (setup_context, backward)."""

    def checked(*args: Any) -> Any:
        arguments.refuse_forward_mode(name)
        return kernel(*args)

    _library.define(f"{name}{schema}", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, checked, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchops::{name}", fake, lib=_library)
    if derivative:
        setup, backward = derivative
        torch.library.register_autograd(
            f"torchops::{name}", backward, setup_context=setup, lib=_library
        )
    return getattr(torch.ops.torchops, name).default


def call(name: str, out: Any, *args: Any, **options: Any) -> Any:
    """Calls an operator, and returns its results, which are `out` if that is given."""
    if out is None:
        return getattr(torch.ops.torchops, name).default(*args, **options)
    outs = [out] if isinstance(out, Tensor) else out
    if is_dynamo_compiling() and not all(each.is_contiguous() for each in outs):
        from torchops._interop import out_call

        out_call.write(name, out, args, options)
    else:
        getattr(torch.ops.torchops, name).out(*args, **options, out=out)
    return out


def cast(
    x: Tensor,
    dtype: torch.dtype,
    scale: Any,
    seed: Any,
    out: Tensor | None,
    options: dict[str, Any],
) -> Any:
    scale = None if scale is None else arguments.scale_tensor("cast", "scale", scale)
    seed = arguments.seed_for("cast", seed, options.get("rounding"), x.device)
    return call("cast", out, x, dtype, scale=scale, seed=seed, **options)


def quantize(x: Tensor, format: str, *, tensor_scale: Any, seed: Any, **options: Any) -> Any:
    seed = arguments.seed_for("quantize", seed, options["rounding"], x.device)
    factor = _tensor_scale("quantize", tensor_scale)
    return call("quantize", None, x, format, tensor_scale=factor, seed=seed, **options)


def dequantize(*args: Any, tensor_scale: Any, out: Tensor | None, **options: Any) -> Any:
    return call(
        "dequantize", out, *args, tensor_scale=_tensor_scale("dequantize", tensor_scale), **options
    )


def _tensor_scale(op: str, given: Any) -> Tensor | None:
    return None if given is None else arguments.scale_tensor(op, "tensor_scale", given)


def cast_many(
    tensors: list[Tensor],
    dtype: torch.dtype,
    scales: list[Any],
    seed: Tensor | None,
    outs: list[Tensor] | None,
    options: dict[str, Any],
) -> list[Tensor]:
    scales, count = [arguments.scale_tensor("cast_many", "scale", x) for x in scales], len(tensors)
    if outs is None and scales and count and _torch.are_transforms_active():
        # The dispatcher does not look into an optional list, so vmap would miss a batched scale. An
        # empty tensor made from a scale is batched if the scale is, so one of each is added to
        # `tensors`.
        extras = [scale.new_empty(0, device=tensors[0].device) for scale in scales]
        tensors, scales = tensors + extras, arguments.broadcast_scales(scales, count) + extras
    return list(call("cast_many", outs, tensors, dtype, scale=scales, seed=seed, **options))[:count]
