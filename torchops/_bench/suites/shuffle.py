"""Times `shuffle_channel` and `cat_shuffle` on ShuffleNet's shapes, in both layouts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench import data
from torchops._bench.case import OURS, Case, Config, Workload, stock
from torchops._bench.workloads.shuffles import case_name, shuffle_workload
from torchops._dtypes import name_of

# Each entry is a shape and its number of groups. These batch sizes are for a run whose large
# tensors have 2^27 elements; `_resized` scales them for others.
_SHAPES = (
    ((1024, 116, 28, 28), 2),
    ((2048, 232, 14, 14), 2),
    ((4096, 464, 7, 7), 2),
    ((512, 240, 28, 28), 3),
)
# "halves" is the join in a ShuffleNetV2 block, whose first part is half of the block's input.
_JOINS = ("dense", "chunks=2", "halves")


def cases(config: Config) -> Iterator[Case]:
    sizes = [(config.elements, dtype) for dtype in (torch.float16, torch.uint8)]
    sizes += [(count, torch.float32) for count in config.sizes]
    for (count, dtype), (full, groups), layout in itertools.product(sizes, _SHAPES, data.LAYOUTS):
        # On the GPU, twice the images keep a tensor of bytes far larger than the cache.
        shape = _resized(full, count * (2 if config.cuda and dtype.itemsize == 1 else 1))
        is_headline = dtype == torch.float16 and (full, groups) == _SHAPES[1]
        yield Case(
            f"{case_name(shape, groups, layout)} {name_of(dtype)}",
            partial(shuffle_workload, config, shape, groups, layout, dtype),
            f"channel shuffle, {layout}" if is_headline else None,
        )

    for (full, groups), layout, join in itertools.product(_SHAPES, data.LAYOUTS, _JOINS):
        if groups == 2 or join == "dense":
            shape = _resized(full, config.elements)
            is_headline = ((full, groups), layout, join) == (_SHAPES[1], "NHWC", "dense")
            yield Case(
                f"cat_shuffle {case_name(shape, groups, layout)} {join}",
                partial(_cat_workload, config, shape, groups, layout, join),
                "concatenate and shuffle, NHWC" if is_headline else None,
            )


def _cat_workload(
    config: Config, shape: Sequence[int], groups: int, layout: str, join: str
) -> Workload:
    images, channels, *plane = shape
    draw = partial(data.random, dtype=torch.float16, device=config.device, layout=layout)
    parts = [draw((images, channels // groups, *plane)) for _ in range(groups)]
    if join == "halves":
        parts[0] = draw(shape).chunk(2, dim=1)[0]
    chunks = 2 if join == "chunks=2" else None
    memory_format = data.LAYOUTS[layout]

    def ours() -> Tensor | tuple[Tensor, ...]:
        return torchops.cat_shuffle(parts, chunks=chunks)

    def in_chunks(whole: Tensor) -> Tensor | list[Tensor]:
        if chunks is None:
            return whole
        return [chunk.contiguous(memory_format=memory_format) for chunk in whole.chunk(chunks, 1)]

    def theirs(*parts: Tensor) -> Tensor | list[Tensor]:
        return in_chunks(F.channel_shuffle(torch.cat(parts, 1), groups))

    def as_one_stack() -> Tensor | list[Tensor]:
        if layout == "NCHW":
            return in_chunks(torch.stack(parts, 2).flatten(1, 2))
        pixels = torch.stack([part.movedim(1, -1) for part in parts], -1)
        return in_chunks(pixels.flatten(-2).movedim(-1, 1))

    return Workload(
        {OURS: ours, **stock(theirs, *parts, also=[as_one_stack])},
        check=lambda: data.assert_same(ours(), theirs(*parts)),
        traffic=2 * sum(part.nbytes for part in parts),
    )


def _resized(shape: Sequence[int], elements: int) -> tuple[int, ...]:
    """Returns the shape with its batch size scaled by `elements` over 2^27."""
    return (math.ceil(shape[0] * elements / 2**27), *shape[1:])
