"""Times `transform` on norms, softmax, rotary embeddings and SwiGLU, forward and backward."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from torchops._bench import data
from torchops._bench.case import (
    Case,
    Config,
)
from torchops._bench.workloads import first_call, layers, passes
from torchops._bench.workloads.layers import Layer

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


def cases(config: Config) -> Iterator[Case]:
    dtype = torch.bfloat16 if config.cuda else torch.float32
    random = partial(data.random, dtype=dtype, device=config.device, between=(-3, 3))

    def rows(layer: Layer, length: int, count: int = config.elements) -> passes.Inputs:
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
                partial(passes.forward, config, layer, rows(layer, length)),
                "RMSNorm, as a formula" if (name, length) == _HEADLINE else None,
            )
        for name, layer in {**_NORMS, "gelu(x + bias)": layers.BIAS_GELU}.items():
            yield Case(
                f"{name} {length} backward",
                partial(passes.backward, config, layer, rows(layer, length)),
                "RMSNorm's backward" if (name, length) == _HEADLINE else None,
            )
    for name, layer, inputs, tracked in [
        ("rotary", layers.ROTARY, heads, 2),
        ("SwiGLU", layers.SWIGLU, rows(layers.SWIGLU, 2 * 4096), 1),
    ]:
        yield Case(name, partial(passes.forward, config, layer, inputs))
        yield Case(f"{name} backward", partial(passes.backward, config, layer, inputs, tracked))
    yield Case(
        "small call, RMSNorm",
        partial(
            passes.forward, config, layers.RMS_NORM, rows(layers.RMS_NORM, 1024, 2**13), small=True
        ),
    )
    yield Case(
        "first call, RMSNorm", partial(first_call.workload, config, cached=False, on_rows=True)
    )
