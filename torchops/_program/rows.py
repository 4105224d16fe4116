"""The operations on rows, and their derivatives. nodes.py says what each one means."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from torchops._program.graph import Graph, Value
from torchops._program.nodes import BLOCK_OPS, Node
from torchops._program.program import Program

# A term is one contribution to a gradient, with a layout of its row's length, or None for 1.
Term = tuple[Value, int | None]


def reduce(op: str, x: Value, layout: int) -> Value:
    return x.graph.add(Node(op, x.dtype, (x.index,), (layout,)))


def row_sum(x: Value, layout: int) -> Value:
    return reduce("row_sum", x, layout)


def length(graph: Graph, layout: int) -> Value:
    return graph.add(Node("length", torch.int64, (), (layout,)))


def column(graph: Graph, layout: int) -> Value:
    return graph.add(Node("column", torch.int64, (), (layout,)))


def gather(x: Value, index: Value, layout: int) -> Value:
    return x.graph.add(Node("pick", x.dtype, (x.index, index.index), (layout,)))


def slice_row(x: Value, whole: int, start: int, part: int) -> Value:
    return x.graph.add(Node("slice", x.dtype, (x.index,), (whole, start, part)))


def cat(parts: Sequence[Value], layouts: Sequence[int], whole: int) -> Value:
    args = tuple(x.index for x in parts)
    return parts[0].graph.add(Node("cat", parts[0].dtype, args, (*layouts, whole)))


def reduce_across_rows(x: Value, source: int, target: int) -> Value:
    return x.graph.add(Node("fold", x.dtype, (x.index,), (source, target)))


def lengths(program: Program, unit_layouts: Collection[int]) -> list[int | None]:
    """Returns for each node a layout of its row's length, or None if that length is 1.

    `unit_layouts` are the layouts whose length is 1 in this call.
    """
    unknowns = {
        index: node.value[1]
        for node in program.nodes
        if node.op == "custom"
        for index in node.args[2:]
    }
    layouts: list[int | None] = []
    layout: int | None
    for index, node in enumerate(program.nodes):
        if node.op in ("noise", "custom", "column", "expand", "slice", "cat", "fold", *BLOCK_OPS):
            layout = node.layouts[-1]
        elif node.op in ("input", "unknown"):
            layout = index if node.op == "input" else unknowns.get(index)
        elif node.layouts or node.op == "pullback":
            layout = None
        else:
            layout = next((layouts[arg] for arg in node.args if layouts[arg] is not None), None)
        layouts.append(None if layout in unit_layouts else layout)
    return layouts


def gradients(y: Value, g: Value) -> list[Term]:
    """Returns the gradient for each operand of the row operation `y`, whose own gradient is `g`."""
    graph, node = y.graph, y.graph.nodes[y.index]
    x, layout = Value(graph, node.args[0]), node.layouts[0]
    if node.op in ("row_max", "row_min"):
        ties = x.eq(y)
        return [(ties.where(g / row_sum(ties.to(g.dtype), layout), 0), layout)]
    if node.op == "pick":
        return [(column(graph, layout).eq(Value(graph, node.args[1])).where(g, 0), layout)]
    if node.op == "slice":
        _, start, part = node.layouts
        rest = graph.layout_op("sub", layout, graph.layout_op("add", start, part))
        return [(cat([g.like(0), g, g.like(0)], [start, part, rest], layout), layout)]
    if node.op == "cat":
        *parts, whole = node.layouts
        terms: list[Term] = []
        start = graph.size(0)
        for part in parts:
            terms.append((slice_row(g, whole, start, part), part))
            start = graph.layout_op("add", start, part)
        return terms
    return [(g, layout)]  # A row sum, a cross-row sum and "expand" pass the gradient on.


def tangent(y: Value, tangents: Sequence[Value | None]) -> Value:
    """Returns the tangent of the row operation `y`. At least one of its operands must have one."""
    graph, node = y.graph, y.graph.nodes[y.index]
    first_tangent = next(t for t in tangents if t is not None)
    if node.op in ("row_max", "row_min"):
        ties, layout = Value(graph, node.args[0]).eq(y), node.layouts[0]
        return row_sum(ties.where(first_tangent, 0), layout) / row_sum(
            ties.to(first_tangent.dtype), layout
        )
    args = [(t or first_tangent.like(0)).index for t in tangents]
    if node.op == "pick":
        args[1] = node.args[1]
    return graph.add(node._replace(dtype=first_tangent.dtype, args=tuple(args)))
