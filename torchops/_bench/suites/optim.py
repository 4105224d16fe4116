"""Times the optimizers' steps on a model's parameters, and `transform_many` on the same lists."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._bench import data, gpu
from torchops._bench.case import (
    CLIP_ALONE,
    COMPILE,
    OURS,
    TORCHAO,
    UNCLIPPED,
    Call,
    Case,
    Config,
    Contender,
    Deferred,
    Workload,
)
from torchops._dtypes import name_of

FUSED, _FOREACH = "torch fused", "foreach"
BF16, F32 = torch.bfloat16, torch.float32

Shapes = list[tuple[int, ...]]


def _decoder(layers: int, width: int, keys: int, inner: int, words: int, heads: int) -> Shapes:
    """Returns a Llama's parameter shapes. `heads` is 1 with a tied output layer, and 2 without."""
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    layer: Shapes = [*attention, (inner, width), (inner, width), (width, inner), (width,), (width,)]
    return [*[(words, width)] * heads, *layer * layers, (width,)]


def _convolutions() -> Shapes:
    """Returns parameter shapes close to those of ResNet-50."""
    shapes: Shapes = []
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for shape in [(width, 4 * width, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]:
            shapes += [shape, shape[:1], shape[:1]] * blocks
    return shapes


_MODELS = {
    "135M": _decoder(30, 576, 192, 1536, 49152, 1),  # SmolLM2, with 272 tensors
    "1B": _decoder(16, 2048, 2048, 5632, 32000, 2),
    "Llama 3.2 1B": _decoder(16, 2048, 512, 8192, 128256, 1),
    "convolutions, channels_last": _convolutions(),
}


def cases(config: Config) -> Iterator[Case]:
    def case(model: str, dtype: torch.dtype, *, graph: bool = False) -> Case:
        name = f"AdamW, {model}, {name_of(dtype)}" + ", CUDA graph" * graph
        return Case(name, partial(_step, config, model, dtype, graph))

    yield case("135M", BF16)
    if config.cuda:
        yield case("135M", BF16, graph=True)
        yield case("1B", BF16)
        yield case("1B", F32)
    yield case("135M", F32)
    yield case("convolutions, channels_last", BF16)
    for model in ("135M", *["Llama 3.2 1B"] * config.cuda, "convolutions, channels_last"):
        yield Case(f"AdamW8bit, {model}, bfloat16", partial(_byte_step, config, model, BF16))
    yield Case("AdamW8bit, 135M, float32", partial(_byte_step, config, "135M", F32))
    for model in ("135M", *["Llama 3.2 1B"] * config.cuda):
        for kind in (torchops.optim.AdamW, torchops.optim.AdamW8bit):
            yield Case(
                f"{kind.__name__}, {model}, clipping", partial(_clipping, config, model, kind)
            )
    yield Case("transform_many, 135M, bfloat16", partial(_average, config))


def _parameters(config: Config, model: str, dtype: torch.dtype) -> list[Tensor]:
    shapes = _MODELS[model]
    if config.quick:
        shapes = [tuple(min(size, 48) for size in shape) for shape in shapes[:12]]

    def draw(shape: tuple[int, ...]) -> Tensor:
        x = data.random(shape, dtype, config.device, between=(-1, 1))
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x

    params = list(map(draw, shapes))
    for p in params:
        p.requires_grad_().grad = draw(p.shape)
    return params


def _peer(params: list[Tensor], module: str, name: str, **options: Any) -> Call | Deferred:
    def make() -> Call:
        return getattr(importlib.import_module(module), name)(params, 1e-3, **options).step  # type: ignore[no-any-return]

    return Deferred(make)


def _check_first_step(ours: torchops.optim.AdamW, params: list[Tensor]) -> None:
    exact = [p.detach().to(F32, copy=True) for p in params[-9:]]
    for copy, p in zip(exact, params[-9:], strict=True):
        copy.grad = p.grad.float()  # type: ignore[union-attr]
    torch.optim.AdamW(exact).step()
    ours.step()
    for p, wanted in zip(params[-9:], exact, strict=True):
        torch.testing.assert_close(p.float(), wanted, rtol=2 * torch.finfo(p.dtype).eps, atol=1e-6)


def _step(config: Config, model: str, dtype: torch.dtype, graph: bool) -> Workload:
    """The contenders share the parameters, and each has its own state."""
    params = _parameters(config, model, dtype)
    ours, peer = torchops.optim.AdamW(params, capturable=graph), partial(_peer, params)
    check = partial(_check_first_step, ours, params)
    contenders = {
        OURS: ours.step,
        FUSED: peer("torch.optim", "AdamW", fused=True, capturable=graph),
    }
    if graph:
        contenders = {name: gpu.graphed(step) for name, step in contenders.items()}
    else:
        contenders["optimi"] = peer("optimi", "AdamW")
    # torchao compiles its step for each shape, so skipping torch.compile skips it too.
    if config.cuda and dtype == BF16 and model in ("135M", "1B") and not graph:
        if COMPILE not in config.skip:
            contenders[TORCHAO] = peer("torchao.optim", "_AdamW", bf16_stochastic_round=True)
    return Workload(
        contenders, check, "wall", 7 * sum(p.nbytes for p in params), record_extra_bytes=not graph
    )


def _byte_step(config: Config, model: str, dtype: torch.dtype) -> Workload:
    """The 8-bit peers get other parameters, because bitsandbytes makes its own contiguous."""
    params = _parameters(config, model, dtype)
    ours = torchops.optim.AdamW8bit(params)
    on_copies = partial(_peer, _parameters(config, model, dtype))
    contenders = {
        OURS: ours.step,
        FUSED: _peer(params, "torch.optim", "AdamW", fused=True),
        "bitsandbytes": on_copies("bitsandbytes.optim", "AdamW8bit"),
    }
    if config.cuda:
        # By default FlashOptim also keeps a correction term for each weight, and refuses float32.
        if dtype != F32:
            contenders["FlashOptim"] = on_copies("flashoptim", "FlashAdamW")
        contenders["FlashOptim, no correction"] = on_copies(
            "flashoptim", "FlashAdamW", master_weight_bits=None
        )
    values = sum(p.numel() for p in params)

    def state_for_a_value() -> float:
        return sum(x.nbytes for own in ours.state.values() for x in own.values()) / values

    return Workload(
        contenders,
        partial(_check_first_step, ours, params),
        "wall",
        values * (3 * dtype.itemsize + 4),
        metrics={"bytes of state for a value": state_for_a_value},
    )


def _clipping(config: Config, model: str, kind: type[torchops.optim.AdamW]) -> Workload:
    """`clip_grad_norm_` scales the gradients in place, which changes no contender's time."""
    params = _parameters(config, model, BF16)
    ours, fused = kind(params, max_grad_norm=1.0), torch.optim.AdamW(params, fused=True)
    clip = partial(torch.nn.utils.clip_grad_norm_, params, 1.0)

    def check() -> None:
        ours.step()
        norms = [torch.linalg.vector_norm(p.grad, dtype=torch.float64) for p in params]
        wanted = torch.stack(norms).norm().float()
        torch.testing.assert_close(ours.grad_norm, wanted, rtol=1e-5, atol=0)

    contenders: dict[str, Contender] = {
        OURS: ours.step,
        FUSED: lambda: (clip(), fused.step()),
        UNCLIPPED: kind(params).step,
        CLIP_ALONE: clip,
    }
    return Workload(contenders, check, "wall")


def _toward(average: Tensor, x: Tensor, decay: float) -> Tensor:
    return average + (1 - decay) * (x - average)


def _average(config: Config) -> Workload:
    """The job is to update an exponential moving average of the weights."""
    weights, averages = ([p.detach() for p in _parameters(config, "135M", BF16)] for _ in range(2))

    def ours() -> Any:
        return torchops.transform_many(_toward, averages, weights, 0.75, out=averages)

    def check() -> None:
        wanted = _toward(averages[-2].float(), weights[-2].float(), 0.75).to(BF16)
        data.assert_same(ours()[-2], wanted)

    contenders = {OURS: ours, _FOREACH: lambda: torch._foreach_lerp_(averages, weights, 0.25)}
    return Workload(contenders, check, "wall", 3 * sum(x.nbytes for x in weights))
