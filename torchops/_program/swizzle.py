"""Moves matrices of one-byte scales into and out of the swizzled layout (csrc/engine/swizzle.h)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchops import _torch

# A tile holds 128 rows and 4 columns. Its rows are interleaved in four bands of 32.
ROWS, COLUMNS, _BANDS = 128, 4, 4


def ceil_div(size: int, each: int) -> int:
    """Divides, rounding up."""
    return (size + each - 1) // each


def size(rows: int, columns: int) -> int:
    """Returns the number of entries in a swizzled matrix, which is padded to whole tiles."""
    return ceil_div(rows, ROWS) * ROWS * ceil_div(columns, COLUMNS) * COLUMNS


def swizzled(scale: Tensor) -> Tensor:
    padding = (0, -scale.shape[1] % COLUMNS, 0, -scale.shape[0] % ROWS)
    padded = pad(scale.view(torch.uint8), padding)
    tiles: Tensor = padded.unflatten(1, (-1, COLUMNS)).unflatten(0, (-1, _BANDS, ROWS // _BANDS))
    return tiles.transpose(1, 3).flatten().view(scale.dtype)


def unswizzled(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Returns the scales as a tensor of `shape`. Each matrix of a stack has tiles of its own."""
    *stack, rows, columns = shape
    down, across = ceil_div(rows, ROWS), ceil_div(columns, COLUMNS)
    # Bytes suit every compiler, but the vmap of torch 2.11 cannot view a tensor as them.
    codes = scale if _torch.are_transforms_active() else scale.view(torch.uint8)
    tiles = codes.reshape(*stack, down, across, ROWS // _BANDS, _BANDS, COLUMNS)
    padded = tiles.transpose(-4, -2).reshape(*stack, down * ROWS, across * COLUMNS)
    unpadded = padded[..., :rows, :columns]
    return unpadded if codes is scale else unpadded.view(scale.dtype)
