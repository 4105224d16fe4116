"""Reads AWQ checkpoints. Their matrices are (inputs, outputs), packed along the outputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops._checkpoint import bits
from torchops._checkpoint.stored import WORDS, Stored, block_of, setting
from torchops._dtypes import FLOATS
from torchops._program.scale_shapes import scale_shape
from torchops._weights.lazy import Packing, Parts

PARTS, WEIGHT = (".qweight", ".qzeros", ".scales"), ".weight"


def check(settings: dict[str, Any]) -> tuple[int, int]:
    setting(settings, "bits", [4], 4)
    setting(settings, "zero_point", [True], True)
    for name in ("version", "format"):
        setting(settings, name, ["gemm"], "gemm")
    return block_of("group_size", settings.get("group_size", 128))


def read(settings: dict[str, Any], stored: Stored, dtype: torch.dtype) -> tuple[Packing, Parts]:
    words, block = stored.take(".qweight", WORDS, None, None), check(settings)
    outputs, groups = scale_shape((8 * words.shape[1], len(words)), block)
    zero_point = _codes(stored.take(".qzeros", WORDS, groups, words.shape[1])).contiguous()
    scale = stored.take(".scales", FLOATS, groups, outputs).t().contiguous()
    data = bits.packed(_codes(words), 4)
    return Packing("uint4", block, dtype), Parts(data, scale, zero_point=zero_point)


def _codes(words: Tensor) -> Tensor:
    """From the lowest nibble up, a word holds columns 0, 2, 4, 6, 1, 3, 5 and 7 of its eight."""
    return bits.unpacked(words, 4).view(len(words), -1, 2, 4).mT.flatten(1).t()
