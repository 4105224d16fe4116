"""The one walk over a program's values. Generated kernels and the ONNX export are its readers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch

from torchops._program.primitives import PRIMITIVES
from torchops._program.program import CASTS, NUMBERS, Node, Program

T = TypeVar("T")


class Reader(Protocol[T]):
    """Makes its own kind of value for a node. `at` is that node's place in the program."""

    def input(self, at: int) -> T: ...
    def number(self, at: int, node: Node) -> T: ...
    def noise(self, at: int, seed: T, stream: int, layout: int) -> T: ...
    def cast(self, at: int, x: T, dtype: torch.dtype, saturate: bool, noise: T | None) -> T: ...
    def bits(self, at: int, x: T, dtype: torch.dtype) -> T: ...
    def primitive(self, at: int, op: str, operands: list[T]) -> T: ...
    def on_rows(self, at: int, node: Node, operands: list[T]) -> T: ...


def interpret(program: Program, reader: Reader[T], roots: Sequence[int]) -> list[T]:
    """The values of some nodes. What only steers derivatives never reaches the reader."""
    values: dict[int, T] = {}
    for at in program.needed(roots):
        node = program.nodes[at]
        operands = [values[node.args[position]] for position in node.sources("value")]
        if node.op == "input":
            values[at] = reader.input(at)
        elif node.op in NUMBERS:
            values[at] = reader.number(at, node)
        elif node.op == "noise":
            values[at] = reader.noise(at, operands[0], *node.value)
        elif node.op in CASTS:
            noise = operands[1] if len(operands) > 1 else None
            values[at] = reader.cast(at, operands[0], node.dtype, node.op == "saturate", noise)
        elif node.op == "bits":
            values[at] = reader.bits(at, operands[0], node.dtype)
        elif node.passes_on:
            values[at] = operands[0]
        elif node.op in PRIMITIVES:
            values[at] = reader.primitive(at, node.op, operands)
        else:
            values[at] = reader.on_rows(at, node, operands)
    return [values[root] for root in roots]
