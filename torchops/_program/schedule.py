"""Defines what the operator is told about a program, and plans elementwise launches.

A Signature holds for every call. Only a call knows which results share a shape and which inputs are
scalars, and it says so in a Request. The Launch that answers it lists one kernel's operands, and
how often each value is computed. The operator (csrc/ops/program.h) caches signatures and launches.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchops._extension import native
from torchops._program import kernel_names
from torchops._program.extents import ONE, ZERO, Extent, LengthGuard
from torchops._program.layouts import LayoutOp
from torchops._program.nodes import REDUCTIONS, WITHOUT_DERIVATIVE, Flow, Output
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Program

Role, CrossRow, Granularity = native.Role, native.CrossRow, native.Granularity
# These replace a loop's index for an operand of which each row has one element: PER_ROW at a fixed
# column, and GATHERED at a column that the kernel computes.
PER_ROW, GATHERED = native.PER_ROW, native.GATHERED


class Domain(enum.IntEnum):
    """What a value varies over. An elementwise operation has the widest domain of its operands."""

    SCALAR = 0  # There is one value for the whole launch.
    ROW = 1
    QUANT_GROUP = 2
    ELEMENT = 3


class Request(NamedTuple):
    """The facts about a call that decide its launch.

    Attributes:
        outputs: the numbers of the outputs to compute.
        scalar_inputs: the inputs that reach the kernel by value, not in memory.
        summed: the outputs whose cross-row reductions have something to sum.
        summed_along_row: those of `summed` that also sum the columns.
        in_place: whether an output overwrites an input.
        cross_row_is_max: whether cross-row reductions take the maximum, of non-negative terms.
    """

    outputs: tuple[int, ...]
    scalar_inputs: tuple[int, ...] = ()
    summed: tuple[int, ...] = ()
    summed_along_row: tuple[int, ...] = ()
    in_place: bool = False
    cross_row_is_max: bool = False


class Operand(NamedTuple):
    """A tensor that a kernel loads or stores; with rows, one segment of each of its rows."""

    role: Any
    number: int  # By `role`, this numbers an output, an input, or the layout of the positions.
    dtype: torch.dtype
    loop: int = 0  # This is an index into `Launch.loops`, PER_ROW or GATHERED.
    start: Extent = ZERO
    length: Extent = ONE
    cross_row: Any = CrossRow.none
    granularity: Any = Granularity.element
    unswizzled_layout: int = -1  # For swizzled scales, this is the layout of the unswizzled matrix.


@dataclass(frozen=True)
class Launch:
    """The plan of one kernel, for outputs that have the same shape or the same rows.

    Attributes:
        program: the nodes that the other fields refer to; with rows, the lowered program.
        operands: what the kernel stores, and then what it loads.
        results: the node that each stored operand gets.
        domains: the domain of each node that the kernel computes, in order.
        program_reduces_across_rows: whether the original program has a cross-row reduction, even
            one that this launch does not compute.
        loops: the length of each loop along the row.
        extents: the values for the argument slots after the constants'.
        guards: the conditions under which another call may reuse the launch.
        quant_group_size: the elements in a quantisation group (granularity.py), or 0.
        name: the CUDA kernel's name, after a prefix.
        needs_stages: no single kernel can do the work, so the launch is empty (stages.py).
    """

    program: Program
    operands: tuple[Operand, ...]
    results: tuple[int, ...]
    domains: dict[int, Domain]
    uses_row_kernel: bool = False
    program_reduces_across_rows: bool = False
    loops: tuple[Extent, ...] = ()
    extents: tuple[Extent, ...] = ()
    guards: tuple[LengthGuard, ...] = ()
    quant_group_size: int = 0
    cross_row_is_max: bool = False
    name: str = kernel_names.DEFAULT
    needs_stages: bool = False

    @property
    def cost(self) -> int:
        """The CPU's work for one element, where a cast is 1."""
        ops = [
            self.program.nodes[index].op for index, d in self.domains.items() if d == Domain.ELEMENT
        ]
        calls = {PRIMITIVES[op].library for op in ops if op in PRIMITIVES} - {None}
        return 1 + len(self.domains) // 8 + 2 * len(calls)

    @property
    def reductions(self) -> int:
        return sum(self.program.nodes[index].op in REDUCTIONS for index in self.domains)

    @property
    def reduces_quant_groups(self) -> bool:
        return any(self.program.nodes[index].op == "group_max" for index in self.domains)

    @property
    def read_while_writing(self) -> list[int]:
        """The operands that are still being read while results are written."""
        reached = set(self.results)
        for index in reversed(self.domains):
            if index in reached and self.domains[index] >= Domain.QUANT_GROUP:
                reached.update(self.program.nodes[index].args)
        nodes = (self.program.nodes[index] for index in reached)
        loaded = {node.value for node in nodes if node.op == "load_segment"}
        return [k for k, x in enumerate(self.operands) if x in loaded and x.loop >= 0]

    @property
    def summed_in_float64(self) -> list[int]:
        dtypes = (self.program.nodes[index].dtype for index in self.results)
        return [k for k, dtype in enumerate(dtypes) if dtype == torch.float64]


