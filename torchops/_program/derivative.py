"""The derivatives of a program, as programs. They recompute its values from its inputs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from torchops._dtypes import compute_type
from torchops._program import rows
from torchops._program.graph import Graph, Value
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import CASTS, ON_ROWS, Node, Output, Program
from torchops._program.sums import Sums

_MOVING = (*ON_ROWS, "expand", "fold")


class _Gradients:
    """The terms that have reached each node.

    What a node's row was broadcast to is summed when the node's turn comes. Every other sum is left
    to the folds at the end, which is right because all that lies between is linear.
    """

    def __init__(
        self, program: Program, layouts: list[int], short: Sequence[int], sums: Sums
    ) -> None:
        self._sums = sums
        self._short = {layouts[layout] for layout in short}
        lengths = rows.lengths(program, short) if program.has_rows else [None] * len(program.nodes)
        self.lengths = [None if layout is None else layouts[layout] for layout in lengths]
        self._has_rows = program.has_rows
        self._terms: dict[int, dict[int | None, Value]] = {}

    def __contains__(self, at: int) -> bool:
        return at in self._terms

    def add(self, at: int, term: Value, length: int | None) -> None:
        if not self._has_rows or self.lengths[at] is not None or length in self._short:
            length = None
        terms = self._terms.setdefault(at, {})
        terms[length] = terms[length] + term if length in terms else term

    def total(self, at: int) -> Value:
        terms = self._terms[at].items()
        sums = (
            term if length is None else self._sums.total(term, length) for length, term in terms
        )
        return functools.reduce(operator.add, sums)


def read_by_backward(program: Program, tracked: Sequence[int]) -> set[int]:
    """The inputs whose values the gradients of the `tracked` ones need. A backward is a sum over
    the outputs, and shapes decide only what it sums; so no request reads any other."""
    inputs, read = set(range(len(program.inputs))), set[int]()
    if any(node.op == "custom" for node in program.nodes):
        return inputs
    for number, output in enumerate(program.outputs):
        if wanted := [at for at in program.needed([output.node], "gradient") if at in tracked]:
            try:
                made = backward(program, [number], wanted, ())
            except RuntimeError:  # it has no derivative, which the backward will say
                return inputs
            read.update(made.needed([y.node for y in made.outputs]))
    return read & inputs


def backward(
    program: Program,
    given: Sequence[int],
    wanted: Sequence[int],
    broadcast: Sequence[int],
    short: Sequence[int] = (),
) -> Program:
    """Takes the inputs, then gradients for the `given` outputs. Gives one for each `wanted` input.

    Those outputs are computed in one loop, whose shape the `broadcast` inputs do not have. With
    rows, lengths do not count in either, and the `short` layouts are those of length 1.
    """
    graph = Graph()
    values, layouts = graph.replay(program)
    gradients, loops = _propagated(program, values, layouts, given, wanted, broadcast, short)
    results = []
    for index in wanted:
        total, own = gradients.total(index), layouts[index]
        if program.has_rows:
            loop = graph.layout([graph.step("resize", each, own) for each in loops])
            total = rows.fold(total, loop, own)
        elif index in broadcast:
            total = rows.fold(total, graph.layout(loops), own)
        else:
            own = graph.layout([own, *loops])
        results.append((total.to(program.inputs[index]), own))
    return graph.finish(results)


def gradient_and_value(program: Program, wanted: int, short: Sequence[int]) -> Program:
    """Takes the inputs, then a gradient for the one output, which must have the rows of the
    `wanted` input. Gives that input's gradient, and the output itself."""
    graph, output = Graph(), program.outputs[0]
    values, layouts = graph.replay(program)
    gradients, _ = _propagated(program, values, layouts, [0], [wanted], (), short)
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
    short: Sequence[int],
) -> tuple[_Gradients, list[int]]:
    """Adds an input for each `given` gradient, and carries those back to the `wanted` inputs. Also
    returns the layouts of the loops that they arrive in."""
    graph = values[0].graph
    sums = Sums(graph)
    gradients, loops = _Gradients(program, layouts, short, sums), []
    outputs = [program.outputs[at] for at in given]
    for number, output in zip(given, outputs, strict=True):
        gradient, layout = graph.input(program.nodes[output.node].dtype)
        wide = gradient.to(compute_type(gradient.dtype))
        gradients.add(output.node, wide, layouts[output.layout])
        loops += [layout, *([layouts[program.loop_of(number)]] if number in program.folds else [])]

    moving = _reached_from(program, wanted)
    for index in reversed(program.needed([output.node for output in outputs], "gradient")):
        node = program.nodes[index]
        if index not in moving:
            continue
        if node.op == "custom":
            _check_whole(program, node, broadcast, outputs)
            continue
        terms: Sequence[tuple[Value | None, int | None]]
        if node.op == "pullback":
            partials = _pulled_back(program, values, index, gradients)
            lengths = [gradients.lengths[at] for at in node.args[1::2] for _ in "xg"]
            terms = list(zip(partials, lengths, strict=True))
        elif node.op in _MOVING:
            terms = rows.gradients(values[index], gradients.total(index))
        else:
            incoming = gradients.total(index)
            if node.op == "mul" and len(set(node.args)) == 1 and sums.is_uniform(incoming):
                partials = ((incoming + incoming) * values[node.args[0]],)  # doubled once a row
            else:
                partials = _partials(program, values, index, incoming)
            terms = [(partial, gradients.lengths[index]) for partial in partials]
        for at, (arg, (partial, length)) in enumerate(zip(node.args, terms, strict=False)):
            if partial is not None and at in node.sources("gradient") and arg in moving:
                gradients.add(arg, partial.to(compute_type(values[arg].dtype)), length)
    return gradients, loops


def forward(program: Program, given: Sequence[int], wanted: Sequence[int]) -> Program:
    """Takes the inputs, then a tangent for each `given` one. Gives one for each `wanted` output."""
    graph = Graph()
    values, layouts = graph.replay(program)
    tangents = {at: graph.input(values[at].dtype)[0] for at in given}
    totals = {at: x.to(compute_type(x.dtype)).derivative() for at, x in tangents.items()}
    outputs = [program.outputs[at] for at in wanted]
    for index in program.needed([output.node for output in outputs], "tangent"):
        node = program.nodes[index]
        if node.op in _MOVING:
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
    program: Program, values: list[Value], index: int, gradients: _Gradients
) -> tuple[Value | None, ...]:
    """Runs a written backward, on the gradients that have reached its results."""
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
