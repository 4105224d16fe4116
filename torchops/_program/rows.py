"""The operations on rows, and their derivatives. program.py says what each one means."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from torchops._program.graph import Graph, Value
from torchops._program.program import ON_BLOCKS, Node, Program

# A part of a gradient, and the layout whose length it has; None for 1.
Term = tuple[Value, int | None]


def reduce(op: str, x: Value, layout: int) -> Value:
    return x.graph.add(Node(op, x.dtype, (x.index,), (layout,)))


def total(x: Value, layout: int) -> Value:
    return reduce("row_sum", x, layout)


def length(graph: Graph, layout: int) -> Value:
    return graph.add(Node("length", torch.int64, (), (layout,)))


def column(graph: Graph, layout: int) -> Value:
    return graph.add(Node("column", torch.int64, (), (layout,)))


def pick(x: Value, index: Value, layout: int) -> Value:
    return x.graph.add(Node("pick", x.dtype, (x.index, index.index), (layout,)))


def cut(x: Value, whole: int, start: int, part: int) -> Value:
    return x.graph.add(Node("slice", x.dtype, (x.index,), (whole, start, part)))


def join(parts: Sequence[Value], layouts: Sequence[int], whole: int) -> Value:
    args = tuple(x.index for x in parts)
    return parts[0].graph.add(Node("cat", parts[0].dtype, args, (*layouts, whole)))


def fold(x: Value, source: int, target: int) -> Value:
    return x.graph.add(Node("fold", x.dtype, (x.index,), (source, target)))


def lengths(program: Program, short: Collection[int]) -> list[int | None]:
    """For each node a layout of its length, or None if that is 1, as it is for the `short` ones."""
    unknowns = {
        at: node.value[1] for node in program.nodes if node.op == "custom" for at in node.args[2:]
    }
    found: list[int | None] = []
    own: int | None
    for at, node in enumerate(program.nodes):
        if node.op in ("noise", "custom", "column", "expand", "slice", "cat", "fold", *ON_BLOCKS):
            own = node.layouts[-1]
        elif node.op in ("input", "unknown"):
            own = at if node.op == "input" else unknowns.get(at)
        elif node.layouts or node.op == "pullback":
            own = None
        else:
            own = next((found[arg] for arg in node.args if found[arg] is not None), None)
        found.append(None if own in short else own)
    return found


def gradients(y: Value, g: Value) -> list[Term]:
    """Those of the operands of `y`, each with the layout of its length."""
    graph, node = y.graph, y.graph.nodes[y.index]
    x, layout = Value(graph, node.args[0]), node.layouts[0]
    if node.op in ("row_max", "row_min"):
        ties = x.eq(y)
        return [(ties.where(g / total(ties.to(g.dtype), layout), 0), layout)]
    if node.op == "pick":
        return [(column(graph, layout).eq(Value(graph, node.args[1])).where(g, 0), layout)]
    if node.op == "slice":
        _, start, part = node.layouts
        rest = graph.step("sub", layout, graph.step("add", start, part))
        return [(join([g.like(0), g, g.like(0)], [start, part, rest], layout), layout)]
    if node.op == "cat":
        *parts, whole = node.layouts
        terms: list[Term] = []
        start = graph.size(0)
        for part in parts:
            terms.append((cut(g, whole, start, part), part))
            start = graph.step("add", start, part)
        return terms
    return [(g, layout)]  # of a sum, a fold or `expand`


def tangent(y: Value, tangents: Sequence[Value | None]) -> Value:
    """That of `y`, from those of its operands; at least one has a tangent."""
    graph, node = y.graph, y.graph.nodes[y.index]
    moving = next(t for t in tangents if t is not None)
    if node.op in ("row_max", "row_min"):
        ties, layout = Value(graph, node.args[0]).eq(y), node.layouts[0]
        return total(ties.where(moving, 0), layout) / total(ties.to(moving.dtype), layout)
    args = [(t or moving.like(0)).index for t in tangents]
    if node.op == "pick":
        args[1] = node.args[1]
    return graph.add(node._replace(dtype=moving.dtype, args=tuple(args)))
