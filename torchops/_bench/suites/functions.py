"""Times `transform` on single activations, and on math functions of extreme values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench import data
from torchops._bench.case import EAGER, NORMAL_DATA, OURS, Case, Config, Workload, stock
from torchops._dtypes import name_of

Function = Callable[..., Tensor]

_ACTIVATIONS: dict[str, Function] = {
    **{
        name: getattr(F, name)
        for name in """
            relu relu6 leaky_relu elu celu selu gelu silu mish softplus softsign logsigmoid
            hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink
        """.split()
    },
    "gelu, tanh": lambda x: F.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_MATH: dict[str, Function] = {
    "silu(u) * v + u / 2": lambda u, v: F.silu(u) * v + u / 2,
    "exp(u) + v": lambda u, v: u.exp() + v,
    "log(|u|) + v": lambda u, v: u.abs().log() + v,
    "log1p(u) + v": lambda u, v: u.log1p() + v,
    "tanh(u) + v": lambda u, v: u.tanh() + v,
    "sin(u) + v": lambda u, v: u.sin() + v,
    "elu(u) + v": lambda u, v: F.elu(u) + v,
    "softplus(u) + v": lambda u, v: F.softplus(u) + v,
    "gelu(u) + v": lambda u, v: F.gelu(u) + v,
    "|u| ** v": lambda u, v: u.abs() ** v,
    "|u| ** 2.5 + v": lambda u, v: u.abs() ** 2.5 + v,
    "fmod(v, u)": lambda u, v: v.fmod(u),
    "(u > 0) * v": lambda u, v: (u > 0) * v,
    # For u below -87, the next function multiplies subnormals, which is slow on Intel's CPUs.
    "exp(u) * v": lambda u, v: u.exp() * v,
}
# Each function turns normally distributed values into the data that its key describes.
_DATA: dict[str, Function] = {
    "up to 100": lambda u: torch.empty_like(u).uniform_(-100, 100),
    "30% -inf": lambda u: u.masked_fill(torch.rand_like(u) < 0.3, -math.inf),
    "30% zeros": lambda u: u.masked_fill(torch.rand_like(u) < 0.3, 0),
}


def cases(config: Config) -> Iterator[Case]:
    dtypes = (torch.bfloat16, torch.float32) if config.cuda else (torch.float32,)
    for name, fn in list(_ACTIVATIONS.items())[: 2 if config.quick else None]:
        for dtype in dtypes:
            yield Case(
                f"activation {name}, {name_of(dtype)}", partial(_activation, config, fn, dtype)
            )
    if config.cuda:
        return
    for name, fn in list(_MATH.items())[: 1 if config.quick else None]:
        for kind, change in _DATA.items():
            yield Case(f"math {name}, {kind}", partial(_math, config, fn, change))


def _activation(config: Config, fn: Function, dtype: torch.dtype) -> Workload:
    x = data.random(config.elements, dtype, config.device, between=(-6, 6))

    def ours() -> Tensor:
        return torchops.transform(fn, x)

    return Workload(
        {OURS: ours, EAGER: lambda: fn(x)},
        check=lambda: torch.testing.assert_close(ours(), fn(x.float()).to(dtype)),
        traffic=2 * x.nbytes,
    )


def _math(config: Config, fn: Function, change: Function) -> Workload:
    normal, v = torch.randn(2, config.elements * 3 // 4, device=config.device).unbind()
    u = change(normal)

    def ours(u: Tensor = u) -> Tensor:
        return torchops.transform(fn, u, v)

    def check() -> None:
        wanted = fn(u.double(), v.double()).float()
        # Where a step overflows float32, only eager torch in float32 has the answer.
        eager = fn(u, v)
        wanted = torch.where(eager.isfinite(), wanted, eager)
        torch.testing.assert_close(ours(), wanted, rtol=1e-5, atol=1e-4, equal_nan=True)

    return Workload(
        {OURS: ours, NORMAL_DATA: lambda: ours(normal), **stock(fn, u, v)},
        check,
        traffic=3 * u.nbytes,
    )
