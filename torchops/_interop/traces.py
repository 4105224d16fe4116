"""Runs a trace through torch.ops: the general path, which also takes subclasses and DTensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops import _arguments as arguments
from torchops._interop import operators
from torchops._trace.tracing import Trace


def out_list(trace: Trace, out: Any) -> list[Tensor] | None:
    """Checks `out`, and returns it as the operator's list."""
    if out is None:
        return None
    if not trace.returns_tuple:
        arguments.check_tensor("transform", "out", out, "a tensor, as fn returns one")
    return arguments.tensor_list("transform", "out", out) if trace.returns_tuple else [out]


def run(trace: Trace, inputs: Sequence[Any], out: Any) -> Any:
    outs = out_list(trace, out)
    tensors = arguments.tensor_list("transform", "args", [arguments.as_tensor(x) for x in inputs])
    results = _call(trace, tensors, outs)
    if out is not None:
        return tuple(out) if trace.returns_tuple else out
    return tuple(results) if trace.returns_tuple else results[0]


def call(program: str, inputs: Sequence[Any]) -> Any:
    """Runs a program on tensors and numbers, none of which is a DTensor."""
    return operators.call("transform", None, list(map(arguments.as_tensor, inputs)), program)


def _call(trace: Trace, tensors: list[Tensor], outs: list[Tensor] | None) -> Any:
    if arguments.has_dtensor(*tensors, *(outs or [])):
        from torchops._interop import dtensor

        return dtensor.transform(trace, tensors, outs)
    return operators.call("transform", outs, tensors, trace.program)
