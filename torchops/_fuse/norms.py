"""An RMS norm's own forward, as one call."""

from __future__ import annotations

import functools
from typing import Any

from torch.nn import Module

from torchops._fuse import calls


def recognise(module: Module) -> tuple[()] | None:
    kind = type(module)
    # torch's own is one kernel already.
    if "RMSNorm" not in kind.__name__ or kind.forward.__module__.startswith("torch."):
        return None
    if any(module.children()) or len(calls.required_names(kind.forward) or ()) != 2:
        return None
    program = calls.program_of(kind.forward, module, calls.example(2, 3, 8))
    return () if program and program.has_rows and not program.positions else None


def members(base: type[Module]) -> dict[str, Any]:
    return {"forward": functools.partial(calls.as_one, base.forward)}
