"""From a program to launches. The operator (csrc/ops/program.h) keeps what it is told here.

Only a call knows which results share a shape and which inputs are numbers. Given those, a launch
says what its loop holds, and where each value is computed.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchops._extension import native
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Flow, Program

Role = native.Role


class Domain(enum.IntEnum):
    """What a value varies over. That of an operation is the widest of its operands'."""

    SCALAR = 0  # one value for the whole launch
    ELEMENT = 1


class Operand(NamedTuple):
    role: Any
    number: int  # of an output, an input, or the layout that numbers the positions


@dataclass(frozen=True)
class Launch:
    """One loop over outputs of one shape. They are its first operands."""

    program: Program
    operands: tuple[Operand, ...]
    domains: dict[int, Domain]  # of the nodes that it computes, in order

    @property
    def results(self) -> list[int]:
        outputs = self.program.outputs
        return [outputs[x.number].node for x in self.operands if x.role == Role.output]

    @property
    def cost(self) -> int:
        """The CPU's work for one element, where a cast is 1."""
        ops = [self.program.nodes[at].op for at, d in self.domains.items() if d == Domain.ELEMENT]
        calls = {PRIMITIVES[op].library for op in ops if op in PRIMITIVES} - {None}
        return 1 + len(self.domains) // 8 + 2 * len(calls)


def launch(program: Program, outputs: Sequence[int], numbers: Collection[int]) -> Launch:
    """`numbers` are the inputs that reach the kernel as arguments, and not in memory."""
    domains: dict[int, Domain] = {}
    operands = [Operand(Role.output, number) for number in outputs]
    for at in program.needed([program.outputs[number].node for number in outputs]):
        node = program.nodes[at]
        sources = (domains[node.args[position]] for position in node.sources("value"))
        domains[at] = max(sources, default=Domain.SCALAR)
        if node.op == "noise" or (node.op == "input" and at not in numbers):
            domains[at] = Domain.ELEMENT
            is_input = node.op == "input"
            operands.append(
                Operand(*((Role.input, at) if is_input else (Role.position, node.value[1])))
            )
    return Launch(program, tuple(dict.fromkeys(operands)), domains)


class Result(NamedTuple):
    """An output. The lists are of inputs."""

    dtype: torch.dtype
    layout: int
    shaped_by: list[int]
    gradient_reaches: list[int]
    tangent_from: list[int]


class Outline(NamedTuple):
    """What checking a call, allocating its results and recording it for autograd need."""

    inputs: tuple[torch.dtype, ...]
    layouts: tuple[tuple[int, ...], ...]
    constants: list[int]  # the bits of each, for the slots after the inputs'
    results: list[Result]


def outline(program: Program) -> Outline:
    def inputs(node: int, flow: Flow) -> list[int]:
        return [at for at in program.needed([node], flow) if at < len(program.inputs)]

    results = [
        Result(
            program.nodes[y.node].dtype,
            y.layout,
            program.shaped_by(y),
            inputs(y.node, "gradient"),
            inputs(y.node, "tangent"),
        )
        for y in program.outputs
    ]
    constants = [program.nodes[at].slot() for at in program.constants]
    return Outline(program.inputs, program.layouts, constants, results)
