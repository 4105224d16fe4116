"""The quantisation formats in stock torch and in torchao, for matrices of whole blocks."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import E8M0, FLOAT4
from torchops._program.formats import FORMATS, ClampedInteger, Format
from torchops._quantized import Quantized

_FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _in_blocks(x: Tensor, format: Format, block: Any) -> Tensor:
    rows, columns = x.shape
    named = {None: (1, format.block or columns), "tensor": (rows, columns)}
    height, width = named.get(block) or (block if isinstance(block, tuple) else (1, block))
    return x.view(rows // height, height, columns // width, width)


def _over(x: Tensor, number: float) -> Tensor:
    """Divides exactly. Given a Python number, torch on CUDA would multiply by its reciprocal."""
    return x / torch.full((), number, device=x.device)


def quantize(
    x: Tensor, name: str, block: Any = None, tensor_scale: Any = None, scale_layout: str = "rows"
) -> tuple[Tensor, Tensor]:
    """Returns the data and the scale, as bytes where torch cannot compute in their dtype."""
    format = FORMATS[name]
    blocks = _in_blocks(x, format, block).float()
    if isinstance(format, ClampedInteger):
        return _integers(blocks, format, x.dtype)
    largest = blocks.abs().amax((1, 3), keepdim=True)
    if format.scale == E8M0:
        limit = format.largest / 2 ** int(math.log2(format.largest))
        bits = largest.view(torch.int32)
        exponent = (bits >> 23) + (bits & 0x7FFFFF > int((limit - 1) * 2**23))
        exponent = (exponent - int(math.log2(format.largest))).clamp_min(0)
        scale, scaled = (
            exponent.to(torch.uint8),
            blocks * ((254 - exponent) << 23).view(torch.float32),
        )
    elif format.has_tensor_scale:
        if tensor_scale is None:
            tensor_scale = _over(largest.max().clamp_min(1e-10), 2688)
        scale = (_over(largest, 6) / tensor_scale).clamp(2**-6, 448).to(format.scale)
        scaled = blocks * (1 / tensor_scale / scale.float())
    else:
        scale = _over(largest.clamp_min(1e-10), format.largest)
        scaled = blocks / scale
    scaled = scaled.reshape(x.shape)
    data = (
        _float4(scaled)
        if format.pairs
        else (scaled.round() if name == "int8" else scaled).to(format.data)
    )
    return data.contiguous(), _laid_out(scale[:, 0, :, 0], scale_layout)


def _integers(blocks: Tensor, format: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    below, above = ((sign * blocks).amax((1, 3), keepdim=True).clamp_min(0) for sign in (-1, 1))
    if format.has_zero_point:
        scale, steps = _over(below / 2 + above / 2, format.largest), 2 * format.largest
        codes = ((blocks * (1 / scale)).double() + (below / scale).round()).round().clamp(0, steps)
    else:
        scale = _over(below.maximum(above), format.largest).to(dtype).float()
        codes = (blocks * (1 / scale)).to(dtype).round().clamp_max(7) % 16
    codes = codes.to(torch.uint8).view(len(blocks), -1)
    return codes[:, ::2] + 16 * codes[:, 1::2] if format.pairs else codes, scale[:, 0, :, 0]


def _float4(x: Tensor) -> Tensor:
    size = x.abs()
    codes = torch.minimum((2 * size).round(), size.round() + 2).minimum((size / 2).round() + 4)
    codes = codes.clamp_max(7)
    codes = codes.to(torch.uint8) + 8 * x.signbit().to(torch.uint8)
    return codes[:, ::2] + 16 * codes[:, 1::2]


def _laid_out(scale: Tensor, layout: str) -> Tensor:
    if layout == "swizzled":
        return scale.reshape(len(scale) // 128, 4, 32, -1, 4).transpose(1, 3).flatten()
    return scale.mT.contiguous().mT if layout == "columns" else scale.contiguous()


def dequantize(q: Quantized, dtype: torch.dtype) -> Callable[[], Tensor]:
    format, data, scale = FORMATS[q.format], as_stock(q.data), as_stock(q.scale)
    table = torch.tensor(_FLOAT4_VALUES, device=data.device)
    table, limit = torch.cat([table, -table]), torch.finfo(dtype).max
    if isinstance(format, ClampedInteger):
        table = torch.arange(16.0, device=data.device)
        table = table if format.has_zero_point else (table + 8) % 16 - 8

    def call() -> Tensor:
        values = (
            table[torch.stack([data & 15, data >> 4], -1).flatten(1).int()]
            if format.pairs
            else data.float()
        )
        factor = (scale.int() << 23).view(torch.float32) if format.scale == E8M0 else scale.float()
        factor = factor if q.tensor_scale is None else factor * q.tensor_scale
        blocks = _in_blocks(values, format, None if q.block == "row" else q.block)
        if q.zero_point is not None:
            blocks = blocks - q.zero_point.view(len(blocks), 1, -1, 1)
        product = blocks * factor.view(len(blocks), 1, -1, 1)
        return product.clamp(-limit, limit).to(dtype).view(values.shape)

    return call


def as_stock(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype in (FLOAT4, E8M0) else x


def in_torchao(
    name: str, block: Any = None, tensor_scale: Any = None, scale_layout: str = "rows"
) -> Callable[[Tensor], Any]:
    """Returns torchao's quantiser. It does the same work, by other rules (docs/quantize.md)."""
    format = FORMATS[name]
    mx, nv, utils = (
        importlib.import_module(f"torchao.prototype.mx_formats.{module}")
        for module in ("mx_tensor", "nvfp4_tensor", "utils")
    )
    primitives = importlib.import_module("torchao.quantization.quant_primitives")

    def call(x: Tensor) -> Any:
        x = x.contiguous()
        if format.scale == E8M0:
            scale, data = mx.to_mx(x, format.data, 32, mx.ScaleCalculationMode.RCEIL)
        elif format.has_tensor_scale:
            given = (
                nv.per_tensor_amax_to_scale(x.abs().max()) if tensor_scale is None else tensor_scale
            )
            scale, data = nv.nvfp4_quantize(x, 16, given)
        else:
            sizes = list(_in_blocks(x, format, block).shape[1::2])
            scale = primitives._choose_scale_float8(x, sizes, format.data)
            data = primitives._quantize_affine_float8(x, scale, format.data)
        return data, utils.to_blocked(scale) if scale_layout == "swizzled" else _laid_out(
            scale, scale_layout
        )

    return call
