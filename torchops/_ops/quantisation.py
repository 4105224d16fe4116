"""quantize and dequantize. As the casts do, each tries the extension's fast path first."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._ops import given_scales, quantized_fields
from torchops._ops.casts import Rounding
from torchops._program.formats import FORMATS
from torchops._program.schemes import TENSOR
from torchops._quantized import Block, Quantized
from torchops._trace import purity, tracer_mode

ScaleLayout = Literal["rows", "columns", "swizzled"]

_DEFAULT_BLOCKS = {name: format.block or "row" for name, format in FORMATS.items()}

purity.pure(Quantized)


@purity.pure
def quantize(
    x: Tensor,
    format: str,
    *,
    block: Block = None,
    scale: float | Tensor | None = None,
    scale_rounding: Literal["up", "floor"] | None = None,
    tensor_scale: float | Tensor | None = None,
    scale_layout: ScaleLayout = "rows",
    rounding: Rounding = "nearest",
    seed: int | Tensor | None = None,
) -> Quantized:
    """Finds a scale for each block of `x` and quantises it, with the same bits on every device.

    Args:
        format: "fp8", "fp8_e5m2" or "int8", with float32 scales; "mxfp8" or "mxfp4", with powers of
            two for blocks of 32; or "nvfp4", with float8 scales for blocks of 16.
        block: for the first three: "row" (the default), "tensor", a length along the row, or
            (rows, columns), where -1 is the whole dimension.
        scale: for the first three: a static scale, or one for each block, in place of computed
            ones. Elements that are too large for it saturate.
        scale_rounding: rounds scales to powers of two. "up" never clips, and is the default of the
            MX formats, which also take OCP's "floor".
        tensor_scale: for "nvfp4": its second scale. Computing that takes another read of `x`.
        scale_layout: "rows" is row-major; matrix kernels ask for "columns" or "swizzled".
        rounding: "stochastic" picks one of the two neighbouring floats, weighted by distance.
        seed: fixes the random bits of stochastic rounding, as for `cast`.
    """
    sizes = None
    if block is not None:
        block, sizes = quantized_fields.block("quantize", "block", block)
    if tensor_scale is not None:
        tensor_scale = quantized_fields.tensor_scale("quantize", "tensor_scale", tensor_scale)
    if (
        seed is None
        and rounding == "stochastic"
        and type(x) is Tensor
        and not tracer_mode.current_unless_compiling()
    ):
        seed = arguments.draw_seed(x.device)
    results: Any = NotImplemented
    is_seeded = rounding == "nearest" or isinstance(seed, (int, Tensor))
    if scale is None and is_seeded and not is_dynamo_compiling():
        results = native.quantize(
            x, format, sizes, scale_rounding, tensor_scale, scale_layout, rounding, seed
        )
    if results is NotImplemented:
        options = dict(scale_rounding=scale_rounding, scale_layout=scale_layout, rounding=rounding)
        keywords: dict[str, Any] = {"tensor_scale": tensor_scale, "seed": seed, **options}
        if arguments.has_fx_proxy(x, scale, tensor_scale, seed):
            return arguments.as_fx_leaf(quantize, x, format, block=block, scale=scale, **keywords)  # type: ignore[no-any-return]
        arguments.check_tensor("quantize", "x", x)
        for name, option in {"format": format, **options}.items():
            if option is not None or name != "scale_rounding":
                arguments.check("quantize", name, option, str, "a string")
        if scale is None:
            results = quantized_fields.call("quantize", [x, format], {"block": sizes, **keywords})
        else:
            scale = quantized_fields.tensor_scale("quantize", "scale", scale)
            shape = scale.shape if isinstance(scale, Tensor) else ()
            if sizes is None and scale_layout == "rows" and all(size == 1 for size in shape):
                block, sizes = "tensor", TENSOR
            results = _encode(x, scale, format, sizes, **keywords)
    block = _DEFAULT_BLOCKS[format] if block is None else block
    tensor_scale = results[2] if len(results) > 2 else None
    return Quantized(results[0], results[1], format, block, tensor_scale, scale_layout)


@purity.pure
def dequantize(
    q: Quantized, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None
) -> Tensor:
    """Returns ``q.data * q.scale``, computed in float32 and rounded once to `dtype`.

    Finite values saturate. `q` may hold raw bytes, and scales in other libraries' shapes, where
    those are unambiguous.

    Args:
        out: a tensor to write and return, in place of a new one.
    """
    if not isinstance(q, Quantized):
        if arguments.has_fx_proxy(q):
            return arguments.as_fx_leaf(dequantize, q, dtype, out=out)  # type: ignore[no-any-return]
        arguments.check("dequantize", "q", q, Quantized, "a torchops.Quantized")
    sizes = None if q.block is None else quantized_fields.block("dequantize", "q.block", q.block)[1]
    tensor_scale = q.tensor_scale
    if tensor_scale is not None:
        tensor_scale = quantized_fields.tensor_scale("dequantize", "q.tensor_scale", tensor_scale)
    if not is_dynamo_compiling():
        native_args = (q.data, q.scale, q.format, dtype, sizes, tensor_scale, q.scale_layout)
        try:
            if out is None:
                result: Tensor = native.dequantize(*native_args)
                if result is not NotImplemented:
                    return result
            elif native.dequantize_out(*native_args, out) is None:
                return out
        except ValueError:
            pass  # The general path rearranges other libraries' scales, or raises again.

    if arguments.has_fx_proxy(q, out):
        return arguments.as_fx_leaf(dequantize, q, dtype, out=out)  # type: ignore[no-any-return]
    fields = quantized_fields.fields("dequantize", "q", q)
    arguments.check("dequantize", "dtype", dtype, torch.dtype, "a torch.dtype")
    if out is not None:
        arguments.check_tensor("dequantize", "out", out)
    return decode(fields, dtype, out)


def decode(
    q: quantized_fields.QuantizedFields, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """The general path of `dequantize`."""
    if not tracer_mode.current_unless_compiling() and quantized_fields.needs_no_rearranging(q):
        return quantized_fields.decode(q, dtype, out)
    if is_dynamo_compiling():
        from torchops._ops import in_graph

        return in_graph.decode(dtype, out, *q)  # type: ignore[no-any-return]
    return given_scales.decode(dtype, out, *q)


def _encode(*args: Any, **options: Any) -> Any:
    """The path of `quantize` with a given scale."""
    if is_dynamo_compiling():
        from torchops._ops import in_graph

        return in_graph.encode(*args, **options)
    return given_scales.encode(*args, **options)
