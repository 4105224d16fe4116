"""Times a Llama after `nn.fuse`, beside the stock model: eager, patched by Liger, and compiled."""

from __future__ import annotations

import copy
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._bench import data, timing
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

Model = Any
ModelCall = Callable[[Model, Tensor], Tensor]

_GPU_MODEL: dict[str, Any] = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
_CPU_MODEL: dict[str, Any] = {
    "num_hidden_layers": 6,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_attention_heads": 6,
    "vocab_size": 4000,
}


def cases(config: Config) -> Iterator[Case]:
    for name, job in (("forward and backward", _train), ("one token", _decode)):
        yield Case(name, partial(_workload, config, job, compiles=False))
        yield Case(
            f"{name}, layers compiled",
            partial(_workload, config, job, compiles=True),
            requires=COMPILE,
        )
    yield Case("first use", partial(_first_use, config))


def _llama(config: Config, layers: int | None = None) -> Model:
    """Returns a Llama 3.2 1B in bfloat16 on the GPU, and a narrower Llama in float32 on the CPU."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    settings = _GPU_MODEL if config.cuda else _CPU_MODEL
    if depth := 1 if config.quick else layers:
        settings = settings | {"num_hidden_layers": depth}
    with config.device:
        dtype = torch.bfloat16 if config.cuda else torch.float32
        return AutoModelForCausalLM.from_config(LlamaConfig(**settings), dtype=dtype).train()


def _tokens(config: Config, model: Model, job: ModelCall) -> Tensor:
    shape = (1, 16) if config.quick else (4, 2048) if config.cuda else (2, 256)
    words = model.config.vocab_size
    return torch.randint(words, (1, 1) if job is _decode else shape, device=config.device)


def _train(model: Model, ids: Tensor) -> Tensor:
    return _backward(model, model(ids, labels=ids, use_cache=False).loss)


def _backward(model: Model, loss: Any) -> Tensor:
    """Returns one gradient for the check, and drops the others."""
    loss.backward()
    grad: Tensor = model.model.layers[0].input_layernorm.weight.grad
    model.zero_grad()
    return grad


def _decode(model: Model, ids: Tensor) -> Tensor:
    with torch.no_grad():
        return model(ids).logits  # type: ignore[no-any-return]


def _with_liger(stock: Model, job: ModelCall, ids: Tensor) -> Call:
    """Returns the job on a copy with Liger's default patch, which fuses the head with its loss.

    The patch also replaces globals of transformers' module, which all contenders share. So the
    replacements are put in place only during this contender's calls.
    """
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model, home = copy.deepcopy(stock), vars(sys.modules[type(stock).__module__])
    before = dict(home)
    try:
        apply_liger_kernel_to_llama(model=model)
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


def _with_compile(given: Model, job: ModelCall, ids: Tensor) -> Call:
    """Returns the job on a copy with compiled layers. Training also compiles the head and loss."""
    model = copy.deepcopy(given)
    # With a KV cache, Dynamo would guard on each layer's index, and compile every layer anew.
    model.config.use_cache = False
    for layer in model.model.layers:
        layer.compile(fullgraph=True, dynamic=False)
    if job is _decode:
        return partial(job, model, ids)
    head, loss_of, words = model.lm_head, model.loss_function, model.config.vocab_size
    # The last norm belongs to the compiled head, so the body must end before it.
    norm, model.model.norm = model.model.norm, torch.nn.Identity()
    model.last_norm = norm  # The model's zero_grad must still find the norm's weight.

    @torch.compile(fullgraph=True, dynamic=False)
    def loss(hidden: Tensor, labels: Tensor) -> Any:
        return loss_of(head(norm(hidden)), labels, words)

    return lambda: _backward(model, loss(model.model(ids).last_hidden_state, ids))


def _check(ours: Call, stock: Model, job: ModelCall, ids: Tensor) -> None:
    # The whole batch in float32 would not fit the GPU, so each sequence runs alone.
    wide = copy.deepcopy(stock).float()
    exact = torch.stack([job(wide, sequence) for sequence in ids.split(1)]).mean(0)
    data.assert_as_close(ours(), job(stock, ids), exact)


def _workload(config: Config, job: ModelCall, *, compiles: bool) -> Workload:
    """With `compiles`, the fused model is compiled, and its only peer is the compiled stock one."""
    stock = _llama(config)
    fused, ids = torchops.nn.fuse(copy.deepcopy(stock)), _tokens(config, stock, job)
    ours = _with_compile(fused, job, ids) if compiles else partial(job, fused, ids)
    contenders: dict[str, Contender] = {OURS: ours}
    if not compiles:
        contenders[EAGER] = partial(job, stock, ids)
    if not compiles and config.cuda:
        contenders[LIGER] = Deferred(partial(_with_liger, stock, job, ids))
    if compiles or job is _train:
        contenders[COMPILE] = Deferred(partial(_with_compile, stock, job, ids))
    check = partial(_check, ours, stock, job, ids)
    return Workload(
        contenders, check, "wall", record_extra_bytes=False, record_peak_bytes=job is _train
    )


def _first_use(config: Config) -> Workload:
    def samples() -> list[float]:
        roots = [str(Path(torchops.__file__).parent.parent), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, roots))}
        command = [sys.executable, "-m", __name__, str(config.device)]
        return [float(subprocess.check_output(command, env=environment).split()[-1])]

    return Workload({OURS: samples}, lambda: None, "own", record_extra_bytes=False)


def _time_the_first_use(config: Config) -> float:
    """Returns the seconds that `nn.fuse` adds to the first step and token, with an empty cache."""
    model = _llama(config, layers=2)

    def both_jobs(fuses: bool = False) -> float:
        start = time.perf_counter()
        for job in (_train, _decode):
            ids = _tokens(config, model, job)
            job(torchops.nn.fuse(model) if fuses and job is _train else model, ids)
        timing.wait(config)
        return time.perf_counter() - start

    both_jobs()
    with tempfile.TemporaryDirectory() as os.environ["TORCHOPS_CACHE_DIR"]:
        return both_jobs(fuses=True) - both_jobs()


if __name__ == "__main__":
    print(_time_the_first_use(Config(torch.device(sys.argv[1]))))
