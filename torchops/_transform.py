"""transform and elementwise."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._jit import snapshot, tracing
from torchops._jit.recorder import Symbol
from torchops._writing import write

Result = TypeVar("Result")
Out = Tensor | Sequence[Tensor] | None


@snapshot.pure
def transform(fn: Callable[..., Result], *args: Tensor | float, out: Out = None) -> Result:
    """Runs ``fn(*args)`` as one fused kernel, with a fused backward.

    `fn` is ordinary elementwise torch code on tensors and numbers, and returns a tensor or a tuple
    of them. It is traced and compiled on first use. Pass a number that changes as an argument:
    that needs no new trace. `out` is a tensor, or a tuple for a tuple result, and may hold inputs.
    """
    if is_dynamo_compiling():
        from torchops import _dynamo

        return _dynamo.transform(fn, _checked(fn, args), out)  # type: ignore[no-any-return]

    known = tracing.by_identity.get(native.identity_key(fn, args, snapshot.reads_by_code))
    trace = known[0] if known else tracing.find(fn, args)
    if trace is None:
        args = _checked(fn, args)
        if any(isinstance(arg, Symbol) for arg in args):
            return _inline(fn, args, out)
        trace = tracing.find(fn, args) or tracing.record(fn, args)
    inputs = args if trace.sources is None else [source(args) for source in trace.sources]
    if out is None:
        results = native.transform(inputs, trace.program)
        if results is not NotImplemented:
            return tuple(results) if trace.returns_tuple else results[0]  # type: ignore[return-value]
    elif (
        native.transform_out(inputs, trace.program, out if trace.returns_tuple else (out,)) is None
    ):
        return tuple(out) if trace.returns_tuple else out  # type: ignore[return-value]
    if any(isinstance(arg, Symbol) for arg in args):
        return _inline(fn, args, out)
    return run(trace, inputs, out)  # type: ignore[no-any-return]


def elementwise(fn: Callable[..., Result]) -> Callable[..., Result]:
    """A decorator: calling the result is ``transform(fn, *args, out=out)``."""
    arguments.check("elementwise", "fn", fn, Callable, "callable")  # type: ignore[arg-type]

    @functools.wraps(fn, updated=())
    def fused(*args: Tensor | float, out: Out = None) -> Result:
        return transform(fn, *args, out=out)

    return fused


def run(trace: tracing.Trace, inputs: Sequence[Any], out: Any) -> Any:
    """Runs a trace on any tensors and numbers."""
    outs = None
    if out is not None and trace.returns_tuple:
        outs = arguments.tensor_list("transform", "out", out)
    elif out is not None:
        arguments.check("transform", "out", out, Tensor, "a tensor, as fn returns one")
        outs = [out]
    if any(arguments.is_sharded(x) for x in [*inputs, *(outs or [])]):
        from torchops import _distributed

        results = _distributed.transform(trace, [_as_tensor(x) for x in inputs], outs)
    else:
        results = call_operator(trace.program, [_as_tensor(x) for x in inputs], outs)
    return tuple(results) if trace.returns_tuple else results[0]


def call_operator(program: str, inputs: list[Tensor], outs: list[Tensor] | None) -> list[Tensor]:
    if outs is None:
        return list(torch.ops.torchops.transform.default(inputs, program))
    write(torch.ops.torchops.transform, outs, inputs, program)
    return outs


def _checked(fn: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if not callable(fn):
        raise TypeError(f"torchops.transform: fn must be callable, got {type(fn).__name__}")
    args = tuple(arguments.plain_number(arg) for arg in args)
    for index, arg in enumerate(args):
        kinds = (Tensor, *arguments.NUMBERS)
        arguments.check("transform", f"args[{index}]", arg, kinds, "a tensor or a number")
    if not any(isinstance(arg, Tensor) for arg in args):
        raise TypeError("torchops.transform: args must hold at least one tensor, got none")
    return args


def _inline(fn: Callable[..., Result], args: tuple[Any, ...], out: Out) -> Result:
    """A transform inside a function that is being traced becomes part of that function."""
    if out is not None:
        raise ValueError("torchops.transform: out= cannot be used inside another transform's fn")
    return fn(*args)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"torchops.transform: an int in args must fit in int64, got {value}")
    return arguments.number_tensor(value, arguments.number_dtype(value))
