"""transform and its decorator form, elementwise. They trace `fn` once, and run its program."""

from __future__ import annotations

import enum
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._extension import native
from torchops._interop.traces import run
from torchops._quantized import Quantized
from torchops._torch import tree_leaves
from torchops._trace import purity, tracer_mode, tracing
from torchops._trace.tracer_mode import active as traces_in_progress
from torchops._trace.tracing import guards

Result = TypeVar("Result")
Out = Tensor | Sequence[Tensor] | None


@purity.pure
def transform(fn: Callable[..., Result], /, *args: Any, out: Out = None, **kwargs: Any) -> Result:
    """Runs ``fn(*args, **kwargs)`` as one fused kernel, with a fused backward.

    `fn` is ordinary torch code, with views and reductions but no matrix product. It returns a
    tensor or a tuple of them. It is traced and compiled on first use. Pass a number that changes as
    an argument: that needs no new trace. `out` is a tensor, or a tuple for a tuple result, and may
    hold inputs.
    """
    if is_dynamo_compiling():
        from torchops._interop.dynamo import transform as compiled

        # Dynamo guards each name that the checks read, in every call of the compiled function.
        if kwargs or not args or not callable(fn) or [x for x in args if type(x) is not Tensor]:
            args, kwargs = checked(fn, args, kwargs)
        return compiled(transform, fn, args, kwargs, out)  # type: ignore[no-any-return]
    # A nested call is inlined into the outer trace.
    if traces_in_progress and tracer_mode.current():
        if out is not None:
            raise ValueError(tracer_mode.NESTED_OUT)
        return fn(*args, **kwargs)

    # The fast path: the extension evaluates the guards, and returns the cached traces that match.
    traces, operands = native.look_up(guards, fn, args, kwargs)
    for trace in traces:
        inputs = operands if trace.inputs is None else trace.inputs(operands)
        if inputs is not None:
            break
    else:
        if arguments.has_fx_proxy(args, kwargs, out):
            if out is None and any(isinstance(x, torch.nn.Module) for x in args):
                # An FX graph cannot pass its own root module to a function.
                return fn(*args, **kwargs)
            return arguments.as_fx_leaf(elementwise(fn), *args, out=out, **kwargs)  # type: ignore[no-any-return]
        trace, inputs = tracing.find(fn, *checked(fn, args, kwargs))
    if trace.backward_checks:
        return tracing.with_backward_checks(trace, run(trace, inputs, out))  # type: ignore[no-any-return]
    if out is None:
        results = native.transform(inputs, trace.program)
        if results is not NotImplemented:
            return tuple(results) if trace.returns_tuple else results[0]  # type: ignore[return-value]
    elif (
        native.transform_out(inputs, trace.program, out if trace.returns_tuple else (out,)) is None
    ):
        return tuple(out) if trace.returns_tuple else out  # type: ignore[return-value]
    return run(trace, inputs, out)  # type: ignore[no-any-return]


@purity.pure
def elementwise(fn: Callable[..., Result]) -> Callable[..., Result]:
    """Decorates a function or method, so that calling it runs ``transform(fn, ...)``."""
    arguments.check("elementwise", "fn", fn, Callable, "callable")  # type: ignore[arg-type]

    @functools.wraps(fn, updated=())
    def fused(*args: Any, out: Out = None, **kwargs: Any) -> Result:
        return transform(fn, *args, out=out, **kwargs)

    return fused


# Every wrapper that `elementwise` makes shares this code object.
purity.forwarders.add(elementwise(abs).__code__)


def checked(
    fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Checks the arguments of a transform, and returns them with NumPy's numbers as Python's."""
    if not callable(fn):
        raise TypeError(f"torchops.transform: fn must be callable, got {type(fn).__name__}")
    args = tuple(_argument(f"args[{index}]", arg) for index, arg in enumerate(args))
    kwargs = {name: _argument(name, arg) for name, arg in kwargs.items()}
    if not any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
        raise TypeError("torchops.transform: args must hold at least one tensor, got none")
    return args, kwargs


def _argument(name: str, value: Any) -> Any:
    if isinstance(value, (Tensor, *arguments.NUMBERS)) and type(value).__module__ != "numpy":
        return value
    # In torch 2.11, Dynamo cannot trace the hasattr below on the classes of these values.
    if value is None or isinstance(value, str | torch.dtype):
        return value
    value = value if isinstance(value, enum.Enum) else arguments.plain_number(value)
    if isinstance(value, tuple | list | dict | Quantized):
        if any(isinstance(x, Tensor) for x in tree_leaves(value)):
            raise TypeError(
                f"torchops.transform: {name} must not hold tensors, got a {type(value).__name__} "
                "of them; pass each as an argument of its own"
            )
    elif not isinstance(value, (Tensor, *arguments.NUMBERS)) and (
        isinstance(value, numbers.Complex) or hasattr(type(value), "__array__")
    ):
        raise TypeError(
            f"torchops.transform: {name} must be a tensor, a real number or a setting such as a "
            f"dtype, got {type(value).__name__}"
        )
    return value
