"""Records slices, splits and cat. Each function has torch's parameters."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops import _arguments as arguments
from torchops._dtypes import compute_type
from torchops._program import axes
from torchops._trace import gathers, names, promotion, proxy_number, sizes, views
from torchops._trace.sizes import combined
from torchops._trace.trace_state import OpResult, TraceState
from torchops._trace.views import Traced

MAX_PARTS = 64


def _along(state: TraceState, name: str, x: Traced, dim: Any) -> tuple[int, Any]:
    """Returns a dimension's axis and its size."""
    if x.rank == 0:
        raise names.refused(f"calls {name} on a 0-d tensor", "pass one with a dimension")
    axis = sizes.axis_of(name, dim, x.rank)
    return axis, sizes.shape(state, x.layout)[axis]


def _part(
    state: TraceState, x: Traced, axis: int, start: Any, count: Any, step: int = 1
) -> OpResult:
    first, layout = (sizes.layout_of(state, each) for each in (start, count))
    layout = state.graph.resized(x.layout, axis, layout)
    value = axes.apply("slice", x.value, (axis, step), x.layout, first, layout)
    return views.alias(x, value, layout, x.rank)


def _bound(state: TraceState, index: Any, size: Any) -> Any:
    """Returns a slice's bound, counted from the end if it is negative, and clamped."""
    index = sizes.symbolic(state, index)
    if type(index) is int:
        if index < 0:
            return combined("max", size + index, 0)
        return index and combined("min", index, size)
    wrapped = index - combined("max", combined("min", index, 0), -1) * size
    return combined("min", combined("max", wrapped, 0), size)


