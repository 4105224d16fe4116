"""Times decoders after `nn.fuse`, beside the stock model: eager, patched by Liger, and compiled."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._bench import data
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
)
from torchops._bench.workloads import decoders
from torchops._bench.workloads.decoders import Model, ModelCall, Variant

_SMALL_MODEL: dict[str, Any] = {  # This is the shape of SmolLM2-135M.
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
_EXPERTS_MODEL: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "vocab_size": 32000,
}


def cases(config: Config) -> Iterator[Case]:
    for name, job in (("forward and backward", decoders.train), ("one token", decoders.decode)):
        yield Case(name, partial(_workload, config, job, compiles=False))
        yield Case(
            f"{name}, layers compiled",
            partial(_workload, config, job, compiles=True),
            requires=COMPILE,
        )
    variants = {"LoRA": Variant(has_adapters=True)}
    if config.cuda:
        variants |= {
            "LoRA, autocast": Variant(has_adapters=True, autocasts=True),
            "LoRA, 135M": Variant(_SMALL_MODEL, 256, has_adapters=True, autocasts=True),
            "experts": Variant(_EXPERTS_MODEL),
        }
    for name, variant in variants.items():
        job = decoders.train_with_autocast if variant.autocasts else decoders.train
        yield Case(name, partial(_workload, config, job, variant, compiles=False))
    yield Case("first use", partial(decoders.first_use, config, "fuse"))


def _check(ours: Call, stock: Model, job: ModelCall, ids: Tensor) -> None:
    # The whole batch in float32 would not fit the GPU, so each sequence runs alone.
    wide = copy.deepcopy(stock).float()
    exact = torch.stack([job(wide, sequence) for sequence in ids.split(1)]).mean(0)
    data.assert_as_close(ours(), job(stock, ids), exact)


def _workload(
    config: Config, job: ModelCall, variant: Variant = decoders.PLAIN, *, compiles: bool
) -> Workload:
    """With `compiles`, the fused model is compiled, and its only peer is the compiled stock one."""
    stock = decoders.new_model(config, variant)
    fused, ids = (
        torchops.nn.fuse(copy.deepcopy(stock)),
        decoders.new_tokens(config, stock, job, variant.tokens),
    )
    ours = decoders.with_compile(fused, job, ids) if compiles else partial(job, fused, ids)
    contenders: dict[str, Contender] = {OURS: ours}
    if not compiles:
        contenders[EAGER] = partial(job, stock, ids)
    if not compiles and config.cuda:
        contenders[LIGER] = Deferred(partial(decoders.with_liger, stock, job, ids))
    if compiles or (job is not decoders.decode and not variant.settings):
        contenders[COMPILE] = Deferred(partial(decoders.with_compile, stock, job, ids))
    check = partial(_check, ours, stock, job, ids)
    return Workload(
        contenders,
        check,
        "wall",
        record_extra_bytes=False,
        record_peak_bytes=job is not decoders.decode,
    )
