"""The forward and the backward of a layer, through `transform` and through its peers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._bench import gpu
from torchops._bench.case import (
    COMPILE,
    EAGER,
    LIGER,
    OURS,
    Call,
    Config,
    Contender,
    Deferred,
    Workload,
    compiled,
)
from torchops._bench.workloads.layers import Layer
from torchops._torch import tree_leaves

Inputs = Callable[[], list[Tensor]]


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


def forward(config: Config, layer: Layer, inputs: Inputs, small: bool = False) -> Workload:
    args = inputs()
    ours = partial(torchops.transform, layer.formula, *args)
    return Workload(
        {name: Deferred(make) for name, make in _forward_factories(config, layer, args).items()},
        check=lambda: _assert_near(ours(), layer.formula(*(x.float() for x in args))),
        clock="wall" if small else "device",
        traffic=None if small else _bytes(args, ours()),
    )


def backward(config: Config, layer: Layer, inputs: Inputs, tracked: int | None = None) -> Workload:
    args = inputs()
    moving = [x.requires_grad_() for x in args[:tracked]]
    incoming = [torch.randn_like(y) for y in tree_leaves(layer.formula(*args))]

    def differentiate(make: Callable[[], Call]) -> Call:
        # Liger overwrites the incoming gradient, so each contender has its own, in its own layout.
        results = tree_leaves(make()())
        given = [torch.empty_like(y).copy_(g) for y, g in zip(results, incoming, strict=True)]
        return lambda: torch.autograd.grad(results, moving, given, retain_graph=True)

    factories = _forward_factories(config, layer, args)
    ours = differentiate(factories[OURS])

    def check() -> None:
        wide = [x.detach().float().requires_grad_() for x in args]
        gradients = [g.float() for g in incoming]
        _assert_near(ours(), torch.autograd.grad(layer.formula(*wide), wide[:tracked], gradients))

    contenders: dict[str, Contender] = {
        name: Deferred(partial(differentiate, make)) for name, make in factories.items()
    }
    read = args[tracked:] if layer.is_linear else args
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
