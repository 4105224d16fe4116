"""Dispatches the torch functions that are not plain elementwise: views, reductions, random ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from torchops import _arguments as arguments
from torchops._trace import lengths, names, proxy_number, random_ops, reductions, slicing, views
from torchops._trace.trace_state import TraceState


def _shape(state: TraceState, input: Tensor, dim: Any = None) -> Any:
    sizes = lengths.shape(state, state.proxy(input))
    return sizes if dim is None else sizes[proxy_number.specialize(dim)]


def _rank(state: TraceState, input: Tensor) -> int:
    return state.proxy(input).rank


SHAPES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("shape", "size"), _shape),
    **dict.fromkeys(("dim", "ndim", "ndimension"), _rank),
}
VIEWS: dict[str, Callable[..., Any]] = {
    "__getitem__": slicing.getitem,
    "narrow": slicing.narrow,
    "select": slicing.select,
    "chunk": slicing.chunk,
    **dict.fromkeys(("split", "split_with_sizes"), slicing.split),
    "unsqueeze": views.unsqueeze,
    "squeeze": views.squeeze,
}
CALLS: dict[str, Callable[..., Any]] = {
    **VIEWS,
    **dict.fromkeys(("cat", "concat", "concatenate"), slicing.cat),
    "sum": reductions.total,
    "mean": reductions.mean,
    **{name: partial(reductions.extreme, name) for name in ("amax", "amin", "max", "min")},
    **{name: partial(reductions.truth, name) for name in ("any", "all")},
    **{name: partial(reductions.variance, name) for name in ("var", "std", "var_mean", "std_mean")},
    **{name: partial(reductions.softmax, name) for name in ("softmax", "log_softmax")},
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), reductions.vector_norm),
    "logsumexp": reductions.logsumexp,
    "normalize": reductions.normalize,
    "layer_norm": reductions.layer_norm,
    "rms_norm": reductions.rms_norm,
    "gather": reductions.gather,
    "dropout": random_ops.dropout,
    "rand_like": random_ops.rand_like,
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
    function = (CALLS | SHAPES)[name]
    keywords = {_RENAMED.get(k, k): _plain(x) for k, x in kwargs.items()}
    args = [_plain(x) for x in args]
    try:
        inspect.signature(function).bind(state, *args, **keywords)
    except TypeError as error:
        raise names.unsupported(name, error) from None
    return function(state, *args, **keywords)


def _plain(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_plain, x))
    return arguments.plain_number(x)
