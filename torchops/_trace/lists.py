"""Finds the traces for the items of transform_many."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._program.lists import Run, columns_of
from torchops._trace import tracing
from torchops._trace.number import Draw
from torchops._trace.tracing import Trace

Args = tuple[Any, ...]
Traced = tuple[Trace, Run]


def find(
    fn: Callable[..., Any], calls: Sequence[Args], checked: Callable[[Args, int], Args]
) -> list[Traced]:
    """`checked` gives a call's arguments as a trace takes them. The items share a drawn seed."""
    draw = functools.cache(arguments.draw_seed)
    found: list[Traced] = []
    alike: dict[int, tuple[Sequence[Trace], list[int], list[Args]]] = {}
    look_up, guards, keywords = native.look_up, tracing.guards, dict[str, Any]()
    for place, args in enumerate(calls):
        traces, operands = look_up(guards, fn, args, keywords)
        if not traces:
            found.append(_alone(fn, checked(args, place), place, draw))
            continue
        group = alike.get(id(traces)) or alike.setdefault(id(traces), (traces, [], []))
        group[1].append(place)
        group[2].append(operands)
    for traces, places, rows in alike.values():
        if together := _first_that_holds(traces, rows, places, draw):
            found.append(together)
        else:
            found += (_alone(fn, checked(calls[at], at), at, draw) for at in places)
    return found


def _alone(fn: Callable[..., Any], args: Args, place: int, draw: Draw) -> Traced:
    traces, operands = native.look_up(tracing.guards, fn, args, {})
    if found := _first_that_holds(traces, [operands], [place], draw):
        return found
    trace, operands = tracing.record(fn, args, {})
    return trace, run_of(trace, operands, place, draw)


def run_of(trace: Trace, operands: Sequence[Any], place: int, draw: Draw) -> Run:
    """For the call that the trace was recorded in."""
    found = _first_that_holds([trace], [operands], [place], draw)
    assert found
    return found[1]


def _first_that_holds(
    traces: Iterable[Trace], rows: Sequence[Sequence[Any]], places: list[int], draw: Draw
) -> Traced | None:
    operands = columns_of(rows)
    for trace in traces:
        if (columns := trace.columns(operands, draw)) is not None:
            return trace, Run(trace.program, columns, places)
    return None
