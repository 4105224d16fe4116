"""transform under torch.compile, without a graph break. Imported only while compiling.

Dynamo inlines `fn` between two marker calls, and so guards everything that `fn` reads. When its
graph then runs, `_begin` swaps the tensors for symbols, the operations of `fn` are recorded instead
of run, and `_end` emits one torchops.transform operator in their place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import get_current_node

from torchops import _arguments as arguments
from torchops import _casts, _transform, _writing
from torchops._jit import tracing
from torchops._jit.recorder import Recorder, Symbol


def transform(fn: Callable[..., Any], args: tuple[Any, ...], out: Any) -> Any:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    symbols = _begin(tensors)
    remaining = list(symbols)
    swapped = [remaining.pop(0) if isinstance(arg, Tensor) else arg for arg in args]
    device = tensors[0].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            results = fn(*swapped)
    else:
        results = fn(*swapped)
    if out is None:
        return _end(tensors, symbols, results, None)
    is_single = isinstance(out, Tensor)
    outs = [out] if is_single else arguments.tensor_list("transform", "out", out)
    targets = _writing.stand_ins(outs)
    _end(tensors, symbols, results, targets[0] if is_single else targets)
    _writing.deliver(targets, outs)
    return out if is_single else tuple(outs)


def _only_propagating() -> bool:
    """Whether this is Dynamo asking for shapes and dtypes, which `fn` itself can give."""
    return get_current_node() is not None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _begin(tensors: list[Tensor]) -> list[Tensor]:
    if _only_propagating() or any(isinstance(x, Symbol) for x in tensors):
        return list(tensors)
    return Recorder(tuple(tensors), takes_graph_values=True).arguments()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _end(tensors: list[Tensor], symbols: list[Any], results: Any, out: Any) -> Any:
    if _only_propagating():
        copies = tuple(x.clone() for x in tracing.result_list(results))
        return copies[0] if isinstance(results, Tensor) else copies
    if any(isinstance(x, Symbol) for x in tensors):
        return results
    trace = tracing.finish(symbols[0].recorder, results)
    return _transform.run(trace, trace.inputs(tuple(tensors)), out)


# On DTensors these run as they do eagerly, when the graph is traced again below Dynamo.


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def cast(x: Tensor, dtype: torch.dtype, **options: Any) -> Tensor:
    return _casts.cast(x, dtype, **options)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def cast_many(tensors: list[Tensor], dtype: torch.dtype, **options: Any) -> list[Tensor]:
    return _casts.cast_many(tensors, dtype, **options)
