"""transform on rows: norms, softmax, rotary embeddings and gates, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._bench import data, first_call, gpu, layers
from torchops._bench.case import (
    COMPILE,
    COPY,
    EAGER,
    OURS,
    Call,
    Case,
    Config,
    Contender,
    Deferred,
    Target,
    Work,
    at_most,
    compiled,
    speedup,
)
from torchops._bench.layers import Layer
from torchops._torch import tree_leaves

LIGER = "Liger"

_NORMS = {"RMSNorm": layers.RMS_NORM, "LayerNorm": layers.LAYER_NORM, "softmax": layers.SOFTMAX}
# Kinds of row, with their lengths and the share of a copy's bandwidth that a forward must reach.
_LENGTHS = {
    "rows of 64 to 16384": ((64, 128, 576, 1024, 4096, 5120, 7168, 8192, 16384), 0.95),
    "odd rows": ((1001, 4097), 0.85),
    "long rows": ((32768, 131072, 262144), 0.75),
    "long odd rows": ((50257,), 0.75),
}
_HEADLINE = ("RMSNorm", 4096)
_CPU_LENGTHS = (64, 1001, 4096)
_HEAD, _HEADS, _KEY_HEADS = 128, 32, 8
_PARTIAL_SUMS = at_most("rows, partial sums", 2**25, "partial_sums")

Inputs = Callable[[], list[Tensor]]


def cases(config: Config) -> Iterator[Case]:
    dtype = torch.bfloat16 if config.cuda else torch.float32
    random = partial(data.random, dtype=dtype, device=config.device, between=(-3, 3))

    def rows(layer: Layer, length: int, count: int = config.elements) -> Inputs:
        shapes = [(max(count // length, 2), length), *[(length,)] * layer.weights]
        return lambda: [random(shape) for shape in shapes]

    def heads() -> list[Tensor]:
        positions = config.elements // (4 * _HEADS * _HEAD)
        q, k = (random((4, positions, n, _HEAD)).transpose(1, 2) for n in (_HEADS, _KEY_HEADS))
        angles = random((1, positions, _HEAD // 2)).repeat(1, 1, 2)
        return [q, k, angles.cos(), angles.sin()]

    def targets(label: str, share: float | None, races: bool) -> list[Target]:
        if not config.cuda:
            return [speedup("rows, against torch.compile", 1 / 1.1, COMPILE)]
        peers = (EAGER, COMPILE, LIGER)
        found = [speedup("rows, against the best peer", 1 / 1.03, *peers)] if races else []
        return found + ([speedup(f"rows, {label}", share, COPY)] if share else [])

    for kind, (lengths, share) in _LENGTHS.items():
        for length in lengths:
            if length not in _CPU_LENGTHS and (config.quick or not config.cuda):
                continue
            for name, layer in _NORMS.items():
                yield Case(
                    f"{name} {length}",
                    partial(_forward, config, layer, rows(layer, length)),
                    targets(f"forward, {kind}", share, True),
                    "RMSNorm, as a formula" if (name, length) == _HEADLINE else None,
                )
            for name, layer in {**_NORMS, "gelu(x + bias)": layers.BIAS_GELU}.items():
                yield Case(
                    f"{name} {length} backward",
                    partial(_backward, config, layer, rows(layer, length)),
                    targets(f"backward, {kind}", 0.85 if share == 0.95 else None, True)
                    + [_PARTIAL_SUMS] * config.cuda,
                    "RMSNorm's backward" if (name, length) == _HEADLINE else None,
                )
    for name, layer, inputs, tracked in [
        ("rotary", layers.ROTARY, heads, 2),
        ("SwiGLU", layers.SWIGLU, rows(layers.SWIGLU, 2 * 4096), 1),
    ]:
        cut = targets("rotary and SwiGLU", 0.9, False)
        yield Case(name, partial(_forward, config, layer, inputs), cut)
        yield Case(f"{name} backward", partial(_backward, config, layer, inputs, tracked), cut)
    yield Case(
        "small call, RMSNorm",
        partial(_forward, config, layers.RMS_NORM, rows(layers.RMS_NORM, 1024, 2**13), small=True),
        [speedup("rows, a small call", 1, EAGER)],
    )
    yield Case(
        "first call, RMSNorm",
        partial(first_call.work, config, cached=False, on_rows=True),
        [at_most("rows, first call", 0.5 if config.cuda else 1.5)],
    )


def _ways(config: Config, layer: Layer, args: Sequence[Tensor]) -> dict[str, Callable[[], Call]]:
    """For each contender, what sets up its forward."""
    functions: dict[str, Call] = {
        OURS: partial(torchops.transform, layer.formula),
        EAGER: layer.eager,
    }
    ways: dict[str, Callable[[], Call]] = {
        name: partial(partial, fn, *args) for name, fn in functions.items()
    }
    ways[COMPILE] = compiled(layer.formula, *args).make
    if layer.liger and config.cuda:
        ways[LIGER] = partial(partial, layer.liger, *args)
    return ways


def _forward(config: Config, layer: Layer, inputs: Inputs, small: bool = False) -> Work:
    args = inputs()
    ours = partial(torchops.transform, layer.formula, *args)
    return Work(
        {name: Deferred(make) for name, make in _ways(config, layer, args).items()},
        check=lambda: _assert_near(ours(), layer.formula(*(x.float() for x in args))),
        clock="wall" if small else "device",
        traffic=None if small else _bytes(args, ours()),
    )


def _backward(config: Config, layer: Layer, inputs: Inputs, tracked: int | None = None) -> Work:
    args = inputs()
    moving = [x.requires_grad_() for x in args[:tracked]]
    incoming = [torch.randn_like(y) for y in tree_leaves(layer.formula(*args))]

    def backward(make: Callable[[], Call]) -> Call:
        # Liger overwrites the incoming gradient, so each contender has its own.
        results, given = make()(), [g.clone() for g in incoming]
        return lambda: torch.autograd.grad(results, moving, given, retain_graph=True)

    ways = _ways(config, layer, args)
    ours = backward(ways[OURS])

    def check() -> None:
        wide = [x.detach().float().requires_grad_() for x in args]
        gradients = [g.float() for g in incoming]
        _assert_near(ours(), torch.autograd.grad(layer.formula(*wide), wide[:tracked], gradients))

    contenders: dict[str, Contender] = {
        name: Deferred(partial(backward, make)) for name, make in ways.items()
    }
    # The rotary embedding is linear, so its backward need not read q and k.
    read = args[tracked:] if layer is layers.ROTARY else args
    facts = {"partial_sums": lambda: gpu.extra_bytes(ours)} if config.cuda else {}
    return Work(contenders, check, traffic=_bytes(read, incoming, moving), lean=False, facts=facts)


def _bytes(*tensors: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(tensors))


def _assert_near(ours: Any, expected: Any) -> None:
    """A sum's error goes with the size of its terms, for which the largest result stands."""
    for got, wanted in zip(tree_leaves(ours), tree_leaves(expected), strict=True):
        relative = max(torch.finfo(got.dtype).eps, 1e-5)
        slack = relative * wanted.abs() + 1e-4 * wanted.abs().max()
        if not ((got - wanted).abs() <= slack).all():
            raise AssertionError(f"a result of shape {tuple(got.shape)} differs from torch's")
