"""quantize and dequantize with the scales, zero points and blocks that the operators refuse.

The scales are rearranged first. Where that is not enough, the call becomes a transform.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops import _arguments as arguments
from torchops._ops import quantized_fields
from torchops._ops.quantized_fields import QuantizedFields
from torchops._ops.transform import transform
from torchops._program import scale_shapes, schemes
from torchops._program.formats import FORMATS
from torchops._program.scale_shapes import Sizes
from torchops._program.schemes import ALL, ROW, TENSOR
from torchops._trace import purity, tracer_mode


def decode(dtype: torch.dtype, out: Tensor | None, *fields: Any) -> Tensor:
    """Dequantises the QuantizedFields `fields`, after rearranging their scales."""
    q = QuantizedFields(*fields)
    if not tracer_mode.current_unless_compiling():
        q = quantized_fields.arranged(q)
        if q.zero_point is not None or quantized_fields.spans_rows(q.format, q.block):
            return _transformed(_along_rows(q, dtype), dtype, out)
        if quantized_fields.has_per_matrix_scales(q):
            return _transformed(q, dtype, out)
    return quantized_fields.decode(q, dtype, out)


def _transformed(q: QuantizedFields, dtype: torch.dtype, out: Any) -> Tensor:
    """A DTensor `out` may have any placements, which only an elementwise transform takes."""
    if arguments.has_dtensor(out):
        return transform(torch.clone, transform(_dequantize, dtype, *q), out=out)
    return transform(_dequantize, dtype, *q, out=out)


def _along_rows(q: QuantizedFields, dtype: torch.dtype) -> QuantizedFields:
    """Checks a record that the operator does not take, and gives each row its own scales."""
    shape, block = quantized_fields.decoded_shape(q), ROW if q.block is None else q.block
    parts = {"scale": q.scale} | ({} if q.zero_point is None else {"zero_point": q.zero_point})
    row_block = (1, block[1]) if block else None
    options = (row_block, q.tensor_scale is not None, q.scale_layout, q.data.dtype)
    schemes.for_dequantize(dtype, q.format, *options, *(x.dtype for x in parts.values()))
    wanted = scale_shapes.scale_shape(shape, block) if block else ()
    for name, x in parts.items():
        _check_part("dequantize", f"q.{name}", x, wanted, "q.data", q.data)
    repeated: Any = {name: for_each_row(x, shape, block) for name, x in parts.items()}
    return q._replace(block=row_block or ROW, **repeated)


def for_each_row(x: Tensor, shape: Sequence[int], block: Sizes) -> Tensor:
    """Repeats the entries of blocks for each of their rows, as a program's blocks lie in one."""
    if block[:1] == (1,):
        return x
    x, wrap = quantized_fields.unsharded(x)
    if not block:
        return wrap(x.expand(scale_shapes.scale_shape(shape, ROW)))
    rows = shape[-2]
    repeats = rows if block[0] == ALL else min(block[0], rows)
    return wrap(x.repeat_interleave(repeats, -2).narrow(-2, 0, rows))


@purity.pure
def _dequantize(dtype: torch.dtype, *fields: Any) -> Tensor:
    return quantized_fields.decode(QuantizedFields(*fields), dtype)


def encode(x: Tensor, scale: Any, format: str, block: Sizes | None, **options: Any) -> list[Tensor]:
    """Quantises `x` with a given scale, and returns the data and a float32 copy of the scale.

    `options` are the remaining arguments of the quantize operator.
    """
    if tracer_mode.current_unless_compiling():
        return _quantize(x, scale, format, block, **options)
    if not isinstance(scale, Tensor):
        scale = torch.full((), scale, dtype=torch.float32, device=x.device)
    scale, wrap = quantized_fields.unsharded(scale)
    scale, block, _ = scale_shapes.arranged(scale, x.shape, format, block, "rows")
    if format in FORMATS:
        schemes.check_given_scale(FORMATS[format], options["scale_rounding"], scale.dtype)
    _check_part("quantize", "scale", scale, _scale_shape(x, format, block, options), "x", x)
    layout, options["scale_layout"] = options["scale_layout"], "rows"
    result_scale = wrap(scale.to(torch.float32, copy=True))

    height, length = ROW if block is None else block or scale_shapes.MATRIX
    if scale.dim():
        scale = for_each_row(scale, x.shape, (height, length))
    if FORMATS[format].data.is_floating_point:
        row_block = (1, length) if scale.dim() else TENSOR
        data = transform(_quantize_data, x, wrap(scale), format, row_block, **options)
    else:  # Integers have no NaN, so a block's scale becomes NaN if that of any of its rows does.
        integer_block = (1, length) if scale.dim() else None
        data, row_scales = transform(_quantize, x, wrap(scale), format, integer_block, **options)
        if height != 1:
            options["block"] = (height, 1) if block else TENSOR
            row_scales = quantized_fields.call("quantize", [row_scales, "int8"], options)[1]
        result_scale = torch.where(row_scales.isnan(), math.nan, result_scale)
    return [data, _laid_out(result_scale, layout)]


