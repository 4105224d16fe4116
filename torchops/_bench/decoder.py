"""A Llama after nn.fuse: beside its stock self, with Liger's same three kernels, and compiled."""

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
from types import MethodType
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._bench import timing
from torchops._bench.case import (
    COMPILE,
    EAGER,
    OURS,
    Call,
    Case,
    Config,
    Contender,
    Deferred,
    Work,
    at_most,
    speedup,
)
from torchops._bench.models import assert_as_close

LIGER = "Liger"

Model = Any
Job = Callable[[Model], Tensor]


def cases(config: Config) -> Iterator[Case]:
    training = [speedup("nn.fuse, forward and backward", 1.3 if config.cuda else 1, EAGER)]
    if config.cuda:
        training += [
            speedup("nn.fuse, against Liger", 1, LIGER),
            at_most("nn.fuse, peak memory over Liger's", 1, "peak_over_liger"),
        ]
    token = speedup("nn.fuse, one token", 1.4 if config.cuda else 1, EAGER)
    level = speedup("nn.fuse, compiled", 1 / 1.03, COMPILE)
    for name, job, targets in (
        ("forward and backward", _train, training),
        ("one token", _decode, [token]),
    ):
        yield Case(name, partial(_work, config, job), targets)
        yield Case(
            f"{name}, layers compiled", partial(_compiled, config, job), [level], requires=COMPILE
        )
    first = [at_most("nn.fuse, first use", 3)] if config.cuda else []
    yield Case("first use", partial(_first_use, config), first)


def _llama(config: Config, layers: int | None = None) -> Model:
    """Of 1B parameters in bfloat16 on the GPU; on the CPU, a narrower one in float32."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, inner, depth, words = (2048, 5632, 16, 32000) if config.cuda else (768, 2048, 6, 4000)
    settings = LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=1 if config.quick else layers or depth,
        num_attention_heads=width // 128,
        vocab_size=words,
    )
    with config.device:
        dtype = torch.bfloat16 if config.cuda else torch.float32
        return AutoModelForCausalLM.from_config(settings, dtype=dtype)


def _tokens(config: Config, job: Callable[..., Tensor]) -> Tensor:
    shape = (1, 16) if config.quick else (4, 2048) if config.cuda else (2, 256)
    return torch.randint(4000, (1, 1) if job is _decode else shape, device=config.device)


def _train(model: Model, ids: Tensor) -> Tensor:
    model(ids, labels=ids, use_cache=False).loss.backward()
    grad: Tensor = model.model.layers[0].input_layernorm.weight.grad
    model.zero_grad()
    return grad


def _decode(model: Model, ids: Tensor) -> Tensor:
    with torch.no_grad():
        return model(ids).logits  # type: ignore[no-any-return]


def _with_liger(stock: Model, run: Job) -> Call:
    """As Liger's own patch does, but for this model and during its calls alone."""
    from liger_kernel.transformers import functional as liger

    def norm(self: Any, x: Tensor) -> Any:
        return liger.liger_rms_norm(x, self.weight, self.variance_epsilon)

    def mlp(self: Any, x: Tensor) -> Any:
        return self.down_proj(liger.liger_swiglu(self.gate_proj(x), self.up_proj(x)))

    model, home = copy.deepcopy(stock), vars(sys.modules[type(stock).__module__])
    for module in model.modules():
        if forward := {"LlamaRMSNorm": norm, "LlamaMLP": mlp}.get(type(module).__name__):
            module.forward = MethodType(forward, module)

    def call() -> Tensor:
        rotary, home["apply_rotary_pos_emb"] = home["apply_rotary_pos_emb"], liger.liger_rope
        try:
            return run(model)
        finally:
            home["apply_rotary_pos_emb"] = rotary

    return call


def _peak(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _check(run: Job, fused: Model, stock: Model) -> None:
    assert_as_close(run(fused), run(stock), run(copy.deepcopy(stock).float()))


def _work(config: Config, job: Callable[..., Tensor]) -> Work:
    stock, run = _llama(config), partial(job, ids=_tokens(config, job))
    fused = torchops.nn.fuse(copy.deepcopy(stock))
    contenders: dict[str, Contender] = {OURS: partial(run, fused), EAGER: partial(run, stock)}
    facts: dict[str, Callable[[], float]] = {}
    if config.cuda:
        contenders[LIGER] = Deferred(partial(_with_liger, stock, run))
    if config.cuda and job is _train:
        facts = {
            "peak_bytes": partial(_peak, partial(run, fused)),
            "stock_peak_bytes": partial(_peak, partial(run, stock)),
            "peak_over_liger": lambda: _peak(partial(run, fused)) / _peak(_with_liger(stock, run)),
        }
    return Work(contenders, partial(_check, run, fused, stock), "wall", lean=False, facts=facts)


def _compiled(config: Config, job: Callable[..., Tensor]) -> Work:
    """Without a cache, whose index in each layer would have them compiled one by one."""
    stock, run = _llama(config), partial(job, ids=_tokens(config, job))
    stock.config.use_cache = False
    models = {OURS: torchops.nn.fuse(copy.deepcopy(stock)), COMPILE: copy.deepcopy(stock)}
    for model in models.values():
        for layer in model.model.layers:
            layer.compile(fullgraph=True, dynamic=False)
    contenders = {name: partial(run, model) for name, model in models.items()}
    return Work(contenders, partial(_check, run, models[OURS], stock), "wall", lean=False)


def _first_use(config: Config) -> Work:
    def samples() -> list[float]:
        roots = [str(Path(torchops.__file__).parent.parent), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, roots))}
        command = [sys.executable, "-m", __name__, str(config.device)]
        return [float(subprocess.check_output(command, env=environment).split()[-1])]

    return Work({OURS: samples}, lambda: None, "own", lean=False)


def _time_the_first_use(config: Config) -> float:
    """What fusing, tracing and compiling add to a step and a token, with an empty cache."""
    model = _llama(config, layers=2)

    def both_jobs(fuses: bool = False) -> float:
        start = time.perf_counter()
        for job in (_train, _decode):
            job(torchops.nn.fuse(model) if fuses and job is _train else model, _tokens(config, job))
        timing.wait(config)
        return time.perf_counter() - start

    both_jobs()
    with tempfile.TemporaryDirectory() as os.environ["TORCHOPS_CACHE_DIR"]:
        return both_jobs(fuses=True) - both_jobs()


if __name__ == "__main__":
    print(_time_the_first_use(Config(torch.device(sys.argv[1]))))
