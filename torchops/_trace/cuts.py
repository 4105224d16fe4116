"""The torch functions that cut rows and join them. Each has torch's parameters."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops import _arguments as arguments
from torchops._dtypes import compute_type
from torchops._program import rows
from torchops._trace import lengths, names, number, promotion, views
from torchops._trace.recording import Outcome, Recording, Symbol

MAX_PARTS = 64


def _row(trace: Recording, name: str, tensor: Any, dim: Any) -> Symbol:
    x = views.row_of(trace, name, tensor, dim)
    if x.rank == 0:
        raise names.refused(f"calls {name} on a 0-d tensor", "pass one with a dimension")
    return x


def _part(
    trace: Recording, x: Symbol, start: int, length: int, whole: int | None = None
) -> Outcome:
    whole = x.layout if whole is None else whole
    layout = trace.graph.step("resize", whole, length)
    return views.alias(x, rows.cut(x.value, whole, start, layout), layout, x.rank)


def _sliced(trace: Recording, x: Symbol, index: slice) -> Outcome:
    if number.pinned(index.step) not in (None, 1):
        raise names.refused("slices with a step", "pass that view as an argument")
    zero = trace.graph.size(0)
    start = zero if index.start is None else lengths.bound(trace, index.start, x.layout)
    stop = x.layout if index.stop is None else lengths.bound(trace, index.stop, x.layout)
    length = lengths.combined(trace, "sub", stop, start)
    if index.stop is not None:
        length = lengths.combined(trace, "max", length, zero)
    return _part(trace, x, start, length)


def narrow(trace: Recording, input: Tensor, dim: Any, start: Any, length: Any) -> Outcome:
    x = _row(trace, "narrow", input, dim)
    whole = lengths.size(trace, x.layout)
    first = start + whole if start < 0 else start
    if first < 0 or length < 0 or first + length > whole:
        raise names.refused(
            f"takes {length} elements from index {start} of rows of {whole}", "stay within the row"
        )
    return _part(trace, x, lengths.layout_of(trace, first), lengths.layout_of(trace, length))


def select(trace: Recording, input: Tensor, dim: Any, index: Any) -> Outcome:
    outcome = narrow(trace, input, dim, index, 1)
    outcome.rank, outcome.dropped = outcome.rank - 1, True
    return outcome


def getitem(trace: Recording, input: Tensor, index: Any) -> Outcome:
    x, entries = trace.symbol(input), list(index) if isinstance(index, tuple) else [index]
    taken = sum(each is not None and each is not Ellipsis for each in entries)
    skip = next((at for at, each in enumerate(entries) if each is Ellipsis), len(entries))
    entries[skip : skip + 1] = [slice(None)] * (x.rank - taken)
    own = [each for each in entries if each is not None]
    last = own.pop() if own else slice(None)
    is_integer = isinstance(last, arguments.INTEGERS) and not isinstance(last, bool)
    if taken > x.rank or not all(map(_is_whole, own)) or not (is_integer or type(last) is slice):
        raise names.refused(
            "uses indexing other than x[..., a:b], x[..., i] and None",
            "do that outside, and pass the result as an argument; or use gather",
        )

    outcome = views.alias(x, x.value, x.layout, x.rank, x.dropped)
    trailing = len(list(itertools.takewhile(lambda each: each is None, reversed(entries))))

    def so_far() -> Tensor:
        tensor = promotion.stand_in(x.dtype, outcome.rank == 0)
        details = (outcome.value, outcome.layout, outcome.rank, outcome.dropped)
        return trace.new_symbol(tensor, *details).tensor

    for at, each in enumerate(entries[: len(entries) - trailing]):
        if each is None:
            outcome = views.unsqueeze(trace, so_far(), at)
    if is_integer:
        outcome = select(trace, so_far(), -1, last)
    elif not _is_whole(last):
        outcome = _sliced(trace, _row(trace, "a slice", so_far(), -1), last)
    for _ in range(trailing):
        outcome = views.unsqueeze(trace, so_far(), -1)
    return outcome


def _is_whole(index: Any) -> bool:
    return type(index) is slice and all(x is None for x in (index.start, index.stop, index.step))


def chunk(trace: Recording, input: Tensor, chunks: Any, dim: Any = 0) -> tuple[Outcome, ...]:
    x, chunks = _row(trace, "chunk", input, dim), number.pinned(chunks)
    if chunks <= 0:
        raise names.refused(f"asks for {chunks} chunks", "ask for at least one")
    whole = lengths.size(trace, x.layout)
    count = number.derive(functools.partial(_chunk_count, chunks), whole)
    return _evenly(trace, x, (whole + (chunks - 1)) // chunks, count)


def _chunk_count(chunks: int, whole: Any) -> int:
    if whole == 0 or chunks == 1 or whole > (chunks - 1) ** 2:
        return chunks
    return _split_count(whole, (whole + chunks - 1) // chunks)


def _split_count(whole: Any, size: Any) -> int:
    return 1 if whole <= size else int((whole + size - 1) // size)


def split(trace: Recording, input: Tensor, split_size: Any, dim: Any = 0) -> tuple[Outcome, ...]:
    x = _row(trace, "split", input, dim)
    is_list = isinstance(split_size, tuple | list)
    whole = lengths.size(trace, x.layout)
    if any(size < 0 for size in (split_size if is_list else [split_size])) or (
        not is_list and split_size == 0 and whole != 0
    ):
        raise names.refused(f"splits by {split_size}", "pass positive sizes")
    if not is_list:
        return _evenly(trace, x, split_size, number.derive(_split_count, whole, split_size))
    _check_count(len(split_size))
    sizes = [lengths.layout_of(trace, size) for size in split_size]
    add = functools.partial(lengths.combined, trace, "add")
    *starts, total = itertools.accumulate(sizes, add, initial=trace.graph.size(0))
    checked = trace.graph.step("same", x.layout, total)
    return tuple(_part(trace, x, *each, checked) for each in zip(starts, sizes, strict=True))


def _evenly(trace: Recording, x: Symbol, size: Any, count: Any) -> tuple[Outcome, ...]:
    _check_count(count := number.pinned(count))
    step, each = functools.partial(lengths.combined, trace), lengths.layout_of(trace, size)
    starts = [trace.graph.size(0), each]
    starts += (step("mul", each, trace.graph.size(at)) for at in range(2, count))
    sizes = [*[each] * (count - 1), step("sub", x.layout, starts[count - 1])]
    return tuple(_part(trace, x, *part) for part in zip(starts, sizes, strict=False))


def _check_count(count: int) -> None:
    if count > MAX_PARTS:
        raise names.refused(
            f"cuts a row into {count} parts, and the most is {MAX_PARTS}",
            "pass a view whose rows are those parts",
        )


def cat(trace: Recording, tensors: Sequence[Tensor], dim: Any = 0) -> Outcome:
    parts = [_row(trace, "cat", x, dim) for x in tensors]
    try:
        dtype = promotion.promoted([trace.example(x.tensor) for x in parts])
    except RuntimeError as error:
        raise names.not_allowed("cat", error) from None
    kind = dtype if all(x.value.dtype == dtype for x in parts) else compute_type(dtype)
    layouts = [x.layout for x in parts]
    layout = trace.graph.step("join", *layouts)
    value = rows.join([x.value.to(kind) for x in parts], layouts, layout)
    return Outcome(value, dtype, parts[0].rank, layout)
