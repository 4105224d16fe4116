"""What the fused layers share: whether a function can be one call, and when it should be."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from torchops._program.program import Program, parse
from torchops._trace import tracing


def wants_stock() -> bool:
    """Compilers fuse the stock code themselves, and exporters know only that."""
    return is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def example(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def program_of(fn: Callable[..., Any], *args: Any) -> Program | None:
    """None unless transform takes the call, and need not trace it each time. No kernel is run."""
    try:
        # Tracing runs a forward, which may assign to its module.
        trace = tracing.lasting(
            fn, tuple(copy.copy(x) if isinstance(x, Module) else x for x in args)
        )
    except Exception:  # whatever a model's own code may raise
        return None
    return parse(trace.program) if trace else None


def required_names(fn: Callable[..., Any]) -> list[str] | None:
    """Of the parameters without a default; None if it takes any number of them."""
    parameters = inspect.signature(fn, follow_wrapped=False).parameters.values()
    if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters):
        return None
    return [x.name for x in parameters if x.default is x.empty]
