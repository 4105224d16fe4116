"""Runs a trace on any tensors and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops import _arguments as arguments
from torchops._interop import operators
from torchops._trace.tracing import Trace


def out_list(trace: Trace, out: Any) -> list[Tensor] | None:
    if out is None:
        return None
    if trace.returns_tuple:
        return arguments.tensor_list("transform", "out", out)
    arguments.check_tensor("transform", "out", out, "a tensor, as fn returns one")
    return [out]


def run(trace: Trace, inputs: Sequence[Any], out: Any) -> Any:
    outs = out_list(trace, out)
    tensors = arguments.tensor_list("transform", "args", [arguments.as_tensor(x) for x in inputs])
    if arguments.has_sharded(*tensors, *(outs or [])):
        from torchops._interop import dtensor

        results = dtensor.transform(trace, tensors, outs)
    else:
        results = operators.call("transform", outs, tensors, trace.program)
    return tuple(results) if trace.returns_tuple else results[0]
