"""Chooses the Linear layers whose products run in float8, and gives them their forward."""

from __future__ import annotations

import threading
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from torchops import _torch
from torchops._float8 import limits
from torchops._float8.linear import float8_linear
from torchops._fuse import marks, roles
from torchops._fuse.steps import recording, segments
from torchops._trace import purity, tracer_mode

NO_TENSOR_CORES = "its GPU has no float8"


def reasons(model: Module, skipped: Collection[Module]) -> dict[Linear, str | None]:
    """Returns each Linear of the model, with the reason why it stays as it is, or None."""
    special = roles.of_modules(model)
    return {
        x: "skip names it" if x in skipped else special.get(x) or _problem(x)
        for x in model.modules()
        if isinstance(x, Linear)
    }


def _problem(layer: Linear) -> str | None:
    widths = (layer.in_features, layer.out_features)
    is_plain = marks.kind_of(layer) == marks.FLOAT8 or type(layer).forward is Linear.forward
    if marks.kind_of(layer) == marks.QUANTIZED:
        return "its weight is quantised"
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
