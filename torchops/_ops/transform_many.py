"""transform_many, which runs one elementwise function over lists of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, ValuesView
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._interop import lists
from torchops._ops.transform import checked
from torchops._trace import names, tracer_mode
from torchops._trace.lists import Args, find

_PREFIX = "torchops.transform_many: "
# These look like lists, but would silently count as shared values, so they are refused.
_LIST_LIKE = (Iterator, ValuesView, torch.nn.ParameterList)


def transform_many(
    fn: Callable[..., Any],
    /,
    *args: Any,
    out: Sequence[Tensor] | Sequence[Sequence[Tensor]] | None = None,
) -> Any:
    """Runs `fn` on every item of some lists, as `transform` would, in a few launches.

    An argument that is a list, or a tuple of tensors, gives one item to each call. Any other is
    shared. Returns a list, or a tuple of lists if `fn` returns a tuple; `out` has that form too,
    and may hold inputs. Each item draws its own random bits. There is no derivative.
    """
    firsts = [x[0] if isinstance(x, list | tuple) and x else x for x in args]
    if any(isinstance(x, torch.fx.Proxy) for x in firsts):
        return arguments.as_fx_leaf(_bound(fn), *args, out=out)
    arguments.check("transform_many", "fn", fn, Callable, "callable")  # type: ignore[arg-type]
    listed = _listed(args)
    if not args[listed[0]]:
        return _empty_result(out)
    if is_dynamo_compiling():
        from torchops._interop.dynamo_lists import transform_many as compiled

        count = len(args[listed[0]])
        columns = [x if index in listed else [x] * count for index, x in enumerate(args)]
        calls = [checked(fn, tuple([x[place] for x in columns]), {})[0] for place in range(count)]
        return compiled(transform_many, fn, args, calls, out)
    if tracer_mode.current():
        raise names.refused("calls transform_many", "call it outside")
    return lists.run(find(fn, args, listed, lambda own: checked(fn, own, {})[0]), out)


def _bound(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Binds `fn`, because a function cannot be an argument of an FX node."""

    def over_lists(*args: Any, out: Any = None) -> Any:
        return transform_many(fn, *args, out=out)

    return over_lists


def _listed(args: Args) -> list[int]:
    """Returns the indices of the arguments that give one item to each call, and checks them."""
    listed = []
    for index, x in enumerate(args):
        if isinstance(x, list) or (isinstance(x, tuple) and x and isinstance(x[0], Tensor)):
            listed.append(index)
        elif isinstance(x, _LIST_LIKE):
            raise TypeError(
                f"{_PREFIX}args[{index}] must be a list or a shared value, got a "
                f"{type(x).__name__}; pass list(...) of it"
            )
    listed = listed or [index for index, x in enumerate(args) if isinstance(x, tuple) and not x]
    if not listed:
        raise TypeError(f"{_PREFIX}args must hold at least one list, got none")
    for index in listed:
        if len(args[index]) != len(args[listed[0]]):
            raise ValueError(
                f"{_PREFIX}args[{index}] must hold {len(args[listed[0]])} items, as "
                f"args[{listed[0]}] does, got {len(args[index])}"
            )
    return listed


def _empty_result(out: Any) -> Any:
    """Returns the result for empty lists. With nothing to trace, only `out` tells its form."""
    width = len(out) if isinstance(out, list | tuple) else 0
    returns_tuple = width > 0 and not isinstance(out[0], Tensor)
    if out is not None:
        lists.out_columns(out, returns_tuple, width, 0)
    return tuple([] for _ in out) if returns_tuple else []
