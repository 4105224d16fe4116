"""Reads the MXFP4 experts of gpt-oss."""

from __future__ import annotations

from typing import Any

import torch

from torchops._checkpoint.stored import BYTES, Stored
from torchops._weights.lazy import Packing, Parts

PARTS, WEIGHT = ("_blocks", "_scales"), ""


def check(settings: dict[str, Any]) -> None:
    """The format has no variants."""


def read(settings: dict[str, Any], stored: Stored, dtype: torch.dtype) -> tuple[Packing, Parts]:
    """The model's parameter is the transpose. Its gate and up are interleaved, as they are here."""
    blocks = stored.take("_blocks", BYTES, None, None, None, 16)
    scale = stored.take("_scales", BYTES, *blocks.shape[:-1])
    return Packing("mxfp4", (1, 32), dtype, is_transposed=True), Parts(blocks.flatten(-2), scale)
