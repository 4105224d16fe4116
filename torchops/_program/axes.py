"""Builds the operations on axes, and their derivatives. nodes.py says what each one means."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torchops._program.graph import Graph, Value
from torchops._program.nodes import INDEXED, Node

# A term is one contribution to a gradient, with the layout to which it is broadcast.
Term = tuple[Value, int]


def apply(op: str, x: Value, value: Any, *layouts: int, dtype: torch.dtype | None = None) -> Value:
    """Adds an operation of one operand."""
    return x.graph.add(Node(op, dtype or x.dtype, (x.index,), value, layouts))


def total(x: Value, source: int, result: int) -> Value:
    return apply("reduce", x, "sum", source, result)


def identity(reduction: Node) -> float:
    """Gives the reduction's result for no elements."""
    if reduction.value == "sum":
        return 0
    if reduction.dtype.is_floating_point:
        return math.inf if reduction.value == "min" else -math.inf
    limits = torch.iinfo(reduction.dtype)
    return limits.max if reduction.value == "min" else limits.min


def length(graph: Graph, layout: int) -> Value:
    return graph.add(Node("length", torch.int64, layouts=(layout,)))


def index(graph: Graph, axis: int, layout: int) -> Value:
    """Returns each element's index along an axis. It does not vary along the layout's others."""
    line = graph.line(graph.dim(layout, axis), axis)
    return graph.add(Node("index", torch.int64, (), axis, (line,)))


def cat(parts: Sequence[Value], axis: int, layouts: Sequence[int], whole: int) -> Value:
    args = tuple(x.index for x in parts)
    return parts[0].graph.add(Node("cat", parts[0].dtype, args, axis, (*layouts, whole)))


def gradients(y: Value, g: Value) -> list[Term]:
    """Returns the gradient for each operand of `y`, an operation on axes whose own is `g`."""
    graph, node = y.graph, y.graph.nodes[y.index]
    x, source, result = Value(graph, node.args[0]), node.layouts[0], node.layouts[-1]
    if node.op == "reduce" and node.value != "sum":
        ties = attains(x, y)
        g = ties.where(g / total(ties.to(g.dtype), source, result), 0)
    elif node.op == "pick":
        g = index(graph, -1, source).eq(Value(graph, node.args[1])).where(g, 0)
    elif node.op in ("take", "scatter"):
        transpose, args = "scatter" if node.op == "take" else "take", (g.index, node.args[1])
        g = graph.add(Node(transpose, g.dtype, args, node.value, (result, source)))
    elif node.op == "permute":
        inverse = sorted(range(-len(node.value), 0), key=node.value.__getitem__)
        g = apply("permute", g, tuple(inverse), result, source)
    elif node.op in ("reshape", "keep"):
        g = apply(node.op, g, None, *node.layouts[::-1])
    elif node.op == "slice":
        g = _scattered(g, *node.value, *node.layouts)
    elif node.op == "cat":
        terms, start = list[Term](), graph.size(0)
        for part in node.layouts[:-1]:
            terms.append((apply("slice", g, (node.value, 1), result, start, part), part))
            start = graph.layout_op("add", start, graph.dim(part, node.value))
        return terms
    return [(g, source)]


def attains(x: Value, extreme: Value) -> Value:
    """Marks the elements that equal their maximum or minimum, or are NaN and so make it NaN."""
    return x.eq(extreme) | x.ne(x)  # type: ignore[no-any-return]


def _scattered(g: Value, axis: int, step: int, whole: int, start: int, part: int) -> Value:
    """Returns zeros of the layout `whole`, with `g` in place of a slice."""
    graph, op, zero = g.graph, g.graph.layout_op, g.like(0).derivative()

    def padded(x: Value, axis: int, layout: int, before: int, size: int) -> tuple[Value, int]:
        after = op("sub", size, op("add", before, graph.dim(layout, axis)))
        first, last, result = (graph.resized(layout, axis, n) for n in (before, after, size))
        return cat([zero, x, zero], axis, [first, layout, last], result), result

    size = graph.dim(whole, axis)
    if step == 1:
        return padded(g, axis, part, start, size)[0]
    # Each element becomes `step` of them along a new axis, which is then merged with its own.
    count, inner = graph.dim(part, axis), [graph.dim(part, k) for k in range(axis + 1, 0)]
    each, lane = graph.size(step), op("mod", start, graph.size(step))
    split = op("reshape", part, count, graph.size(1), *inner, numbers=(-axis,))
    g, split = padded(apply("reshape", g, None, part, split), axis, split, lane, each)
    merged = graph.resized(part, axis, op("mul", count, each))
    before = op("sub", start, lane)
    enough = op("max", size, op("add", before, graph.dim(merged, axis)))
    g, longer = padded(apply("reshape", g, None, split, merged), axis, merged, before, enough)
    return apply("slice", g, (axis, 1), longer, graph.size(0), whole)


def tangent(y: Value, tangents: Sequence[Value | None]) -> Value:
    """Returns the tangent of `y`, an operation on axes. One of its operands must have one."""
    graph, node = y.graph, y.graph.nodes[y.index]
    first = next(t for t in tangents if t is not None)
    if node.op == "reduce" and node.value != "sum":
        ties, (source, result) = attains(Value(graph, node.args[0]), y), node.layouts
        count = total(ties.to(first.dtype), source, result)
        return total(ties.where(first, 0), source, result) / count
    args = [(t or first.like(0)).index for t in tangents]
    if node.op in INDEXED:
        args[1] = node.args[1]
    return graph.add(node._replace(dtype=first.dtype, args=tuple(args)))
