"""The derivatives of a program, as programs. They recompute its values from its inputs."""

from __future__ import annotations

from collections.abc import Sequence

from torchops._dtypes import compute_type
from torchops._program.graph import Graph, Value
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import CASTS, Node, Output, Program


def backward(
    program: Program, given: Sequence[int], wanted: Sequence[int], broadcast: Sequence[int]
) -> Program:
    """Takes the inputs, then gradients of one shape for the `given` outputs.

    Gives a gradient of that shape for each `wanted` input: in its own dtype, or for one of the
    `broadcast` inputs, which have another shape, in the type that it was computed in.
    """
    graph = Graph()
    values, layouts = graph.replay(program)
    totals: dict[int, Value] = {}
    outputs, gradient_layouts = [program.outputs[at] for at in given], []
    for output in outputs:
        gradient, layout = graph.input(program.nodes[output.node].dtype)
        _accumulate(totals, output.node, gradient.to(compute_type(gradient.dtype)))
        gradient_layouts.append(layout)

    moving = _reached_from(program, wanted)
    for index in reversed(program.needed([output.node for output in outputs], "gradient")):
        node = program.nodes[index]
        if index not in moving:
            continue
        if node.op == "custom":
            _check_whole(program, node, broadcast, outputs)
            continue
        if node.op == "pullback":
            partials = _pulled_back(program, values, index, totals)
        else:
            partials = _partials(program, values, index, totals[index])
        for at in node.sources("gradient"):
            arg, partial = node.args[at], partials[at]
            if partial is not None and arg in moving:
                _accumulate(totals, arg, partial.to(compute_type(values[arg].dtype)))

    results = []
    for index in wanted:
        whole = index not in broadcast
        total = totals[index].to(program.inputs[index]) if whole else totals[index]
        results.append((total, graph.layout([layouts[index]] * whole + gradient_layouts)))
    return graph.finish(results)


def forward(program: Program, given: Sequence[int], wanted: Sequence[int]) -> Program:
    """Takes the inputs, then a tangent for each `given` one. Gives one for each `wanted` output."""
    graph = Graph()
    values, layouts = graph.replay(program)
    totals = {
        at: graph.input(values[at].dtype)[0].to(compute_type(values[at].dtype)) for at in given
    }
    outputs = [program.outputs[at] for at in wanted]
    for index in program.needed([output.node for output in outputs], "tangent"):
        node = program.nodes[index]
        for at in node.sources("tangent"):
            if node.args[at] in totals:
                partial = _partials(program, values, index, totals[node.args[at]])[at]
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
        return (incoming, None)
    if node.op in ("pullback", "custom"):  # they get here only in forward mode
        node = node._replace(op="opaque", args=node.args[:1])
    rule = PRIMITIVES[node.op].derivative if node.op in PRIMITIVES else None
    if rule is None:
        return (None,) * len(node.args)
    partials = rule(incoming, values[index], *(values[arg] for arg in node.args))
    return partials if isinstance(partials, tuple) else (partials,)


def _pulled_back(
    program: Program, values: list[Value], index: int, totals: dict[int, Value]
) -> tuple[Value | None, ...]:
    """Runs a written backward, on the gradients that have reached its results."""
    known: dict[int, Value] = {}
    for at, node in enumerate(program.nodes):
        if node.op == "custom" and node.args[1] == index:
            gradient, result = (values[arg].index for arg in node.args[2:])
            known |= {gradient: totals.get(at) or values[at].like(0), result: values[at]}
    formulas = program.nodes[index].args[1::2]
    for formula in formulas:
        if program.nodes[formula].op == "refusal":
            raise RuntimeError(program.nodes[formula].value)
    gradients = values[index].graph.substituted([values[at].index for at in formulas], known)
    return tuple(each for gradient in gradients for each in (gradient, None))


def _check_whole(
    program: Program, custom: Node, broadcast: Sequence[int], outputs: list[Output]
) -> None:
    """Eager torch sums a broadcast value's gradient before its backward, and a kernel after."""
    must_be_whole, layout = custom.value
    shaping = program.under([layout])
    if (
        must_be_whole
        and shaping.issubset(broadcast)
        and not any(shaping.issuperset(program.shaped_by(output)) for output in outputs)
    ):
        raise RuntimeError(
            "torchops.transform: fn broadcasts the result of an autograd.Function whose backward "
            "is not linear in its gradient, which would have to be summed first; apply that "
            "Function outside the transform"
        )


def _reached_from(program: Program, inputs: Sequence[int]) -> set[int]:
    reached = set(inputs)
    for index, node in enumerate(program.nodes):
        sources = (node.args[at] for at in node.sources("gradient"))
        if node.dtype.is_floating_point and not reached.isdisjoint(sources):
            reached.add(index)
    return reached


def _accumulate(totals: dict[int, Value], index: int, term: Value) -> None:
    totals[index] = totals[index] + term if index in totals else term
