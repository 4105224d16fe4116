"""Records the views that keep every element: reshape, permute and expand."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._program import axes
from torchops._trace import names, proxy_number, sizes
from torchops._trace.trace_state import OpResult, ProxyTensor, TraceState

Traced = ProxyTensor | OpResult


def alias(x: Traced, value: Any, layout: int, rank: int) -> OpResult:
    """Returns a result that is a view of `x` in eager torch, so neither may be overwritten."""
    x.is_aliased = True
    return OpResult(value, x.dtype, rank, layout, is_aliased=True, widened_from=x.widened_from)


def _listed(given: Sequence[Any], named: Any) -> list[Any]:
    """Returns the entries of an argument that may be a sequence, or spread over several."""
    given = given or [named]
    return list(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)


def is_wildcard(size: Any) -> bool:
    """Whether a size is -1. One that is computed from other sizes is taken not to be."""
    is_size = type(size) is proxy_number.ProxyNumber and proxy_number.is_size(size)
    return not is_size and type(size) is not torch.SymInt and size == -1


def reshaped(state: TraceState, x: Traced, wanted: Sequence[Any]) -> OpResult:
    """Reshapes `x`. The sizes that stay in front are left out, so that -1 ignores them."""
    own, kept = sizes.shape(state, x.layout), 0
    while kept < min(len(own), len(wanted)) and own[kept] is wanted[kept]:
        kept += 1
    own, new = own[kept:], list(wanted[kept:])
    if not own and not new:
        return alias(x, x.value, x.layout, x.rank)
    wildcards = [at for at, size in enumerate(new) if is_wildcard(size)]
    for at in wildcards[:1]:
        product = functools.partial(functools.reduce, functools.partial(sizes.combined, "mul"))
        others = product([1, *(sizes.symbolic(state, n) for n in (*new[:at], *new[at + 1 :]))])
        new[at] = sizes.combined("floordiv", product([1, *own]), sizes.combined("max", others, 1))
    numbers = (sizes.layout_of(state, size) for size in new)
    layout = state.graph.layout_op("reshape", x.layout, *numbers, numbers=(len(own),))
    return alias(x, axes.apply("reshape", x.value, None, x.layout, layout), layout, len(wanted))


def reshape(
    state: TraceState, input: Tensor, *given: Any, shape: Any = None, size: Any = None
) -> OpResult:
    return reshaped(state, state.proxy(input), _listed(given, size if shape is None else shape))


def permute(state: TraceState, input: Tensor, *given: Any, dims: Any = None) -> OpResult:
    x = state.proxy(input)
    order = [sizes.axis_of("permute", dim, x.rank) for dim in _listed(given, dims)]
    if sorted(order) != list(range(-x.rank, 0)):
        raise names.invalid("permute", f"dims must order {x.rank} dimensions")
    while order and order[0] == -len(order):
        del order[0]
    if not order:
        return alias(x, x.value, x.layout, x.rank)
    layout = state.graph.layout_op("permute", x.layout, numbers=tuple(order))
    return alias(x, axes.apply("permute", x.value, tuple(order), x.layout, layout), layout, x.rank)


def expand(
    state: TraceState, input: Tensor, *given: Any, size: Any = None, implicit: Any = False
) -> OpResult:
    x, graph, wanted = state.proxy(input), state.graph, _listed(given, size)
    if len(wanted) < x.rank or any(map(is_wildcard, wanted[: len(wanted) - x.rank])):
        raise names.invalid("expand", "size must give every dimension of the result")
    own, layout = sizes.shape(state, x.layout), x.layout
    for axis, each in enumerate(wanted, -len(wanted)):
        if axis < -x.rank or not (each is own[axis] or is_wildcard(each)):
            number = sizes.layout_of(state, each)
            layout = graph.layout([layout, graph.line(number, axis)])
            layout = graph.layout_op("same", layout, number, numbers=(axis,))
    return alias(x, x.value, layout, len(wanted))


def in_format(state: TraceState, x: Traced, memory_format: torch.memory_format | None) -> int:
    """Returns the layout of `x` in a memory format. No element moves until a result is stored."""
    graph, formats = state.graph, {torch.channels_last: 4, torch.channels_last_3d: 5}
    if memory_format not in formats:
        return graph.row_major(x.layout) if memory_format == torch.contiguous_format else x.layout
    if (rank := formats[memory_format]) != x.rank:
        raise names.invalid(str(memory_format), f"it needs {rank} dimensions")
    inner = graph.layout_op("permute", x.layout, numbers=(*range(2 - rank, 0), 1 - rank))
    return graph.layout_op("permute", graph.row_major(inner), numbers=(-1, *range(1 - rank, -1)))


def contiguous(
    state: TraceState, input: Tensor, memory_format: Any = torch.contiguous_format
) -> OpResult:
    x = state.proxy(input)
    return alias(x, x.value, in_format(state, x, memory_format), x.rank)


def unsqueezed(state: TraceState, x: Traced, dim: Any) -> OpResult:
    shape = list(sizes.shape(state, x.layout))
    shape.insert(sizes.axis_of("unsqueeze", dim, x.rank + 1) + x.rank + 1, 1)
    return reshaped(state, x, shape)


def without(state: TraceState, x: Traced, dropped: Sequence[int]) -> OpResult:
    """Removes axes of size 1."""
    shape = enumerate(sizes.shape(state, x.layout), -x.rank)
    return reshaped(state, x, [size for axis, size in shape if axis not in dropped])


def squeeze(state: TraceState, input: Tensor, *given: Any, dim: Any = None) -> OpResult:
    x = state.proxy(input)
    dims = _listed(given, list(range(x.rank)) if dim is None else dim)
    named, shape = (sizes.axis_of("squeeze", d, x.rank) for d in dims), sizes.shape(state, x.layout)
    return without(state, x, [axis for axis in named if shape and shape[axis] == 1])
