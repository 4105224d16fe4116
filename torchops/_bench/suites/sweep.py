"""Searches for cases that torch wins: casts from 1 KiB to 1 GiB, and all ShuffleNets' shuffles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from torchops._bench import data
from torchops._bench.case import COMPILE, EAGER, Case, Clock, Config
from torchops._bench.workloads.casts import cast_workload
from torchops._bench.workloads.shuffles import case_name, shuffle_workload

_PAIRS = (
    (torch.float32, torch.bfloat16),
    (torch.float16, torch.float32),
    (torch.int64, torch.int32),
    (torch.uint8, torch.float16),
    (torch.bfloat16, torch.float8_e4m3fn),
)
# A size is the number of bytes of the input or the output, whichever is larger.
_SIZES = {
    "1 KiB": 2**10,
    "16 KiB": 2**14,
    "256 KiB": 2**18,
    "4 MiB": 2**22,
    "64 MiB": 2**26,
    "1 GiB": 2**30,
}
# Up to this many bytes, a GPU finishes a call before the host can make the next.
_HOST_BOUND = 2**20

# Each network has a number of groups, and of channels that its first stage shuffles. Each of the
# two later stages doubles the channels and halves the image's side.
_NETWORKS = {
    "v1, 2 groups": (2, 50),
    "v1, 3 groups": (3, 60),
    "v1, 4 groups": (4, 68),
    "v1, 8 groups": (8, 96),
    "v2 0.5x": (2, 48),
    "v2 1.0x": (2, 116),
    "v2 1.5x": (2, 176),
    "v2 2.0x": (2, 244),
}


def cases(config: Config) -> Iterator[Case]:
    for pair, (label, size) in itertools.product(_PAIRS, _SIZES.items()):
        if size <= _HOST_BOUND or not config.quick:
            count = size // max(dtype.itemsize for dtype in pair)
            clock: Clock = "wall" if size <= _HOST_BOUND else "device"
            prepare = partial(
                cast_workload, config, *pair, count, clock=clock, peers=(EAGER, COMPILE)
            )
            yield Case(f"{data.pair_name(*pair)} {label}", prepare)

    batch = 1 if config.quick else 256 if config.cuda else 16
    dtype = torch.float16 if config.cuda else torch.float32
    for network, stage, layout in itertools.product(_NETWORKS, range(3), data.LAYOUTS):
        groups, channels = _NETWORKS[network]
        shape = (batch, channels << stage, 28 >> stage, 28 >> stage)
        name = f"{network}: {case_name(shape, groups, layout)}"
        yield Case(name, partial(shuffle_workload, config, shape, groups, layout, dtype))
