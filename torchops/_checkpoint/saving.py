"""Saves a model. All that can refuse it runs before the first file is written."""

from __future__ import annotations

import copy
import json
import operator
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.core_model_loading import revert_weight_conversion

from torchops import _arguments as arguments
from torchops._checkpoint import destination, export, files
from torchops._checkpoint.files import refused
from torchops._fuse import quantized_layers
from torchops._program.formats import FORMATS
from torchops._weights import layers
from torchops._weights.lazy import LazyWeight


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    if isinstance(model, nn.Module) and any(hasattr(x, "base_layer") for x in model.modules()):
        raise refused("model has adapters; save them with peft, and its `unload()` with this")
    kind = transformers.PreTrainedModel
    arguments.check("checkpoint.save", "model", model, kind, "a model of transformers")
    dense, quantized = _weights(model)
    for name, weight in quantized.items():
        _check_exact(name, weight)
    experts = names_of_experts(model)
    described = {name: _described(x) for name, x in quantized.items()}
    schemes = export.schemes_of(
        {name: x for name, x in described.items() if name not in experts},
        {name: described.get(name) for name in experts},
    )
    matrices = [
        (*x, schemes[name]) for name in quantized for x in _matrices(model, name, quantized)
    ]
    dense = revert_weight_conversion(model, dense)

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    settings = json.loads(config.to_json_string())
    if schemes:
        settings["quantization_config"] = export.config(
            schemes, experts, dense_layers(model, schemes)
        )
    side_files = {}
    if model.can_generate():
        side_files[files.GENERATION_CONFIG] = model.generation_config.to_json_string().encode()

    def tensors() -> Iterator[dict[str, Tensor]]:
        yield from ({name: x} for name, x in dense.items())
        yield from (export.tensors(*each) for each in matrices)

    progress = tqdm(tensors(), "Saving weights", len(dense) + len(matrices))
    destination.write(folder, progress, settings, side_files)


def names_of_experts(model: nn.Module) -> list[str]:
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if not isinstance(module, nn.Linear)
        for name in quantized_layers.weight_names(module)
    ]


def dense_layers(model: nn.Module, quantized: Any) -> list[str]:
    """Names the modules with a dense matrix. A router that is no Linear here may be one in vLLM."""
    return [
        path
        for path, module in model.named_modules(remove_duplicate=False)
        if f"{path}.weight" not in quantized
        and getattr(getattr(module, "weight", None), "ndim", None) == 2
        and not isinstance(module, nn.Embedding)
    ]


def _weights(model: Any) -> tuple[dict[str, Tensor], dict[str, LazyWeight]]:
    """Returns the dense tensors, but for those that loading ties again, and the quantised ones."""
    state, quantized = model.state_dict(keep_vars=True), {}
    for name, x in state.items():
        if x.is_meta or type(x) not in (Tensor, nn.Parameter):
            raise refused(f"{name} is offloaded, sharded or on the meta device, so it has no data")
    if getattr(model.config, "quantization_config", None):
        raise refused("model was quantised by another library; load it with checkpoint.load")
    tied = model.all_tied_weights_keys.items()
    for name in [x for x, source in tied if x in state and state[x] is state.get(source)]:
        del state[name]
    for path, module in model.named_modules(remove_duplicate=False):
        for name in layers.names_of(module):
            quantized[f"{path}.{name}"] = getattr(module, name)
            attribute = layers.WeightAttribute(name)
            for key in (attribute.key, *attribute.parts):
                state.pop(f"{path}.{key}", None)
    return {name: x.detach() for name, x in state.items()}, quantized


def _described(weight: LazyWeight) -> tuple[str, tuple[int, int], int]:
    return *weight.packing[:2], weight.shape[-1 - weight.packing.is_transposed]


def _check_exact(name: str, weight: LazyWeight) -> None:
    if weight.parts.order is not None:
        raise refused(f"{name} has its columns in groups by g_idx, which the format no longer has")
    if not FORMATS[weight.packing.format].block:
        scale, dtype = export.float_scale(weight.parts.scale), weight.dtype
        if not torch.equal(scale.to(dtype).to(scale.dtype).nan_to_num(), scale.nan_to_num()):
            raise refused(
                f"{name} has scales in {scale.dtype}, and the format would round them to the "
                f"model's {dtype}; call model.to({scale.dtype}) first"
            )


def _matrices(
    model: Any, name: str, weights: dict[str, LazyWeight]
) -> Iterator[tuple[str, LazyWeight]]:
    """Yields each matrix of a weight, with the name that transformers would store it under.

    transformers' conversion runs on a tensor of the matrices' numbers, which shows where each goes.
    """
    packing, parts = weights[name].packing, weights[name].parts
    stack = parts.data.shape[:-2]
    numbers = torch.arange(stack.numel(), device="cpu").view(*stack[:1], -1, 1)
    try:
        stored = revert_weight_conversion(model, {name: numbers})
    except (RuntimeError, ValueError, IndexError):
        stored = {}
    is_whole = all(key.endswith(".weight") and x.numel() == 1 for key, x in stored.items())
    if packing.is_transposed or len(stored) != stack.numel() or not is_whole:
        raise refused(
            f"{name} is stored stacked or rearranged by this architecture, and the format holds "
            "only single matrices"
        )
    if not stack and (key := next(iter(stored))) != name:
        # Some architectures rename a weight but not its scale, so both keep the model's name.
        renamed = revert_weight_conversion(model, {f"{name}_scale": numbers})
        stored = stored if f"{key}_scale" in renamed else {name: numbers}
    flat = parts.map(lambda x: x.detach().reshape(-1, *x.shape[-2:]))
    for key, number in stored.items():
        one = flat.map(operator.itemgetter(int(number)))
        yield key, LazyWeight.of(packing._replace(is_split=False), one)
