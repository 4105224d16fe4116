"""Runs lists of DTensors: each item gets its own sharding, and one call takes all local shards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from torchops import _arguments as arguments
from torchops._interop import dtensor
from torchops._program import graph, lists
from torchops._program.parser import parse
from torchops._trace.lists import Traced

_OP = "transform_many"

Call = Callable[[Sequence[lists.ItemGroup], list[Tensor] | None], list[Tensor]]


def transform_many(found: Sequence[Traced], outs: list[Tensor] | None, call: Call) -> list[Tensor]:
    """Runs the items on their local shards. `outs` and the results follow the order of `found`."""
    item_groups = [group for _, group in found]
    meta_groups = [
        group._replace(columns=[list(map(arguments.meta_like, x)) for x in group.columns])
        for group in item_groups
    ]
    metas = call(meta_groups, None if outs is None else list(map(arguments.meta_like, outs)))
    width = len(parse(item_groups[0].program).outputs)
    seeds: dict[Any, Tensor] = {}  # One drawn seed serves each set of replicas.
    shardings: list[dtensor.Sharding | None] = []
    items: list[lists.Item] = []
    for trace, group in found:
        for item in lists.items_of([group]):
            results = slice(width * len(items), width * (len(items) + 1))
            targets = None if outs is None else outs[results]
            own: Sequence[dtensor.Sharding | None] = [None] * width
            if arguments.has_dtensor(*item.inputs, *(targets or ())):
                own = found_for = dtensor.shardings_of(
                    _OP, item.program, item.inputs, metas[results], targets
                )
                item = _local(item, found_for, trace.drawn_seed, seeds)
            items.append(item)
            shardings += own[-width:]

    local_groups = lists.groups_of(items)
    first = {item.place: index * width for index, item in enumerate(items)}
    order = [
        first[place] + j for group in local_groups for place in group.places for j in range(width)
    ]
    if outs is not None:
        pairs = ((shardings[index], outs[index]) for index in order)
        call(local_groups, [s.local_out(y, y.shape) if s else y for s, y in pairs])
        dtensor.mark_written([y for y in outs if isinstance(y, DTensor)])
        return outs
    for index, local in zip(order, call(local_groups, None), strict=True):
        sharding = shardings[index]
        metas[index] = sharding.wrap(local, metas[index]) if sharding else local
    return metas


def _local(
    item: lists.Item, shardings: list[dtensor.Sharding], drawn: int | None, seeds: dict[Any, Tensor]
) -> lists.Item:
    """Returns the item on this rank's shards, with a seed offset if it uses random bits."""
    names = (f"args[{index}] of item {item.place}" for index in range(len(item.inputs)))
    inputs = list(map(dtensor.Sharding.local, shardings, names, item.inputs))
    sharding = shardings[-1]
    if not parse(item.program).random_layouts:
        return item._replace(inputs=inputs)
    if drawn is not None:
        if sharding.replicas not in seeds:
            seeds[sharding.replicas] = sharding.agree(inputs[drawn])
        inputs[drawn] = seeds[sharding.replicas]
    program = graph.with_seed_offset(item.program)
    return lists.Item(program, [*inputs, sharding.seed_offset()], item.place)


def shards(p: Any, tensors: Sequence[Any]) -> tuple[int, list[Tensor]]:
    """Returns the number of this rank's shard of parameter `p`, and that shard of each tensor."""
    mesh, placements = p.device_mesh, p.placements
    redistributed = (
        x if x.placements == placements else x.redistribute(mesh, placements) for x in tensors
    )
    return _shard_number(mesh, placements), [x.to_local() for x in redistributed]


def shard_like(p: Any, x: Tensor) -> Tensor:
    """Returns the shard of `x` that goes with this rank's of `p`. `x` may be a plain tensor."""
    if not isinstance(x, DTensor):
        x = distribute_tensor(x, p.device_mesh, p.placements, src_data_rank=None)
    return shards(p, [x])[1][0]


@functools.lru_cache(maxsize=64)
def _shard_number(mesh: Any, placements: Any) -> int:
    return dtensor.Sharding(_OP, mesh, placements, torch.Size()).number()
