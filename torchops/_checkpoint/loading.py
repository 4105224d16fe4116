"""Builds a model from a checkpoint.

transformers renames the weights, stacks the experts and ties what is tied. It does so with lazy
weights as with dense ones, and only then are those moved into their modules as parts.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module, Parameter

from torchops._checkpoint import files
from torchops._checkpoint.files import refused
from torchops._checkpoint.source import Source
from torchops._fuse import classes, marks, quantized_layers
from torchops._weights import layers
from torchops._weights.lazy import LazyWeight


class _Unread:
    """transformers reads a tensor by indexing it, as it would a slice of a safetensors file."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


@torch.inference_mode(False)
def load(
    name_or_folder: str | os.PathLike[str],
    dtype: torch.dtype | None,
    device: torch.device,
    dequantize: bool,
) -> Any:
    source = Source(name_or_folder)
    kind, config = source.model_class()
    read = functools.partial(source.read, dtype=dtype or source.dtype, device=device, copy=True)
    generation = transformers.GenerationConfig.from_model_config(config)
    if source.folder.has(files.GENERATION_CONFIG):
        generation = generation.from_dict(source.folder.json(files.GENERATION_CONFIG))
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict={name: _Unread(functools.partial(read, name)) for name in source.names},
        dtype=dtype or source.dtype,
        device_map=device,
        generation_config=generation,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # GPTQ's writers give a bias of zeros to a layer that has none.
    biases = {x for x in source.names if x.endswith(".bias")}
    extra = [x for x in report["unexpected_keys"] if x not in biases or read(x).any()]
    check_complete(report["missing_keys"], extra, report["mismatched_keys"])
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    _settle(model, dequantize)
    return model


def check_complete(missing: Any, extra: Any, misshapen: Any) -> None:
    """`misshapen` has a name with its shapes in the checkpoint and in the model."""
    faults = [f"{name} is missing" for name in sorted(missing)]
    faults += [f"{name} is no tensor of the model" for name in sorted(extra)]
    faults += [f"{x} has shape {tuple(got)}, and not {tuple(own)}" for x, got, own in misshapen]
    if faults:
        raise refused("; ".join(faults[:5]) + f"; and {len(faults) - 5} more" * (len(faults) > 5))


def _settle(model: Module, dequantize: bool) -> None:
    """Turns each lazy parameter into its parts, or decodes it if its module cannot hold those."""
    users: dict[int, list[tuple[Module, str]]] = {}
    for module in model.modules():
        for name, x in module.named_parameters(recurse=False):
            if isinstance(x, LazyWeight):
                users.setdefault(id(x), []).append((module, name))
    held: dict[Module, dict[str, Any]] = {}
    for places in users.values():
        weight = getattr(*places[0])
        fits = all(name in quantized_layers.weight_names(module) for module, name in places)
        if fits and not (dequantize or weight.views):
            parts = layers.as_parameters(weight)
            for module, name in places:
                held.setdefault(module, {})[name] = (weight.packing, parts)
        else:
            dense = Parameter(weight.decoded().contiguous())
            for module, name in places:
                setattr(module, name, dense)
    for module, weights in held.items():
        classes.hold_quantized(module, weights)
    for module in filter(quantized_layers.has_dense_matrix, model.modules() if held else ()):
        vars(module)[marks.NOT_QUANTIZED] = "the checkpoint has it dense, or in another layout"
