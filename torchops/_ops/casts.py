"""The public casts: cast, cast_many and convert_halfs.

Each tries the extension's fast path first. What that declines (tensor subclasses, modes, unusual
or wrong arguments) is checked here and goes through torch.ops, as every compiled call does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops import _torch
from torchops._extension import native
from torchops._interop import operators
from torchops._trace import purity, tracer_mode

Overflow = Literal["default", "saturate", "raise"]
Rounding = Literal["nearest", "stochastic"]
Scale = float | Tensor

# Dynamo guards each step of a dotted name, at every call of the compiled function. These globals
# take one guard each.
_CAST, _DTYPE, _PRESERVE = torch.ops.torchops.cast.default, torch.dtype, torch.preserve_format


@purity.pure
def cast(
    x: Tensor,
    dtype: torch.dtype,
    *,
    overflow: Overflow = "default",
    rounding: Rounding = "nearest",
    scale: Scale | None = None,
    seed: int | Tensor | None = None,
    memory_format: torch.memory_format = torch.preserve_format,
    out: Tensor | None = None,
) -> Tensor:
    """Converts `x` to `dtype` in one pass, rounding once, by the same rule on every device.

    Args:
        overflow: "default" wraps integers, clamps floats to integers, and gives ±inf where the
            format has it. "saturate" clamps everything. "raise" raises ValueError instead.
        rounding: "stochastic" picks one of the two neighbouring floats, weighted by distance.
        scale: multiplies first: a number, or a tensor that broadcasts to `x`. An integer target
            then rounds to nearest instead of truncating.
        seed: fixes the random bits of stochastic rounding. Change it at each step, or leave it out.
        memory_format: the layout of the result.
        out: a tensor to write and return, in place of a new one.
    """
    is_compiled = is_dynamo_compiling()
    if is_compiled and scale is seed is out is None and type(x) is Tensor:
        is_plain = overflow == "default" and rounding == "nearest" and type(dtype) is _DTYPE
        if is_plain and memory_format is _PRESERVE:
            return _CAST(x, dtype)  # type: ignore[no-any-return]
    if (
        seed is None
        and rounding == "stochastic"
        and type(x) is Tensor
        and not tracer_mode.current_unless_compiling()
    ):
        seed = arguments.draw_seed(x.device)
    if not is_compiled and (rounding == "nearest" or isinstance(seed, (int, Tensor))):
        if out is None:
            result: Tensor = native.cast(x, dtype, overflow, rounding, scale, seed, memory_format)
            if result is not NotImplemented:
                return result
        elif native.cast_out(x, dtype, overflow, rounding, scale, seed, memory_format, out) is None:
            return out

    options: dict[str, Any] = {
        "overflow": overflow,
        "rounding": rounding,
        "memory_format": memory_format,
    }
    if arguments.has_fx_proxy(x, scale, seed, out):
        return arguments.as_fx_leaf(cast, x, dtype, scale=scale, seed=seed, out=out, **options)  # type: ignore[no-any-return]
    arguments.check_tensor("cast", "x", x)
    _check_options("cast", dtype, overflow, rounding)
    if memory_format is not None:
        arguments.check(
            "cast", "memory_format", memory_format, torch.memory_format, "a torch.memory_format"
        )
    if out is not None:
        arguments.check_tensor("cast", "out", out)
    if tracer := tracer_mode.current_unless_compiling():
        options |= {"scale": scale, "seed": seed, "out": out}
        return tracer.call(cast, "torchops::cast", [x, dtype], options)  # type: ignore[no-any-return]
    if arguments.has_dtensor(x, scale, out):
        from torchops._interop import dtensor

        return dtensor.cast(x, dtype, scale, seed, out, options)  # type: ignore[no-any-return]
    return operators.cast(x, dtype, scale, seed, out, options)  # type: ignore[no-any-return]


def cast_many(
    tensors: Sequence[Tensor],
    dtype: torch.dtype,
    *,
    overflow: Overflow = "default",
    rounding: Rounding = "nearest",
    scale: Scale | Sequence[Scale] | None = None,
    seed: int | Tensor | None = None,
    out: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """Casts a list of tensors on one device, of any shapes and dtypes, in a few launches.

    `scale` may be a list, with one scale for each tensor. Each tensor draws its own random bits.
    """
    first = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
    if isinstance(first, torch.fx.Proxy):
        keywords = {"overflow": overflow, "rounding": rounding, "scale": scale, "seed": seed}
        return arguments.as_fx_leaf(cast_many, tensors, dtype, out=out, **keywords)  # type: ignore[no-any-return]
    arguments.check("cast_many", "tensors", tensors, (list, tuple), "a list or tuple of tensors")
    _check_options("cast_many", dtype, overflow, rounding)
    scales = _scale_list(scale, len(tensors))
    if not arguments.has_dtensor(first):
        device = first.device if isinstance(first, Tensor) else torch.device("cpu")
        seed = arguments.seed_for("cast_many", seed, rounding, device)
    scales_may_be_batched = len(scales) > 0 and _torch.are_transforms_active()
    if not is_dynamo_compiling() and not scales_may_be_batched:
        if out is None:
            results: list[Tensor] = native.cast_many(
                tensors, dtype, overflow, rounding, scales, seed
            )
            if results is not NotImplemented:
                return results
        elif native.cast_many_out(tensors, dtype, overflow, rounding, scales, seed, out) is None:
            return list(out)

    tensors = arguments.tensor_list("cast_many", "tensors", tensors)
    outs = None if out is None else arguments.tensor_list("cast_many", "out", out)
    options: dict[str, Any] = {"overflow": overflow, "rounding": rounding}
    if arguments.has_dtensor(*tensors, *scales, *(outs or [])):
        from torchops._interop import dtensor

        return dtensor.cast_many(tensors, dtype, scales, seed, outs, options)  # type: ignore[no-any-return]
    return operators.cast_many(tensors, dtype, scales, seed, outs, options)  # type: ignore[arg-type]


@purity.pure
def convert_halfs(
    x: Tensor,
    dtype: torch.dtype = torch.float32,
    *,
    overflow: Overflow = "default",
    out: Tensor | None = None,
) -> Tensor:
    """Applies `cast` to a float16 tensor. Any other input is a TypeError."""
    if not is_dynamo_compiling():
        if out is None:
            result: Tensor = native.convert_halfs(x, dtype, overflow)
            if result is not NotImplemented:
                return result
        elif native.convert_halfs_out(x, dtype, overflow, out) is None:
            return out

    if arguments.has_fx_proxy(x, out):
        return arguments.as_fx_leaf(convert_halfs, x, dtype, overflow=overflow, out=out)  # type: ignore[no-any-return]
    arguments.check_tensor("convert_halfs", "x", x)
    _check_options("convert_halfs", dtype, overflow, "nearest")
    if x.dtype == torch.float16 and arguments.has_dtensor(x, out):
        return cast(x, dtype, overflow=overflow, out=out)
    if out is not None:
        arguments.check_tensor("convert_halfs", "out", out)
    return operators.call("convert_halfs", out, x, dtype, overflow=overflow)  # type: ignore[no-any-return]


def _check_options(op: str, dtype: object, overflow: object, rounding: object) -> None:
    arguments.check(op, "dtype", dtype, torch.dtype, "a torch.dtype")
    arguments.check(op, "overflow", overflow, str, "'default', 'saturate' or 'raise'")
    arguments.check(op, "rounding", rounding, str, "'nearest' or 'stochastic'")


def _scale_list(scale: Any, count: int) -> list[Any]:
    if not isinstance(scale, list | tuple):
        return [] if scale is None else [scale]
    if len(scale) != count:
        raise ValueError(
            f"torchops.cast_many: scale must hold one scale for each of the {count} tensors, "
            f"got {len(scale)}"
        )
    return list(scale)
