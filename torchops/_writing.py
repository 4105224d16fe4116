"""Calls the out= operators in ways that torch's compiler and ONNX exporter can follow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments


def write(op: Any, out: Tensor | list[Tensor], *args: Any, **options: Any) -> None:
    """``op.out(*args, **options, out=out)``."""
    outs = [out] if isinstance(out, Tensor) else out
    # The ONNX exporter cannot translate an operator that writes, but can translate a copy.
    if (
        not is_dynamo_compiling()
        and torch.compiler.is_exporting()
        and torch.onnx.is_in_onnx_export()
    ):
        results = op.default(*args, **options)
        deliver([results] if isinstance(out, Tensor) else results, outs)
        return
    targets = stand_ins(outs)
    if "memory_format" in options and targets[0] is not out:
        options["memory_format"] = None
    op.out(*args, **options, out=targets[0] if isinstance(out, Tensor) else targets)
    deliver(targets, outs)


def stand_ins(outs: list[Tensor]) -> list[Tensor]:
    """What to write in place of `outs`: themselves, except for some under torch.compile.

    Dynamo refuses an out= that is not contiguous. Inductor can drop the symbolic offset of a view
    that a custom operator writes, and so write the wrong memory.
    """
    if not is_dynamo_compiling():
        return outs
    return [
        out
        if arguments.is_sharded(out) or (out.is_contiguous() and out._base is None)
        else out.new_empty(out.shape)
        for out in outs
    ]


def deliver(results: list[Tensor], outs: list[Tensor]) -> None:
    for result, out in zip(results, outs, strict=True):
        if result is out:
            continue
        if result.dtype != out.dtype or result.shape != out.shape:
            raise ValueError(
                f"torchops: out must be {result.dtype} of shape {tuple(result.shape)}, "
                f"got {out.dtype} of shape {tuple(out.shape)}"
            )
        out.copy_(result)
