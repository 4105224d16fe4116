"""Differentiates a program, in reverse or forward mode.

Each derivative is a program again, which recomputes the values that it needs from the inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchops._dtypes import compute_type
from torchops._program import axes
from torchops._program.gradient_terms import GradientTerms
from torchops._program.graph import Graph, Value
from torchops._program.nodes import CASTS, Node
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Program

Indices = Sequence[int]
_Copies = tuple[list[Value], list[int]]  # These are the nodes and layouts that `replay` gives.


def read_by_backward(program: Program, tracked: Indices) -> set[int]:
    """Returns the inputs whose values are needed for the gradients of the `tracked` inputs.

    A backward is a sum over the outputs, and shapes decide only what it sums. So trying each output
    alone, with no dimensions, finds every input that any backward reads.
    """
    inputs, read = set(range(len(program.inputs))), set[int]()
    # A second derivative goes through the formulas of the kept values.
    if program.kept or any(node.op == "custom" for node in program.nodes):
        return inputs
    no_dimensions = [0] * (len(program.inputs) + len(program.layouts))
    for number, output in enumerate(program.outputs):
        if wanted := [k for k in program.needed([output.node], "gradient") if k in tracked]:
            try:
                read.update(backward(program, [number], wanted, no_dimensions).computed)
            except RuntimeError:  # There is no derivative, which the backward itself will report.
                return inputs
    return read & inputs


def with_kept_values(program: Program) -> Program:
    """Returns the program with a further output for each value that it keeps for the backward."""
    graph = Graph()
    values, layouts = graph.replay(program)
    kept = [(index, program.nodes[index].layouts[0]) for index in program.kept]
    return graph.finish([(values[y], layouts[layout]) for y, layout in (*program.outputs, *kept)])


def backward(program: Program, given: Indices, wanted: Indices, size_classes: Indices) -> Program:
    """Returns the program that computes a gradient for each `wanted` input.

    It takes the original inputs, the kept values, and then a gradient for each `given` output.
    `size_classes` tells which sizes are broadcast (csrc/ops/shapes.h).
    """
    graph = Graph()

    def restored(index: int, node: Node) -> Value:
        x = graph.add(node)
        return graph.input(node.dtype)[0].with_derivative_of(x) if index in program.kept else x

    values, layouts = graph.replay(program, restored)
    terms = _propagated(program, (values, layouts), given, wanted, size_classes)
    return graph.finish([_gradient(program, terms, index, layouts[index]) for index in wanted])


class Request(NamedTuple):
    """Describes a backward for `backward_with_outputs`.

    Attributes:
        given, wanted: the outputs that have a gradient, and the inputs that need one.
        saved: the outputs that it reads, in place of computing them from the inputs.
        recomputed: the outputs that it writes again.
        added: the inputs that have a gradient already, from another use, to which it adds.
    """

    given: tuple[int, ...]
    wanted: tuple[int, ...]
    saved: tuple[int, ...] = ()
    recomputed: tuple[int, ...] = ()
    added: tuple[int, ...] = ()


def backward_with_outputs(
    program: Program, request: Request, size_classes: Indices
) -> tuple[Program | None, list[int]]:
    """Returns a backward, or None if it has nothing to write, and each wanted gradient's place.

    It takes the original inputs, the saved outputs in the order of their nodes, the given gradients
    and the added ones. It gives the recomputed outputs, and then the gradients. A gradient that
    equals another is not written. Places count the given gradients first, and then the results.
    """
    graph, known = Graph(), {program.outputs[at].node for at in request.saved}
    values, layouts = graph.replay(
        program, lambda at, node: graph.input(node.dtype)[0] if at in known else graph.add(node)
    )
    first = len(graph.nodes)
    terms = _propagated(program, (values, layouts), request.given, request.wanted, size_classes)
    given = [
        Value(graph, at) for at, x in enumerate(graph.nodes) if at >= first and x.op == "input"
    ]
    for index in request.added:
        earlier = graph.input(program.inputs[index])[0]
        terms.add(index, earlier.to(compute_type(earlier.dtype)), layouts[index])

    def identity(x: Value, dtype: torch.dtype) -> object:
        return x.to(compute_type(dtype)).index, dtype

    places = {identity(x, x.dtype): at for at, x in enumerate(given)}
    outputs = [program.outputs[at] for at in request.recomputed]
    results = [(values[node], layouts[layout]) for node, layout in outputs]
    keys = [identity(terms.total(index), program.inputs[index]) for index in request.wanted]
    for index, key in zip(request.wanted, keys, strict=True):
        if key not in places:
            places[key] = len(given) + len(results)
            results.append(_gradient(program, terms, index, layouts[index]))
    return graph.finish(results) if results else None, [places[key] for key in keys]


def _gradient(program: Program, terms: GradientTerms, index: int, layout: int) -> tuple[Value, int]:
    # This sums nothing, but makes the kernels those of a backward whatever is broadcast.
    total = terms.total(index)
    total = total if program.is_elementwise else axes.total(total, layout, layout)
    return total.to(program.inputs[index]), layout


def gradient_and_value(program: Program, wanted: int, size_classes: Indices) -> Program:
    """Returns a program that computes the `wanted` input's gradient, and then the one output.

    It takes the original inputs, and then the output's gradient.
    """
    graph, (node, layout) = Graph(), program.outputs[0]
    values, layouts = graph.replay(program)
    gradient = _propagated(program, (values, layouts), [0], [wanted], size_classes).total(wanted)
    gradient = gradient.to(program.inputs[wanted])
    return graph.finish([(gradient, layouts[wanted]), (values[node], layouts[layout])])


def _propagated(
    program: Program, copies: _Copies, given: Indices, wanted: Indices, size_classes: Indices
) -> GradientTerms:
    """Adds an input for each `given` output's gradient, and backpropagates to `wanted`."""
    values, layouts = copies
    terms = GradientTerms(program, values, layouts, size_classes)
    outputs = [program.outputs[at] for at in given]
    for index, layout in outputs:
        gradient = values[0].graph.input(program.nodes[index].dtype)[0]
        terms.add(index, gradient.to(compute_type(gradient.dtype)), layouts[layout])

    active = _reached_from(program, wanted)
    for index in reversed(program.needed([output.node for output in outputs], "gradient")):
        node = program.nodes[index]
        if index not in active or node.op in ("input", "custom"):
            continue
        found: Sequence[Sequence[tuple[Value | None, int]]]
        if node.op == "pullback":
            spaces = [terms.layout_of(formula) for formula in node.args[1::2] for _ in "xg"]
            found = [list(zip(_pulled_back(program, values, index, terms), spaces, strict=True))]
        elif node.layouts:
            # The value of a kept node is the one that was saved, steered by the node itself.
            y = values[index]
            y = Value(y.graph, y.graph.nodes[y.index].args[1]) if y.op == "steer" else y
            found = [axes.gradients(y, terms.total(index))]
        else:
            found = []
            for term, space in terms.pending(index):
                if node.op == "mul" and len(set(node.args)) == 1 and terms.is_per_row(term):
                    # For x * x, this doubles once for each row rather than for each element.
                    found.append([((term + term) * values[node.args[0]], space)])
                else:
                    found.append([(x, space) for x in _partials(program, values, index, term)])
        for partials in found:
            for at, (arg, (partial, space)) in enumerate(zip(node.args, partials, strict=False)):
                if partial is not None and at in node.flows("gradient") and arg in active:
                    terms.add(arg, partial.to(compute_type(values[arg].dtype)), space)
    return terms