def launch(program: Program, request: Request) -> Launch:
    """Plans a program without rows or cross-row reductions. row_planner.py plans the others."""
    results = tuple(program.outputs[number].node for number in request.outputs)
    operands = [
        Operand(Role.output, number, program.nodes[index].dtype)
        for number, index in zip(request.outputs, results, strict=True)
    ]
    domains: dict[int, Domain] = {}
    for index in program.needed(results):
        node = program.nodes[index]
        sources = (domains[node.args[position]] for position in node.sources("value"))
        domains[index] = max(sources, default=Domain.SCALAR)
        if node.op == "noise":
            domains[index] = Domain.ELEMENT
            operands.append(Operand(Role.position, node.value[1], torch.uint64))
        elif node.op == "input" and index not in request.scalar_inputs:
            domains[index] = Domain.ELEMENT
            operands.append(Operand(Role.input, index, node.dtype))
    return Launch(program, tuple(dict.fromkeys(operands)), results, domains)


class Result(NamedTuple):
    """Describes one output to the operator.

    Attributes:
        space: the layout of its iteration space, which for a cross-row reduction is larger.
        broadcast_inputs: the inputs that may widen that space by broadcasting.
        gradient_reaches: the inputs that its gradient flows to.
        tangent_from: the inputs that its tangent depends on.
    """

    dtype: torch.dtype
    layout: int
    space: int
    is_cross_row: bool
    is_swizzled: bool
    broadcast_inputs: list[int]
    gradient_reaches: list[int]
    tangent_from: list[int]


class Signature(NamedTuple):
    """What the operator needs to check a call, allocate its results and record it for autograd."""

    inputs: tuple[torch.dtype, ...]
    layouts: tuple[LayoutOp, ...]
    has_rows: bool
    has_random_bits: bool
    constants: list[int]  # These are the constants' bits, for the slots after the inputs'.
    results: list[Result]
    # These inputs' derivatives would have to pass through quantisation, which has none.
    refused_gradients: list[int]
    refused_tangents: list[int]


def signature(program: Program) -> Signature:
    def inputs(roots: list[int], flow: Flow) -> list[int]:
        return [index for index in program.needed(roots, flow) if index < len(program.inputs)]

    results = [
        Result(
            program.nodes[y.node].dtype,
            y.layout,
            program.space_of(number),
            number in program.cross_row_reductions,
            number in program.swizzled_outputs,
            []
            if program.has_rows
            else program.broadcast_inputs(Output(y.node, program.space_of(number))),
            inputs([y.node], "gradient"),
            inputs([y.node], "tangent"),
        )
        for number, y in enumerate(program.outputs)
    ]
    constants = [program.nodes[index].slot() for index in program.constants]
    computed = (program.nodes[index] for index in program.needed([y.node for y in program.outputs]))
    quantised_operands = [
        index for node in computed if node.op in WITHOUT_DERIVATIVE for index in node.args
    ]
    refused = (inputs(quantised_operands, "gradient"), inputs(quantised_operands, "tangent"))
    flags = (program.has_rows, bool(program.random_layouts))
    return Signature(program.inputs, program.layouts, *flags, constants, results, *refused)
