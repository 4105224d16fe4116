"""From a program to launches. The operator (csrc/ops/program.h) keeps what it is told here.

Only a call knows which results share a shape and which inputs are numbers. Given those, a launch
says what its loop holds, and where each value is computed.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchops._extension import native
from torchops._program import kernel_names
from torchops._program.extents import ONE, ZERO, Extent, Guard
from torchops._program.layouts import LayoutOp
from torchops._program.nodes import REDUCTIONS, WITHOUT_DERIVATIVE, Flow, Output
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Program

Role, CrossRow, Granularity = native.Role, native.CrossRow, native.Granularity
# In place of a loop: one element of each row; and one at a column that the kernel computes.
PER_ROW, GATHERED = native.PER_ROW, native.GATHERED


class Domain(enum.IntEnum):
    """What a value varies over. That of an operation is the widest of its operands'."""

    SCALAR = 0  # one value for the whole launch
    ROW = 1
    QUANT_GROUP = 2
    ELEMENT = 3


class Request(NamedTuple):
    """What a call tells of the launch that it needs."""

    outputs: tuple[int, ...]
    numbers: tuple[int, ...] = ()  # the inputs that reach the kernel as arguments, not in memory
    summed: tuple[int, ...] = ()  # the outputs whose cross-row reductions have something to sum
    summed_along_row: tuple[int, ...] = ()  # those of `summed` that also sum along the loop
    in_place: bool = False
    cross_row_is_max: bool = False  # in place of each sum, of terms that are not negative


class Operand(NamedTuple):
    """A tensor, or for rows a piece of each of its rows."""

    role: Any
    number: int  # of an output, an input, or the layout that numbers the positions
    dtype: torch.dtype
    loop: int = 0
    start: Extent = ZERO
    length: Extent = ONE
    cross_row: Any = CrossRow.none
    granularity: Any = Granularity.element
    swizzles: int = -1  # if it is swizzled, the layout of its matrix


@dataclass(frozen=True)
class Launch:
    """One loop over outputs of one shape, or with the same rows. They are its first operands."""

    program: Program
    operands: tuple[Operand, ...]
    results: tuple[int, ...]  # the node that each of those gets
    domains: dict[int, Domain]  # of the nodes that it computes, in order
    uses_row_kernel: bool = False
    program_reduces_across_rows: bool = False
    loops: tuple[Extent, ...] = ()  # their lengths
    extents: tuple[Extent, ...] = ()  # for the slots after the constants'
    guards: tuple[Guard, ...] = ()
    quant_group_size: int = 0  # the elements in one (granularity.py)
    cross_row_is_max: bool = False
    name: str = kernel_names.DEFAULT  # A CUDA kernel has this name, after a prefix.
    needs_stages: bool = False  # no kernel can do it, so it is empty (stages.py)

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
    def read_late(self) -> list[int]:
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
    """For a program with neither rows nor cross-row reductions; row_planner.py plans others."""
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
        elif node.op == "input" and index not in request.numbers:
            domains[index] = Domain.ELEMENT
            operands.append(Operand(Role.input, index, node.dtype))
    return Launch(program, tuple(dict.fromkeys(operands)), results, domains)


class Result(NamedTuple):
    """An output. The lists are of inputs."""

    dtype: torch.dtype
    layout: int
    space: int  # the layout of what it is computed from, which for a cross-row reduction is larger
    is_cross_row: bool
    is_swizzled: bool
    shaped_by: list[int]  # those that may widen the loop
    gradient_reaches: list[int]
    tangent_from: list[int]


class Signature(NamedTuple):
    """What checking a call, allocating its results and recording it for autograd need."""

    inputs: tuple[torch.dtype, ...]
    layouts: tuple[LayoutOp, ...]
    has_rows: bool
    has_random_bits: bool
    constants: list[int]  # the bits of each, for the slots after the inputs'
    results: list[Result]
    # The inputs whose gradients, and whose tangents, would have to pass through quantisation.
    quantised: tuple[list[int], list[int]]


def signature(program: Program) -> Signature:
    def inputs(roots: list[int], flow: Flow) -> list[int]:
        return [index for index in program.needed(roots, flow) if index < len(program.inputs)]

    results = [
        Result(
            program.nodes[y.node].dtype,
            y.layout,
            program.space_of(number),
            number in program.cross_row_reductions,
            number in program.swizzles,
            [] if program.has_rows else program.shaped_by(Output(y.node, program.space_of(number))),
            inputs([y.node], "gradient"),
            inputs([y.node], "tangent"),
        )
        for number, y in enumerate(program.outputs)
    ]
    constants = [program.nodes[index].slot() for index in program.constants]
    computed = (program.nodes[index] for index in program.needed([y.node for y in program.outputs]))
    entering = [index for node in computed if node.op in WITHOUT_DERIVATIVE for index in node.args]
    quantised = (inputs(entering, "gradient"), inputs(entering, "tangent"))
    flags = (program.has_rows, bool(program.random_layouts))
    return Signature(program.inputs, program.layouts, *flags, constants, results, quantised)
