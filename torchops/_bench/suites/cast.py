"""Times `cast` on the common dtype pairs, with aligned and misaligned inputs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from torchops._bench import data
from torchops._bench.case import Case, Config
from torchops._bench.workloads.casts import cast_workload

PAIRS = (
    (torch.int64, torch.int32),
    (torch.int32, torch.int64),
    (torch.float16, torch.float32),
    (torch.float16, torch.float64),
    (torch.float16, torch.bfloat16),
    (torch.float16, torch.int32),
    (torch.float32, torch.float16),
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.bfloat16, torch.float8_e4m3fn),
    (torch.uint8, torch.float16),
    (torch.uint8, torch.float32),
)
_HEADLINES = ((torch.float16, torch.float32), (torch.uint8, torch.float16))


def cases(config: Config) -> Iterator[Case]:
    for count in config.sizes:
        size = data.power_name(count)
        for pair in PAIRS:
            name = data.pair_name(*pair)
            headline = f"cast {name}" if pair in _HEADLINES and count == config.elements else None
            yield Case(f"{name} {size}", partial(cast_workload, config, *pair, count), headline)

    for pair in PAIRS:
        name = f"{data.pair_name(*pair)} {data.power_name(config.elements)} x[1:]"
        yield Case(name, partial(cast_workload, config, *pair, config.elements, offset=1))
