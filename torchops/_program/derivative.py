"""Differentiates a program, in reverse or forward mode.

Each derivative is a program again, which recomputes the values that it needs from the inputs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from torchops._dtypes import compute_type
from torchops._program import rows
from torchops._program.graph import Graph, Value
from torchops._program.nodes import CASTS, ROW_OPS, Node, Output
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Program
from torchops._program.sum_factoring import SumFactorer

_DATA_MOVEMENT = (*ROW_OPS, "expand", "fold")


class _Gradients:
    """Accumulates the gradient terms that have reached each node.

    If a node with one value for each row was broadcast along the row, `total` sums its terms along
    the row. Every other broadcast is summed by the cross-row reductions at the end, which is right
    because all that lies between is linear.
    """

    def __init__(
        self,
        program: Program,
        layouts: list[int],
        unit_layouts: Sequence[int],
        factorer: SumFactorer,
    ) -> None:
        self._factorer = factorer
        self._unit_layouts = {layouts[layout] for layout in unit_layouts}
        lengths = (
            rows.lengths(program, unit_layouts) if program.has_rows else [None] * len(program.nodes)
        )
        self.lengths = [None if layout is None else layouts[layout] for layout in lengths]
        self._has_rows = program.has_rows
        self._terms: dict[int, dict[int | None, Value]] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._terms

    def add(self, index: int, term: Value, length: int | None) -> None:
        """Adds a term to node `index`. `length` is a layout of the term's row length, or None."""
        if not self._has_rows or self.lengths[index] is not None or length in self._unit_layouts:
            length = None
        terms = self._terms.setdefault(index, {})
        terms[length] = terms[length] + term if length in terms else term

    def total(self, index: int) -> Value:
        terms = self._terms[index].items()
        sums = (
            term if length is None else self._factorer.total(term, length) for length, term in terms
        )
        return functools.reduce(operator.add, sums)


def read_by_backward(program: Program, tracked: Sequence[int]) -> set[int]:
    """Returns the inputs whose values are needed for the gradients of the `tracked` inputs.

    A backward is a sum over the outputs, and shapes decide only what it sums. So trying each output
    alone finds every input that any backward reads.
    """
    inputs, read = set(range(len(program.inputs))), set[int]()
    if any(node.op == "custom" for node in program.nodes):
        return inputs
    for number, output in enumerate(program.outputs):
        if wanted := [
            index for index in program.needed([output.node], "gradient") if index in tracked
        ]:
            try:
                derivative = backward(program, [number], wanted, ())
            except RuntimeError:  # There is no derivative, which the backward itself will report.
                return inputs
            read.update(derivative.needed([y.node for y in derivative.outputs]))
    return read & inputs


def backward(
    program: Program,
    given: Sequence[int],
    wanted: Sequence[int],
    broadcast: Sequence[int],
    unit_layouts: Sequence[int] = (),
) -> Program:
    """Returns the program that computes a gradient for each `wanted` input.

    It takes the original inputs, and then a gradient for each `given` output. Those outputs share
    one iteration space, and `broadcast` lists the inputs that do not have its shape. With rows,
    both statements ignore the last dimension, and `unit_layouts` lists the layouts of length 1.
    """
    graph = Graph()
    values, layouts = graph.replay(program)
    gradients, spaces = _propagated(
        program, values, layouts, given, wanted, broadcast, unit_layouts
    )
    results = []
    for index in wanted:
        total, layout = gradients.total(index), layouts[index]
        if program.has_rows:
            space = graph.layout([graph.layout_op("resize", each, layout) for each in spaces])
            total = rows.reduce_across_rows(total, space, layout)
        elif index in broadcast:
            total = rows.reduce_across_rows(total, graph.layout(spaces), layout)
        else:
            layout = graph.layout([layout, *spaces])
        results.append((total.to(program.inputs[index]), layout))
    return graph.finish(results)


def gradient_and_value(program: Program, wanted: int, unit_layouts: Sequence[int]) -> Program:
    """Returns a program that computes the `wanted` input's gradient, and then the one output.

    It takes the original inputs, and then the output's gradient. The output must have the rows of
    the `wanted` input.
    """
    graph, output = Graph(), program.outputs[0]
    values, layouts = graph.replay(program)
    gradients, _ = _propagated(program, values, layouts, [0], [wanted], (), unit_layouts)
    gradient = gradients.total(wanted).derivative().to(program.inputs[wanted])
    return graph.finish(
        [(gradient, layouts[wanted]), (values[output.node], layouts[output.layout])]
    )


