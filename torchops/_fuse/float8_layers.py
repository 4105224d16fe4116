"""Chooses the Linear layers whose products run in float8, and gives them their forward."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Linear, Module

from torchops import _torch
from torchops._float8 import limits
from torchops._float8.linear import float8_linear
from torchops._fuse import marks
from torchops._fuse.steps import recording, segments
from torchops._trace import purity, tracer_mode

NO_TENSOR_CORES = "its GPU has no float8"


def reasons(model: Module, skipped: Collection[Module]) -> dict[Linear, str | None]:
    """Returns each Linear of the model, with the reason why it stays as it is, or None."""
    roles = {x: role for module, role in _roles(model) for x in module.modules()}
    return {
        x: "skip names it" if x in skipped else roles.get(x) or _problem(x)
        for x in model.modules()
        if isinstance(x, Linear)
    }


def _roles(model: Module) -> Iterator[tuple[Module, str]]:
    """Yields the modules that stay as they are because of what their results are used for."""
    for parent in model.modules():
        children = list(parent.children())
        counts = {_experts_in(x) for x in children}
        for child in children:
            if isinstance(parent, nn.MultiheadAttention):
                yield child, "its parent uses its weight without calling it"
            elif child is not getattr(parent, "base_layer", child):
                yield child, "it is an adapter"
            elif any(x.out_features in counts for x in _last_linear(child)) and not _experts_in(
                child
            ):
                yield child, "it is a router"
        if isinstance(head := getattr(parent, "get_output_embeddings", lambda: None)(), Module):
            yield head, "it is the output head"
    words = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
    for last in _last_linear(model):
        is_over_words = last.out_features in words and last.out_features >= last.in_features
        if is_over_words or _follows_blocks(model, last):
            yield last, "it is the output head"


def _experts_in(module: Module) -> int | None:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return len(module)
    return None if any(_last_linear(module)) else getattr(module, "num_experts", None)


def _last_linear(module: Module) -> list[Linear]:
    return [x for x in module.modules() if isinstance(x, Linear)][-1:]


def _follows_blocks(module: Module, layer: Linear) -> bool:
    """Whether the module is a stack of like blocks, and the layer is in none of them."""
    return marks.is_stack(module) and all(layer not in x.modules() for x in marks.blocks(module))


def _problem(layer: Linear) -> str | None:
    widths = (layer.in_features, layer.out_features)
    is_plain = marks.kind_of(layer) == marks.FLOAT8 or type(layer).forward is Linear.forward
    if not is_plain:
        return "its class has another forward"
    if min(widths) < limits.MIN_WIDTH:
        return f"it is narrower than {limits.MIN_WIDTH}, and would not gain"
    if any(x % limits.WIDTH_MULTIPLE for x in widths):
        return f"its widths are not multiples of {limits.WIDTH_MULTIPLE}"
    if any(x.dtype not in limits.DTYPES for x in layer.parameters()):
        return "its weight is not bfloat16, float16 or float32"
    return (
        NO_TENSOR_CORES
        if any(limits.lacks_tensor_cores(x.device) for x in layer.parameters())
        else None
    )


def members(base: Any) -> dict[str, Any]:
    def forward(self: Linear, input: Tensor) -> Any:
        if _torch.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return base.forward(self, input)
        if not torch.compiler.is_compiling():
            if (thread := threading.get_ident()) in segments.tracing_threads:
                return recording.with_function(base.forward(self, input), float8_linear)
            if thread in tracer_mode.active:
                return base.forward(self, input)
        return float8_linear(input, self.weight, self.bias)

    return {"forward": forward, purity.STOCK_CLASS: base}


def name_of(module: Module) -> str:
    widths = f"({module.in_features}, {module.out_features})" if isinstance(module, Linear) else ""
    return type(module).__name__ + widths


def described(layer: Linear) -> str:
    is_frozen = not any(x.requires_grad for x in layer.parameters() if x.dim() > 1)
    fewest = limits.fewest_tokens((layer.out_features, layer.in_features), is_frozen)
    return f"float8 products of {name_of(layer)}, on a GPU from {fewest} tokens on"
