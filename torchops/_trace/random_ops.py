"""Records counter-based random bits, and the torch functions built on them: rand_like, dropout."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import compute_type, wrap
from torchops._program import axes
from torchops._program.graph import Value
from torchops._trace import names, proxy_number, views
from torchops._trace.trace_state import OpResult, TraceState

MAX_STREAMS = 16


def bits(state: TraceState, seed: Any, layout: int) -> Value:
    """Returns 32 random bits per element, on a new stream. With no seed, each call draws one."""
    if state.streams == MAX_STREAMS:
        raise names.too_many(MAX_STREAMS, "stochastic casts and other uses of random bits")
    if seed is None:
        if state.drawn_seed is None:
            state.drawn_seed = state.tape.draw(state.device)
        value = state.input(state.drawn_seed, torch.int64)[0]
    else:
        value = state.value(proxy_number.derive(_as_int64, seed), torch.int64)
    state.streams += 1
    return axes.apply("noise", value, state.streams - 1, layout, dtype=torch.uint32)


def _as_int64(seed: int) -> int:
    return wrap(seed, torch.int64) if isinstance(seed, int) else seed


def _uniform(state: TraceState, layout: int, dtype: torch.dtype) -> Value:
    """Returns uniform values in [0, 1) that are exact in `dtype`, so that none rounds to 1."""
    digits, kind = 1 - round(math.log2(torch.finfo(dtype).eps)), compute_type(dtype)
    parts: list[Value] = []
    for done in range(0, digits, 32):
        mask = 2**32 - 2 ** max(32 + done - digits, 0)
        parts.append((bits(state, None, layout) & mask).to(kind) * 2.0 ** -(32 + done))
    return sum(parts[1:], parts[0])


def _check_float(name: str, dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        raise TypeError(f"torchops.transform: {name} needs a float dtype, got {dtype}")


def rand_like(
    state: TraceState, input: Tensor, *, dtype: torch.dtype | None = None, memory_format: Any = None
) -> OpResult:
    x = state.proxy(input)
    _check_float("rand_like", dtype := dtype or x.dtype)
    layout = views.in_format(state, x, memory_format)
    return OpResult(_uniform(state, layout, dtype), dtype, x.rank, layout, differentiable=False)


def dropout(
    state: TraceState, input: Tensor, p: Any = 0.5, training: Any = True
) -> OpResult | Tensor:
    if not 0 <= p <= 1:
        raise names.refused(f"calls dropout with p={p}", "pass a probability from 0 to 1")
    if not training or p == 0:
        return input
    x = state.proxy(input)
    _check_float("dropout", x.dtype)
    value = x.value.to(compute_type(x.dtype))
    scale = state.value(0.0 if p == 1 else 1 / (1 - p), value.dtype)
    kept = _uniform(state, x.layout, torch.float32) >= state.value(p, torch.float32)
    return OpResult.like(x, value * kept.where(scale, 0))
