"""Reads the float8 checkpoints of DeepSeek and Qwen."""

from __future__ import annotations

from typing import Any

import torch

from torchops._checkpoint.stored import BYTES, E4M3, Stored, block_of
from torchops._dtypes import E8M0, FLOATS
from torchops._weights.lazy import Packing, Parts

# Despite its name, "_scale_inv" multiplies. Files with one scale for a tensor may have "_scale".
PARTS, WEIGHT = ("_scale_inv", "_scale"), ""


def check(settings: dict[str, Any]) -> tuple[int, int]:
    return block_of("weight_block_size", settings.get("weight_block_size") or [-1, -1])


def read(settings: dict[str, Any], stored: Stored, dtype: torch.dtype) -> tuple[Packing, Parts]:
    data, block = stored.take("", E4M3), check(settings)
    dtypes = (*FLOATS, E8M0, *BYTES * (settings.get("scale_fmt") == "ue8m0"))
    scale = stored.per_block(PARTS["_scale" in stored.left], dtypes, data.shape, block)
    return Packing("fp8", block, dtype), Parts(data.view(torch.uint8), scale)
