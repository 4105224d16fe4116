"""Moves integer codes into and out of bytes and 32-bit words, with the first code lowest."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

# Flipping these bits takes a byte of signed codes to offset ones (q + 8, or q + 128), and back.
SIGN_BITS = {4: 0x88, 8: 0x80}


def unpacked(data: Tensor, bits: int) -> Tensor:
    """Returns a byte for each code in the rows of bytes or words."""
    data = data.contiguous().flatten().view(torch.uint8).view(*data.shape[:-1], -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def packed(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes.contiguous()
    codes = F.pad(codes, (0, 1)) if codes.shape[-1] % 2 else codes
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def as_words(data: Tensor) -> Tensor:
    """Pads rows of bytes to whole words."""
    data = F.pad(data, (0, -data.shape[-1] % 4)) if data.shape[-1] % 4 else data
    return data.contiguous().flatten().view(torch.int32).view(*data.shape[:-1], -1)


def as_bytes(words: Tensor) -> Tensor:
    return unpacked(words, 8)


def in_order(data: Tensor, bits: int, order: Tensor | None) -> Tensor:
    """Sorts the columns of packed rows."""
    return data.contiguous() if order is None else packed(unpacked(data, bits)[:, order[0]], bits)
