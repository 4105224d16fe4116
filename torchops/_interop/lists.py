"""Runs programs over lists of any tensors and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._interop import operators
from torchops._program import lists
from torchops._program.program import parse
from torchops._trace.lists import Traced

_OP = "transform_many"
_PLAIN = frozenset((Tensor, torch.nn.Parameter))


def call(runs: Sequence[lists.Run], outs: list[Tensor] | None) -> list[Tensor]:
    """The operator's results, which are `outs` if those are given."""
    inputs, *rest = lists.to_arguments(runs)
    if outs is None:
        if (results := native.transform_many(inputs, *rest)) is not NotImplemented:
            return results  # type: ignore[no-any-return]
    elif native.transform_many_out(inputs, *rest, outs) is None:
        return outs
    tensors = [arguments.as_tensor(x, _OP) for x in inputs]
    return operators.call(_OP, outs, arguments.tensor_list(_OP, "args", tensors), *rest)  # type: ignore[no-any-return]


def run(found: Sequence[Traced], out: Any) -> Any:
    """Returns a list, or a tuple of lists, as transform_many does."""
    forms = {(trace.returns_tuple, len(parse(trace.program).outputs)) for trace, _ in found}
    if len(forms) > 1:
        raise ValueError(
            f"torchops.{_OP}: fn must return one tensor, or as many in a tuple, for every item"
        )
    ((returns_tuple, width),) = forms
    runs = [own for _, own in found]
    order = [place for own in runs for place in own.places]
    outs = None
    if out is not None:
        columns = out_columns(out, returns_tuple, width, len(order))
        outs = [column[place] for place in order for column in columns]
    values = [column for own in runs for column in own.columns]
    if arguments.holds_sharded([*values, outs or ()]):
        from torchops._interop import dtensor_lists

        results = dtensor_lists.transform_many(found, outs, call)
    else:
        results = call(runs, outs)
    starts = sorted(range(len(order)), key=order.__getitem__)
    listed = [[results[at * width + j] for at in starts] for j in range(width)]
    return tuple(listed) if returns_tuple else listed[0]


def out_columns(out: Any, returns_tuple: bool, width: int, count: int) -> list[Sequence[Tensor]]:
    if returns_tuple:
        arguments.check(_OP, "out", out, (list, tuple), "a tuple of lists, as fn returns a tuple")
        if len(out) != width:
            raise ValueError(
                f"torchops.{_OP}: out must hold {width} lists, one for each result, got {len(out)}"
            )
    columns = list(out) if returns_tuple else [out]
    for at, column in enumerate(columns):
        name = f"out[{at}]" if returns_tuple else "out"
        if type(column) is not list or not _PLAIN.issuperset(map(type, column)):
            arguments.tensor_list(_OP, name, column)
        if len(column) != count:
            raise ValueError(
                f"torchops.{_OP}: {name} must hold {count} tensors, one for each item, "
                f"got {len(column)}"
            )
    return columns
