"""Times `cast_many` on a model's worth of parameters."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torchops
from torchops._bench import data, gpu
from torchops._bench.case import OURS, Case, Clock, Config, Workload, stock

_FOREACH = "_foreach_copy_"
_COUNT = 300
_SHAPES = ((512, 512), (512,), (256, 1024), (1024,), (128, 128, 3, 3), (128,))


def cases(config: Config) -> Iterator[Case]:
    count = len(_SHAPES) if config.quick else _COUNT
    name = f"{count} tensors, float32 to bfloat16"
    yield Case(name, partial(_workload, config, count), f"cast {count} parameters to bfloat16")
    yield Case(f"{name}, out=", partial(_out_workload, config, count, "wall"))
    if config.cuda:
        yield Case(f"{name}, out=, GPU time", partial(_out_workload, config, count, "device"))


def _parameters(config: Config, count: int, dtype: torch.dtype) -> list[Tensor]:
    shapes = itertools.islice(itertools.cycle(_SHAPES), count)
    return [data.random(shape, dtype, config.device, between=(-1, 1)) for shape in shapes]


def _loop(tensors: list[Tensor]) -> list[Tensor]:
    return [x.to(torch.bfloat16) for x in tensors]


def _foreach(tensors: list[Tensor]) -> list[Tensor]:
    results = [torch.empty_like(x, dtype=torch.bfloat16) for x in tensors]
    torch._foreach_copy_(results, tensors)
    return results


def _workload(config: Config, count: int) -> Workload:
    tensors = _parameters(config, count, torch.float32)

    def ours() -> list[Tensor]:
        return torchops.cast_many(tensors, torch.bfloat16)

    return Workload(
        {OURS: ours, **stock(_loop, tensors, also=[partial(_foreach, tensors)])},
        check=lambda: data.assert_same(ours(), _loop(tensors)),
        clock="wall",
        traffic=6 * sum(x.numel() for x in tensors),
    )


def _out_workload(config: Config, count: int, clock: Clock) -> Workload:
    tensors = _parameters(config, count, torch.float32)
    out = _parameters(config, count, torch.bfloat16)

    def ours() -> list[Tensor]:
        return torchops.cast_many(tensors, torch.bfloat16, out=out)

    return Workload(
        {OURS: ours, _FOREACH: lambda: torch._foreach_copy_(out, tensors)},
        check=lambda: data.assert_same(ours(), _loop(tensors)),
        clock=clock,
        traffic=6 * sum(x.numel() for x in tensors),
        metrics={"launches": partial(gpu.launches, ours)}
        if config.cuda and clock == "device"
        else {},
    )
