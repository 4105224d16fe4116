"""The common dtype pairs, aligned and not."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import torchops
from torchops._bench import data
from torchops._bench.case import (
    COMPILE,
    COPY,
    EAGER,
    OURS,
    PLAIN,
    Case,
    Clock,
    Config,
    Contender,
    Work,
    speedup,
    stock,
)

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
        if config.cuda:
            targets = [speedup("cast, common pairs", 0.95, COPY)]
        else:
            label = f"cast with out=, {size}"
            targets = [speedup(label, 1.5, EAGER, mean=True), speedup(label, 0.9, EAGER)]
        for pair in PAIRS:
            name = data.pair_name(*pair)
            headline = f"cast {name}" if pair in _HEADLINES and count == config.elements else None
            yield Case(f"{name} {size}", partial(work, config, *pair, count), targets, headline)

    targets = [speedup("cast of x[1:]", 0.85, COPY)] if config.cuda else []
    for pair in PAIRS:
        name = f"{data.pair_name(*pair)} {data.power_name(config.elements)} x[1:]"
        yield Case(name, partial(work, config, *pair, config.elements, offset=1), targets)


def work(
    config: Config,
    source: torch.dtype,
    target: torch.dtype,
    count: int,
    *,
    offset: int = 0,
    allocate: bool = False,
    clock: Clock = "device",
    peers: tuple[str, ...] = (EAGER, COMPILE, PLAIN),
) -> Work:
    """On the CPU, `out=` meets `copy_` unless `allocate`: page faults would hide the kernel."""
    x = data.random(count + offset, source, config.device)[offset:]
    contenders: dict[str, Contender]
    if config.cuda or allocate:
        out = None
        contenders = stock(lambda x: x.to(target, copy=True), x)
    else:
        out = data.random(count, target, config.device)
        contenders = stock(lambda out, x: out.copy_(x), out, x)
    if source == torch.float16:
        contenders[PLAIN] = lambda: torchops.reference.convert_halfs(x, target)
    elif {source, target} == {torch.int32, torch.int64}:
        contenders[PLAIN] = lambda: torchops.reference.cast(x, target)

    def ours() -> torch.Tensor:
        return torchops.cast(x, target, out=out)

    return Work(
        {OURS: ours, **{name: contenders[name] for name in peers if name in contenders}},
        check=lambda: data.assert_same(ours(), x.float().to(target)),
        clock=clock,
        traffic=count * (source.itemsize + target.itemsize),
    )
