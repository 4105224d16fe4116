"""quantize with a given scale, and dequantize with scales in shapes that the operator refuses.

The scales are rearranged first. Where that is not enough, the call becomes a transform.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._ops import quantized_fields
from torchops._ops.quantized_fields import QuantizedFields
from torchops._ops.transform import transform
from torchops._program import scale_shapes, schemes
from torchops._program.formats import FORMATS
from torchops._program.scale_shapes import Sizes
from torchops._program.schemes import ALL, TENSOR
from torchops._trace import purity, tracer_mode


def decode(dtype: torch.dtype, out: Tensor | None, *fields: Any) -> Tensor:
    """Dequantises the QuantizedFields `fields`, after rearranging their scales."""
    q = QuantizedFields(*fields)
    if not tracer_mode.current_unless_compiling():
        q = quantized_fields.arranged(q)
        if quantized_fields.has_per_matrix_scales(q):
            return transform(_dequantize, dtype, *q, out=out)
    return quantized_fields.decode(q, dtype, out)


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
    _check(x, scale, format, block, options)
    is_by_columns, options["scale_layout"] = options["scale_layout"] == "columns", "rows"
    result_scale = wrap(scale.to(torch.float32, copy=True))

    # A program's blocks lie within one row, so a taller block's scale is repeated for each row.
    height, length = (1, ALL) if block is None else block or scale_shapes.MATRIX
    if height != 1 and scale.dim():
        rows = x.shape[-2]
        scale = scale.repeat_interleave(rows if height == ALL else min(height, rows), -2)
        scale = scale.narrow(-2, 0, rows)
    if FORMATS[format].data.is_floating_point:
        row_block = (1, length) if scale.dim() else TENSOR
        data = transform(_quantize_data, x, wrap(scale), format, row_block, **options)
    else:  # Integers have no NaN, so a block's scale becomes NaN if that of any of its rows does.
        int8_block = (1, length) if scale.dim() else None
        data, row_scales = transform(_quantize, x, wrap(scale), format, int8_block, **options)
        if height != 1:
            options["block"] = (height, 1) if block else TENSOR
            row_scales = quantized_fields.call("quantize", [row_scales, format], options)[1]
        result_scale = torch.where(row_scales.isnan(), math.nan, result_scale)
    return [data, result_scale.mT.contiguous().mT if is_by_columns else result_scale.contiguous()]


def _check(
    x: Tensor, scale: Tensor, format: str, block: Sizes | None, options: dict[str, Any]
) -> None:
    """Checks the given scale. A meta call checks the other arguments and gives the right shape."""
    if format in FORMATS:
        schemes.check_given_scale(FORMATS[format], options["scale_rounding"], scale.dtype)
    options = options | {"block": block, "seed": 0}
    wanted = quantized_fields.call("quantize", [arguments.meta_like(x), format], options)[1].shape
    if scale.shape != wanted:
        raise ValueError(
            f"torchops.quantize: scale must have shape {tuple(wanted)} for x of shape "
            f"{tuple(x.shape)} with this block, got {tuple(scale.shape)}"
        )
    if scale.device != x.device and not arguments.is_cpu_scalar(scale):
        raise ValueError(
            f"torchops.quantize: scale must be on device {x.device}, got {scale.device}"
        )


@purity.pure
def _quantize(x: Tensor, scale: Any, format: str, block: Any, **options: Any) -> list[Tensor]:
    return quantized_fields.call(  # type: ignore[no-any-return]
        "quantize", [x, format], {"block": block, "scale": scale, **options}
    )


@purity.pure
def _quantize_data(*args: Any, **options: Any) -> Tensor:
    return _quantize(*args, **options)[0]
