"""Reshapes scales, as other libraries store them, to the shapes that the operators take.

A scale whose shape is ambiguous is left as it is, for the operator to refuse. Throughout, `shape`
is the shape of the dequantised elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops._program import swizzle
from torchops._program.formats import FORMATS
from torchops._program.schemes import ALL, ROW, TENSOR
from torchops._program.swizzle import ceil_div

Sizes = tuple[int, ...]

MATRIX = (ALL, ALL)


def scale_shape(shape: Sequence[int], block: Sizes) -> Sizes:
    """Returns the number of blocks along each dimension."""
    sides = [*[1] * len(shape), *block][len(block) :]
    pairs = zip(shape, sides, strict=True)
    return tuple(1 if side == ALL else ceil_div(size, side) for size, side in pairs)


def needs_no_rearranging(
    data: Tensor, scale: Tensor, format: str, block: Sizes | None, layout: str
) -> bool:
    """Returns whether the scale can go to the operator without `arranged`."""
    if layout == "swizzled":
        return scale.dim() == 1 and data.dim() <= 2
    if block == TENSOR:
        return scale.dim() == 0
    if block is None and format in FORMATS and not FORMATS[format].block:
        return scale.dim() == data.dim() and scale.shape[:-1] == data.shape[:-1]
    return scale.dim() == data.dim()


def arranged(
    scale: Tensor, shape: Sequence[int], format: str, block: Sizes | None, layout: str
) -> tuple[Tensor, Sizes | None, str]:
    """Returns the scale, the block and the scale layout to pass to the operator."""
    if format not in FORMATS or any(side < 1 and side != ALL for side in block or ()):
        return scale, block, layout
    length = FORMATS[format].block
    if layout == "swizzled":
        if not length or len(shape) < 2:
            return scale, block, layout
        return from_swizzled(scale, length, *shape), block, layout if len(shape) == 2 else "rows"
    if not length and (block is None or block == TENSOR):
        if scale.numel() == 1:
            return scale.reshape(()), TENSOR, "rows"
        assumed_block = ROW if block is None else MATRIX
        expanded = _broadcast(scale, scale_shape(shape, assumed_block))
        return (scale, block, layout) if expanded is None else (expanded, assumed_block, layout)
    padded = with_rank(scale, len(shape))
    fits = padded.shape == scale_shape(shape, block or (1, length or ALL))
    return padded if fits else scale, block, layout


def per_matrix_tensor_scale(tensor_scale: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes the tensor scales of a stack of matrices so that they broadcast with it."""
    expanded = _broadcast(tensor_scale, scale_shape(shape, MATRIX))
    if expanded is None:
        raise ValueError(
            "torchops.dequantize: q.tensor_scale must have one element, or one for each matrix of "
            f"shape {tuple(shape)}, got shape {tuple(tensor_scale.shape)}"
        )
    return expanded


def from_swizzled(scale: Tensor, length: int, *shape: Any) -> Tensor:
    """Flattens one matrix's swizzled scales; or unswizzles a stack's, as the operators need."""
    *stack, rows, columns = wanted = scale_shape(shape, (1, length))
    count = swizzle.size(rows, columns)
    # Rows that leave a tile unfilled lie elsewhere if the whole stack was swizzled as one matrix.
    is_apart = not stack or rows % swizzle.ROWS == 0 or list(scale.shape[: len(stack)]) == stack
    # The layout is an order in memory, which a transposed view no longer shows.
    is_matrix = scale.dim() > 1 and min(scale.shape[-2:]) > 1
    is_transposed = is_matrix and 0 < scale.stride(-2) < scale.stride(-1)
    fits = scale.numel() == math.prod(stack) * count and scale.dim() <= len(stack) + 3
    if is_transposed or not (fits and is_apart):
        raise ValueError(
            f"torchops.dequantize: q.scale must have shape {(*stack, count)} for elements of shape "
            f"{tuple(shape)} with scale_layout='swizzled', where the last dimension may be split "
            f"in up to three, got {tuple(scale.shape)}{', transposed' * bool(is_transposed)}"
        )
    return swizzle.unswizzled(scale, wanted) if stack else scale.reshape(count)


def with_rank(scale: Tensor, rank: int) -> Tensor:
    """Appends dimensions of size 1 until `scale` has `rank` of them."""
    return scale[(..., *[None] * (rank - scale.dim()))]


def _broadcast(scale: Tensor, shape: Sizes) -> Tensor | None:
    """Expands `scale` to `shape`, aligning their first dimensions, or returns None if it cannot."""
    padded = with_rank(scale, len(shape))
    pairs = zip(padded.shape, shape, strict=False)
    fits = padded.dim() == len(shape) and all(size in (wanted, 1) for size, wanted in pairs)
    return padded.expand(shape) if fits else None
