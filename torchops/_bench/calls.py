"""Small calls, where the host's time is all that counts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench import cast, data, shuffle, transform
from torchops._bench.case import (
    COMPILE,
    EAGER,
    FUNCTION,
    OURS,
    Case,
    Config,
    Work,
    at_most,
    speedup,
)

_ELEMENTS = 1024
_IMAGE = (1, 116, 4, 4)


def cases(config: Config) -> Iterator[Case]:
    yield Case(
        "cast",
        partial(_small, _cast, config),
        [speedup("small cast", 1, EAGER), speedup("small cast, the aim", 1 / 0.7, EAGER)],
    )
    for layout in ("NCHW", "NHWC"):
        yield Case(
            f"shuffle_channel {layout}",
            partial(_small, shuffle.work, config, _IMAGE, 2, layout, torch.float16),
            [speedup("small shuffle", 1.2, EAGER)],
        )
    yield Case(
        "transform",
        partial(_small, transform.gate_work, config, torch.float16, _ELEMENTS),
        [at_most("small transform", 10e-6)],
    )
    yield Case(
        "transform of a method",
        partial(_small, _method, config),
        [speedup("small transform that reads attributes", 1 / 2, FUNCTION)],
    )
    yield Case(
        "transform inside torch.compile",
        partial(_small, transform.compiled_work, config, torch.float16, _ELEMENTS),
        [speedup("small transform inside torch.compile", 1, COMPILE)],
        requires=COMPILE,
    )


def _cast(config: Config) -> Work:
    return cast.work(config, torch.float16, torch.float32, _ELEMENTS, allocate=True)


class _Capped(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cap, self.act_fn = 6.0, torch.nn.SiLU()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        result: Tensor = self.act_fn(x).clamp(max=self.cap) * y
        return result


def _capped(x: Tensor, y: Tensor) -> Tensor:
    return F.silu(x).clamp(max=6.0) * y


def _method(config: Config) -> Work:
    x, y = (data.random(_ELEMENTS, torch.float32, config.device, between=(-9, 9)) for _ in "xy")
    method = _Capped().forward
    contenders = {
        OURS: partial(torchops.transform, method, x, y),
        FUNCTION: partial(torchops.transform, _capped, x, y),
        EAGER: partial(method, x, y),
    }
    return Work(contenders, lambda: torch.testing.assert_close(contenders[OURS](), method(x, y)))


def _small(prepare: Callable[..., Work], *args: object) -> Work:
    return dataclasses.replace(prepare(*args), clock="wall", traffic=None)
