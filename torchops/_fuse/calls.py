"""What the fused layers share: whether a function can be one call, and that call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchops._ops.transform import transform
from torchops._program.parser import parse
from torchops._program.program import Program
from torchops._trace import tracing


def transform_or_eager(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A model may take what transform refuses, such as nested tensors."""
    try:
        return transform(fn, *args, **kwargs)
    except (TypeError, ValueError):
        pass
    return fn(*args, **kwargs)


def example(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def program_of(fn: Callable[..., Any], *args: Any) -> Program | None:
    """None unless transform takes the call, and need not trace it each time. No kernel is run."""
    try:
        trace = tracing.find_reusable(fn, tuple(map(_shallow_copy, args)))
    except Exception:  # whatever a model's own code may raise
        return None
    return parse(trace.program) if trace else None


def _shallow_copy(x: Any) -> Any:
    """Tracing runs a forward, which may assign to its module. copy.copy fails on a sharded one."""
    if not isinstance(x, Module):
        return x
    twin = object.__new__(type(x))
    vars(twin).update(vars(x))
    return twin


def required_names(fn: Callable[..., Any]) -> list[str] | None:
    """Of the parameters without a default; None if it takes any number of them."""
    parameters = inspect.signature(fn, follow_wrapped=False).parameters.values()
    if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters):
        return None
    return [x.name for x in parameters if x.default is x.empty]
