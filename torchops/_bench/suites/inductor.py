"""Times our operators inside a compiled function.

The peer is the same function in stock torch, our uncompiled call, or the function compiled with
TORCHOPS_FUSE=0, which keeps Inductor from fusing our operators with their neighbours.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench import data
from torchops._bench.case import COMPILE, OURS, Call, Case, Config, Contender, Deferred, Workload
from torchops._bench.workloads import layers
from torchops._bench.workloads.stock_formats import as_stock
from torchops._interop.inductor.fusion_rule import SMALL
from torchops._torch import tree_leaves

UNFUSED, UNCOMPILED = "unfused", "uncompiled"

BF16, F32 = torch.bfloat16, torch.float32

Function = Callable[..., Any]


class Operators(NamedTuple):
    cast: Function
    transform: Function
    shuffle: Function


def _stock_shuffle(x: Tensor, groups: int) -> Any:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


_OURS = Operators(torchops.cast, torchops.transform, torchops.shuffle_channel)
_STOCK = Operators(lambda x, dtype: x.to(dtype), lambda fn, *args: fn(*args), _stock_shuffle)


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def _norm(ops: Operators, x: Tensor, weight: Tensor) -> Any:
    wide = ops.cast(x, F32)
    return ops.cast(wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight, BF16)


def _residual(ops: Operators, x: Tensor, bias: Tensor, skip: Tensor) -> Any:
    return ops.transform(_quick_gelu, x + bias) + skip


def _shuffled(ops: Operators, x: Tensor, y: Tensor) -> Any:
    return ops.shuffle(x.relu(), 2) * y


def _quantised(x: Tensor, format: str, **options: Any) -> Any:
    q = torchops.quantize(x, format, **options)
    return q.data, q.scale


def _softmax(x: Tensor) -> Any:
    return torchops.transform(partial(torch.softmax, dim=-1), x)


def _rms_norm(x: Tensor, weight: Tensor) -> Any:
    return torchops.transform(layers.RMS_NORM.formula, x, weight)


def _gelu(x: Tensor, bias: Tensor) -> Any:
    return torchops.transform(lambda a, b: F.gelu(a + b), x, bias)


# Each function comes with a letter for each of its inputs: x is a matrix, l a matrix of long rows,
# w one row, and i a batch of images.
_BETWEEN: dict[str, tuple[Function, str]] = {
    "RMSNorm between two casts": (_norm, "xw"),
    "bias, transform, residual": (_residual, "xwx"),
    "relu, shuffle, multiply": (_shuffled, "ii"),
}
_SINGLE: dict[str, tuple[Function, str]] = {
    "cast": (lambda x: torchops.cast(x, torch.float8_e4m3fn), "x"),
    "stochastic cast": (
        lambda x: torchops.cast(x, BF16, scale=1.1, rounding="stochastic", seed=1),
        "x",
    ),
    "shuffle": (lambda x: torchops.shuffle_channel(x, 2), "i"),
    "gelu(x + bias)": (_gelu, "xw"),
    "RMSNorm": (_rms_norm, "xw"),
    "softmax": (_softmax, "x"),
    "softmax of long rows": (_softmax, "l"),
    "fp8, row": (partial(_quantised, format="fp8"), "x"),
    "fp8, 128x128": (partial(_quantised, format="fp8", block=(128, 128)), "x"),
    "fp8, tensor": (partial(_quantised, format="fp8", block="tensor"), "x"),
    "mxfp8": (partial(_quantised, format="mxfp8"), "x"),
}
_ALONE = ("cast", "shuffle", "softmax", "fp8, row")
_TRAINED = ("gelu(x + bias)", "RMSNorm", "softmax")
_KINDS: dict[str, dict[str, Any]] = {
    "": {},
    ", with its backward": {"trains": True},
    ", small call": {"small": 2**12},
}


def cases(config: Config) -> Iterator[Case]:
    def case(name: str, peer: str, *args: Any, **options: Any) -> Case:
        return Case(name, partial(_workload, config, peer, *args, **options), requires=COMPILE)

    for name, (fn, inputs) in _BETWEEN.items():
        for kind, options in _KINDS.items():
            pair = (partial(fn, _OURS), partial(fn, _STOCK))
            yield case(name + kind, COMPILE, *pair, inputs, **options)
    for name in _ALONE:
        single, inputs = _SINGLE[name]
        yield case(f"{name}, alone", UNCOMPILED, single, single, inputs)
    for name in _ALONE if (most := SMALL[config.device.type]) else ():
        single, inputs = _SINGLE[name]
        yield case(f"{name}, small enough", UNFUSED, single, single, inputs, small=most)
    for name, (single, inputs) in _SINGLE.items():
        after = partial(_after_a_neighbour, single)
        for kind in list(_KINDS)[: 1 + (name in _TRAINED)]:
            full = f"{name}, after a neighbour{kind}"
            yield case(full, UNFUSED, after, after, inputs, **_KINDS[kind])


def _after_a_neighbour(fn: Function, x: Tensor, *others: Tensor) -> Any:
    return fn(x * 0.5, *others)


def _inputs(config: Config, kinds: str, small: int) -> list[Tensor]:
    count, image = small or config.elements, (16, 14, 14) if small else (116, 28, 28)
    length = 256 if small or config.quick else 4096
    shapes = {
        "x": (count // length, length),
        "l": (max(count // (16 * length), 1), 16 * length),
        "w": (length,),
        "i": (max(count // math.prod(image), 1), *image),
    }
    return [
        data.random(shapes[k], torch.float16 if k == "i" else BF16, config.device, between=(-3, 3))
        for k in kinds
    ]


def _workload(
    config: Config,
    peer: str,
    ours: Function,
    theirs: Function,
    kinds: str,
    trains: bool = False,
    small: int = 0,
) -> Workload:
    """A nonzero `small` is the number of elements, and selects wall time: the host is the limit."""
    args = [x.requires_grad_(trains) for x in _inputs(config, kinds, small)]
    incoming = torch.randn_like(args[0])

    def step(fn: Function) -> Call:
        if trains:
            return lambda: torch.autograd.grad(fn(*args), args, incoming)
        return lambda: fn(*args)

    # Dynamo keeps its graphs with a function's code, so each side has a function of its own.
    def our_side(*given: Tensor) -> Any:
        return ours(*given)

    def their_side(*given: Tensor) -> Any:
        return theirs(*given)

    def prepared(fn: Function, fuses: bool = True) -> Call:
        call = step(torch.compile(fn, fullgraph=True, dynamic=False))
        with mock.patch.dict(os.environ, TORCHOPS_FUSE=str(int(fuses))):
            call()
        return call

    def check() -> None:
        for got, wanted in zip(tree_leaves(call()), tree_leaves(step(ours)()), strict=True):
            got, wanted = as_stock(got).float(), as_stock(wanted).float()
            if not (got - wanted).norm() <= 0.01 * wanted.norm():
                raise AssertionError("the result is over 1% off that of the uncompiled function")

    call = prepared(our_side)
    other: Contender = Deferred(partial(prepared, their_side, peer != UNFUSED))
    moved = sum(x.nbytes for x in tree_leaves((args, call())))
    return Workload(
        {OURS: call, peer: step(theirs) if peer == UNCOMPILED else other},
        check,
        "wall" if small else "device",
        None if small or trains else moved,
        record_extra_bytes=False,
    )
