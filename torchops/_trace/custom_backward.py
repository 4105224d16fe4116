"""Traces the backward of an autograd.Function, and attaches it to the Function's results.

Nothing tells a tracer that `apply` was called. But the dummy tensors have an autograd graph of
their own, so afterwards the results' grad_fn is the Function's node. That node leads to the inputs,
and calling it on proxies traces the backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchops import _torch
from torchops._dtypes import compute_type
from torchops._program.graph import Value
from torchops._program.nodes import Node
from torchops._trace import bytecode, names, promotion
from torchops._trace.guards import GuardBuilder
from torchops._trace.trace_state import ProxyTensor, TraceState, edge_of

# Calls a function under the tracer, so that its torch calls join the current trace.
Traced = Callable[[Callable[[], Any]], Any]


def is_inside_forward() -> bool:
    """Whether a Function's forward is running: unlike no_grad, it turns off forward-mode AD too."""
    return not _torch.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def new_node(state: TraceState, proxy: ProxyTensor) -> Any:
    """Returns the node of the Function that returned `proxy`, if its backward is still untraced."""
    node = proxy.tensor.grad_fn
    is_new = isinstance(node, BackwardCFunction) and edge_of(proxy.tensor) not in state.edges
    return node if is_new else None


def finish_forward(state: TraceState, made: Sequence[ProxyTensor], traced: Traced) -> None:
    """Sets the derivatives of every proxy that a Function's forward has made or changed."""
    results: dict[Any, list[ProxyTensor]] = {}
    for proxy in made:
        if node := new_node(state, proxy):
            results.setdefault(node, []).append(proxy)
        elif proxy.value.is_float:
            before = state.edges.get(edge_of(proxy.tensor))  # type: ignore[arg-type]
            proxy.value = proxy.value.with_derivatives(before, _wide(proxy.value).opaque())
    for node, proxies in results.items():
        _attach(state, node, proxies, traced)


def _attach(state: TraceState, node: Any, results: list[ProxyTensor], traced: Traced) -> None:
    """Traces one Function's backward, and wraps each of its results in a "custom" node.

    While the backward is traced, "unknown" nodes stand for each result and its gradient. A backward
    that cannot be traced becomes a "refusal" node, so that the forward can still run.
    """
    graph, (function, count) = state.graph, _torch.function_of(node)
    forward = [proxy.value for proxy in results]
    gradients: list[Any] = [None] * count
    unknowns = []
    for proxy in results:
        wide = compute_type(proxy.value.dtype)
        gradient, result = (graph.add(Node("unknown", wide, (), len(graph.nodes))) for _ in "gy")
        unknowns.append((gradient, result))
        dummy_tensor = promotion.dummy_tensor(proxy.dtype, proxy.tensor.dim() == 0, tracked=True)
        gradients[proxy.tensor.output_nr] = dummy_tensor
        state.new_proxy(dummy_tensor, gradient, proxy.layout, proxy.rank)
        proxy.value = result
        state.by_edge[node, proxy.tensor.output_nr] = proxy
        state.note_edge(proxy)

    gradients = [state.scalar(0.0, None).tensor if g is None else g for g in gradients]
    inputs = [_wide(state.edges[edge]) for edge in node.next_functions if edge[0] is not None]
    try:
        formulas = _backward(state, node, gradients, results, traced)
    except (ValueError, TypeError) as error:
        reason = str(error).removeprefix("torchops.transform: ").removeprefix("fn ")
        message = f"torchops.transform: the backward of {function.__name__} {reason}"
        formulas = [graph.add(Node("refusal", torch.float32, (), message))] * len(inputs)
    if any(g is not None for g in formulas):
        inputs = [x for x, g in zip(inputs, formulas, strict=True) if g is not None]
        formulas = [g for g in formulas if g is not None]
    else:  # With no gradient at all, the results must still depend on the inputs.
        formulas = [x.like(0) for x in inputs]

    pairs = [each.index for pair in zip(inputs, formulas, strict=True) for each in pair]
    pullback = graph.add(Node("pullback", torch.float32, tuple(pairs)))
    for proxy, value, (gradient, result) in zip(results, forward, unknowns, strict=True):
        operands = (_wide(value).index, pullback.index, gradient.index, result.index)
        custom = graph.add(Node("custom", result.dtype, operands, None, (proxy.layout,)))
        proxy.value = custom.to(value.dtype)
        proxy.real = None
        state.note_edge(proxy)


def _backward(
    state: TraceState, node: Any, gradients: list[Any], results: list[ProxyTensor], traced: Traced
) -> list[Any]:
    """Traces the backward, and returns a gradient or None for each input that requires one."""
    function = _torch.function_of(node)[0]
    backward = function.backward
    # Under grad mode, once_differentiable would put a node of its own after the results.
    once = backward.__globals__.get("__name__") == "torch.autograd.function"
    once = once and hasattr(backward, "__wrapped__")
    backward = backward.__wrapped__ if once else backward
    _guard(state, function, backward, len(results))
    returned = traced(lambda: backward(node, *gradients) if once else node.apply(*gradients))
    returned = returned if isinstance(returned, tuple) else (returned,)
    wanted = node.needs_input_grad
    if len(returned) < len(wanted):
        raise names.refused(f"returns {len(returned)} gradients", f"return {len(wanted)}")
    formulas: list[Value | None] = []
    for gradient in (each for each, is_wanted in zip(returned, wanted, strict=False) if is_wanted):
        if gradient is None:
            formulas.append(None)
            continue
        if not isinstance(gradient, Tensor):
            raise names.refused(f"returns a {type(gradient).__name__}", "return tensors and None")
        proxy = state.proxy(gradient)
        value = proxy.value.to(compute_type(proxy.dtype))
        value = value if value.is_float else value.to(torch.float32)
        value = state.graph.add(Node("expand", value.dtype, (value.index,), None, (proxy.layout,)))
        formulas.append(value.opaque() if once else value)
    return formulas


def _guard(state: TraceState, function: Any, backward: Any, results: int) -> None:
    """Guards what the backward reads, because it is traced now but runs later.

    A backward that depends on when it runs is refused. A value that changes between forward and
    backward raises an error in the backward.
    """
    if function.__module__.startswith("torch."):
        return  # Dynamo has traced the backward already.
    builder = GuardBuilder(backward, (), {})
    if any(value is torch.is_grad_enabled for value in builder.values):
        raise names.refused("asks for the grad mode", "apply the Function outside")
    setup = [bytecode.scan(f.__code__).names for f in (function.forward, function.setup_context)]
    if results > 1 and any("set_materialize_grads" in each for each in setup):
        raise names.refused("may be given None for a gradient", "apply the Function outside")
    if not any(isinstance(value, int | float | str) for value in builder.values):
        return
    guard, summary = builder.guard(), builder.summary()
    key = guard.key_of(builder.values, {})

    def check_unchanged(gradients: Any) -> None:
        if guard.evaluate(backward, (), {})[0] != key:
            raise RuntimeError(
                f"torchops.transform: the backward of {function.__name__} reads "
                f"{GuardBuilder(backward, (), {}).difference(summary)}, which has changed since "
                "the forward; apply the Function outside"
            )

    state.backward_checks.append(check_unchanged)


def _wide(value: Value) -> Value:
    return value.to(compute_type(value.dtype))
