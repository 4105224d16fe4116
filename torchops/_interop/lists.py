"""Calls the transform_many operator, by its fast path, through torch.ops, or on DTensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._interop import operators
from torchops._program import lists
from torchops._program.parser import parse
from torchops._trace.lists import Traced

_OP = "transform_many"
_PLAIN = frozenset((Tensor, torch.nn.Parameter))


def call(item_groups: Sequence[lists.ItemGroup], outs: list[Tensor] | None) -> list[Tensor]:
    """Calls the operator, and returns its results, or `outs` if given. No tensor is a DTensor."""
    results = _fast_path(item_groups, outs)
    return _dispatched(item_groups, outs) if results is None else results


def _dispatched(item_groups: Sequence[lists.ItemGroup], outs: list[Tensor] | None) -> list[Tensor]:
    inputs, *table = lists.to_arguments(item_groups)
    tensors = arguments.tensor_list(_OP, "args", [arguments.as_tensor(x, _OP) for x in inputs])
    return operators.call(_OP, outs, tensors, *table)  # type: ignore[no-any-return]


def _fast_path(
    item_groups: Sequence[lists.ItemGroup], outs: list[Tensor] | None
) -> list[Tensor] | None:
    """Calls the extension directly. Returns None if the arguments need the general path."""
    if outs is not None:
        return (
            outs
            if native.transform_many_out(*lists.to_arguments(item_groups), outs) is None
            else None
        )
    results = native.transform_many(*lists.to_arguments(item_groups))
    return None if results is NotImplemented else results


def run(found: Sequence[Traced], out: Any) -> Any:
    """Runs the traced items, and returns a list, or a tuple of lists, as transform_many does."""
    forms = {(trace.returns_tuple, len(parse(trace.program).outputs)) for trace, _ in found}
    if len(forms) > 1:
        raise ValueError(
            f"torchops.{_OP}: fn must return one tensor, or as many in a tuple, for every item"
        )
    ((returns_tuple, width),) = forms
    item_groups = [group for _, group in found]
    order = [place for group in item_groups for place in group.places]
    columns = None if out is None else out_columns(out, returns_tuple, width, len(order))
    outs = [column[place] for place in order for column in columns] if columns else None
    if (results := _fast_path(item_groups, outs)) is None:
        values = itertools.chain(outs or (), *(x for group in item_groups for x in group.columns))
        if arguments.has_dtensor(*values):
            from torchops._interop import dtensor_lists

            results = dtensor_lists.transform_many(found, outs, call)
        else:
            results = _dispatched(item_groups, outs)
    if columns is None:
        starts = sorted(range(len(order)), key=order.__getitem__)
        columns = [[results[index * width + j] for index in starts] for j in range(width)]
    return tuple(map(list, columns)) if returns_tuple else list(columns[0])


def out_columns(out: Any, returns_tuple: bool, width: int, count: int) -> list[Sequence[Tensor]]:
    """Checks `out`, and returns it as `width` lists, one for each result, of `count` tensors."""
    if returns_tuple:
        arguments.check(_OP, "out", out, (list, tuple), "a tuple of lists, as fn returns a tuple")
        if len(out) != width:
            raise ValueError(
                f"torchops.{_OP}: out must hold {width} lists, one for each result, got {len(out)}"
            )
    columns = list(out) if returns_tuple else [out]
    for index, column in enumerate(columns):
        name = f"out[{index}]" if returns_tuple else "out"
        if type(column) is not list or not _PLAIN.issuperset(map(type, column)):
            arguments.tensor_list(_OP, name, column)
        if len(column) != count:
            raise ValueError(
                f"torchops.{_OP}: {name} must hold {count} tensors, one for each item, "
                f"got {len(column)}"
            )
    return columns
