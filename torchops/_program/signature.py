"""What the operator is told about a program, which holds for every call (csrc/ops/program.h)."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torchops._program import derivative
from torchops._program.layouts import LayoutOp
from torchops._program.nodes import WITHOUT_DERIVATIVE, Flow
from torchops._program.program import Program


class Result(NamedTuple):
    """Describes one output to the operator.

    Attributes:
        broadcast_inputs: the inputs that may widen an elementwise output by broadcasting.
        gradient_reaches: the inputs that its gradient flows to.
        tangent_from: the inputs that its tangent depends on.
    """

    dtype: torch.dtype
    layout: int
    broadcast_inputs: list[int]
    gradient_reaches: list[int]
    tangent_from: list[int]


class Signature(NamedTuple):
    """What the operator needs to check a call, allocate its results and record it for autograd."""

    inputs: tuple[torch.dtype, ...]
    layouts: tuple[LayoutOp, ...]
    is_elementwise: bool
    random_layouts: list[int]
    with_kept_values: str
    constants: list[int]  # These are the constants' bits, for the slots after the inputs'.
    results: list[Result]
    # These inputs' derivatives would have to pass through quantisation, which has none.
    refused_gradients: list[int]
    refused_tangents: list[int]


def signature_of(program: Program) -> Signature:
    def inputs(roots: list[int], flow: Flow) -> list[int]:
        return [index for index in program.needed(roots, flow) if index < len(program.inputs)]

    results = []
    for y in program.outputs:
        widening = program.broadcast_inputs(y) if program.is_elementwise else []
        flows = inputs([y.node], "gradient"), inputs([y.node], "tangent")
        results.append(Result(program.nodes[y.node].dtype, y.layout, widening, *flows))
    computed = (program.nodes[index] for index in program.computed)
    quantised = [index for node in computed if node.op in WITHOUT_DERIVATIVE for index in node.args]
    return Signature(
        program.inputs,
        program.layouts,
        program.is_elementwise,
        program.random_layouts,
        derivative.with_kept_values(program).text() if program.kept else "",
        [program.nodes[index].slot() for index in program.constants],
        results,
        inputs(quantised, "gradient"),
        inputs(quantised, "tangent"),
    )
