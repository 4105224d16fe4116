"""Helpers of the fused layers, which test whether transform takes a function, and call it."""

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
    """Runs `fn` through transform, or eagerly on inputs that it refuses, such as nested tensors."""
    try:
        return transform(fn, *args, **kwargs)
    except (TypeError, ValueError):
        pass
    return fn(*args, **kwargs)


def example(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def program_of(fn: Callable[..., Any], *args: Any) -> Program | None:
    """Traces `fn` without running a kernel. Returns None if that fails or cannot be cached."""
    try:
        trace = tracing.find_reusable(fn, tuple(map(_shallow_copy, args)))
    except Exception:  # A model's own code may raise anything.
        return None
    return parse(trace.program) if trace else None


def _shallow_copy(x: Any) -> Any:
    """Copies a module, as a traced forward may assign to it. copy.copy fails on a sharded one."""
    if not isinstance(x, Module):
        return x
    copy = object.__new__(type(x))
    vars(copy).update(vars(x))
    return copy


def required_names(fn: Callable[..., Any]) -> list[str] | None:
    """Returns the names of the parameters without a default, or None if `fn` is variadic."""
    parameters = inspect.signature(fn, follow_wrapped=False).parameters.values()
    if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters):
        return None
    return [x.name for x in parameters if x.default is x.empty]
