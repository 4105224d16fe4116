"""Times decoders after `nn.fuse` and `nn.to_float8`, and a kernel that writes both layouts."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench import data, timing
from torchops._bench.case import (
    COMPILE,
    EAGER,
    FUSED,
    LIGER,
    OURS,
    TORCHAO,
    TWO_CALLS,
    Call,
    Case,
    Config,
    Contender,
    Deferred,
    Workload,
    compiled,
)
from torchops._bench.workloads import decoders, layers
from torchops._bench.workloads.decoders import Model, ModelCall, Variant
from torchops._bench.workloads.layers import Layer
from torchops._float8 import limits

_TORCHAO_RECIPES = {TORCHAO: "tensorwise", "torchao, by row": "rowwise"}


def cases(config: Config) -> Iterator[Case]:
    """The CPU only emulates float8 products, so it times no model."""
    for name, layer, width in (
        ("RMSNorm", layers.RMS_NORM, 4096),
        ("SwiGLU", layers.SWIGLU, 16384),
    ):
        yield Case(f"{name} in both layouts", partial(_both_layouts, config, layer, width))
    if not (config.cuda or config.quick):
        return
    variants = {"1B": Variant(), "LoRA, autocast": Variant(has_adapters=True, autocasts=True)}
    if config.cuda:
        variants["8B-wide"] = Variant(decoders.WIDE_MODEL)
    for name, variant in variants.items():
        yield Case(name, partial(_training, config, variant, has_peers=config.cuda))
    # The wide model's layers use float8 from 2048 tokens on, and the 1B's from 8192.
    for name, lengths in (("1B", (64, 1024, 2051)), ("8B-wide", (64, 256, 512, 1024))):
        for length in lengths if name in variants else ():
            prepare = partial(
                _training, config, variants[name]._replace(tokens=length), has_peers=False
            )
            yield Case(f"{name}, {4 * length} tokens", prepare)
    yield Case("first use", partial(decoders.first_use, config, "fuse", "to_float8"))
    yield Case("a new length", partial(_new_lengths, config))


def _converted(stock: Model) -> Model:
    return torchops.nn.to_float8(torchops.nn.fuse(copy.deepcopy(stock)))


def _emulated(stock: Model, ids: Tensor) -> Model:
    """Returns a copy that rounds the same operands to float8, in stock torch.

    Those roundings grow through a model's layers, so no fixed tolerance would suit the check.
    """

    def rounded(x: Tensor) -> Tensor:
        scale = x.detach().abs().amax(-1, keepdim=True).float().clamp_min(1e-30) / 448
        return x + (((x.detach() / scale).to(torch.float8_e4m3fn).float() * scale) - x.detach()).to(
            x
        )

    def forward(weight: Tensor, x: Tensor) -> Tensor:
        y = F.linear(rounded(x), rounded(weight))
        if y.requires_grad:
            y.register_hook(rounded)
        return y

    model = copy.deepcopy(stock)
    for layer in model.model.modules():
        is_wide = isinstance(layer, torch.nn.Linear) and min(layer.weight.shape) >= limits.MIN_WIDTH
        if is_wide and limits.pays(
            ids.device, ids.numel(), layer.weight.shape, not layer.weight.requires_grad
        ):
            vars(layer)["forward"] = partial(forward, layer.weight)
    return model


def _with_torchao(stock: Model, recipe: str, job: ModelCall, ids: Tensor) -> Call:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, settings = copy.deepcopy(stock), Float8LinearConfig.from_recipe_name(recipe)
    convert_to_float8_training(model.model, config=settings)
    return decoders.with_compile(model, job, ids)


def _training(config: Config, variant: Variant, *, has_peers: bool) -> Workload:
    job = decoders.train_with_autocast if variant.autocasts else decoders.train
    stock = decoders.new_model(config, variant)
    ids = decoders.new_tokens(config, stock, job, variant.tokens)
    fused = partial(job, torchops.nn.fuse(copy.deepcopy(stock)), ids)
    ours = partial(job, _converted(stock), ids)
    contenders: dict[str, Contender] = {OURS: ours, FUSED: fused}
    if has_peers:
        contenders[EAGER] = partial(job, stock, ids)
        contenders[LIGER] = Deferred(partial(decoders.with_liger, stock, job, ids))
        contenders[COMPILE] = Deferred(partial(decoders.with_compile, stock, job, ids))
    for name, recipe in _TORCHAO_RECIPES.items() if has_peers and not variant.has_adapters else ():
        contenders[name] = Deferred(partial(_with_torchao, stock, recipe, job, ids))

    def check() -> None:
        emulated, wanted = job(_emulated(stock, ids), ids), job(stock, ids).float()
        error, allowed = ((x - wanted).norm() / wanted.norm() for x in (ours(), emulated))
        if not error <= 1.2 * allowed + 0.1:
            raise AssertionError(f"the relative error is {error:.2f}; emulated, {allowed:.2f}")

    return Workload(contenders, check, "wall", record_extra_bytes=False, record_peak_bytes=True)


def _new_lengths(config: Config) -> Workload:
    """Times what the first step of each of several lengths takes beyond the second."""
    stock = decoders.new_model(config)

    def samples(model: Model, first: int) -> list[float]:
        def step(length: int) -> float:
            ids, start = (
                decoders.new_tokens(config, model, decoders.train, length),
                time.perf_counter(),
            )
            decoders.train(model, ids)
            timing.wait(config)
            return time.perf_counter() - start

        step(2112)
        # Each contender has lengths of its own, since attention also prepares for each.
        return [max(step(length) - step(length), 1e-6) for length in range(first, 2112, 6)]

    contenders = {
        OURS: partial(samples, _converted(stock), 2049),
        FUSED: partial(samples, torchops.nn.fuse(stock), 2051),
    }
    return Workload(contenders, lambda: None, "own", record_extra_bytes=False)


def _both_layouts(config: Config, layer: Layer, width: int) -> Workload:
    width = width // 16 if config.quick else width
    x = data.random((config.elements // width, width), torch.bfloat16, config.device)
    args = [x, *[x[0].clone()] * layer.weights]

    def rows(*args: Tensor) -> tuple[Tensor, Tensor]:
        q = torchops.quantize(layer.formula(*args), "fp8")
        return q.data, q.scale

    def both(*args: Tensor) -> tuple[Tensor, ...]:
        codes, scale = rows(*args)
        return codes, scale, codes.t().contiguous()

    def two_calls() -> tuple[Tensor, ...]:
        codes, scale = torchops.transform(rows, *args)
        return codes, scale, torchops.transform(lambda x: x.t().contiguous(), codes)

    def plain(*args: Tensor) -> tuple[Tensor, ...]:
        y = layer.formula(*args).float()
        scale = y.abs().amax(-1, keepdim=True) / 448
        codes = (y / scale).to(torch.float8_e4m3fn)
        return codes, scale, codes.t().contiguous()

    ours = partial(torchops.transform, both, *args)
    return Workload(
        {OURS: ours, TWO_CALLS: two_calls, COMPILE: compiled(plain, *args)},
        lambda: data.assert_same(ours(), two_calls()),
        traffic=sum(each.nbytes for each in (*args, *ours())),
    )