def _propagated(
    program: Program,
    values: list[Value],
    layouts: list[int],
    given: Sequence[int],
    wanted: Sequence[int],
    broadcast: Sequence[int],
    unit_layouts: Sequence[int],
) -> tuple[_Gradients, list[int]]:
    """Adds an input for each `given` output's gradient, and backpropagates to `wanted`.

    Returns the gradients, and the layouts that broadcast to the backward's iteration space.
    """
    graph = values[0].graph
    factorer = SumFactorer(graph)
    gradients, spaces = _Gradients(program, layouts, unit_layouts, factorer), []
    outputs = [program.outputs[at] for at in given]
    for number, output in zip(given, outputs, strict=True):
        gradient, layout = graph.input(program.nodes[output.node].dtype)
        wide = gradient.to(compute_type(gradient.dtype))
        gradients.add(output.node, wide, layouts[output.layout])
        spaces += [
            layout,
            *(
                [layouts[program.space_of(number)]]
                if number in program.cross_row_reductions
                else []
            ),
        ]

    active = _reached_from(program, wanted)
    for index in reversed(program.needed([output.node for output in outputs], "gradient")):
        node = program.nodes[index]
        if index not in active:
            continue
        if node.op == "custom":
            _check_not_broadcast(program, node, broadcast, outputs)
            continue
        terms: Sequence[tuple[Value | None, int | None]]
        if node.op == "pullback":
            partials = _pulled_back(program, values, index, gradients)
            lengths = [gradients.lengths[at] for at in node.args[1::2] for _ in "xg"]
            terms = list(zip(partials, lengths, strict=True))
        elif node.op in _DATA_MOVEMENT:
            terms = rows.gradients(values[index], gradients.total(index))
        else:
            incoming = gradients.total(index)
            if node.op == "mul" and len(set(node.args)) == 1 and factorer.is_uniform(incoming):
                # For x * x, this doubles once for each row rather than for each element.
                partials = ((incoming + incoming) * values[node.args[0]],)
            else:
                partials = _partials(program, values, index, incoming)
            terms = [(partial, gradients.lengths[index]) for partial in partials]
        for at, (arg, (partial, length)) in enumerate(zip(node.args, terms, strict=False)):
            if partial is not None and at in node.sources("gradient") and arg in active:
                gradients.add(arg, partial.to(compute_type(values[arg].dtype)), length)
    return gradients, spaces


def jvp(program: Program, given: Sequence[int], wanted: Sequence[int]) -> Program:
    """Returns the program that computes a tangent for each `wanted` output (a JVP).

    It takes the original inputs, and then a tangent for each `given` input.
    """
    graph = Graph()
    values, layouts = graph.replay(program)
    tangents = {at: graph.input(values[at].dtype)[0] for at in given}
    totals = {at: x.to(compute_type(x.dtype)).derivative() for at, x in tangents.items()}
    outputs = [program.outputs[at] for at in wanted]
    for index in program.needed([output.node for output in outputs], "tangent"):
        node = program.nodes[index]
        if node.op in _DATA_MOVEMENT:
            if not totals.keys().isdisjoint(node.args):
                totals[index] = rows.tangent(values[index], [totals.get(at) for at in node.args])
            continue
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
    program: Program, values: list[Value], index: int, gradients: _Gradients
) -> tuple[Value | None, ...]:
    """Applies an autograd.Function's traced backward to the gradients of its results."""
    known: dict[int, Value] = {}
    for at, node in enumerate(program.nodes):
        if node.op == "custom" and node.args[1] == index:
            gradient, result = (values[arg].index for arg in node.args[2:])
            arrived = gradients.total(at) if at in gradients else values[at].like(0)
            known |= {gradient: arrived, result: values[at]}
    formulas = program.nodes[index].args[1::2]
    for formula in formulas:
        if program.nodes[formula].op == "refusal":
            raise RuntimeError(program.nodes[formula].value)
    results = values[index].graph.substituted([values[at].index for at in formulas], known)
    return tuple(each for result in results for each in (result, None))


def _check_not_broadcast(
    program: Program, custom: Node, broadcast: Sequence[int], outputs: list[Output]
) -> None:
    """Refuses a nonlinear custom backward whose result is broadcast.

    Eager torch sums a broadcast value's gradient before the backward, and a kernel sums after it.
    """
    is_nonlinear, layout = custom.value
    shaping = program.source_inputs([layout])
    if (
        is_nonlinear
        and shaping.issubset(broadcast)
        and not any(shaping.issuperset(program.broadcast_inputs(output)) for output in outputs)
    ):
        raise RuntimeError(
            "torchops.transform: fn broadcasts the result of an autograd.Function whose backward "
            "is not linear in its gradient, which would have to be summed first; apply that "
            "Function outside the transform"
        )


def _reached_from(program: Program, inputs: Sequence[int]) -> set[int]:
    """Returns the nodes from which a gradient can flow to these inputs."""
    reached = set(inputs)
    for index, node in enumerate(program.nodes):
        sources = (node.args[at] for at in node.sources("gradient"))
        if node.dtype.is_floating_point and not reached.isdisjoint(sources):
            reached.add(index)
    return reached


def _accumulate(totals: dict[int, Value], index: int, term: Value) -> None:
    totals[index] = totals[index] + term if index in totals else term
