"""Finds the Linear layers whose results have a special use, such as the output head."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from torch.nn import Linear, Module

from torchops._fuse import marks

HEAD, ADAPTER, ROUTER = "it is the output head", "it is an adapter", "it is a router"
UNCALLED = "its parent uses its weight without calling it"


def of_modules(model: Module) -> dict[Module, str]:
    """Returns the role of each module that has one, or is in a module that has."""
    return {x: role for module, role in _roles(model) for x in module.modules()}


def _roles(model: Module) -> Iterator[tuple[Module, str]]:
    for parent in model.modules():
        children = list(parent.children())
        counts = {_experts_in(x) for x in children}
        for child in children:
            if isinstance(parent, nn.MultiheadAttention):
                yield child, UNCALLED
            elif child is not getattr(parent, "base_layer", child):
                yield child, ADAPTER
            elif any(x.out_features in counts for x in _last_linear(child)) and not _experts_in(
                child
            ):
                yield child, ROUTER
        if isinstance(head := getattr(parent, "get_output_embeddings", lambda: None)(), Module):
            yield head, HEAD
    words = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
    for last in _last_linear(model):
        is_over_words = last.out_features in words and last.out_features >= last.in_features
        if is_over_words or _follows_blocks(model, last):
            yield last, HEAD


def _experts_in(module: Module) -> int | None:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return len(module)
    return None if any(_last_linear(module)) else getattr(module, "num_experts", None)


def _last_linear(module: Module) -> list[Linear]:
    return [x for x in module.modules() if isinstance(x, Linear)][-1:]


def _follows_blocks(module: Module, layer: Linear) -> bool:
    """Whether the module is a stack of like blocks, and the layer is in none of them."""
    return marks.is_stack(module) and all(layer not in x.modules() for x in marks.blocks(module))
