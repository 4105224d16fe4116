"""Lowers the shuffles with Inductor's own ops. Each lowering has its operator's parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor.lowering import cat, clone, permute, slice_, view
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv

from torchops._interop.inductor.loop_ir import TensorBox


def shuffle_channel(x: TensorBox, groups: Any) -> TensorBox:
    images, channels, *others = x.get_size()
    grouped = view(x, [images, groups, FloorDiv(channels, groups), *others])
    return view(clone(permute(grouped, [0, 2, 1, *range(3, len(others) + 3)])), x.get_size())


def _regrouped(
    parts: Sequence[TensorBox], groups: Callable[[Any], Any], count: int
) -> list[TensorBox]:
    """Concatenates `parts` by channel, shuffles them, and splits them into `count` chunks."""
    node = V.graph.current_node
    # Inductor's cat assumes that the current node is its own, with one tensor as its value.
    with patch.dict(node.meta, val=node.meta["val"][0]):
        joined = cat(parts, 1)
    channels = joined.get_size()[1]
    shuffled, each = shuffle_channel(joined, groups(channels)), FloorDiv(channels, count)
    if count == 1:
        return [shuffled]
    return [
        clone(slice_(shuffled, 1, index * each, (index + 1) * each, clamp=False))
        for index in range(count)
    ]


def cat_shuffle(tensors: Sequence[TensorBox], chunks: int | None = None) -> list[TensorBox]:
    return _regrouped(tensors, lambda channels: len(tensors), chunks or 1)


def _unshuffle_split(chunks: Sequence[TensorBox], parts: int) -> list[TensorBox]:
    return _regrouped(chunks, lambda channels: FloorDiv(channels, parts), parts)


BY_OPERATOR: dict[Any, Callable[..., Any]] = {
    getattr(torch.ops.torchops, each.__name__).default: each
    for each in (shuffle_channel, cat_shuffle, _unshuffle_split)
}
