"""transform under torch.compile, without a graph break. Imported only while compiling.

Dynamo traces a transform's `fn` into a graph of its own, and so guards everything that it reads.
When the outer graph is then run or traced again, `_fused` records that graph as transform would
record `fn`, and calls the one operator in its place.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._interop import traces
from torchops._trace import names, proxy_number, tracer_mode, tracing
from torchops._trace.trace_state import TraceState


def transform(
    eager: Callable[..., Any],
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
) -> Any:
    if not is_dynamo_compiling():  # Something in `fn` broke the graph.
        return torch.compiler.disable(eager)(fn, *args, out=out, **kwargs)
    outs = out
    if out is not None and not isinstance(out, Tensor):
        outs = arguments.tensor_list("transform", "out", out)
    results = traced(_fused, fn, args, kwargs, outs)
    if out is None:
        return results
    return out if isinstance(out, Tensor) else tuple(outs)


def traced(
    wrapper: Callable[..., Any],
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    outs: Any,
) -> Any:
    """Has Dynamo trace `fn` into a graph, and call ``wrapper(graph)`` in its place.

    `outs` passes through that graph, so that the wrapper gets it back from `record_graph`.
    """
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    # Strict export cannot pass a size into the inner graph once that has computed with its tensor.
    sizes = [size for x in tensors for size in x.shape]

    def body() -> Any:
        proxies = list(enter(tensors, sizes))
        positional = [proxies.pop(0) if isinstance(x, Tensor) else x for x in args]
        named = {k: proxies.pop(0) if isinstance(x, Tensor) else x for k, x in kwargs.items()}
        results = fn(*positional, **named)
        copies = tuple(leave(results, outs))
        return copies[0] if isinstance(results, Tensor) else copies

    return without_autocast(wrapper, body, tensors[0].device.type)


def without_autocast(wrapper: Callable[..., Any], body: Callable[[], Any], device: str) -> Any:
    """Has Dynamo trace `body` into a graph, and call ``wrapper(graph)`` in its place."""
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return dynamo_bypassing_wrapper(wrapper, body)
    return dynamo_bypassing_wrapper(wrapper, body)


# Dynamo still inlines these functions, but after a graph break does not compile them as frames.
skip_code(transform.__code__)
skip_code(traced.__code__)


class _GraphTracer(tracer_mode.Tracer):
    """Traces Dynamo's graph of `fn`. Its tensors are values of the outer graph, so never stale.

    `depth` counts the nested transforms that have been entered and not yet left.
    """

    depth = 0
    returns_tuple = True
    out: Any = None


class Interpreter(torch.fx.Interpreter):
    """Runs the graph of `fn`, but computes symbolic numbers where the outer graph records them."""

    def __init__(self, graph: torch.fx.GraphModule, tracer: tracer_mode.Tracer) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.tracer, self.extra_traceback = tracer, False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_symbolic = any(isinstance(x, arguments.SYMBOLIC) for x in args)
        if is_symbolic and all(isinstance(x, arguments.NUMBERS) for x in args):
            # torch.sym_min is one such function.
            if getattr(target, "__module__", None) != "_operator":
                args = [proxy_number.current(x) for x in args]
            with (
                contextlib.nullcontext() if names.is_torch_function(target) else self.tracer.caller
            ):
                return target(*args, **kwargs)
        return target(*args, **kwargs)


def _fused(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """Returns a function that traces `graph` into a program, and calls the operator on it."""

    def call(*operands: Any) -> Any:
        if outer := tracer_mode.current():  # A nested transform is inlined into the outer one.
            return Interpreter(graph, outer).run(*operands)
        trace, out = record_graph(graph, operands)
        results = traces.run(trace, tracing.inputs_of(trace, operands), out)
        return results if trace.returns_tuple else (results,)

    return call


def record_graph(graph: torch.fx.GraphModule, operands: Sequence[Any]) -> tuple[tracing.Trace, Any]:
    return record(operands, lambda tracer: Interpreter(graph, tracer).run(*operands))


def record(
    operands: Sequence[Any], run: Callable[[tracer_mode.Tracer], Any]
) -> tuple[tracing.Trace, Any]:
    """Traces a graph from `enter` to `leave`. Returns the trace and the `out` it names."""
    state = TraceState(operands, lambda x: x.requires_grad)
    state.is_single_use = True
    state.module_tensors = {
        id(x): index for index, x in enumerate(operands) if isinstance(x, Tensor)
    }
    tracer = _GraphTracer(state, with_grad=torch.is_grad_enabled(), admits=lambda x: True)
    trace = tracing.traced(tracer, lambda: run(tracer))
    return dataclasses.replace(trace, returns_tuple=tracer.returns_tuple), tracer.out


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def enter(tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Marks the start of `fn` in Dynamo's graph. Under the tracer, it makes the tensors inputs."""
    tracer = tracer_mode.current()
    if not isinstance(tracer, _GraphTracer):  # Dynamo is only asking for shapes and dtypes.
        return list(tensors)
    tracer.depth += 1
    state = tracer.state
    with torch._C.DisableTorchFunction():
        return [
            x
            if tracer.depth > 1
            else state.tensor_input(state.module_tensors[id(x)], f"args[{index}]").tensor
            for index, x in enumerate(tensors)
        ]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def leave(results: Any, out: Any) -> list[Tensor]:
    """Marks the end of `fn` in Dynamo's graph, and hands `out` to the tracer."""
    tracer = tracer_mode.current()
    if isinstance(tracer, _GraphTracer):
        tracer.depth -= 1
        if tracer.depth and out is not None:
            raise ValueError(tracer_mode.NESTED_OUT)
        tracer.out, tracer.returns_tuple = out, not isinstance(results, Tensor)
        return tracing.result_list(results)
    return [x.clone() for x in tracing.result_list(results)]
