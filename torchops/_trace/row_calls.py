"""The table of the torch functions that are more than a formula of elements."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from torchops import _arguments as arguments
from torchops._trace import cuts, lengths, names, noise, number, reductions, views
from torchops._trace.recording import Recording


def _shape(trace: Recording, input: Tensor, dim: Any = None) -> Any:
    sizes = lengths.shape(trace, trace.symbol(input))
    return sizes if dim is None else sizes[number.pinned(dim)]


def _rank(trace: Recording, input: Tensor) -> int:
    return trace.symbol(input).rank


SHAPES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("shape", "size"), _shape),
    **dict.fromkeys(("dim", "ndim", "ndimension"), _rank),
}
VIEWS: dict[str, Callable[..., Any]] = {
    "__getitem__": cuts.getitem,
    "narrow": cuts.narrow,
    "select": cuts.select,
    "chunk": cuts.chunk,
    **dict.fromkeys(("split", "split_with_sizes"), cuts.split),
    "unsqueeze": views.unsqueeze,
    "squeeze": views.squeeze,
}
CALLS: dict[str, Callable[..., Any]] = {
    **VIEWS,
    **dict.fromkeys(("cat", "concat", "concatenate"), cuts.cat),
    "sum": reductions.total,
    "mean": reductions.mean,
    **{name: partial(reductions.extreme, name) for name in ("amax", "amin", "max", "min")},
    **{name: partial(reductions.truth, name) for name in ("any", "all")},
    **{name: partial(reductions.spread, name) for name in ("var", "std", "var_mean", "std_mean")},
    **{name: partial(reductions.softmax, name) for name in ("softmax", "log_softmax")},
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), reductions.vector_norm),
    "logsumexp": reductions.logsumexp,
    "normalize": reductions.normalize,
    "layer_norm": reductions.layer_norm,
    "rms_norm": reductions.rms_norm,
    "gather": reductions.gather,
    "dropout": noise.dropout,
    "rand_like": noise.rand_like,
}

_RENAMED = {
    **dict.fromkeys(("self", "x", "tensor", "A"), "input"),
    **dict.fromkeys(("split_size_or_sections", "split_sizes"), "split_size"),
    **{"axis": "dim", "keepdims": "keepdim", "ord": "p", "train": "training"},
}


def has(name: str, given: list[Any]) -> bool:
    is_of_two = name in ("max", "min") and sum(isinstance(x, Tensor) for x in given) == 2
    return name in CALLS and not is_of_two


def record(trace: Recording, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    function = (CALLS | SHAPES)[name]
    keywords = {_RENAMED.get(k, k): _plain(x) for k, x in kwargs.items()}
    args = [_plain(x) for x in args]
    try:
        inspect.signature(function).bind(trace, *args, **keywords)
    except TypeError as error:
        raise names.unsupported(name, error) from None
    return function(trace, *args, **keywords)


def _plain(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_plain, x))
    return arguments.plain_number(x)
