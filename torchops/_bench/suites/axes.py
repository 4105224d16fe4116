"""Times `transform` on views, and on reductions along other axes than the last."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._bench import data
from torchops._bench.case import Case, Config
from torchops._bench.workloads import layers, passes
from torchops._bench.workloads.layers import Layer

_HEAD, _HEADS, _GROUPS = 128, 32, 32
_HIDDEN, _CHOICES = 2048, 8  # Qwen3-MoE has this width, and this many experts for each token.
# These are the channels and the side of Stable Diffusion's UNet at three levels, and of its
# decoder.
_DIFFUSION = ((320, 64), (640, 32), (1280, 16), (128, 512))
# These are the channels and the side of ConvNeXt's stages, and of a segmentation model's classes.
_CHANNELS = ((96, 56), (256, 64), (768, 14), (21, 256))


def _interleaved_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def _head_norm(x: Tensor, weight: Tensor) -> Tensor:
    return layers.rms_norm(x.view(*x.shape[:-1], -1, _HEAD), weight).flatten(-2)


def _channel_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(1, keepdim=True)
    scale = torch.rsqrt(centred.square().mean(1, keepdim=True) + 1e-6)
    return centred * scale * weight[:, None, None] + bias[:, None, None]


def _weighted_rows(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return (x[index.long()].view(*weights.shape, -1) * weights[..., None]).sum(1)


_GATE = Layer(lambda x: F.silu(x[..., ::2]) * x[..., 1::2])
_GROUP_NORM = Layer(lambda x, weight, bias: F.silu(F.group_norm(x, _GROUPS, weight, bias)))
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum of the leading dimensions": lambda x: x.sum((0, 1)),
    "mean of the leading dimensions": lambda x: x.mean((0, 1)),
    "maximum of the leading dimensions": lambda x: x.amax((0, 1)),
    "sum of everything": lambda x: x.sum(),
    "mean of everything": lambda x: x.mean(),
    "maximum of everything": lambda x: x.max(),
}


def cases(config: Config) -> Iterator[Case]:
    dtype = torch.bfloat16 if config.cuda else torch.float32
    random = partial(data.random, dtype=dtype, device=config.device, between=(-3, 3))

    def batch(*shape: int, weights: int = 0, layout: str | None = None) -> passes.Inputs:
        """The first input has as many of that shape as make up a large tensor."""
        whole = (max(config.elements // torch.Size(shape).numel(), 1), *shape)
        return lambda: [random(whole, layout=layout), *(random(shape[0]) for _ in range(weights))]

    def both(
        name: str, layer: Layer, inputs: passes.Inputs, tracked: int | None = None
    ) -> Iterator[Case]:
        yield Case(name, partial(passes.forward, config, layer, inputs))
        yield Case(f"{name} backward", partial(passes.backward, config, layer, inputs, tracked))

    positions = 4 if config.quick else 2048 if config.cuda else 256
    tokens = batch(positions, _HEADS * _HEAD)

    def heads() -> list[Tensor]:
        angles = random((positions, 1, _HEAD // 2))
        return [*batch(positions, _HEADS, _HEAD)(), angles.cos(), angles.sin()]

    yield from both("interleaved rotary", Layer(_interleaved_rotary, is_linear=True), heads, 1)
    yield from both("interleaved gate", _GATE, tokens)
    yield from both("norm of each head", Layer(_head_norm), lambda: [*tokens(), random(_HEAD)])

    def shuffled() -> list[Tensor]:
        (rows,) = batch(_CHOICES, _HIDDEN)()
        order = torch.randperm(len(rows) * _CHOICES, device=config.device)
        return [rows.flatten(0, 1), order, random((len(rows), _CHOICES))]

    # Both functions convert the index, because the check passes every argument as float32.
    gather = Layer(lambda x, index: x[index.long()])
    yield Case("gather of rows", partial(passes.forward, config, gather, lambda: shuffled()[:2]))
    weighted = Layer(_weighted_rows)
    yield Case("weighted sum of gathered rows", partial(passes.forward, config, weighted, shuffled))
    for name, reduction in _REDUCTIONS.items():
        yield Case(name, partial(passes.forward, config, Layer(reduction), tokens))
    for channels, side in _DIFFUSION[: 4 if config.cuda and not config.quick else 1]:
        side = 4 if config.quick else side
        for layout in data.LAYOUTS:
            images = batch(channels, side, side, weights=2, layout=layout)
            yield from both(
                f"GroupNorm and SiLU, {layout}, {channels}x{side}x{side}", _GROUP_NORM, images
            )
    for channels, side in _CHANNELS[: 4 if config.cuda and not config.quick else 1]:
        shape = data.shape_name((channels, side, side))
        softmax = Layer(lambda x: x.softmax(1))
        yield from both(f"softmax of channels, {shape}", softmax, batch(channels, side, side))
        images = batch(channels, side, side, weights=2)
        yield from both(f"LayerNorm of channels, {shape}", Layer(_channel_norm), images)
    for factor in (2, 3, 4):
        up, down = (
            Layer(partial(F.pixel_shuffle, upscale_factor=factor)),
            Layer(partial(F.pixel_unshuffle, downscale_factor=factor)),
        )
        side = 8 if config.quick else 128
        small, large = batch(16 * factor**2, side, side), batch(16, side * factor, side * factor)
        yield Case(f"pixel_shuffle by {factor}", partial(passes.forward, config, up, small))
        yield Case(f"pixel_unshuffle by {factor}", partial(passes.forward, config, down, large))
