"""Fuses an RMS norm by running its own forward through transform."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module

from torchops._fuse import calls, snapshots


def recognise(module: Module) -> tuple[()] | None:
    kind = type(module)
    # torch's own RMSNorm is one kernel already.
    if "RMSNorm" not in kind.__name__ or kind.forward.__module__.startswith("torch."):
        return None
    if any(module.children()) or len(calls.required_names(kind.forward) or ()) != 2:
        return None
    program = calls.program_of(kind.forward, module, calls.example(2, 3, 8))
    return () if program and not program.is_elementwise and not program.random_layouts else None


def members(base: type[Module]) -> dict[str, Any]:
    original = base.forward

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if self._modules:  # A parametrization was added, and transform would trace every call.
            return original(self, *args, **kwargs)
        if torch.is_grad_enabled() and _has_backward(self, *args, *kwargs.values()):
            args = tuple(map(snapshots.snapshot, args))
            kwargs = {name: snapshots.snapshot(x) for name, x in kwargs.items()}
        return calls.transform_or_eager(original, self, *args, **kwargs)

    return {"forward": forward}


def will_run(module: Module) -> bool:
    return True


def _has_backward(module: Module, *args: Any) -> bool:
    operands = (*args, *module._parameters.values())
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in operands)