def _sliced(state: TraceState, x: Traced, axis: int, index: slice) -> OpResult:
    size, step = sizes.shape(state, x.layout)[axis], proxy_number.specialize(index.step)
    if (step := 1 if step is None else int(step)) <= 0:
        raise names.invalid("a slice", "step must be greater than zero")
    start = 0 if index.start is None else _bound(state, index.start, size)
    count = size - start if index.stop is None else _bound(state, index.stop, size) - start
    count = count if index.stop is None or index.start is None else combined("max", count, 0)
    return _part(state, x, axis, start, count if step == 1 else (count + (step - 1)) // step, step)


def _narrowed(state: TraceState, x: Traced, dim: Any, start: Any, length: Any) -> OpResult:
    axis, size = _along(state, "narrow", x, dim)
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        problem = f"takes {length} elements from index {start} of a dimension of {size}"
        raise names.refused(problem, "stay within it")
    return _part(state, x, axis, first, length)


def narrow(state: TraceState, input: Tensor, dim: Any, start: Any, length: Any) -> OpResult:
    return _narrowed(state, state.proxy(input), dim, start, length)


def getitem(state: TraceState, input: Tensor, index: Any) -> OpResult:
    x: Traced = state.proxy(input)
    entries = list(index) if isinstance(index, tuple) else [index]
    basic = (*arguments.INTEGERS, slice, type(None), type(Ellipsis))
    taken = sum(each is not None and each is not Ellipsis for each in entries)
    others = [k for k in entries if isinstance(k, bool) or not isinstance(k, basic)]
    if taken > x.rank or len(others) > 1 or not all(map(gathers.is_index, others)):
        problem = (
            "uses indexing other than integers, slices, None, ... and one int64 or int32 tensor, "
            "or too many of those"
        )
        raise names.refused(problem, "do that outside, and pass the result; or use gather")
    x, dim, skipped = views.alias(x, x.value, x.layout, x.rank), 0, x.rank - taken
    for each in entries:
        if each is Ellipsis:
            dim, skipped = dim + skipped - 1, 0
        elif each is None:
            x = views.unsqueezed(state, x, dim)
        elif isinstance(each, Tensor):
            indices = state.proxy(each)
            x = gathers.taken(state, "indexing", x, dim - x.rank, indices, wraps=True)
            dim += indices.rank - 1
        elif type(each) is not slice:
            x = views.without(state, _narrowed(state, x, dim, each, 1), [dim - x.rank])
            dim -= 1
        elif any(bound is not None for bound in (each.start, each.stop, each.step)):
            x = _sliced(state, x, dim - x.rank, each)
        dim += 1
    return x


def chunk(state: TraceState, input: Tensor, chunks: Any, dim: Any = 0) -> tuple[OpResult, ...]:
    x, chunks = state.proxy(input), proxy_number.specialize(chunks)
    if chunks <= 0:
        raise names.refused(f"asks for {chunks} chunks", "ask for at least one")
    axis, size = _along(state, "chunk", x, dim)
    count = proxy_number.derive(functools.partial(_chunk_count, chunks), size)
    return _split_evenly(state, x, axis, (size + (chunks - 1)) // chunks, count)


def _chunk_count(chunks: int, whole: Any) -> int:
    """Returns how many parts torch.chunk makes, which can be fewer than `chunks`."""
    if whole == 0 or chunks == 1 or whole > (chunks - 1) ** 2:
        return chunks
    return _split_count(whole, (whole + chunks - 1) // chunks)


def _split_count(whole: Any, size: Any) -> int:
    return 1 if whole <= size else int((whole + size - 1) // size)


def split(state: TraceState, input: Tensor, split_size: Any, dim: Any = 0) -> tuple[OpResult, ...]:
    x, is_list = state.proxy(input), isinstance(split_size, tuple | list)
    axis, whole = _along(state, "split", x, dim)
    is_endless = not is_list and split_size == 0 and whole != 0
    if is_endless or any(size < 0 for size in (split_size if is_list else [split_size])):
        raise names.refused(f"splits by {split_size}", "pass positive sizes")
    if not is_list:
        count = proxy_number.derive(_split_count, whole, split_size)
        return _split_evenly(state, x, axis, sizes.symbolic(state, split_size), count)
    counts = [sizes.symbolic(state, size) for size in split_size[: part_count(len(split_size))]]
    *starts, total = itertools.accumulate(counts, initial=0)
    layout = state.graph.layout_op("same", x.layout, sizes.layout_of(state, total), numbers=(axis,))
    checked = views.alias(x, x.value, layout, x.rank)
    return tuple(_part(state, checked, axis, *each) for each in zip(starts, counts, strict=True))


def _split_evenly(
    state: TraceState, x: Traced, axis: int, size: Any, count: Any
) -> tuple[OpResult, ...]:
    """Splits an axis into `count` parts of `size` elements. The last part takes what remains."""
    starts = [at and size * at for at in range(part_count(count))]
    counts = [*[size] * (len(starts) - 1), sizes.shape(state, x.layout)[axis] - starts[-1]]
    return tuple(_part(state, x, axis, *each) for each in zip(starts, counts, strict=True))


def part_count(count: Any) -> int:
    if (count := int(proxy_number.specialize(count))) > MAX_PARTS:
        problem = f"splits a tensor into {count} parts, and the most is {MAX_PARTS}"
        raise names.refused(problem, "work on the whole, with that dimension in a view")
    return count  # type: ignore[no-any-return]


def cat(state: TraceState, tensors: Sequence[Tensor], dim: Any = 0) -> OpResult:
    parts = [state.proxy(x) for x in tensors]
    try:
        dtype = promotion.promoted([state.example(x.tensor) for x in parts])
    except RuntimeError as error:
        raise names.not_allowed("cat", error) from None
    if (rank := max(x.rank for x in parts)) > 1:  # torch leaves out a tensor of shape (0,).
        parts = [x for x in parts if x.rank != 1 or sizes.shape(state, x.layout)[0] != 0]
    if any(x.rank != rank for x in parts):
        raise names.invalid("cat", "tensors must have the same number of dimensions")
    kind = dtype if all(x.value.dtype == dtype for x in parts) else compute_type(dtype)
    axis, layouts = _along(state, "cat", parts[0], dim)[0], [x.layout for x in parts]
    layout = state.graph.layout_op("join", *layouts, numbers=(axis,))
    value = axes.cat([x.value.to(kind) for x in parts], axis, layouts, layout)
    return OpResult(value, dtype, parts[0].rank, layout)