def encode_across_rows(x: Tensor, format: str, block: Sizes, **options: Any) -> list[Tensor]:
    """Quantises in blocks of several rows, in a format whose kernel takes one row at a time."""
    if tracer_mode.current_unless_compiling():
        return _quantize(x, None, format, block, **options)
    x, wrap = quantized_fields.unsharded(x)
    _scale_shape(x, format, block, options)
    layout, options["scale_layout"] = options["scale_layout"], "rows"
    # A row that holds only a block's extremes gets the block's scale and zero point.
    _, *found = quantized_fields.call(
        "quantize", [_extremes(x, block), format], options | {"block": ROW}
    )
    found = [each.squeeze(-1) for each in found]
    scale, *zero_point = (for_each_row(each, x.shape, block) for each in found)
    options |= {"scale_rounding": None, "zero_point": next(iter(zero_point), None)}
    data = transform(_quantize_data, x, scale, format, (1, block[1]) if block else ROW, **options)
    return [wrap(data), *(wrap(_laid_out(each, layout)) for each in found)]


def _extremes(x: Tensor, block: Sizes) -> Tensor:
    """Returns each block's least and largest element, along a new last dimension."""
    if not x.numel():
        return x.new_zeros(*(scale_shapes.scale_shape(x.shape, block) if block else ()), 2)
    if not block:
        return torch.stack([x.amin(), x.amax()])
    sizes = x.shape[-2:]
    height, length = (
        n if side == ALL else min(side, n) for side, n in zip(block, sizes, strict=True)
    )
    # The range of a block always holds zero, so zeros can fill the short ones.
    padding = (0, -sizes[1] % length, 0, -sizes[0] % height)
    blocks = F.pad(x, padding) if any(padding) else x
    blocks = blocks.unflatten(-1, (-1, length)).unflatten(-3, (-1, height))
    return torch.stack([blocks.amin((-3, -1)), blocks.amax((-3, -1))], -1)


def _laid_out(scale: Tensor, layout: str) -> Tensor:
    return scale.mT.contiguous().mT if layout == "columns" else scale.contiguous()


def _scale_shape(x: Tensor, format: str, block: Sizes | None, options: dict[str, Any]) -> Sizes:
    """Checks the arguments of quantize by meta calls, and returns the shape of the scales."""
    calls = [(format, block)]
    if quantized_fields.spans_rows(format, block):  # int8 has the same rules for such blocks.
        calls = [(format, (1, block[1]) if block else ROW), ("int8", block)]
    for name, sizes in calls:
        keywords = options | {"block": sizes, "seed": 0}
        scale = quantized_fields.call("quantize", [arguments.meta_like(x), name], keywords)[1]
    return tuple(scale.shape)


def _check_part(op: str, name: str, x: Tensor, shape: Sizes, owner: str, data: Tensor) -> None:
    if x.shape != shape:
        raise ValueError(
            f"torchops.{op}: {name} must have shape {shape} for {owner} of shape "
            f"{tuple(data.shape)} with this block, got {tuple(x.shape)}"
        )
    if x.device != data.device and not arguments.is_cpu_scalar(x):
        raise ValueError(f"torchops.{op}: {name} must be on device {data.device}, got {x.device}")


@purity.pure
def _quantize(x: Tensor, scale: Any, format: str, block: Any, **options: Any) -> list[Tensor]:
    return quantized_fields.call(  # type: ignore[no-any-return]
        "quantize", [x, format], {"block": block, "scale": scale, **options}
    )


@purity.pure
def _quantize_data(*args: Any, **options: Any) -> Tensor:
    return _quantize(*args, **options)[0]
