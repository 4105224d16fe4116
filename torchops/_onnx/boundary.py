"""Converts between the exporter's values and OnnxValue, at an operator's inputs and outputs."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from torchops._onnx.onnx_value import OnnxValue, number, op, sizes
from torchops._ort.dtypes import BY_CODE

_aten = torch.ops.aten


def enter(value: Any) -> OnnxValue:
    """Wraps an operator's argument. A 0-d value becomes 1-d, as OnnxValue requires."""
    wrapped = OnnxValue(value, BY_CODE[int(value.dtype)])
    if not len(value.shape):
        if wrapped.dtype == torch.float64 and (constant := _python_number(value)) is not None:
            return number(constant, wrapped.dtype)
        wrapped = wrapped.reshaped("Reshape", sizes(1))
    return dataclasses.replace(wrapped, is_single=all(size == 1 for size in value.shape))


def leave(term: OnnxValue, rank: int) -> Any:
    """Unwraps an operator's result. It is always a new value, since the exporter renames it."""
    return op.Identity((term if rank else term.reshaped("Reshape", sizes())).value)


def _python_number(value: Any) -> float | None:
    """Recovers the number behind `_arguments.number_tensor`, which export rounds to float32."""
    producer = value.producer()
    node = None if producer is None else producer.meta.get("node")
    if node is None or node.target is not _aten.mul.Tensor:
        return None
    ones, factor = node.args
    if getattr(factor, "target", None) is _aten.scalar_tensor.default:
        factor = factor.args[0]
    is_number = getattr(ones, "target", None) is _aten.ones.default and isinstance(factor, float)
    return float(factor) if is_number else None
