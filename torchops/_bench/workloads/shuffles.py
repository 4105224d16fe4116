"""The channel shuffle workload, which the shuffle, calls and sweep suites share."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench import data
from torchops._bench.case import OURS, REFERENCE, Config, Workload, stock


def case_name(shape: Sequence[int], groups: int, layout: str) -> str:
    return f"{data.shape_name(shape)} g{groups} {layout}"


def shuffle_workload(
    config: Config, shape: Sequence[int], groups: int, layout: str, dtype: torch.dtype
) -> Workload:
    x = data.random(shape, dtype, config.device, layout=layout)

    def ours() -> Tensor:
        return torchops.shuffle_channel(x, groups)

    def as_one_copy() -> Tensor:
        out = torch.empty_like(x)
        out.unflatten(1, (-1, groups)).copy_(x.unflatten(1, (groups, -1)).transpose(1, 2))
        return out

    contenders = {
        OURS: ours,
        **stock(lambda x: F.channel_shuffle(x, groups), x, also=[as_one_copy]),
    }
    if layout == "NCHW":
        contenders[REFERENCE] = lambda: torchops.reference.shuffle_channel(x, groups)
    return Workload(
        contenders,
        check=lambda: data.assert_same(ours(), F.channel_shuffle(x, groups)),
        traffic=2 * x.nbytes,
    )
