"""Evaluates a program with a visitor: the C++ writer, the ONNX export or Inductor's lowering."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch

from torchops._program.nodes import CASTS, NUMBERS, Node
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Program

T = TypeVar("T")


class Visitor(Protocol[T]):
    """A backend, which makes its own kind of value for each node. `index` is the node's index."""

    def input(self, index: int) -> T: ...
    def number(self, index: int, node: Node) -> T: ...
    def random_bits(self, index: int, seed: T, stream: int, layout: int) -> T: ...
    def cast(
        self, index: int, x: T, dtype: torch.dtype, saturate: bool, random_bits: T | None
    ) -> T: ...
    def bits(self, index: int, x: T, dtype: torch.dtype) -> T: ...
    def primitive(self, index: int, op: str, operands: list[T]) -> T: ...
    def other(self, index: int, node: Node, operands: list[T]) -> T: ...


def interpret(program: Program, visitor: Visitor[T], roots: Sequence[int]) -> list[T]:
    """Returns the visitor's values for `roots`. The visitor never sees an identity node."""
    values: dict[int, T] = {}
    for index in program.needed(roots):
        node = program.nodes[index]
        operands = [values[arg] for arg in node.sources()]
        if node.op == "input":
            values[index] = visitor.input(index)
        elif node.op in NUMBERS:
            values[index] = visitor.number(index, node)
        elif node.op == "noise":
            values[index] = visitor.random_bits(index, operands[0], node.value, *node.layouts)
        elif node.op in CASTS:
            random_bits = operands[1] if len(operands) > 1 else None
            saturates = node.op == "saturate"
            values[index] = visitor.cast(index, operands[0], node.dtype, saturates, random_bits)
        elif node.op == "bits":
            values[index] = visitor.bits(index, operands[0], node.dtype)
        elif node.is_identity:
            values[index] = operands[0]
        elif node.op in PRIMITIVES:
            values[index] = visitor.primitive(index, node.op, operands)
        else:
            values[index] = visitor.other(index, node, operands)
    return [values[root] for root in roots]
