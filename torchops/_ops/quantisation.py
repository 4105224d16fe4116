"""quantize and dequantize. As the casts do, each tries the extension's short cut first."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._interop import operators
from torchops._ops import records
from torchops._ops.casts import Rounding
from torchops._program.schemes import FORMATS
from torchops._quantized import Block, Quantized
from torchops._trace import purity, recorder

ScaleLayout = Literal["rows", "columns", "swizzled"]

_DEFAULT_BLOCKS = {name: format.block or "row" for name, format in FORMATS.items()}

purity.pure(Quantized)


@purity.pure
def quantize(
    x: Tensor,
    format: str,
    *,
    block: Block = None,
    scale_rounding: Literal["up", "floor"] | None = None,
    tensor_scale: float | Tensor | None = None,
    scale_layout: ScaleLayout = "rows",
    rounding: Rounding = "nearest",
    seed: int | Tensor | None = None,
) -> Quantized:
    """Finds a scale for each block of `x` and converts it, with the same bits on every device.

    Args:
        format: "fp8", "fp8_e5m2" or "int8", with float32 scales; "mxfp8" or "mxfp4", with powers of
            two for blocks of 32; or "nvfp4", with float8 scales for blocks of 16.
        block: for the first three: "row" (the default), "tensor", a length along the row, or
            (rows, columns), where -1 is the whole dimension.
        scale_rounding: for the MX formats: "up" (the default) never clips, and "floor" is OCP's.
        tensor_scale: for "nvfp4", in place of the one that is found with another read of `x`.
        scale_layout: "columns" and "swizzled" are what matrix kernels ask for.
        rounding: "stochastic" picks one of the two neighbouring floats, by distance.
        seed: fixes the stochastic noise, as for `cast`.
    """
    sizes = None
    if block is not None:
        block, sizes = records.block("quantize", "block", block)
    if tensor_scale is not None:
        tensor_scale = records.tensor_scale("quantize", "tensor_scale", tensor_scale)
    if seed is None and rounding == "stochastic" and type(x) is Tensor and not recorder.tracing():
        seed = arguments.draw_seed(x.device)
    results: Any = NotImplemented
    if not is_dynamo_compiling() and (rounding == "nearest" or isinstance(seed, (int, Tensor))):
        results = native.quantize(
            x, format, sizes, scale_rounding, tensor_scale, scale_layout, rounding, seed
        )
    if results is NotImplemented:
        options = dict(scale_rounding=scale_rounding, scale_layout=scale_layout, rounding=rounding)
        given: dict[str, Any] = {"tensor_scale": tensor_scale, "seed": seed, **options}
        if arguments.has_proxy(x, tensor_scale, seed):
            return arguments.as_leaf(quantize, x, format, block=block, **given)  # type: ignore[no-any-return]
        arguments.check_tensor("quantize", "x", x)
        for name, option in {"format": format, **options}.items():
            if option is not None or name != "scale_rounding":
                arguments.check("quantize", name, option, str, "a string")
        results = _call("quantize", [x, format], {"block": sizes, **given})
    block = _DEFAULT_BLOCKS[format] if block is None else block
    tensor_scale = results[2] if len(results) > 2 else None
    return Quantized(results[0], results[1], format, block, tensor_scale, scale_layout)


@purity.pure
def dequantize(
    q: Quantized, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None
) -> Tensor:
    """``q.data * q.scale`` in float32, rounded once to `dtype`. It saturates.

    Args:
        out: is written and returned, in place of a new tensor.
    """
    if not isinstance(q, Quantized):
        if arguments.has_proxy(q):
            return arguments.as_leaf(dequantize, q, dtype, out=out)  # type: ignore[no-any-return]
        arguments.check("dequantize", "q", q, Quantized, "a torchops.Quantized")
    sizes = None if q.block is None else records.block("dequantize", "q.block", q.block)[1]
    tensor_scale = q.tensor_scale
    if tensor_scale is not None:
        tensor_scale = records.tensor_scale("dequantize", "q.tensor_scale", tensor_scale)
    if not is_dynamo_compiling():
        given = (q.data, q.scale, q.format, dtype, sizes, tensor_scale, q.scale_layout)
        if out is None:
            result: Tensor = native.dequantize(*given)
            if result is not NotImplemented:
                return result
        elif native.dequantize_out(*given, out) is None:
            return out

    if arguments.has_proxy(q, out):
        return arguments.as_leaf(dequantize, q, dtype, out=out)  # type: ignore[no-any-return]
    stored = records.fields("dequantize", "q", q)
    arguments.check("dequantize", "dtype", dtype, torch.dtype, "a torch.dtype")
    if out is not None:
        arguments.check_tensor("dequantize", "out", out)
    return decode(stored, dtype, out)


def decode(q: records.Fields, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """The general path of `dequantize`."""
    options = {"block": q.block, "tensor_scale": q.tensor_scale, "scale_layout": q.scale_layout}
    return _call("dequantize", [q.data, q.scale, q.format, dtype], options | {"out": out})  # type: ignore[no-any-return]


def _call(name: str, args: list[Any], options: dict[str, Any]) -> Any:
    if tracer := recorder.tracing():
        return tracer.call(getattr(torch.ops.torchops, name), f"torchops::{name}", args, options)
    if arguments.has_sharded(*args, *options.values()):
        from torchops._interop import dtensor_quantisation

        return getattr(dtensor_quantisation, name)(*args, **options)
    return getattr(operators, name)(*args, **options)
