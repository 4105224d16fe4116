"""transform_many."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence, ValuesView
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._interop import lists
from torchops._ops.transform import checked
from torchops._trace import names, recorder
from torchops._trace.lists import Args, find

_PREFIX = "torchops.transform_many: "


def transform_many(
    fn: Callable[..., Any],
    /,
    *args: Any,
    out: Sequence[Tensor] | Sequence[Sequence[Tensor]] | None = None,
) -> Any:
    """Runs an elementwise `fn` on every item of some lists, in a few launches.

    An argument that is a list, or a tuple of tensors, gives one item to each call. Any other is
    shared. Returns a list, or a tuple of lists if `fn` returns a tuple; `out` has that form too,
    and may hold inputs. Each item draws its own noise. There is no derivative.
    """
    if arguments.has_proxy([x[0] if isinstance(x, list | tuple) and x else x for x in args]):
        return arguments.as_leaf(_bound(fn), *args, out=out)
    arguments.check("transform_many", "fn", fn, Callable, "callable")  # type: ignore[arg-type]
    calls = _calls(args)
    if not calls:
        return _nothing(out)
    if is_dynamo_compiling():
        from torchops._interop.dynamo_lists import transform_many as compiled

        calls = [_checked(fn, each, place) for place, each in enumerate(calls)]
        return compiled(transform_many, fn, args, calls, out)
    if recorder.current():
        raise names.refused("calls transform_many", "call it outside")
    return lists.run(find(fn, calls, functools.partial(_checked, fn)), out)


def _bound(fn: Callable[..., Any]) -> Callable[..., Any]:
    def over_lists(*args: Any, out: Any = None) -> Any:
        return transform_many(fn, *args, out=out)

    return over_lists


def _is_listed(x: object) -> bool:
    return isinstance(x, list) or (
        isinstance(x, tuple) and len(x) > 0 and isinstance(x[0], Tensor | torch.fx.Proxy)
    )


def _calls(args: Args) -> list[Args]:
    counts = {at: len(x) for at, x in enumerate(args) if _is_listed(x)}
    for at, x in enumerate(args):
        if isinstance(x, Iterator | torch.nn.ParameterList | ValuesView):
            raise TypeError(
                f"{_PREFIX}args[{at}] must be a list or a shared value, got a {type(x).__name__}; "
                "pass list(...) of it"
            )
    if not counts:
        if () in [x for x in args if type(x) is tuple]:
            return []
        raise TypeError(f"{_PREFIX}args must hold at least one list, got none")
    (first, count), *others = counts.items()
    for at, other in others:
        if other != count:
            raise ValueError(
                f"{_PREFIX}args[{at}] must hold {count} items, as args[{first}] does, got {other}"
            )
    return list(
        zip(*(x if at in counts else [x] * count for at, x in enumerate(args)), strict=True)
    )


def _checked(fn: Callable[..., Any], args: Args, place: int) -> Args:
    return checked(fn, args, {}, f"{_PREFIX}in item {place}, ")[0]


def _nothing(out: Any) -> Any:
    """With no item to trace, only `out` can tell how many results `fn` has."""
    width = len(out) if isinstance(out, list | tuple) else 0
    returns_tuple = width > 0 and not isinstance(out[0], Tensor)
    if out is not None:
        lists.out_columns(out, returns_tuple, width, 0)
    return tuple([] for _ in out) if returns_tuple else []
