"""Calls the out= operators in ways that Dynamo and the ONNX exporter can follow."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling


def write(op: Any, out: Tensor | list[Tensor], *args: Any, **options: Any) -> None:
    """``op.out(*args, **options, out=out)``."""
    outs = [out] if isinstance(out, Tensor) else out
    if is_dynamo_compiling() and not all(each.is_contiguous() for each in outs):
        from torchops import _dynamo

        _dynamo.write(op.__name__, out, args, options)
    else:
        op.out(*args, **options, out=out)
