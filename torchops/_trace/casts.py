"""Records torchops.cast inside a traced function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._program import casts
from torchops._program.graph import Value
from torchops._trace import names, random_ops
from torchops._trace.trace_state import TraceState


def cast(
    state: TraceState,
    x: Tensor,
    dtype: torch.dtype,
    overflow: str = "default",
    rounding: str = "nearest",
    scale: Any = None,
    seed: Any = None,
    memory_format: torch.memory_format | None = None,
) -> tuple[Value, int]:
    """Records the cast, and returns its value and layout."""
    if overflow == "raise":
        raise names.refused("calls torchops.cast with overflow='raise'", "do that cast outside")
    source = state.proxy(x)
    scale, seed = arguments.plain_number(scale), arguments.plain_number(seed)
    options: dict[str, Any] = {"overflow": overflow, "rounding": rounding}
    options["seed"] = arguments.seed_tensor("cast", 0 if seed is None else state.example(seed))
    if scale is not None:
        options["scale"] = arguments.scale_tensor("cast", "scale", state.example(scale))
    # The operator checks the arguments, on a dummy tensor.
    torch.ops.torchops.cast.default(state.example(x).reshape(1), dtype, **options)

    value = source.value
    if not dtype.is_floating_point:
        value = source.rounded_once() if dtype == torch.bool else source.eager_rounded()
    layout = state.layout([x, scale])
    if scale is not None:
        factor = state.value(scale, casts.scaling_dtype(x.dtype, dtype))
        value = casts.scaled(value, factor, x.dtype, dtype)
    bits = random_ops.bits(state, seed, layout) if rounding == "stochastic" else None
    return casts.converted(value, dtype, overflow == "saturate", bits), layout
