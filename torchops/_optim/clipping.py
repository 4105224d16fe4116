"""Finds the norm of all the gradients, and the factor that clips it, without waiting for a GPU."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._extension import native
from torchops._interop import lists
from torchops._ops.transform import transform
from torchops._optim import settings
from torchops._optim.settings import OP, Group, scalar_on
from torchops._program import adamw
from torchops._program.lists import ItemGroup

# clip_grad_norm_ adds this to the norm before it divides.
_EPSILON = 1e-6


class _Gradients(NamedTuple):
    """Gradients of one dtype and device. Those of DTensors are this rank's shards."""

    tensors: Sequence[Tensor]
    places: Sequence[int]


class Verdict(NamedTuple):
    """The norm, the float64 factor that clips to the limit, and a float32 that is not 0 to skip."""

    norm: Tensor
    factor: Tensor
    skips: Tensor


class Clipper:
    """Finds an optimizer's verdicts. It keeps a float64 slot for each gradient's sum of squares.

    The slots save an allocation for each gradient. They are never freed before the optimizer is,
    because a CUDA graph may write to them.
    """

    def __init__(self) -> None:
        self._slots: dict[tuple[torch.device, int], tuple[Tensor, Sequence[Tensor]]] = {}

    def verdict(
        self,
        groups: Sequence[Group],
        limit: float,
        found_inf: Tensor | None,
        scale: Tensor | None,
    ) -> Verdict | None:
        """Returns None if there is no gradient. A GradScaler has multiplied them by `scale`."""
        params = tuple(itertools.chain.from_iterable(group["params"] for group in groups))
        if not (by_sharding := _by_sharding(params)):
            return None
        item_groups, outs, sums = list[ItemGroup](), list[Tensor](), []
        for (device, sharding), parts in by_sharding.items():
            first = len(outs)
            buffer, slots = self._slots_on(device, params)
            scales = [] if scale is None else [[scalar_on(device, torch.float32, scale)]]
            for tensors, places in parts:
                program = adamw.sum_of_squares(tensors[0].dtype, scale is not None)
                item_groups.append(ItemGroup(program, [tensors, *scales], places))
                outs += slots[len(outs) : len(outs) + len(places)]
            sums.append((buffer[first : len(outs)], sharding))
        lists.call(item_groups, outs)

        total, *others = (_over_all_ranks(*each) for each in sums)
        for other in others:
            total = total.sum() + other.sum().to(total.device)
        is_double = any(x.columns[0][0].dtype == torch.float64 for x in item_groups)
        found = 0.0 if found_inf is None else scalar_on(total.device, torch.float32, found_inf)
        dtype = torch.float64 if is_double else torch.float32
        return Verdict(*transform(_clip_grad_norm, total, limit, found, dtype))

    def _slots_on(
        self, device: torch.device, params: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        capacity = len(params)
        if (device, capacity) not in self._slots:
            # New slots mean new parameters, so each is checked once, and not at every step.
            if _torch.are_any_sharded_by_fsdp1(params):
                raise ValueError(
                    f"torchops.{OP}: max_grad_norm must be None under FullyShardedDataParallel, "
                    "whose gradients do not show their other shards; call its clip_grad_norm_"
                )
            with torch.inference_mode(False):
                buffer = torch.empty(capacity, dtype=torch.float64, device=device)
                self._slots[device, capacity] = buffer, buffer.unbind()
        return self._slots[device, capacity]


def _by_sharding(params: tuple[Any, ...]) -> dict[tuple[torch.device, Any], list[_Gradients]]:
    """Splits gradients by device, and by their mesh with its sharded dimensions, or else None."""
    found: dict[tuple[torch.device, Any], list[_Gradients]] = defaultdict(list)
    columns = [params, tuple(map(operator.attrgetter("grad"), params))]
    for places, (own, grads) in native.group_by_kind(columns, 0, False):
        if grads[0] is None:
            continue
        settings.check_with_gradient(places[0], own[0])
        if not arguments.has_dtensor(own[0]):
            found[grads[0].device, None].append(_Gradients(grads, places))
            continue
        from torchops._interop.dtensor_lists import shard_like

        keys = [(p.device_mesh, tuple(not x.is_replicate() for x in p.placements)) for p in own]
        for key in dict.fromkeys(keys):
            chosen = [at for at, each in enumerate(keys) if each == key]
            shards = [shard_like(own[at], grads[at]) for at in chosen]
            found[shards[0].device, key].append(_Gradients(shards, [places[at] for at in chosen]))
    return found


def _over_all_ranks(squares: Tensor, sharding: Any) -> Tensor:
    """All-reduces the sums of sharded gradients. Those of plain tensors are returned unchanged."""
    if sharding is None:
        return squares
    from torchops._interop import dtensor

    return dtensor.sum_over_shards(squares.sum(), *sharding)


def _clip_grad_norm(
    squares: Tensor, limit: float, found_inf: Tensor | float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    norm = squares.sum().sqrt()
    factor = (limit / (norm + _EPSILON)).clamp(max=1)
    return norm.to(dtype), factor, (~(norm < math.inf) | (found_inf != 0)).float()
