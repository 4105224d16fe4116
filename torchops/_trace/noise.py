"""Counter noise in a traced function, and the torch functions that are made of it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import compute_type, wrap
from torchops._program.graph import Value
from torchops._program.program import Node
from torchops._trace import names, number
from torchops._trace.recording import Outcome, Recording

MAX_STREAMS = 16


def bits(trace: Recording, seed: Any, layout: int) -> Value:
    """32 for each element. Without a seed, each call draws one."""
    if trace.streams == MAX_STREAMS:
        raise names.too_many(MAX_STREAMS, "stochastic casts and other uses of noise")
    if seed is None:
        if trace.drawn_seed is None:
            trace.drawn_seed = trace.tape.draw(trace.device)
        value = trace.input(trace.drawn_seed, torch.int64)[0]
    else:
        value = trace.value(number.derive(_as_int64, seed), torch.int64)
    trace.streams += 1
    return trace.graph.add(Node("noise", torch.uint32, (value.index,), (trace.streams - 1, layout)))


def _as_int64(seed: int) -> int:
    return wrap(seed, torch.int64) if isinstance(seed, int) else seed


def _uniform(trace: Recording, layout: int, dtype: torch.dtype) -> Value:
    """In [0, 1), and exact in `dtype`, so that it never rounds to 1."""
    digits, kind = 1 - round(math.log2(torch.finfo(dtype).eps)), compute_type(dtype)
    parts: list[Value] = []
    for done in range(0, digits, 32):
        mask = 2**32 - 2 ** max(32 + done - digits, 0)
        parts.append((bits(trace, None, layout) & mask).to(kind) * 2.0 ** -(32 + done))
    return sum(parts[1:], parts[0])


def _check_float(name: str, dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        raise TypeError(f"torchops.transform: {name} needs a float dtype, got {dtype}")


def rand_like(trace: Recording, input: Tensor, *, dtype: torch.dtype | None = None) -> Outcome:
    x = trace.symbol(input)
    _check_float("rand_like", dtype := dtype or x.dtype)
    return Outcome.like(x, _uniform(trace, x.layout, dtype), dtype, differentiable=False)


def dropout(
    trace: Recording, input: Tensor, p: Any = 0.5, training: Any = True
) -> Outcome | Tensor:
    if not 0 <= p <= 1:
        raise names.refused(f"calls dropout with p={p}", "pass a probability from 0 to 1")
    if not training or p == 0:
        return input
    x = trace.symbol(input)
    _check_float("dropout", x.dtype)
    value = x.value.to(compute_type(x.dtype))
    scale = trace.value(0.0 if p == 1 else 1 / (1 - p), value.dtype)
    kept = _uniform(trace, x.layout, torch.float32) >= trace.value(p, torch.float32)
    return Outcome.like(x, value * kept.where(scale, 0))
