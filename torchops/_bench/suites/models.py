"""Times torchvision's ShuffleNetV2 1.0x, stock and after `fuse_shuffles`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

import torchops
from torchops._bench import data, gpu
from torchops._bench.case import (
    COMPILE,
    EAGER,
    OURS,
    Call,
    Case,
    Config,
    Deferred,
    Workload,
    compiled,
)


def cases(config: Config) -> Iterator[Case]:
    batch = 2 if config.quick else 256 if config.cuda else 16
    how = ", CUDA graph" if config.cuda else ""
    for layout in data.LAYOUTS:
        yield Case(
            f"batch {batch} {layout}{how}",
            partial(_inference, config, batch, layout, graph=config.cuda),
        )
    yield Case(
        f"batch {batch} NHWC, compiled{how}",
        partial(_inference, config, batch, "NHWC", graph=config.cuda, compile=True),
        requires=COMPILE,
    )
    yield Case("batch 1 NHWC", partial(_inference, config, 1, "NHWC", graph=False))
    if config.cuda:
        yield Case(f"batch 1 NHWC{how}", partial(_inference, config, 1, "NHWC", graph=True))
    yield Case(f"batch {batch} NHWC, training step", partial(_training, config, batch))


def _inference(
    config: Config, batch: int, layout: str, *, graph: bool, compile: bool = False
) -> Workload:
    exact, images = _model(config, layout).eval(), _images(config, batch, layout)
    dtype = torch.float16 if config.cuda else torch.float32
    stock, x = copy.deepcopy(exact).to(dtype).requires_grad_(False), images.to(dtype)
    fused = torchops.nn.fuse_shuffles(copy.deepcopy(stock))

    ours: Call = compiled(fused, x).make() if compile else partial(fused, x)
    theirs: Call | Deferred = compiled(stock, x) if compile else partial(stock, x)
    contenders = {OURS: ours, COMPILE if compile else EAGER: theirs}

    def check() -> None:
        with torch.no_grad():
            expected = exact(images)
        data.assert_as_close(ours(), stock(x), expected)

    if graph:
        contenders = {name: gpu.graphed(each) for name, each in contenders.items()}
    return Workload(
        contenders, check, clock="device" if graph else "wall", record_extra_bytes=False
    )


def _training(config: Config, batch: int) -> Workload:
    """A step is SGD on float32 weights, under bfloat16 autocast on the GPU."""
    stock, x = _model(config, "NHWC"), _images(config, batch, "NHWC")
    fused = torchops.nn.fuse_shuffles(copy.deepcopy(stock))
    labels = torch.randint(1000, (batch,), device=config.device)

    def forward(model: Module) -> Tensor:
        with torch.autocast(config.device.type, torch.bfloat16, enabled=config.cuda):
            scores: Tensor = model(x)
        return scores.float()

    def step(model: Module, optimizer: torch.optim.Optimizer) -> None:
        F.cross_entropy(forward(model), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    def check() -> None:
        with torch.no_grad():
            data.assert_as_close(forward(fused), forward(stock), stock(x))

    contenders = {
        name: partial(step, model, torch.optim.SGD(model.parameters(), lr=1e-3))
        for name, model in {OURS: fused, EAGER: stock}.items()
    }
    return Workload(contenders, check, clock="wall", record_extra_bytes=False)


def _images(config: Config, batch: int, layout: str) -> Tensor:
    side = 64 if config.quick else 224
    shape = (batch, 3, side, side)
    return data.random(shape, torch.float32, config.device, between=(-2, 2), layout=layout)


def _model(config: Config, layout: str) -> Module:
    """Returns a model with random weights, and batch norm statistics from one batch.

    With the default statistics, the activations would fade to zero.
    """
    from torchvision.models import shufflenet_v2_x1_0

    model: Module = shufflenet_v2_x1_0().to(config.device, memory_format=data.LAYOUTS[layout])
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(_images(config, 8, layout))
    return model
