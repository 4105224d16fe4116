"""Times `transform` on norms, softmax, rotary embeddings and SwiGLU, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._bench import data, gpu
from torchops._bench.case import (
    COMPILE,
    EAGER,
    LIGER,
    OURS,
    Call,
    Case,
    Config,
    Contender,
    Deferred,
    Workload,
    compiled,
)
from torchops._bench.workloads import first_call, layers
from torchops._bench.workloads.layers import Layer
from torchops._torch import tree_leaves

_NORMS = {"RMSNorm": layers.RMS_NORM, "LayerNorm": layers.LAYER_NORM, "softmax": layers.SOFTMAX}
_LENGTHS = (
    *(64, 128, 576, 1024, 4096, 5120, 7168, 8192, 16384),
    *(1001, 4097),  # odd
    *(32768, 131072, 262144),  # long
    50257,  # long and odd
)
_HEADLINE = ("RMSNorm", 4096)
_CPU_LENGTHS = (64, 4096, 1001)
_HEAD, _HEADS, _KEY_HEADS = 128, 32, 8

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

    for length in _LENGTHS if config.cuda and not config.quick else _CPU_LENGTHS:
        for name, layer in _NORMS.items():
            yield Case(
                f"{name} {length}",
                partial(_forward, config, layer, rows(layer, length)),
                "RMSNorm, as a formula" if (name, length) == _HEADLINE else None,
            )
        for name, layer in {**_NORMS, "gelu(x + bias)": layers.BIAS_GELU}.items():
            yield Case(
                f"{name} {length} backward",
                partial(_backward, config, layer, rows(layer, length)),
                "RMSNorm's backward" if (name, length) == _HEADLINE else None,
            )
    for name, layer, inputs, tracked in [
        ("rotary", layers.ROTARY, heads, 2),
        ("SwiGLU", layers.SWIGLU, rows(layers.SWIGLU, 2 * 4096), 1),
    ]:
        yield Case(name, partial(_forward, config, layer, inputs))
        yield Case(f"{name} backward", partial(_backward, config, layer, inputs, tracked))
    yield Case(
        "small call, RMSNorm",
        partial(_forward, config, layers.RMS_NORM, rows(layers.RMS_NORM, 1024, 2**13), small=True),
    )
    yield Case(
        "first call, RMSNorm", partial(first_call.workload, config, cached=False, on_rows=True)
    )


def _forward_factories(
    config: Config, layer: Layer, args: Sequence[Tensor]
) -> dict[str, Callable[[], Call]]:
    """Returns, for each contender, a function that sets up its forward call and returns it."""
    functions: dict[str, Call] = {
        OURS: partial(torchops.transform, layer.formula),
        EAGER: layer.eager,
    }
    factories: dict[str, Callable[[], Call]] = {
        name: partial(partial, fn, *args) for name, fn in functions.items()
    }
    factories[COMPILE] = compiled(layer.formula, *args).make
    if layer.liger and config.cuda:
        factories[LIGER] = partial(partial, layer.liger, *args)
    return factories


def _forward(config: Config, layer: Layer, inputs: Inputs, small: bool = False) -> Workload:
    args = inputs()
    ours = partial(torchops.transform, layer.formula, *args)
    return Workload(
        {name: Deferred(make) for name, make in _forward_factories(config, layer, args).items()},
        check=lambda: _assert_near(ours(), layer.formula(*(x.float() for x in args))),
        clock="wall" if small else "device",
        traffic=None if small else _bytes(args, ours()),
    )


def _backward(config: Config, layer: Layer, inputs: Inputs, tracked: int | None = None) -> Workload:
    args = inputs()
    moving = [x.requires_grad_() for x in args[:tracked]]
    incoming = [torch.randn_like(y) for y in tree_leaves(layer.formula(*args))]

    def backward(make: Callable[[], Call]) -> Call:
        # Liger overwrites the incoming gradient, so each contender has its own.
        results, given = make()(), [g.clone() for g in incoming]
        return lambda: torch.autograd.grad(results, moving, given, retain_graph=True)

    factories = _forward_factories(config, layer, args)
    ours = backward(factories[OURS])

    def check() -> None:
        wide = [x.detach().float().requires_grad_() for x in args]
        gradients = [g.float() for g in incoming]
        _assert_near(ours(), torch.autograd.grad(layer.formula(*wide), wide[:tracked], gradients))

    contenders: dict[str, Contender] = {
        name: Deferred(partial(backward, make)) for name, make in factories.items()
    }
    # The rotary embedding is linear, so its backward need not read q and k.
    read = args[tracked:] if layer is layers.ROTARY else args
    metrics = {"partial_sums": lambda: gpu.extra_bytes(ours)} if config.cuda else {}
    return Workload(
        contenders,
        check,
        traffic=_bytes(read, incoming, moving),
        record_extra_bytes=False,
        metrics=metrics,
    )


def _bytes(*tensors: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(tensors))


def _assert_near(ours: Any, expected: Any) -> None:
    """Allows an error relative to the largest result, as a sum's error grows with its terms."""
    for got, wanted in zip(tree_leaves(ours), tree_leaves(expected), strict=True):
        relative = max(torch.finfo(got.dtype).eps, 1e-5)
        slack = relative * wanted.abs() + 1e-4 * wanted.abs().max()
        if not ((got - wanted).abs() <= slack).all():
            raise AssertionError(f"a result of shape {tuple(got.shape)} differs from torch's")
