"""quantize and dequantize. As the casts do, each tries the extension's fast path first."""

from __future__ import annotations

import functools
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._ops import given_scales, quantized_fields
from torchops._ops.casts import Rounding
from torchops._program import kernel_names, quantisation, schemes
from torchops._program.formats import FORMATS
from torchops._program.schemes import TENSOR
from torchops._quantized import Block, Quantized
from torchops._trace import purity, tracer_mode

ScaleLayout = Literal["rows", "columns", "swizzled"]

_DEFAULT_BLOCKS = {
    name: format.block or format.default_block or "row" for name, format in FORMATS.items()
}

purity.pure(Quantized)


@purity.pure
def quantize(
    x: Tensor,
    format: str,
    *,
    block: Block = None,
    scale: float | Tensor | None = None,
    scale_rounding: Literal["up", "floor", "even", "dtype"] | None = None,
    tensor_scale: float | Tensor | None = None,
    scale_layout: ScaleLayout = "rows",
    rounding: Rounding = "nearest",
    seed: int | Tensor | None = None,
) -> Quantized:
    """Finds a scale for each block of `x` and quantises it, with the same bits on every device.

    Args:
        format: "fp8", "fp8_e5m2", "int8" or "int4", with float32 scales; "uint8" or "uint4", with
            zero points too; "mxfp8" or "mxfp4", with powers of two for blocks of 32; or "nvfp4",
            with float8 scales for blocks of 16.
        block: for float32 scales: "row", "tensor", a length along the row, or (rows, columns),
            where -1 is the whole dimension. The default is 128 for 4 bits, and "row" for 8.
        scale: for the first four: a static scale, or one for each block, in place of computed
            ones. Elements that are too large for it saturate.
        scale_rounding: "up" rounds scales to powers of two that never clip, and is the default of
            the MX formats, which also take OCP's "floor"; "mxfp4" takes "even" too. "dtype" rounds
            them to the dtype of `x`, as checkpoints store them, and is the default of "int4".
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
    spans_rows = sizes is not None and quantized_fields.spans_rows(format, sizes)
    if scale is None and is_seeded and not (spans_rows or is_dynamo_compiling()):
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
        if scale is not None:
            scale = quantized_fields.tensor_scale("quantize", "scale", scale)
            shape = scale.shape if isinstance(scale, Tensor) else ()
            if sizes is None and scale_layout == "rows" and all(size == 1 for size in shape):
                block, sizes = "tensor", TENSOR
        sizes = quantized_fields.default_block(format) if sizes is None else sizes
        if scale is not None:
            results = _general_path().encode(x, scale, format, sizes, **keywords)
        elif spans_rows:
            results = _general_path().encode_across_rows(x, format, sizes, **keywords)
        else:
            results = quantized_fields.call("quantize", [x, format], {"block": sizes, **keywords})
    block = _DEFAULT_BLOCKS[format] if block is None else block
    third = results[2] if len(results) > 2 else None
    if FORMATS[format].has_zero_point:
        return Quantized(results[0], results[1], format, block, None, scale_layout, third)
    return Quantized(results[0], results[1], format, block, third, scale_layout)


@purity.pure
def dequantize(
    q: Quantized, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None
) -> Tensor:
    """Returns ``q.data * q.scale``, computed in float32 and rounded once to `dtype`.

    A zero point is subtracted first. Finite values saturate. `q` may hold raw bytes, and scales in
    other libraries' shapes, where those are unambiguous.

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
                is_affine = q.zero_point is not None
                result: Tensor = (
                    _affine(q, dtype, sizes) if is_affine else native.dequantize(*native_args)
                )
                if result is not NotImplemented:
                    return result
            elif q.zero_point is None and native.dequantize_out(*native_args, out) is None:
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


def _affine(q: Quantized, dtype: torch.dtype, block: tuple[int, ...] | None) -> Any:
    """The fast path of a record with zero points, for which the operator has no argument."""
    parts: Any = (q.data, q.scale, q.zero_point)
    is_plain = all(isinstance(x, Tensor) and not x.requires_grad for x in parts)
    if not (is_plain and q.tensor_scale is None and type(q.format) is type(q.scale_layout) is str):
        return NotImplemented
    if not (type(dtype) is torch.dtype and q.data.dim() == q.scale.dim() == parts[2].dim() > 0):
        return NotImplemented
    text = _affine_program(dtype, q.format, block, q.scale_layout, *(x.dtype for x in parts))
    results = native.transform(parts, text)
    return results if results is NotImplemented else results[0]


@functools.lru_cache(maxsize=256)
def _affine_program(dtype: torch.dtype, format: str, block: Any, layout: str, *stored: Any) -> str:
    scheme = schemes.for_dequantize(dtype, format, block, False, layout, *stored)
    text = quantisation.decoding(scheme, dtype, stored).text()
    return kernel_names.register(text, f"dequantize {format}")


def decode(
    q: quantized_fields.QuantizedFields, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """The general path of `dequantize`."""
    if not tracer_mode.current_unless_compiling() and quantized_fields.needs_no_rearranging(q):
        return quantized_fields.decode(q, dtype, out)
    return _general_path().decode(dtype, out, *q)  # type: ignore[no-any-return]


def _general_path() -> Any:
    if is_dynamo_compiling():
        from torchops._ops import in_graph

        return in_graph
    return given_scales
