"""Workloads of elementwise `transform` calls, which the transform and calls suites share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench import data
from torchops._bench.case import (
    COMPILE,
    EAGER,
    OURS,
    REFERENCE,
    Call,
    Config,
    Deferred,
    Workload,
    compiled,
    stock,
)
from torchops._bench.workloads.gated_activation import CUDA_PEERS, gated_activation

Binary = Callable[[Tensor, Tensor], Tensor]

_ROW = 4096
CHAINS: dict[str, Binary] = {
    "arithmetic": lambda x, y: (x * y + x) * 0.5 - y,
    "exp": lambda x, y: torch.exp(-0.5 * x * x) * y + x,
    "tanh": lambda x, y: 0.5 * x * (1 + torch.tanh(0.7978846 * (x + 0.044715 * x * x * x))) * y,
    "erf": lambda x, y: 0.5 * x * (1 + torch.erf(x * 0.70710678)) * y,
}
# Two of the chains spell out a GELU, for which eager torch has an operator.
_BUILT_IN: dict[Binary, Binary] = {
    CHAINS["tanh"]: lambda x, y: F.gelu(x, approximate="tanh") * y,
    CHAINS["erf"]: lambda x, y: F.gelu(x) * y,
}


def gated_workload(
    config: Config, dtype: torch.dtype, count: int, *, row: bool = False
) -> Workload:
    return forward_workload(config, gated_activation, dtype, count, row=row)


def compiled_workload(config: Config, dtype: torch.dtype, count: int) -> Workload:
    x, y = _inputs(config, dtype, count)
    ours = compiled(lambda x, y: torchops.transform(gated_activation, x, y), x, y).make()
    return Workload(
        {OURS: ours, COMPILE: compiled(gated_activation, x, y)},
        check=lambda: torch.testing.assert_close(ours(), _expected(gated_activation, x, y)),
        traffic=3 * x.nbytes,
    )


def forward_workload(
    config: Config, fn: Binary, dtype: torch.dtype, count: int, *, row: bool = False
) -> Workload:
    x, y = _inputs(config, dtype, count)
    if row:
        x, y = x.view(-1, _ROW), y[:_ROW].clone()

    def ours() -> Tensor:
        return torchops.transform(fn, x, y)

    also = [partial(_BUILT_IN[fn], x, y)] if fn in _BUILT_IN else []
    contenders = {OURS: ours, **stock(fn, x, y, also=also)}
    if fn is gated_activation and not row:
        contenders[REFERENCE] = lambda: torchops.reference.transform(fn, x, y)
    if fn is gated_activation and config.cuda:
        contenders |= {name: Deferred(partial(make, x, y)) for name, make in CUDA_PEERS.items()}
    return Workload(
        contenders,
        check=lambda: torch.testing.assert_close(ours(), _expected(fn, x, y)),
        traffic=2 * x.nbytes + y.nbytes,
    )


def backward_workload(config: Config, dtype: torch.dtype, count: int) -> Workload:
    x, y = (each.requires_grad_() for each in _inputs(config, dtype, count))
    gradient = data.random(count, dtype, config.device, between=(-1, 1))

    def backward_of(forward: Call) -> Call:
        result = forward()
        return lambda: torch.autograd.grad(result, (x, y), gradient, retain_graph=True)

    ours = backward_of(lambda: torchops.transform(gated_activation, x, y))

    def check() -> None:
        wide = [each.detach().float().requires_grad_() for each in (x, y)]
        expected = torch.autograd.grad(gated_activation(*wide), wide, gradient.float())
        torch.testing.assert_close(ours(), tuple(each.to(dtype) for each in expected))

    contenders = {
        EAGER: Deferred(lambda: backward_of(lambda: gated_activation(x, y))),
        COMPILE: Deferred(lambda: backward_of(compiled(gated_activation, x, y).make())),
    }
    return Workload({OURS: ours, **contenders}, check, traffic=5 * x.nbytes)


def _inputs(config: Config, dtype: torch.dtype, count: int) -> list[Tensor]:
    return [data.random(count, dtype, config.device, between=(-3, 3)) for _ in range(2)]


def _expected(fn: Binary, x: Tensor, y: Tensor) -> Tensor:
    """Returns what `transform` should give: it computes in float32, and rounds once."""
    return fn(x.float(), y.float()).to(x.dtype)
