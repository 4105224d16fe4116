"""Chooses the weights that nn.quantize replaces, and gives a quantised Linear its forward."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from torchops import _torch
from torchops._fuse import experts, marks, roles
from torchops._fuse.steps import recording, segments
from torchops._program.formats import FORMATS
from torchops._program.schemes import spelled
from torchops._trace import purity
from torchops._weights import encoding, layers, lazy
from torchops._weights.lazy import Packing, Parts


def weight_names(module: Module) -> tuple[str, ...]:
    """Returns the names of the weights that a module of this kind has quantised."""
    if isinstance(module, Linear):
        return ("weight",)
    return experts.matrix_names(module) if experts.has_interface(module) else ()


def reasons(model: Module, format: str, skipped: Collection[Module]) -> dict[Module, str | None]:
    """Returns each module that has a dense matrix, with the reason why it keeps that, or None."""
    special = roles.of_modules(model)
    found: dict[Module, str | None] = {}
    for x in filter(has_dense_matrix, model.modules()):
        role = special.get(x) if special.get(x) in (roles.HEAD, roles.ADAPTER) else None
        found[x] = "skip names it" if x in skipped else role or _problem(x, format)
    kept = {
        id(weight)
        for x in model.modules()
        if found.get(x, True)
        for weight in x.parameters(recurse=False)
    }
    for x, reason in found.items():
        if not reason and any(id(getattr(x, name)) in kept for name in weight_names(x)):
            found[x] = "it shares its weight with a module that keeps it"
    return found


def has_dense_matrix(module: Module) -> bool:
    if layers.names_of(module):
        return False
    ranks = {x.dim() for x in module.parameters(recurse=False)}
    is_stacked = 3 in ranks and hasattr(module, "num_experts")
    # GPT-2's Conv1D is a transposed linear layer, and `nf` is its number of output features.
    is_conv1d = 2 in ranks and hasattr(module, "nf")
    return isinstance(module, Linear) or is_stacked or is_conv1d


def _problem(module: Module, format: str) -> str | None:
    if not (names := weight_names(module)):
        return "it is neither a Linear nor stacked experts of transformers' interface"
    own = dict(module.named_parameters(recurse=False))
    if any(type(own.get(name)) is not Parameter for name in names):
        return "its weight is not a plain parameter"
    for x in map(own.__getitem__, names):
        if x.dtype not in encoding.DTYPES:
            return "its weight is not bfloat16, float16 or float32"
        if x.dim() != (2 if isinstance(module, Linear) else 3) or not x.numel():
            return "its weight is not a matrix"
        if FORMATS[format].pairs and x.shape[-1 - _is_transposed(module)] % 2:
            return "it has an odd number of inputs, and a byte holds two"
    return None


def _is_transposed(module: Module) -> bool:
    return not isinstance(module, Linear) and bool(module.is_transposed)


def encoded(
    model: Module, chosen: Collection[Module], format: str, block: tuple[int, int]
) -> Iterator[tuple[Module, dict[str, tuple[Packing, Parts]]]]:
    """Yields each module's quantised weights. It holds no dense weight while the caller runs."""
    groups = defaultdict[str, list[Module]](list)
    for path, module in model.named_modules():
        if module in chosen:
            groups[encoding.scale_group(path)].append(module)
    # Modules that share a weight share its parts. No new weight can take a freed one's id.
    done: dict[int, tuple[Packing, Parts]] = {}

    def of(module: Module, name: str, tensor_scale: Tensor | None) -> tuple[Packing, Parts]:
        if id(weight := getattr(module, name)) not in done:
            is_split = name == "gate_up_proj" and not _is_transposed(module)
            packing = Packing(format, block, weight.dtype, is_split, _is_transposed(module))
            parts = layers.as_parameters(encoding.encode(weight, packing, tensor_scale))
            done[id(weight)] = (packing, parts)
        return done[id(weight)]

    for group in groups.values():
        weights = (getattr(x, name) for x in group for name in weight_names(x))
        scale = encoding.shared_tensor_scale(format, weights)
        for module in group:
            yield module, {name: of(module, name, scale) for name in weight_names(module)}


def members(base: Any, *names: str) -> dict[str, Any]:
    found = layers.members(names)
    if base.forward is not Linear.forward:
        return found
    weight = found["weight"]

    def forward(self: Linear, input: Tensor) -> Any:
        if not torch.compiler.is_compiling() and threading.get_ident() in segments.tracing_threads:
            return recording.with_function(base.forward(self, input), lazy.quantized_linear)
        packing, parts = weight.read(self)
        return lazy.multiply(input, packing, parts, self.bias)

    return found | {"forward": forward, purity.STOCK_CLASS: base}


def check_resident(modules: Sequence[Module]) -> None:
    if any(getattr(vars(x).get("_hf_hook"), "offload", False) for x in modules):
        raise ValueError(
            "torchops.nn.quantize: model has offloaded weights; quantise it before offloading, or "
            "use `python -m torchops convert`"
        )
    if any(map(_torch.is_managed_by_fsdp, modules)):
        raise ValueError("torchops.nn.quantize: model is sharded by FSDP; quantise it before that")


def described(module: Module) -> Iterator[tuple[bool, str]]:
    """Yields lines for `explain`, each with whether it tells of a change."""
    name = type(module).__name__
    for weight in layers.names_of(module):
        packing = getattr(module, weight).packing
        yield True, f"{weight} of {name} in {packing.format}, block={spelled(packing.block)!r}"
    if reason := vars(module).get(marks.NOT_QUANTIZED):
        yield False, f"dense weight of {name}: {reason}"
