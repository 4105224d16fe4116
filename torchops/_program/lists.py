"""Programs over lists, and the form in which the operator transform_many takes them.

An *item* is one call of a program. Items that share a program make an *item group*, which has a
*column* for each of the program's inputs: one value for all its items, or one for each.

    inputs     the columns of every group, one after another
    programs   each group's program, with tabs between; a newline would end Inductor's comment
    counts     each group's number of items
    lengths    each column's length
    places     each item's number, which names it in messages and gives it its own random bits

The results come item by item, in that same order.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torchops._program.nodes import MAX_STREAMS
from torchops._program.parser import parse
from torchops._program.program import Program


class Item(NamedTuple):
    program: str
    inputs: list[Any]
    place: int


class ItemGroup(NamedTuple):
    program: str
    columns: Sequence[Sequence[Any]]
    places: Sequence[int]


def columns_of(rows: Iterable[Sequence[Any]]) -> list[Sequence[Any]]:
    """Transposes items' inputs into columns. A column of one repeated object holds it once."""
    return [
        column[:1] if column[0] is column[-1] and len(set(map(id, column))) == 1 else column
        for column in zip(*rows, strict=True)
    ]


def groups_of(items: Iterable[Item]) -> list[ItemGroup]:
    by_program: dict[str, list[Item]] = {}
    for item in items:
        by_program.setdefault(item.program, []).append(item)
    return [
        ItemGroup(program, columns_of(x.inputs for x in members), [x.place for x in members])
        for program, members in by_program.items()
    ]


def items_of(item_groups: Iterable[ItemGroup]) -> Iterator[Item]:
    for program, columns, places in item_groups:
        for index, place in enumerate(places):
            yield Item(program, [column[index % len(column)] for column in columns], place)


def to_arguments(item_groups: Sequence[ItemGroup]) -> tuple[Any, ...]:
    columns = [column for group in item_groups for column in group.columns]
    return (
        _joined(columns),
        "\t".join(group.program for group in item_groups),
        tuple(len(group.places) for group in item_groups),
        tuple(map(len, columns)),
        tuple(_joined([group.places for group in item_groups])),
    )


def _joined(parts: Iterable[Sequence[Any]]) -> list[Any]:
    """Concatenates a block at a time, which takes a third of the time of itertools.chain."""
    return functools.reduce(operator.iadd, parts, [])


def texts_of(programs: str) -> list[str]:
    return programs.split("\t") if programs else []


def from_arguments(
    inputs: Sequence[Any],
    programs: str,
    counts: Sequence[int],
    lengths: Sequence[int],
    places: Sequence[int],
) -> Iterator[Item]:
    values, sizes, numbers = iter(inputs), iter(lengths), iter(places)
    for program, count in zip(texts_of(programs), counts, strict=True):
        column_lengths = itertools.islice(sizes, len(parse(program).inputs))
        columns = [list(itertools.islice(values, size)) for size in column_lengths]
        yield from items_of([ItemGroup(program, columns, list(itertools.islice(numbers, count)))])


def with_own_streams(item: Item) -> Program:
    """Returns the item's program, with its random streams offset by the item's place.

    The result cannot be stored as text, since the parser refuses streams from MAX_STREAMS on.
    """
    program = parse(item.program)
    nodes = tuple(
        node._replace(value=node.value + item.place * MAX_STREAMS) if node.op == "noise" else node
        for node in program.nodes
    )
    return dataclasses.replace(program, nodes=nodes) if program.random_layouts else program
