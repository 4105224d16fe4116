"""Records slices, splits and cat along the last dimension. Each has torch's parameters."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops import _arguments as arguments
from torchops._dtypes import compute_type
from torchops._program import rows
from torchops._trace import lengths, names, promotion, proxy_number, views
from torchops._trace.trace_state import OpResult, ProxyTensor, TraceState

MAX_PARTS = 64


def _row(state: TraceState, name: str, tensor: Any, dim: Any) -> ProxyTensor:
    x = views.row_of(state, name, tensor, dim)
    if x.rank == 0:
        raise names.refused(f"calls {name} on a 0-d tensor", "pass one with a dimension")
    return x


def _slice_result(
    state: TraceState, x: ProxyTensor, start: int, length: int, whole: int | None = None
) -> OpResult:
    """Returns a slice of `x` as a view. `start`, `length` and `whole` are layouts."""
    whole = x.layout if whole is None else whole
    layout = state.graph.layout_op("resize", whole, length)
    return views.alias(x, rows.slice_row(x.value, whole, start, layout), layout, x.rank)


def _sliced(state: TraceState, x: ProxyTensor, index: slice) -> OpResult:
    if proxy_number.specialize(index.step) not in (None, 1):
        raise names.refused("slices with a step", "pass that view as an argument")
    zero = state.graph.size(0)
    start = zero if index.start is None else lengths.bound(state, index.start, x.layout)
    stop = x.layout if index.stop is None else lengths.bound(state, index.stop, x.layout)
    length = lengths.length_op(state, "sub", stop, start)
    if index.stop is not None:
        length = lengths.length_op(state, "max", length, zero)
    return _slice_result(state, x, start, length)


def narrow(state: TraceState, input: Tensor, dim: Any, start: Any, length: Any) -> OpResult:
    x = _row(state, "narrow", input, dim)
    row_length = lengths.size(state, x.layout)
    first = start + row_length if start < 0 else start
    if first < 0 or length < 0 or first + length > row_length:
        raise names.refused(
            f"takes {length} elements from index {start} of rows of {row_length}",
            "stay within the row",
        )
    return _slice_result(
        state, x, lengths.layout_of(state, first), lengths.layout_of(state, length)
    )


def select(state: TraceState, input: Tensor, dim: Any, index: Any) -> OpResult:
    op_result = narrow(state, input, dim, index, 1)
    op_result.rank, op_result.squeezed = op_result.rank - 1, True
    return op_result


def getitem(state: TraceState, input: Tensor, index: Any) -> OpResult:
    x, entries = state.proxy(input), list(index) if isinstance(index, tuple) else [index]
    taken = sum(each is not None and each is not Ellipsis for each in entries)
    skip = next((at for at, each in enumerate(entries) if each is Ellipsis), len(entries))
    entries[skip : skip + 1] = [slice(None)] * (x.rank - taken)
    dim_entries = [each for each in entries if each is not None]
    last = dim_entries.pop() if dim_entries else slice(None)
    is_integer = isinstance(last, arguments.INTEGERS) and not isinstance(last, bool)
    if (
        taken > x.rank
        or not all(map(_is_whole, dim_entries))
        or not (is_integer or type(last) is slice)
    ):
        raise names.refused(
            "uses indexing other than x[..., a:b], x[..., i] and None",
            "do that outside, and pass the result as an argument; or use gather",
        )

    op_result = views.alias(x, x.value, x.layout, x.rank, x.squeezed)
    trailing = len(list(itertools.takewhile(lambda each: each is None, reversed(entries))))

    def so_far() -> Tensor:
        """Makes a proxy of the result so far, for the next part of the index."""
        tensor = promotion.dummy_tensor(x.dtype, op_result.rank == 0)
        details = (op_result.value, op_result.layout, op_result.rank, op_result.squeezed)
        return state.new_proxy(tensor, *details).tensor

    for at, each in enumerate(entries[: len(entries) - trailing]):
        if each is None:
            op_result = views.unsqueeze(state, so_far(), at)
    if is_integer:
        op_result = select(state, so_far(), -1, last)
    elif not _is_whole(last):
        op_result = _sliced(state, _row(state, "a slice", so_far(), -1), last)
    for _ in range(trailing):
        op_result = views.unsqueeze(state, so_far(), -1)
    return op_result


def _is_whole(index: Any) -> bool:
    return type(index) is slice and all(x is None for x in (index.start, index.stop, index.step))


def chunk(state: TraceState, input: Tensor, chunks: Any, dim: Any = 0) -> tuple[OpResult, ...]:
    x, chunks = _row(state, "chunk", input, dim), proxy_number.specialize(chunks)
    if chunks <= 0:
        raise names.refused(f"asks for {chunks} chunks", "ask for at least one")
    row_length = lengths.size(state, x.layout)
    count = proxy_number.derive(functools.partial(_chunk_count, chunks), row_length)
    return _split_evenly(state, x, (row_length + (chunks - 1)) // chunks, count)


def _chunk_count(chunks: int, whole: Any) -> int:
    """Returns how many parts torch.chunk makes, which can be fewer than `chunks`."""
    if whole == 0 or chunks == 1 or whole > (chunks - 1) ** 2:
        return chunks
    return _split_count(whole, (whole + chunks - 1) // chunks)


def _split_count(whole: Any, size: Any) -> int:
    return 1 if whole <= size else int((whole + size - 1) // size)


def split(state: TraceState, input: Tensor, split_size: Any, dim: Any = 0) -> tuple[OpResult, ...]:
    x = _row(state, "split", input, dim)
    is_list = isinstance(split_size, tuple | list)
    row_length = lengths.size(state, x.layout)
    if any(size < 0 for size in (split_size if is_list else [split_size])) or (
        not is_list and split_size == 0 and row_length != 0
    ):
        raise names.refused(f"splits by {split_size}", "pass positive sizes")
    if not is_list:
        return _split_evenly(
            state, x, split_size, proxy_number.derive(_split_count, row_length, split_size)
        )
    _check_count(len(split_size))
    sizes = [lengths.layout_of(state, size) for size in split_size]
    add = functools.partial(lengths.length_op, state, "add")
    *starts, total = itertools.accumulate(sizes, add, initial=state.graph.size(0))
    checked = state.graph.layout_op("same", x.layout, total)
    return tuple(
        _slice_result(state, x, *each, checked) for each in zip(starts, sizes, strict=True)
    )


def _split_evenly(state: TraceState, x: ProxyTensor, size: Any, count: Any) -> tuple[OpResult, ...]:
    """Splits rows into `count` parts of `size` elements. The last part takes what remains."""
    _check_count(count := proxy_number.specialize(count))
    combine = functools.partial(lengths.length_op, state)
    part_length = lengths.layout_of(state, size)
    starts = [state.graph.size(0), part_length]
    starts += (combine("mul", part_length, state.graph.size(index)) for index in range(2, count))
    sizes = [*[part_length] * (count - 1), combine("sub", x.layout, starts[count - 1])]
    return tuple(_slice_result(state, x, *part) for part in zip(starts, sizes, strict=False))


def _check_count(count: int) -> None:
    if count > MAX_PARTS:
        raise names.refused(
            f"splits a row into {count} parts, and the most is {MAX_PARTS}",
            "pass a view whose rows are those parts",
        )


def cat(state: TraceState, tensors: Sequence[Tensor], dim: Any = 0) -> OpResult:
    parts = [_row(state, "cat", x, dim) for x in tensors]
    try:
        dtype = promotion.promoted([state.example(x.tensor) for x in parts])
    except RuntimeError as error:
        raise names.not_allowed("cat", error) from None
    kind = dtype if all(x.value.dtype == dtype for x in parts) else compute_type(dtype)
    layouts = [x.layout for x in parts]
    layout = state.graph.layout_op("join", *layouts)
    value = rows.cat([x.value.to(kind) for x in parts], layouts, layout)
    return OpResult(value, dtype, parts[0].rank, layout)
