"""Quantises a dense weight so that a checkpoint can hold the result exactly."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchops._ops import quantized_fields
from torchops._ops.quantisation import quantize
from torchops._program.formats import FORMATS
from torchops._program.scale_shapes import MATRIX
from torchops._quantized import Block
from torchops._weights.lazy import LazyWeight, Packing, Parts

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Never clipping would cost a language model more than it gains: docs/quantized-models.md.
_SCALE_ROUNDINGS = {"mxfp4": "even"}


def checked_block(op: str, format: str, block: Block) -> tuple[int, int]:
    """Checks a format and a block, and returns the block's rows and columns."""
    try:
        found = quantize(torch.empty(2, 2, device="meta"), format, block=block).block
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("torchops.quantize", f"torchops.{op}")) from None
    return quantized_fields.block(op, "block", found)[1] or MATRIX  # type: ignore[return-value]


def encode(weight: Tensor, packing: Packing, tensor_scale: Tensor | None) -> LazyWeight:
    """Float scales are rounded to the weight's dtype first, as checkpoints store them in that."""
    x = weight.detach().mT if packing.is_transposed else weight.detach()
    x = x.unflatten(-2, (2, -1)) if packing.is_split else x
    has_float_scale = FORMATS[packing.format].scale == torch.float32
    rounding: Any = "dtype" if has_float_scale else _SCALE_ROUNDINGS.get(packing.format)
    q = quantize(
        x, packing.format, block=packing.block, scale_rounding=rounding, tensor_scale=tensor_scale
    )
    scale = q.scale.to(x.dtype) if has_float_scale else q.scale.view(torch.uint8)
    data = q.data.view(torch.uint8) if q.data.is_floating_point() else q.data
    if tensor_scale is not None:
        tensor_scale = tensor_scale.to(x.device).repeat(*x.shape[:-2], 1, 1)
    return LazyWeight.of(packing, Parts(data, scale, tensor_scale, q.zero_point))


def scale_group(name: str) -> str:
    """Names the weights that share a tensor scale, because vLLM joins them into one matrix."""
    return re.sub(r"\b(gate|up)_proj\b", "gate_up", re.sub(r"\b[qkv]_proj\b", "qkv", name))


def shared_tensor_scale(format: str, weights: Iterable[Tensor]) -> Tensor | None:
    """Returns a power of two, since compressed-tensors stores the reciprocal."""
    if not FORMATS[format].has_tensor_scale:
        return None
    sizes = [torch.linalg.vector_norm(x.detach(), math.inf).float() for x in weights]
    largest = torch.stack([x.to(sizes[0].device) for x in sizes]) / FORMATS[format].largest
    # A block's scale is itself an e4m3 value.
    return quantize(largest, "fp8", block="tensor", scale_rounding="up").scale.clamp_min(2.0**-120)
