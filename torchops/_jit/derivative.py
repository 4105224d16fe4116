"""The derivatives of a program, as programs. They recompute its values from its inputs."""

from __future__ import annotations

from torchops._dtypes import compute_type
from torchops._jit.graph import Graph, Value
from torchops._jit.primitives import PRIMITIVES
from torchops._jit.program import CASTS, Program


def backward(program: Program, wanted: str, given: str) -> Program:
    """Takes the inputs, then a gradient for each output marked "1" in `given`.

    Gives a gradient for each input marked in `wanted`: in its own dtype for "1", and in the type
    that it was computed in for "w".
    """
    graph = Graph()
    values, layouts = graph.replay(program)
    totals: dict[int, Value] = {}
    roots, gradient_layouts = [], []
    for output, mark in zip(program.outputs, given, strict=True):
        if mark == "1":
            gradient, layout = graph.input(program.nodes[output.node].dtype)
            _accumulate(totals, output.node, gradient.to(compute_type(gradient.dtype)))
            roots.append(output.node)
            gradient_layouts.append(layout)

    targets = [index for index, mark in enumerate(wanted) if mark != "0"]
    moving = _reached_from(program, targets)
    for index in reversed(program.needed(roots, by_gradient=True)):
        if index in totals and index in moving:
            partials = _partials(program, values, index, totals[index])
            for arg, partial in zip(program.nodes[index].args, partials, strict=False):
                if partial is not None and arg in moving:
                    _accumulate(totals, arg, partial.to(compute_type(values[arg].dtype)))

    results = []
    for index in targets:
        whole = wanted[index] == "1"
        total = totals[index].to(program.inputs[index]) if whole else totals[index]
        results.append((total, graph.layout([layouts[index]] * whole + gradient_layouts)))
    return graph.finish(results)


def forward(program: Program, wanted: str, given: str) -> Program:
    """Takes the inputs, then a tangent for each one marked "1" in `given`.

    Gives a tangent for each output marked "1" in `wanted`.
    """
    graph = Graph()
    values, layouts = graph.replay(program)
    totals = {
        index: graph.input(dtype)[0].to(compute_type(dtype))
        for index, dtype in enumerate(program.inputs)
        if given[index] == "1"
    }
    outputs = [output for output, mark in zip(program.outputs, wanted, strict=True) if mark == "1"]
    for index in program.needed([output.node for output in outputs], by_gradient=True):
        node = program.nodes[index]
        for position, arg in enumerate(node.args):
            if arg in totals:
                partial = _partials(program, values, index, totals[arg])[position]
                if partial is not None:
                    _accumulate(totals, index, partial.to(compute_type(node.dtype)))
    return graph.finish(
        [(totals[node].to(values[node].dtype), layouts[layout]) for node, layout in outputs]
    )


def _partials(
    program: Program, values: list[Value], index: int, incoming: Value
) -> tuple[Value | None, ...]:
    node = program.nodes[index]
    if node.op in CASTS:
        return (incoming,)
    rule = PRIMITIVES[node.op].derivative if node.op in PRIMITIVES else None
    if rule is None:
        return ()
    partials = rule(incoming, values[index], *(values[arg] for arg in node.args))
    return partials if isinstance(partials, tuple) else (partials,)


def _reached_from(program: Program, inputs: list[int]) -> set[int]:
    reached = set(inputs)
    for index, node in enumerate(program.nodes):
        if node.dtype.is_floating_point and node.op != "detach" and reached.intersection(node.args):
            reached.add(index)
    return reached


def _accumulate(totals: dict[int, Value], index: int, term: Value) -> None:
    totals[index] = totals[index] + term if index in totals else term
