"""Times other kinds of model after `nn.fuse`, beside the stock and the compiled ones."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchops
from torchops._bench import data
from torchops._bench.case import COMPILE, EAGER, OURS, Call, Case, Config, Deferred, Workload

Model = Any
Inputs = dict[str, Any]


class Architecture(NamedTuple):
    """`build` takes the batch and the depth. `blocks` names the classes that are compiled."""

    build: Callable[[int, int], tuple[Model, Inputs]]
    batch: int
    depth: int
    blocks: tuple[str, ...]


def _gpt2(batch: int, depth: int) -> tuple[Model, Inputs]:
    from transformers import GPT2Config, GPT2Model

    ids = torch.randint(50257, (batch, 1024))
    return GPT2Model(GPT2Config(n_layer=depth)), {"input_ids": ids, "use_cache": False}


def _vit(batch: int, depth: int) -> tuple[Model, Inputs]:
    from transformers import ViTConfig, ViTModel

    model = ViTModel(ViTConfig(num_hidden_layers=depth), add_pooling_layer=False)
    return model, {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _t5(batch: int, depth: int) -> tuple[Model, Inputs]:
    """Has the shape of Flan-T5 base."""
    from transformers import T5Config, T5Model

    sizes = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": depth}
    source, target = (torch.randint(32128, (batch, n)) for n in (512, 128))
    inputs = {"input_ids": source, "decoder_input_ids": target, "use_cache": False}
    return T5Model(T5Config(feed_forward_proj="gated-gelu", **sizes)), inputs  # type: ignore[arg-type]


def _whisper(batch: int, depth: int) -> tuple[Model, Inputs]:
    """Has the shape of Whisper small."""
    from transformers import WhisperConfig, WhisperModel

    half = {"layers": depth, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in half.items()}
    inputs = {
        "input_features": torch.randn(batch, 80, 3000),
        "decoder_input_ids": torch.randint(50000, (batch, 128)),
        "use_cache": False,
    }
    return WhisperModel(WhisperConfig(d_model=768, **sizes)), inputs  # type: ignore[arg-type]


def _dit(batch: int, depth: int) -> tuple[Model, Inputs]:
    """Has the shape of DiT-XL/2."""
    import diffusers

    steps, labels = torch.randint(1000, (2, batch))
    latents = torch.randn(batch, 4, 32, 32)
    inputs = {"hidden_states": latents, "timestep": steps, "class_labels": labels}
    return diffusers.DiTTransformer2DModel(num_layers=depth), inputs


def _unet(batch: int, depth: int) -> tuple[Model, Inputs]:
    """Has the shape of Stable Diffusion 1.5."""
    import diffusers

    inputs = {
        "sample": torch.randn(batch, 4, 64, 64),
        "timestep": torch.randint(1000, (batch,)),
        "encoder_hidden_states": torch.randn(batch, 77, 768),
    }
    return diffusers.UNet2DConditionModel(layers_per_block=depth, cross_attention_dim=768), inputs


ARCHITECTURES = {
    "GPT-2": Architecture(_gpt2, 16, 12, ("GPT2Block",)),
    "ViT-B": Architecture(_vit, 128, 12, ("ViTLayer",)),
    "T5": Architecture(_t5, 32, 12, ("T5Block",)),
    "Whisper": Architecture(_whisper, 16, 12, ("WhisperEncoderLayer", "WhisperDecoderLayer")),
    "DiT": Architecture(_dit, 64, 28, ("BasicTransformerBlock",)),
    "UNet": Architecture(_unet, 16, 2, ("ResnetBlock2D", "BasicTransformerBlock")),
}


def cases(config: Config) -> Iterator[Case]:
    """A batch of one is bound by the host on a GPU. The CPU runs only that, with two layers."""
    for name, kind in ARCHITECTURES.items():
        if not config.cuda and name == "UNet":
            continue
        depth = 1 if config.quick else kind.depth if config.cuda else 2
        if config.cuda and not config.quick:
            large = partial(_workload, config, kind, kind.batch, depth, trains=True, compiles=True)
            yield Case(f"{name}, batch {kind.batch}", large)
        for label, trains in (("", True), (", inference", False)):
            small = partial(_workload, config, kind, 1, depth, trains=trains, compiles=False)
            yield Case(f"{name}, batch 1{label}", small)


def _step(model: Model, inputs: Inputs, grad: Tensor | None, autocasts: bool) -> Tensor:
    """Returns the result; or with `grad`, the gradient of an early matrix, and drops the others."""
    with (
        torch.autocast("cuda", torch.bfloat16, autocasts),
        torch.set_grad_enabled(grad is not None),
    ):
        result: Tensor = model(**inputs)[0]
    if grad is None:
        return result
    result.backward(grad.to(result.dtype))
    found: Tensor = next(p.grad for p in model.parameters() if p.dim() > 1 and p.grad is not None)
    model.zero_grad()
    return found


def _workload(
    config: Config, kind: Architecture, batch: int, depth: int, *, trains: bool, compiles: bool
) -> Workload:
    with config.device:
        stock, inputs = kind.build(batch, depth)
    stock.train(trains)
    with torch.no_grad():
        grad = torch.randn_like(stock(**inputs)[0]) if trains else None

    def step(model: Model, autocasts: bool = config.cuda) -> Call:
        return partial(_step, model, inputs, grad, autocasts)

    def with_compile() -> Call:
        model = copy.deepcopy(stock)
        for module in model.modules():
            if type(module).__name__ in kind.blocks:
                module.compile(dynamic=False)
        return torch._dynamo.config.patch(recompile_limit=64)(step(model))  # type: ignore[no-any-return]

    def check() -> None:
        """Compares in evaluation mode, as our dropout draws other bits than torch's."""
        plain = copy.deepcopy(stock).eval()
        theirs, exact = step(plain)(), step(plain, autocasts=False)()
        data.assert_as_close(step(torchops.nn.fuse(plain))(), theirs, exact)

    contenders: dict[str, Any] = {
        OURS: step(torchops.nn.fuse(copy.deepcopy(stock))),
        EAGER: step(stock),
    }
    if compiles:
        contenders[COMPILE] = Deferred(with_compile)
    return Workload(contenders, check, "wall", record_extra_bytes=False, record_peak_bytes=compiles)
