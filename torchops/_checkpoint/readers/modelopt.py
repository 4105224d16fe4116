"""Reads the NVFP4 checkpoints of NVIDIA's ModelOpt."""

from __future__ import annotations

from typing import Any

import torch

from torchops._checkpoint.stored import BYTES, E4M3, Stored, setting
from torchops._weights.lazy import Packing, Parts

PARTS, WEIGHT = (".weight_scale", ".weight_scale_2"), ".weight"


def check(settings: dict[str, Any]) -> None:
    setting(settings, "quant_algo", ["nvfp4"])
    setting(settings, "group_size", [16], 16)


def read(settings: dict[str, Any], stored: Stored, dtype: torch.dtype) -> tuple[Packing, Parts]:
    """The second scale multiplies, where that of compressed-tensors divides."""
    data = stored.take(".weight", BYTES, None, None)
    shape = (len(data), 2 * data.shape[1])
    scale = stored.per_block(".weight_scale", E4M3, shape, (1, 16))
    tensor_scale = stored.scales(".weight_scale_2", shape, (-1, -1)).float()
    return Packing("nvfp4", (1, 16), dtype), Parts(data, scale, tensor_scale)
