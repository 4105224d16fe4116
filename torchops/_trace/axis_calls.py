"""Dispatches the torch functions that are not plain elementwise: views, reductions, random ops."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._program import axes
from torchops._trace import (
    composites,
    gathers,
    names,
    proxy_number,
    random_ops,
    reductions,
    sizes,
    slicing,
    views,
)
from torchops._trace.trace_state import OpResult, TraceState


def _shape(state: TraceState, input: Tensor, dim: Any = None) -> Any:
    x = state.proxy(input)
    found: Any = proxy_number.Size(sizes.shape(state, x.layout))
    # A tensor that needs no argument of fn has a real torch.Size. Under torch.compile the sizes
    # stay symbolic, because Dynamo guards them.
    if x.real or state.needs_real_sizes:
        read = proxy_number.current if state.is_single_use else proxy_number.specialize
        found = torch.Size(map(read, found))
    return found if dim is None else found[proxy_number.specialize(dim)]


def arange(state: TraceState, *given: Any, dtype: Any = None, **named: Any) -> OpResult:
    order = ("end",) if len(given) == 1 and "end" not in named else ("start", "end", "step")
    bounds = {"start": 0, "step": 1} | dict(zip(order, given, strict=False))
    start, end, step = ((bounds | named)[name] for name in ("start", "end", "step"))
    is_whole = all(isinstance(x, arguments.INTEGERS) for x in (start, end, step))
    if (step := proxy_number.specialize(step)) == 0:
        raise names.invalid("arange", "step must not be zero")
    if is_whole:
        span = sizes.symbolic(state, end) - sizes.symbolic(state, start)
        count = (span + (step - (1 if step > 0 else -1))) // step
    else:
        count = math.ceil((end - start) / step)
    dtype, graph = dtype or (torch.int64 if is_whole else torch.get_default_dtype()), state.graph
    layout = graph.line(sizes.layout_of(state, count))
    value = axes.index(graph, -1, layout).to(torch.int64 if is_whole else torch.float64)
    value = value if step == 1 else value * state.value(step, value.dtype)
    value = value if type(start) is int and start == 0 else value + state.value(start, value.dtype)
    return OpResult(value.to(dtype), dtype, 1, layout, differentiable=False)


def _keep(state: TraceState, input: Tensor) -> OpResult:
    x = state.proxy(input)
    return OpResult.like(x, axes.apply("keep", x.value, None, x.layout))


def _stored_like(state: TraceState, input: Tensor, other: Tensor) -> OpResult:
    y, x, graph = state.proxy(input), state.proxy(other), state.graph
    layout = x.layout
    for axis in range(-y.rank, 0):
        layout = graph.resized(layout, axis, graph.dim(y.layout, axis))
    return OpResult(y.value, x.dtype, y.rank, graph.layout([layout]))


SHAPES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("shape", "size"), _shape),
    "__len__": partial(_shape, dim=0),
    **dict.fromkeys(("dim", "ndim", "ndimension"), lambda state, input: state.proxy(input).rank),
}
CALLS: dict[str, Callable[..., Any]] = {
    "__getitem__": slicing.getitem,
    "narrow": slicing.narrow,
    "chunk": slicing.chunk,
    **dict.fromkeys(("split", "split_with_sizes"), slicing.split),
    **dict.fromkeys(("cat", "concat", "concatenate"), slicing.cat),
    **dict.fromkeys(("view", "reshape"), views.reshape),
    "view_as": lambda state, input, other: views.reshape(state, input, _shape(state, other)),
    "unsqueeze": lambda state, input, dim: views.unsqueezed(state, state.proxy(input), dim),
    **{name: getattr(views, name) for name in ("squeeze", "permute", "expand", "contiguous")},
    "sum": reductions.total,
    "mean": reductions.mean,
    **{name: partial(reductions.extreme, name) for name in ("amax", "amin", "max", "min")},
    **{name: partial(reductions.position, name) for name in ("argmax", "argmin")},
    **{name: partial(reductions.truth, name) for name in ("any", "all")},
    **{name: partial(reductions.variance, name) for name in ("var", "std", "var_mean", "std_mean")},
    **{name: partial(reductions.softmax, name) for name in ("softmax", "log_softmax")},
    **{
        name: partial(reductions.norm, name)
        for name in ("norm", "linalg_norm", "linalg_vector_norm")
    },
    **{
        name: getattr(reductions, name)
        for name in "logsumexp normalize layer_norm rms_norm".split()
    },
    **{name: getattr(gathers, name) for name in ("gather", "index_select", "embedding")},
    "dropout": random_ops.dropout,
    "rand_like": random_ops.rand_like,
    names.name_of(composites.keep): _keep,
    names.name_of(composites.stored_like): _stored_like,
}

_RENAMED = {
    **dict.fromkeys(("self", "x", "tensor", "A"), "input"),
    **dict.fromkeys(("split_size_or_sections", "split_sizes"), "split_size"),
    **{"axis": "dim", "keepdims": "keepdim", "ord": "p", "train": "training"},
}


def has(name: str, given: list[Any]) -> bool:
    """Whether this module records the call. max and min of two tensors are elementwise."""
    is_of_two = name in ("max", "min") and sum(isinstance(x, Tensor) for x in given) == 2
    return name in CALLS and not is_of_two


def record(state: TraceState, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return bound(name, partial((CALLS | SHAPES)[name], state), args, kwargs)()


def bound(
    name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """Binds torch's arguments to one of our functions, or refuses those that it lacks."""
    keywords = {_RENAMED.get(k, k): _plain(x) for k, x in kwargs.items()}
    args = [_plain(x) for x in args]
    try:
        inspect.signature(function).bind(*args, **keywords)
    except TypeError as error:
        raise names.unsupported(name, error) from None
    return partial(function, *args, **keywords)


def _plain(x: Any) -> Any:
    if type(x) in (tuple, list, proxy_number.Size):
        return type(x)(map(_plain, x))
    return arguments.plain_number(x)
