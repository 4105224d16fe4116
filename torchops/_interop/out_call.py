"""Hides a call from Dynamo, which refuses an out= that is not contiguous."""

from __future__ import annotations

from typing import Any

import torch


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def write(name: str, out: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    getattr(torch.ops.torchops, name).out(*args, **options, out=out)
