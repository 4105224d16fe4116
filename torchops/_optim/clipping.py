"""Finds the norm of all the gradients, and the factor that clips it, without waiting for a GPU."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops import _torch
from torchops._interop import lists
from torchops._ops.transform import transform
from torchops._optim.settings import OP, Group
from torchops._program import adamw
from torchops._program.lists import ItemGroup

# clip_grad_norm_ adds this to the norm before it divides.
_EPSILON = 1e-6


class Gradients(NamedTuple):
    """Gradients of one dtype and device. If they are local shards, `sharded` has their DTensors."""

    tensors: Sequence[Tensor]
    places: Sequence[int]
    scale: Tensor | None  # A GradScaler has multiplied them by this float32, on their device.
    sharded: Sequence[Any] = ()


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
        kinds: Sequence[Gradients],
        limit: float,
        found_inf: Tensor | None,
        groups: Sequence[Group],
    ) -> Verdict:
        by_sharding: dict[Any, list[Gradients]] = defaultdict(list)
        for kind in kinds:
            for sharding, part in _by_sharding(kind):
                by_sharding[part.tensors[0].device, sharding].append(part)

        item_groups, outs, sums = list[ItemGroup](), list[Tensor](), []
        for (device, sharding), parts in by_sharding.items():
            first = len(outs)
            buffer, slots = self._slots_on(device, groups)
            for tensors, places, scale, _ in parts:
                program = adamw.sum_of_squares(tensors[0].dtype, scale is not None)
                columns = [tensors] if scale is None else [tensors, [scale]]
                item_groups.append(ItemGroup(program, columns, places))
                outs += slots[len(outs) : len(outs) + len(places)]
            sums.append((buffer[first : len(outs)], sharding))
        lists.call(item_groups, outs)

        total, *others = (_summed(*each) for each in sums)
        for other in others:
            total = total + other.to(total.device)
        is_double = any(kind.tensors[0].dtype == torch.float64 for kind in kinds)
        found = 0.0 if found_inf is None else found_inf.reshape(()).to(total.device)
        dtype = torch.float64 if is_double else torch.float32
        return Verdict(*transform(_clip_grad_norm, total, limit, found, dtype))

    def _slots_on(
        self, device: torch.device, groups: Sequence[Group]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        capacity = sum(len(group["params"]) for group in groups)
        if (device, capacity) not in self._slots:
            # New slots mean new parameters, so each is checked once, and not at every step.
            if any(_torch.are_any_sharded_by_fsdp1(group["params"]) for group in groups):
                raise ValueError(
                    f"torchops.{OP}: max_grad_norm must be None under FullyShardedDataParallel, "
                    "whose gradients do not show their other shards; call its clip_grad_norm_"
                )
            with torch.inference_mode(False):
                buffer = torch.empty(capacity, dtype=torch.float64, device=device)
                self._slots[device, capacity] = buffer, buffer.unbind()
        return self._slots[device, capacity]


def _by_sharding(kind: Gradients) -> list[tuple[Any, Gradients]]:
    """Splits gradients by their mesh and its sharded dimensions. Whole ones have None."""
    if not kind.sharded:
        return [(None, kind)]
    keys = [
        (x.device_mesh, tuple(not p.is_replicate() for p in x.placements)) for x in kind.sharded
    ]
    parts = []
    for key in dict.fromkeys(keys):
        chosen = [each == key for each in keys]
        tensors = list(itertools.compress(kind.tensors, chosen))
        places = list(itertools.compress(kind.places, chosen))
        parts.append((key, Gradients(tensors, places, kind.scale)))
    return parts


def _summed(squares: Tensor, sharding: Any) -> Tensor:
    """Adds up this rank's sums, and then those of the ranks that hold other shards."""
    if sharding is None:
        return squares.sum()
    from torchops._interop import dtensor

    return dtensor.sum_over_shards(squares.sum(), *sharding)


def _clip_grad_norm(
    squares: Tensor, limit: float, found_inf: Tensor | float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    norm = squares.sqrt()
    factor = (limit / (norm + _EPSILON)).clamp(max=1)
    return norm.to(dtype), factor, (~(norm < math.inf) | (found_inf != 0)).float()