def jvp(program: Program, given: Indices, wanted: Indices) -> Program:
    """Returns the program that computes a tangent for each `wanted` output.

    It takes the original inputs, and then a tangent for each `given` input.
    """
    graph = Graph()
    values, layouts = graph.replay(program)
    tangents = {at: graph.input(values[at].dtype)[0] for at in given}
    totals = {at: x.to(compute_type(x.dtype)) for at, x in tangents.items()}
    outputs = [program.outputs[at] for at in wanted]
    for index in program.needed([output.node for output in outputs], "tangent"):
        node = program.nodes[index]
        if totals.keys().isdisjoint(node.sources("tangent")):
            continue
        if node.layouts and node.op != "custom":
            totals[index] = axes.tangent(values[index], [totals.get(at) for at in node.args])
            continue
        for at in (at for at in node.flows("tangent") if node.args[at] in totals):
            partial = _partials(program, values, index, totals[node.args[at]])[at]
            if partial is not None:
                partial = partial.to(compute_type(node.dtype))
                totals[index] = totals[index] + partial if index in totals else partial
    return graph.finish([(totals[y].to(values[y].dtype), layouts[layout]) for y, layout in outputs])


def _partials(
    program: Program, values: list[Value], index: int, incoming: Value
) -> tuple[Value | None, ...]:
    """Returns `incoming` times the partial derivative of node `index` by each of its operands."""
    node = program.nodes[index]
    if node.op in CASTS:
        return (incoming, None)
    if node.op in ("pullback", "custom"):  # These get here only in forward mode.
        node = node._replace(op="opaque", args=node.args[:1])
    rule = PRIMITIVES[node.op].derivative if node.op in PRIMITIVES else None
    if rule is None:
        return (None,) * len(node.args)
    partials = rule(incoming, values[index], *(values[arg] for arg in node.args))
    return partials if isinstance(partials, tuple) else (partials,)


def _pulled_back(
    program: Program, values: list[Value], index: int, terms: GradientTerms
) -> tuple[Value | None, ...]:
    """Applies an autograd.Function's traced backward to the gradients of its results."""
    known: dict[int, Value] = {}
    for at, node in enumerate(program.nodes):
        if node.op == "custom" and node.args[1] == index:
            gradient, result = (values[arg].index for arg in node.args[2:])
            arrived = terms.total(at) if at in terms else values[at].like(0)
            known |= {gradient: arrived, result: values[at]}
    formulas = program.nodes[index].args[1::2]
    for formula in formulas:
        if program.nodes[formula].op == "refusal":
            raise RuntimeError(program.nodes[formula].value)
    results = values[index].graph.substituted([values[at].index for at in formulas], known)
    return tuple(each for result in results for each in (result, None))


def _reached_from(program: Program, inputs: Indices) -> set[int]:
    """Returns the nodes from which a gradient can flow to these inputs."""
    reached = set(inputs)
    for index, node in enumerate(program.nodes):
        if node.dtype.is_floating_point and not reached.isdisjoint(node.sources("gradient")):
            reached.add(index)
    return reached
