"""The cast workload, which the cast, pairs, calls and sweep suites share."""

from __future__ import annotations

import torch

import torchops
from torchops._bench import data
from torchops._bench.case import (
    COMPILE,
    EAGER,
    OURS,
    REFERENCE,
    Clock,
    Config,
    Contender,
    Workload,
    stock,
)


def cast_workload(
    config: Config,
    source: torch.dtype,
    target: torch.dtype,
    count: int,
    *,
    offset: int = 0,
    allocate: bool = False,
    clock: Clock = "device",
    peers: tuple[str, ...] = (EAGER, COMPILE, REFERENCE),
) -> Workload:
    """Returns the workload that casts `count` elements, which start `offset` into their storage.

    On the CPU, unless `allocate` is set, ours writes to `out=` and the peers use `copy_`. Page
    faults on a fresh output would hide the kernel's time.
    """
    x = data.random(count + offset, source, config.device)[offset:]
    contenders: dict[str, Contender]
    if config.cuda or allocate:
        out = None
        contenders = stock(lambda x: x.to(target, copy=True), x)
    else:
        out = data.random(count, target, config.device)
        contenders = stock(lambda out, x: out.copy_(x), out, x)
    if source == torch.float16:
        contenders[REFERENCE] = lambda: torchops.reference.convert_halfs(x, target)
    elif {source, target} == {torch.int32, torch.int64}:
        contenders[REFERENCE] = lambda: torchops.reference.cast(x, target)

    def ours() -> torch.Tensor:
        return torchops.cast(x, target, out=out)

    return Workload(
        {OURS: ours, **{name: contenders[name] for name in peers if name in contenders}},
        check=lambda: data.assert_same(ours(), x.float().to(target)),
        clock=clock,
        traffic=count * (source.itemsize + target.itemsize),
    )
