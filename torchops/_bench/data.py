"""Random inputs, their names, and comparisons of results."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._dtypes import name_of

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}

# A large tensor repeats a block of random values. A prime length lines up with no shape or tile.
_BLOCK = 1_048_573
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random(
    shape: int | Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    *,
    between: tuple[float, float] = (0, 100),
    layout: str | None = None,
) -> Tensor:
    """Returns uniform values that are exact in float32. The default range suits every dtype."""
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    count = math.prod(shape)
    block = torch.empty(min(count, _BLOCK), device=device).uniform_(*between)
    flat = torch.empty(count, dtype=dtype, device=device)
    filled = len(block)
    flat[:filled].copy_(block > sum(between) / 2 if dtype == torch.bool else block)
    while filled < count:
        step = min(filled, count - filled)
        flat[filled : filled + step].copy_(flat[:step])
        filled += step
    if layout == "NHWC":
        images, channels, height, width = shape
        return flat.view(images, height, width, channels).permute(0, 3, 1, 2)
    return flat.view(shape)


def assert_same(ours: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor]) -> None:
    """Raises AssertionError unless the tensors are equal bit for bit. Strides may differ."""
    for got, want in zip(_listed(ours), _listed(expected), strict=True):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            raise AssertionError(f"got {got.dtype} {got.shape}, expected {want.dtype} {want.shape}")
        word = _WORDS[got.element_size()]
        if not torch.equal(got.view(word), want.view(word)):
            wrong = int((got.view(word) != want.view(word)).sum())
            raise AssertionError(f"{wrong} of {got.numel()} elements differ from torch's")


def assert_as_close(ours: Tensor, stock: Tensor, exact: Tensor) -> None:
    """Raises AssertionError if our error against `exact` is well above the stock model's.

    Rounding errors grow through a model's layers, so no fixed tolerance would suit.
    """
    error, allowed = ((each.float() - exact).norm() / exact.norm() for each in (ours, stock))
    if not error <= 2 * allowed + 1e-3:
        raise AssertionError(f"the relative error is {error:.1e}; the stock model's {allowed:.1e}")


def pair_name(source: torch.dtype, target: torch.dtype) -> str:
    return f"{name_of(source)} to {name_of(target)}"


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def power_name(count: int) -> str:
    return f"2^{count.bit_length() - 1}"


def _listed(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors
