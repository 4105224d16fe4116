"""Gives the results of an autograd.Function the backward that its author wrote.

Nothing tells a tracer that `apply` was called. But the symbols have an autograd graph of their own,
so afterwards the results hold the Function's node. That leads to its inputs, and calling it on
symbols traces the backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchops import _torch
from torchops._dtypes import compute_type, is_float8
from torchops._program.graph import MARK, Graph, Value
from torchops._program.program import Node
from torchops._trace import bytecode, names, promotion
from torchops._trace.guards import Walk
from torchops._trace.recording import Recording, Symbol, edge_of

_LINEAR = ("expand", "row_sum", "slice", "cat")

# Calls a function of symbols as part of the trace.
Traced = Callable[[Callable[[], Any]], Any]


def is_inside_forward() -> bool:
    """Unlike torch.no_grad(), a Function turns off forward-mode derivatives too."""
    return not _torch.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def new_node(trace: Recording, symbol: Symbol) -> Any:
    """The node of a Function that has returned this symbol, until its backward is traced."""
    node = symbol.tensor.grad_fn
    is_new = isinstance(node, BackwardCFunction) and edge_of(symbol.tensor) not in trace.edges
    return node if is_new else None


def settle(trace: Recording, made: Sequence[Symbol], traced: Traced) -> None:
    """Sets the derivatives of all that a Function's forward has made or changed."""
    results: dict[Any, list[Symbol]] = {}
    for symbol in made:
        if node := new_node(trace, symbol):
            results.setdefault(node, []).append(symbol)
        elif symbol.value.is_float:
            before = trace.edges.get(edge_of(symbol.tensor))  # type: ignore[arg-type]
            symbol.value = symbol.value.steered(before, _wide(symbol.value).opaque())
    for node, symbols in results.items():
        _attach(trace, node, symbols, traced)


def _attach(trace: Recording, node: Any, results: list[Symbol], traced: Traced) -> None:
    graph, (function, count) = trace.graph, _torch.function_of(node)
    forward = [symbol.value for symbol in results]
    gradients: list[Any] = [None] * count
    unknowns = []
    for symbol in results:
        wide = compute_type(symbol.value.dtype)
        gradient, result = (graph.add(Node("unknown", wide, (), len(graph.nodes))) for _ in "gy")
        unknowns.append((gradient, result))
        stand_in = promotion.stand_in(symbol.dtype, symbol.tensor.dim() == 0, tracked=True)
        gradients[symbol.tensor.output_nr] = stand_in
        trace.new_symbol(stand_in, gradient, symbol.layout, symbol.rank, symbol.dropped)
        symbol.value = result
        trace.by_edge[node, symbol.tensor.output_nr] = symbol
        trace.note_edge(symbol)

    gradients = [trace.scalar(0.0, None).tensor if g is None else g for g in gradients]
    inputs = [_wide(trace.edges[edge]) for edge in node.next_functions if edge[0] is not None]
    try:
        formulas, reaches_further = _backward(trace, node, gradients, results, traced)
    except (ValueError, TypeError) as error:
        reason = str(error).removeprefix("torchops.transform: ").removeprefix("fn ")
        message = f"torchops.transform: the backward of {function.__name__} {reason}"
        formulas = [graph.add(Node("refusal", torch.float32, (), message))] * len(inputs)
        reaches_further = False
    if any(g is not None for g in formulas):
        inputs = [x for x, g in zip(inputs, formulas, strict=True) if g is not None]
        formulas = [g for g in formulas if g is not None]
    else:  # the results must still lead somewhere
        formulas = [x.like(0) for x in inputs]

    is_linear = _is_linear(graph, formulas, [gradient for gradient, _ in unknowns])
    pairs = [each.index for pair in zip(inputs, formulas, strict=True) for each in pair]
    pullback = graph.add(Node("pullback", torch.float32, tuple(pairs)))
    for symbol, value, (gradient, result) in zip(results, forward, unknowns, strict=True):
        operands = (_wide(value).index, pullback.index, gradient.index, result.index)
        details = (int(reaches_further or not is_linear), symbol.layout)
        symbol.value = graph.add(Node("custom", result.dtype, operands, details)).to(value.dtype)
        symbol.real = None
        trace.note_edge(symbol)


def _backward(
    trace: Recording, node: Any, gradients: list[Any], results: list[Symbol], traced: Traced
) -> tuple[list[Any], bool]:
    """A gradient or None for each tracked input; and whether they read what the results do not."""
    function = _torch.function_of(node)[0]
    backward = function.backward
    # Under grad mode, once_differentiable would put a node of its own after the results.
    once = backward.__globals__.get("__name__") == "torch.autograd.function"
    once = once and hasattr(backward, "__wrapped__")
    backward = backward.__wrapped__ if once else backward
    _guard(trace, function, backward, len(results))
    returned = traced(lambda: backward(node, *gradients) if once else node.apply(*gradients))
    returned = returned if isinstance(returned, tuple) else (returned,)
    wanted = node.needs_input_grad
    if len(returned) < len(wanted):
        raise names.refused(f"returns {len(returned)} gradients", f"return {len(wanted)}")
    formulas: list[Value | None] = []
    layouts, edges = [], [edge for edge in node.next_functions if edge[0] is not None]
    for gradient in (each for each, is_wanted in zip(returned, wanted, strict=False) if is_wanted):
        if gradient is None:
            formulas.append(None)
            continue
        if not isinstance(gradient, Tensor):
            raise names.refused(f"returns a {type(gradient).__name__}", "return tensors and None")
        symbol = trace.symbol(gradient)
        value = symbol.value.to(compute_type(symbol.dtype))
        value = value if value.is_float else value.to(torch.float32)
        if symbol.dropped != (edges[len(formulas)] in trace.dropped_edges):
            raise names.refused(
                "sums over a dimension that the forward added", "unsqueeze that input outside"
            )
        value = trace.graph.add(Node("expand", value.dtype, (value.index,), (symbol.layout,)))
        formulas.append(value.opaque() if once else value)
        layouts.append(symbol.layout)
    extra = trace.graph.under(layouts) - trace.graph.under([x.layout for x in results])
    read = [trace.tape.values[trace.places[index]] for index in extra]
    return formulas, any(isinstance(x, Tensor) and x.dim() for x in read)


def _guard(trace: Recording, function: Any, backward: Any, results: int) -> None:
    """The backward is traced now and runs later, so it must not depend on when that is."""
    if function.__module__.startswith("torch."):
        return  # Dynamo has traced it already
    walk = Walk(backward, (), {})
    if any(value is torch.is_grad_enabled for value in walk.values):
        raise names.refused("asks for the grad mode", "apply the Function outside")
    setup = [bytecode.scan(f.__code__).names for f in (function.forward, function.setup_context)]
    if results > 1 and any("set_materialize_grads" in each for each in setup):
        raise names.refused("may be given None for a gradient", "apply the Function outside")
    if not any(isinstance(value, int | float | str) for value in walk.values):
        return
    guard, summary = walk.guard(), walk.summary()
    key = guard.key_of(walk.values, {})

    def watch(gradients: Any) -> None:
        if guard.key_now(backward, (), {}) != key:
            raise RuntimeError(
                f"torchops.transform: the backward of {function.__name__} reads "
                f"{Walk(backward, (), {}).difference(summary)}, which has changed since the "
                "forward; apply the Function outside"
            )

    trace.watches.append(watch)


def _wide(value: Value) -> Value:
    return value.to(compute_type(value.dtype))


def _is_linear(graph: Graph, formulas: list[Value], gradients: list[Value]) -> bool:
    """Whether the backward of a sum of gradients is the sum of their backwards."""
    linear = {gradient.index for gradient in gradients}
    dependent = set(linear)

    def is_term(index: int) -> bool:
        node = graph.nodes[index]
        if node.op in ("expand", MARK):
            return is_term(node.args[0])
        return index in linear or (node.op in ("constant", "literal") and node.value == 0)

    for index in range(min(linear), len(graph.nodes)):
        node = graph.nodes[index]
        args = [node.args[at] for at in node.sources("value")]
        moving = [arg for arg in args if arg in dependent]
        if not moving:
            continue
        dependent.add(index)
        if node.op in ("add", "sub", "neg", "detach", "steer", "opaque", "custom", MARK, *_LINEAR):
            keeps = all(map(is_term, args))
        elif node.op == "cast":  # a half type's rounding aside
            keeps = len(args) == 1 and node.dtype.is_floating_point and not is_float8(node.dtype)
        elif node.op == "where":
            keeps = args[0] not in dependent and all(map(is_term, args[1:]))
        else:
            keeps = len(moving) == 1 and (
                node.op == "mul" or (node.op, *moving) == ("div", args[0])
            )
        if keeps and linear.issuperset(moving):
            linear.add(index)
    return all(is_term(x.index) or graph.nodes[x.index].op == "refusal" for x in formulas)
