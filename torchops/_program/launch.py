"""Describes one kernel: its operands, and how often each value is computed.

This file also makes the launch of an elementwise program. plan/ makes those of a program with axes.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchops._extension import native
from torchops._program import kernel_names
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


class Operand(NamedTuple):
    """A tensor that a kernel loads or stores, or a strided part of one."""

    role: Any
    # In an elementwise program this numbers an output, an input or the layout of the positions, by
    # `role`. In a plan it numbers one of the plan's tensors, and is negative for positions.
    number: int
    dtype: torch.dtype
    loop: int = 0  # This numbers a loop along the row, or is PER_ROW or GATHERED.
    granularity: Any = Granularity.element
    is_swizzled: bool = False
    cross_row: Any = CrossRow.none
    reduction: tuple[str, torch.dtype] | None = None  # A cross-row one has this kind and type.
    # If the kernel computes where the operand's row lies, that offset is a multiple of this many
    # bytes. Otherwise this is 0.
    gather_alignment: int = 0
    serial: int = 0  # This tells the parts of one tensor apart.


@dataclass(frozen=True)
class Launch:
    """One kernel, without any sizes.

    Attributes:
        program: the nodes that the other fields refer to. In a plan they are lowered ones.
        operands: what the kernel stores, and then what it loads.
        results: the node that each stored operand gets.
        domains: the domain of each node that the kernel computes, in order.
        plans_as_backward: whether to plan the threads as for a cross-row reduction. A
            backward always does, so that a row's bits do not depend on what is broadcast.
        loops: the number of loops along the row.
        arguments: the number of slots after the constants', for sizes and offsets.
        quant_group_size: the elements in a quantisation group, or 0.
        in_place: whether an output overwrites an input that the kernel reads.
        syncs_before_stores: whether it may read that in an earlier phase, or for another column.
        may_join_rows: whether rows that follow each other in memory may be taken as one.
        may_transpose: whether the order of a sum along the row may depend on the strides.
        name: the CUDA kernel's name, after a prefix.
    """

    program: Program
    operands: tuple[Operand, ...]
    results: tuple[int, ...]
    domains: dict[int, Domain]
    uses_row_kernel: bool = False
    plans_as_backward: bool = False
    loops: int = 0
    arguments: int = 0
    quant_group_size: int = 0
    in_place: bool = False
    syncs_before_stores: bool = False
    may_join_rows: bool = False
    may_transpose: bool = False
    name: str = kernel_names.DEFAULT

    @property
    def cost(self) -> int:
        """The CPU's work for one element, where a cast is 1."""
        ops = [self.program.nodes[k].op for k, d in self.domains.items() if d == Domain.ELEMENT]
        calls = {PRIMITIVES[op].library for op in ops if op in PRIMITIVES} - {None}
        return 1 + len(self.domains) // 8 + 2 * len(calls)

    @property
    def reductions(self) -> int:
        return sum(self.program.nodes[index].op == "reduce" for index in self.domains)

    @property
    def quant_group_reductions(self) -> int:
        return sum(self.program.nodes[index].op == "group_max" for index in self.domains)


def elementwise(program: Program, outputs: Sequence[int], scalar_inputs: Sequence[int]) -> Launch:
    """Returns the launch for outputs of one shape. `scalar_inputs` reach the kernel by value."""
    results = tuple(program.outputs[number].node for number in outputs)
    dtypes = (program.nodes[index].dtype for index in results)
    operands = [Operand(Role.output, *each) for each in zip(outputs, dtypes, strict=True)]
    domains: dict[int, Domain] = {}
    for index in program.needed(results):
        node = program.nodes[index]
        domains[index] = max((domains[arg] for arg in node.sources()), default=Domain.SCALAR)
        if node.op == "noise":
            domains[index] = Domain.ELEMENT
            operands.append(Operand(Role.position, node.layouts[0], torch.uint64))
        elif node.op == "input" and index not in scalar_inputs:
            domains[index] = Domain.ELEMENT
            operands.append(Operand(Role.input, index, node.dtype))
    return Launch(program, tuple(dict.fromkeys(operands)), results, domains)
