"""Times calls on small tensors, where only the host's overhead counts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench import data
from torchops._bench.case import AS_FUNCTION, COMPILE, EAGER, OURS, Case, Config, Workload
from torchops._bench.workloads.casts import cast_workload
from torchops._bench.workloads.elementwise import compiled_workload, gated_workload
from torchops._bench.workloads.shuffles import shuffle_workload

_ELEMENTS = 1024
_IMAGE = (1, 116, 4, 4)


def cases(config: Config) -> Iterator[Case]:
    yield Case("cast", partial(_small, _cast, config))
    for layout in ("NCHW", "NHWC"):
        yield Case(
            f"shuffle_channel {layout}",
            partial(_small, shuffle_workload, config, _IMAGE, 2, layout, torch.float16),
        )
    yield Case("transform", partial(_small, gated_workload, config, torch.float16, _ELEMENTS))
    yield Case("transform of a method", partial(_small, _method, config))
    yield Case(
        "transform inside torch.compile",
        partial(_small, compiled_workload, config, torch.float16, _ELEMENTS),
        requires=COMPILE,
    )


def _cast(config: Config) -> Workload:
    return cast_workload(config, torch.float16, torch.float32, _ELEMENTS, allocate=True)


class _Capped(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cap, self.act_fn = 6.0, torch.nn.SiLU()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        result: Tensor = self.act_fn(x).clamp(max=self.cap) * y
        return result


def _capped(x: Tensor, y: Tensor) -> Tensor:
    return F.silu(x).clamp(max=6.0) * y


def _method(config: Config) -> Workload:
    x, y = (data.random(_ELEMENTS, torch.float32, config.device, between=(-9, 9)) for _ in "xy")
    method = _Capped().forward
    contenders = {
        OURS: partial(torchops.transform, method, x, y),
        AS_FUNCTION: partial(torchops.transform, _capped, x, y),
        EAGER: partial(method, x, y),
    }
    return Workload(
        contenders, lambda: torch.testing.assert_close(contenders[OURS](), method(x, y))
    )


def _small(prepare: Callable[..., Workload], *args: object) -> Workload:
    return dataclasses.replace(prepare(*args), clock="wall", traffic=None)
