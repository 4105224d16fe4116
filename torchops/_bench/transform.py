"""transform: forward, backward, inside torch.compile, and the first call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench import data, first_call
from torchops._bench.case import (
    COMPILE,
    COPY,
    EAGER,
    OURS,
    PLAIN,
    Call,
    Case,
    Config,
    Deferred,
    Target,
    Work,
    at_most,
    compiled,
    speedup,
    stock,
)
from torchops._bench.gate import CUDA_PEERS, gate
from torchops._dtypes import name_of

Binary = Callable[[Tensor, Tensor], Tensor]

_ROW = 4096
_CHAINS: dict[str, Binary] = {
    "arithmetic": lambda x, y: (x * y + x) * 0.5 - y,
    "exp": lambda x, y: torch.exp(-0.5 * x * x) * y + x,
    "tanh": lambda x, y: 0.5 * x * (1 + torch.tanh(0.7978846 * (x + 0.044715 * x * x * x))) * y,
    "erf": lambda x, y: 0.5 * x * (1 + torch.erf(x * 0.70710678)) * y,
}
# Two of the chains spell out a GELU, for which eager torch has an operator.
_BUILT_IN: dict[Binary, Binary] = {
    _CHAINS["tanh"]: lambda x, y: F.gelu(x, approximate="tanh") * y,
    _CHAINS["erf"]: lambda x, y: F.gelu(x) * y,
}


def cases(config: Config) -> Iterator[Case]:
    def of_copy(label: str, share: float) -> list[Target]:
        return [speedup(f"transform, {label}", share, COPY)] if config.cuda else []

    forward = of_copy("forward", 0.95) or [
        speedup("transform, chains", 2, EAGER),
        speedup("transform, chains", 1 / 1.1, COMPILE),
    ]
    count, size = config.elements, data.power_name(config.elements)
    usual = torch.float16 if config.cuda else torch.float32
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        headline = f"x * sigmoid(1.702 * x) * y, {name_of(dtype)}" if dtype == usual else None
        prepare = partial(gate_work, config, dtype, count)
        yield Case(f"gate {name_of(dtype)} {size}", prepare, forward, headline)
    for each in config.sizes:
        for name, fn in _CHAINS.items():
            prepare = partial(_work, config, fn, usual, each)
            yield Case(f"{name} chain {name_of(usual)} {data.power_name(each)}", prepare, forward)

    name = f"gate {name_of(usual)} {size}"
    yield Case(
        f"{name} backward",
        partial(_backward_work, config, usual, count),
        of_copy("backward", 0.9),
    )
    yield Case(
        f"{name} broadcast row",
        partial(gate_work, config, usual, count, row=True),
        of_copy("broadcast row", 0.85),
    )
    yield Case(
        f"{name} inside torch.compile",
        partial(compiled_work, config, usual, count),
        [speedup("transform inside torch.compile", 1, COMPILE)],
        requires=COMPILE,
    )
    yield Case(
        "first call, compiling",
        partial(first_call.work, config, cached=False),
        [at_most("transform, first call", 0.25 if config.cuda else 1.5)],
    )
    yield Case(
        "first call, from the disk cache",
        partial(first_call.work, config, cached=True),
        [at_most("transform, from the disk cache", 20e-3)],
    )


def gate_work(config: Config, dtype: torch.dtype, count: int, *, row: bool = False) -> Work:
    return _work(config, gate, dtype, count, row=row)


def compiled_work(config: Config, dtype: torch.dtype, count: int) -> Work:
    x, y = _inputs(config, dtype, count)
    ours = compiled(lambda x, y: torchops.transform(gate, x, y), x, y).make()
    return Work(
        {OURS: ours, COMPILE: compiled(gate, x, y)},
        check=lambda: torch.testing.assert_close(ours(), _expected(gate, x, y)),
        traffic=3 * x.nbytes,
    )


def _work(config: Config, fn: Binary, dtype: torch.dtype, count: int, *, row: bool = False) -> Work:
    x, y = _inputs(config, dtype, count)
    if row:
        x, y = x.view(-1, _ROW), y[:_ROW].clone()

    def ours() -> Tensor:
        return torchops.transform(fn, x, y)

    also = [partial(_BUILT_IN[fn], x, y)] if fn in _BUILT_IN else []
    contenders = {OURS: ours, **stock(fn, x, y, also=also)}
    if fn is gate and not row:
        contenders[PLAIN] = lambda: torchops.reference.transform(fn, x, y)
    if fn is gate and config.cuda:
        contenders |= {name: Deferred(partial(make, x, y)) for name, make in CUDA_PEERS.items()}
    return Work(
        contenders,
        check=lambda: torch.testing.assert_close(ours(), _expected(fn, x, y)),
        traffic=2 * x.nbytes + y.nbytes,
    )


def _backward_work(config: Config, dtype: torch.dtype, count: int) -> Work:
    x, y = (each.requires_grad_() for each in _inputs(config, dtype, count))
    gradient = data.random(count, dtype, config.device, between=(-1, 1))

    def backward_of(forward: Call) -> Call:
        result = forward()
        return lambda: torch.autograd.grad(result, (x, y), gradient, retain_graph=True)

    ours = backward_of(lambda: torchops.transform(gate, x, y))

    def check() -> None:
        wide = [each.detach().float().requires_grad_() for each in (x, y)]
        expected = torch.autograd.grad(gate(*wide), wide, gradient.float())
        torch.testing.assert_close(ours(), tuple(each.to(dtype) for each in expected))

    contenders = {
        EAGER: Deferred(lambda: backward_of(lambda: gate(x, y))),
        COMPILE: Deferred(lambda: backward_of(compiled(gate, x, y).make())),
    }
    return Work({OURS: ours, **contenders}, check, traffic=5 * x.nbytes)


def _inputs(config: Config, dtype: torch.dtype, count: int) -> list[Tensor]:
    return [data.random(count, dtype, config.device, between=(-3, 3)) for _ in range(2)]


def _expected(fn: Binary, x: Tensor, y: Tensor) -> Tensor:
    """transform computes in float32 and rounds once."""
    return fn(x.float(), y.float()).to(x.dtype)
