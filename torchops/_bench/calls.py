"""Small calls, where the host's time is all that counts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import torch

from torchops._bench import cast, shuffle, transform
from torchops._bench.case import COMPILE, EAGER, Case, Config, Work, at_most, speedup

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
        "transform inside torch.compile",
        partial(_small, transform.compiled_work, config, torch.float16, _ELEMENTS),
        [speedup("small transform inside torch.compile", 1, COMPILE)],
        requires=COMPILE,
    )


def _cast(config: Config) -> Work:
    return cast.work(config, torch.float16, torch.float32, _ELEMENTS, allocate=True)


def _small(prepare: Callable[..., Work], *args: object) -> Work:
    return dataclasses.replace(prepare(*args), clock="wall", traffic=None)
