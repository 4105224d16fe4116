"""The program, which is a typed list of operations, and the analyses that its users share.

nodes.py defines the operations, text_format.py the text, and parser.py reads and checks that text.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from torchops._program import text_format
from torchops._program.layouts import LayoutOp
from torchops._program.nodes import BLOCK_OPS, ROW_OPS, Flow, Node, Output


@dataclass(frozen=True)
class Program:
    inputs: tuple[torch.dtype, ...]
    nodes: tuple[Node, ...]  # These begin with an "input" node for each input.
    layouts: tuple[LayoutOp, ...]  # Layout i is input i's; these take the numbers after that.
    outputs: tuple[Output, ...]

    @functools.cached_property
    def random_layouts(self) -> list[int]:
        """The layouts that number the elements for random bits."""
        return sorted({node.value[1] for node in self.nodes if node.op == "noise"})

    @functools.cached_property
    def constants(self) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.op == "constant"]

    @functools.cached_property
    def has_rows(self) -> bool:
        """Whether the program treats the last dimension specially, as by reducing or slicing it."""
        layout_ops = (layout_op.op != "broadcast" for layout_op in self.layouts)
        return any(layout_ops) or any(node.op in (*ROW_OPS, *BLOCK_OPS) for node in self.nodes)

    @functools.cached_property
    def cross_row_reductions(self) -> dict[int, Node]:
        """The "fold" node of each output that is a cross-row reduction, by the output's number."""
        found = {}
        for number, output in enumerate(self.outputs):
            node = self.nodes[output.node]
            if node.op == "cast" and len(node.args) == 1:
                node = self.nodes[node.args[0]]
            if node.op == "fold":
                found[number] = node
        return found

    @property
    def is_derivative(self) -> bool:
        """Whether derivative.py made the program. This is reliable only for one with rows."""
        return bool(self.cross_row_reductions) or any(
            node.op == "derivative" for node in self.nodes
        )

    def layout_op_of(self, layout: int) -> LayoutOp:
        return self.layouts[layout - len(self.inputs)]

    @functools.cached_property
    def swizzled_outputs(self) -> dict[int, Node]:
        """The "swizzle" node of each output that is swizzled, by the output's number."""
        origins = (self.nodes[self.bit_source(output.node)] for output in self.outputs)
        return {number: node for number, node in enumerate(origins) if node.op == "swizzle"}

    def bit_source(self, index: int) -> int:
        """Follows bit casts and identities back to the node that computes this one's bits."""
        while self.nodes[index].op == "bits" or self.nodes[index].is_identity:
            index = self.nodes[index].args[0]
        return index

    def space_of(self, number: int) -> int:
        """Returns the layout that an output has before any cross-row sum or swizzle."""
        last = self.cross_row_reductions.get(number) or self.swizzled_outputs.get(number)
        return last.layouts[0] if last else self.outputs[number].layout

    def needed(self, roots: Sequence[int], flow: Flow = "value") -> list[int]:
        """Returns `roots` and all nodes that their values, gradients or tangents flow through.

        The indices are in ascending order, so operands come before their users.
        """
        reached = set(roots)
        found = []
        for index in range(max(roots, default=-1), -1, -1):
            node = self.nodes[index]
            if index in reached and (node.dtype.is_floating_point or flow == "value"):
                found.append(index)
                reached.update(node.args[at] for at in node.sources(flow))
        return found[::-1]

    def source_inputs(self, layouts: Iterable[int]) -> set[int]:
        """Returns the inputs that give these layouts dimensions, and not only a length."""
        reached = set(layouts)
        for index, layout_op in reversed(list(enumerate(self.layouts, len(self.inputs)))):
            reached.update(layout_op.shaping if index in reached else ())
        return {index for index in reached if index < len(self.inputs)}

    def ranks(self, of_inputs: Sequence[int]) -> list[int]:
        """Returns the rank of every layout, given the ranks of the inputs."""
        ranks = list(of_inputs)
        for layout_op in self.layouts:
            is_row = not layout_op.shaping and layout_op.op != "broadcast"
            rank = max(int(is_row), *(ranks[index] for index in layout_op.shaping), 0)
            ranks.append(1 if layout_op.op == "swizzled" else rank)
        return ranks

    def broadcast_inputs(self, output: Output) -> list[int]:
        """Returns the inputs whose shapes broadcast to the output's, apart from rows' lengths."""
        if self.has_rows:
            return sorted(self.source_inputs([output.layout]))
        nodes = self.needed([output.node])
        random_layouts = [self.nodes[i].value[1] for i in nodes if self.nodes[i].op == "noise"]
        read = [index for index in nodes if index < len(self.inputs)]
        return sorted(self.source_inputs([output.layout, *random_layouts, *read]))

    def text(self) -> str:
        return text_format.dumps(self.inputs, self.nodes, self.layouts, self.outputs)
