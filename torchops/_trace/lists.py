"""Finds the traces for the items of transform_many."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._program.lists import Item, ItemGroup, groups_of, items_of
from torchops._trace import tracing
from torchops._trace.proxy_number import Draw
from torchops._trace.tracing import Trace

Args = tuple[Any, ...]
Traced = tuple[Trace, ItemGroup]

_PREFIX = "torchops.transform: "


def find(
    fn: Callable[..., Any], args: Args, listed: Sequence[int], checked: Callable[[Args], Args]
) -> list[Traced]:
    """Returns the traces for all items, each with the group of items that it serves.

    `listed` holds the indices of the arguments that are lists. `checked` validates one item's
    arguments, and converts them for tracing. Items of the same kind share a cache look-up, and the
    arithmetic on shared numbers. All items share one drawn seed.
    """
    draw = functools.cache(arguments.draw_seed)
    found: list[Traced] = []
    singles: list[tuple[Trace, Item]] = []
    arg_columns: list[Sequence[Any]] = [(arguments.plain_number(x),) for x in args]
    for places, parts in native.group_by_kind([tuple(args[index]) for index in listed], 0, True):
        for index, part in zip(listed, parts, strict=True):
            arg_columns[index] = part
        traces, operands = native.look_up(tracing.guards, fn, tuple(x[0] for x in arg_columns), {})
        columns = [*arg_columns, *((x,) for x in operands[len(arg_columns) :])]
        general = (trace for trace in traces if trace.serves_same_kind)
        if together := _first_that_holds(general, columns, places, draw):
            found.append(together)
            continue
        for item in items_of([ItemGroup("", arg_columns, places)]):
            try:
                singles.append(_trace_item(fn, checked(tuple(item.inputs)), item.place, draw))
            except (TypeError, ValueError) as error:
                _name_the_item(error, item.place)
                raise
    return found + merged(singles)


def merged(singles: Sequence[tuple[Trace, Item]]) -> list[Traced]:
    """Groups items that were traced one by one, where they have the same program."""
    forms: dict[Args, tuple[Trace, list[Item]]] = {}
    for trace, item in singles:
        form = (trace.program, trace.returns_tuple, trace.drawn_seed)
        forms.setdefault(form, (trace, []))[1].append(item)
    return [(trace, group) for trace, items in forms.values() for group in groups_of(items)]


def item_of(
    traces: Iterable[Trace], operands: Args, place: int, draw: Draw
) -> tuple[Trace, Item] | None:
    """Returns the first trace that holds for one item's operands, with that item; or None."""
    found = _first_that_holds(traces, [(x,) for x in operands], [place], draw)
    return found and (found[0], next(items_of(found[1:])))


def _trace_item(fn: Callable[..., Any], args: Args, place: int, draw: Draw) -> tuple[Trace, Item]:
    if not (found := item_of(*native.look_up(tracing.guards, fn, args, {}), place, draw)):  # type: ignore[call-arg]
        trace, operands = tracing.record(fn, args, {})
        found = item_of([trace], tuple(operands), place, draw)
    assert found
    return found


def _first_that_holds(
    traces: Iterable[Trace], operands: Sequence[Sequence[Any]], places: Sequence[int], draw: Draw
) -> Traced | None:
    for trace in traces:
        if (columns := trace.columns(operands, draw)) is not None:
            return trace, ItemGroup(trace.program, columns, places)
    return None


def _name_the_item(error: Exception, place: int) -> None:
    """Adds the item's number to an error's message."""
    where = f"torchops.transform_many: in item {place}"
    if str(error).startswith(_PREFIX):
        error.args = (f"{where}, {str(error).removeprefix(_PREFIX)}",)
    else:
        error.add_note(where)
