"""The decoders that the suites train, their jobs, and their forms under Liger and torch.compile."""

from __future__ import annotations

import copy
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchops
from torchops._bench import timing
from torchops._bench.case import (
    OURS,
    Call,
    Config,
    Workload,
)

Model = Any
ModelCall = Callable[[Model, Tensor], Tensor]

GPU_MODEL: dict[str, Any] = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
WIDE_MODEL: dict[str, Any] = GPU_MODEL | {  # These are 8 of the 32 layers of Llama 3 8B.
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "tie_word_embeddings": False,
}
CPU_MODEL: dict[str, Any] = {
    "num_hidden_layers": 6,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_attention_heads": 6,
    "vocab_size": 4000,
}


class Variant(NamedTuple):
    """A model and its batch. The default is the device's usual Llama, with all weights trained."""

    settings: dict[str, Any] | None = None
    tokens: int | None = None
    has_adapters: bool = False
    autocasts: bool = False


PLAIN = Variant()


def new_model(config: Config, variant: Variant = PLAIN, layers: int | None = None) -> Model:
    """By default, returns a Llama 3.2 1B in bfloat16 on the GPU, and a narrower one on the CPU."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {"model_type": "llama"} | (
        variant.settings or (GPU_MODEL if config.cuda else CPU_MODEL)
    )
    if depth := 1 if config.quick else layers:
        settings = settings | {"num_hidden_layers": depth}
    with config.device:
        dtype = torch.bfloat16 if config.cuda else torch.float32
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=dtype)
    return (with_adapters(model) if variant.has_adapters else model).train()


def with_adapters(model: Model) -> Model:
    import peft

    # With peft's zeros for the up projections, the check would see no adapter.
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapters).get_base_model()


def new_tokens(config: Config, model: Model, job: ModelCall, length: int | None = None) -> Tensor:
    shape = (1, 16) if config.quick else (4, length or 2048) if config.cuda else (2, 256)
    words = model.config.vocab_size
    return torch.randint(words, (1, 1) if job is decode else shape, device=config.device)


def train(model: Model, ids: Tensor) -> Tensor:
    return _backward(model, _loss(model, ids))


def train_with_autocast(model: Model, ids: Tensor) -> Tensor:
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=model.dtype != torch.float32):
        loss = _loss(model, ids)
    return _backward(model, loss)


def _loss(model: Model, ids: Tensor) -> Any:
    if hasattr(model, "compiled_head"):
        return model.compiled_head(model.model(ids).last_hidden_state, ids)
    return model(ids, labels=ids, use_cache=False).loss


def _backward(model: Model, loss: Any) -> Tensor:
    """Returns a gradient of the first layer for the check, and drops the others."""
    loss.backward()
    # As in an optimizer, the list is made once: `zero_grad` searches 2000 modules with adapters.
    if not hasattr(model, "trained"):
        model.trained = [p for p in model.parameters() if p.requires_grad]
    grad: Tensor = model.trained[8].grad
    for p in model.trained:
        p.grad = None
    return grad


def decode(model: Model, ids: Tensor) -> Tensor:
    with torch.no_grad():
        return model(ids).logits  # type: ignore[no-any-return]


def with_liger(stock: Model, job: ModelCall, ids: Tensor) -> Call:
    """Returns the job on a copy with Liger's default patch, which fuses the head with its loss.

    The patch also replaces globals of transformers' module, which all contenders share. So the
    replacements are put in place only during this contender's calls.
    """
    liger = importlib.import_module("liger_kernel.transformers")
    apply = getattr(liger, f"apply_liger_kernel_to_{stock.config.model_type}")
    model, home = copy.deepcopy(stock), vars(sys.modules[type(stock).__module__])
    before = dict(home)
    try:
        apply(model=model)
    finally:
        patches = {name: home[name] for name in before if home[name] is not before[name]}
        originals = {name: before[name] for name in patches}
        home.update(originals)

    def call() -> Tensor:
        home.update(patches)
        try:
            return job(model, ids)
        finally:
            home.update(originals)

    return call


def with_compile(given: Model, job: ModelCall, ids: Tensor) -> Call:
    """Returns the job on a copy with compiled layers. Training also compiles the head and loss."""
    model = copy.deepcopy(given)
    # With a KV cache, Dynamo would guard on each layer's index, and compile every layer anew.
    model.config.use_cache = False
    for layer in model.model.layers:
        layer.compile(fullgraph=True, dynamic=False)
    if job is decode:
        return partial(job, model, ids)
    head, loss_of, words = model.lm_head, model.loss_function, model.config.vocab_size
    # The last norm belongs to the compiled head, so the body must end before it.
    norm, model.model.norm = model.model.norm, torch.nn.Identity()
    model.last_norm = norm  # The list of trained parameters must still find the norm's weight.

    @torch.compile(fullgraph=True, dynamic=False)
    def loss(hidden: Tensor, labels: Tensor) -> Any:
        return loss_of(head(norm(hidden)), labels, words)

    model.compiled_head = loss
    return partial(job, model, ids)


def first_use(config: Config, *functions: str) -> Workload:
    """Times the first use of these functions of torchops.nn, in a new process."""

    samples = partial(timing.in_new_process, __name__, str(config.device), *functions)
    return Workload({OURS: samples}, lambda: None, "own", record_extra_bytes=False)


def _time_the_first_use(config: Config, functions: list[str]) -> float:
    """Returns the seconds that the functions add to a first step and token, with no cache."""
    model = new_model(config, layers=2)

    def both_jobs(fuses: bool = False) -> float:
        start = time.perf_counter()
        for name in functions if fuses else ():
            getattr(torchops.nn, name)(model)
        for job in (train, decode):
            job(model, new_tokens(config, model, job))
        timing.wait(config)
        return time.perf_counter() - start

    both_jobs()
    with tempfile.TemporaryDirectory() as os.environ["TORCHOPS_CACHE_DIR"]:
        return both_jobs(fuses=True) - both_jobs()


if __name__ == "__main__":
    print(_time_the_first_use(Config(torch.device(sys.argv[1])), sys.argv[2:]))
