"""The program, which is a typed list of operations, and the analyses that its users share.

nodes.py defines the operations, text_format.py the text, and parser.py reads and checks that text.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from torchops._program import text_format
from torchops._program.layouts import Combine, LayoutOp, Shape
from torchops._program.nodes import AXIS_OPS, Flow, Node, Output


@dataclass(frozen=True)
class Program:
    inputs: tuple[torch.dtype, ...]
    nodes: tuple[Node, ...]  # These begin with an "input" node for each input.
    layouts: tuple[LayoutOp, ...]  # Layout i is input i's; these take the numbers after that.
    outputs: tuple[Output, ...]

    @functools.cached_property
    def random_layouts(self) -> list[int]:
        """The layouts that number the elements for random bits."""
        return sorted({node.layouts[0] for node in self.nodes if node.op == "noise"})

    @functools.cached_property
    def constants(self) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.op == "constant"]

    @functools.cached_property
    def computed(self) -> list[int]:
        """The nodes that the outputs' values need."""
        return self.needed([y.node for y in self.outputs])

    @functools.cached_property
    def kept(self) -> list[int]:
        """The nodes whose values the forward saves for the backward."""
        return [index for index in self.computed if self.nodes[index].op == "keep"]

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether the program only broadcasts, and so treats all axes alike."""
        only_broadcasts = all(layout_op.op == "broadcast" for layout_op in self.layouts)
        return only_broadcasts and not any(node.op in AXIS_OPS for node in self.nodes)

    @functools.cached_property
    def is_backward(self) -> bool:
        """Whether a value is reduced to the shape of an input, as its gradient is."""
        return any(x.op == "reduce" and x.layouts[1] < len(self.inputs) for x in self.nodes)

    @functools.cached_property
    def spans(self) -> list[frozenset[int]]:
        """For each node, the layouts that broadcast to its shape."""
        spans = [frozenset([index]) for index in range(len(self.inputs))]
        for node in self.nodes[len(spans) :]:
            own = frozenset(node.layouts[-1:] if node.op != "length" else ())
            spans.append(own or own.union(*(spans[arg] for arg in node.sources())))
        return spans

    def shapes(self, of_inputs: Iterable[Shape], combine: Combine) -> list[Shape]:
        """Returns the shape of every layout, given those of the inputs."""
        shapes = list(of_inputs)
        for layout_op in self.layouts:
            shapes.append(layout_op.shape([shapes[index] for index in layout_op.args], combine))
        return shapes

    def ranks(self, of_inputs: Sequence[int]) -> list[int]:
        return list(map(len, self.shapes(((None,) * n for n in of_inputs), lambda *_: None)))

    def bit_source(self, index: int) -> int:
        """Follows bit casts and identities back to the node that computes this one's bits."""
        while self.nodes[index].op == "bits" or self.nodes[index].is_identity:
            index = self.nodes[index].args[0]
        return index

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
                reached.update(node.sources(flow))
        return found[::-1]

    def source_inputs(self, layouts: Iterable[int]) -> set[int]:
        """Returns the inputs that give these layouts dimensions, and not only a size."""
        reached = set(layouts)
        for index, layout_op in reversed(list(enumerate(self.layouts, len(self.inputs)))):
            reached.update(layout_op.shaping if index in reached else ())
        return {index for index in reached if index < len(self.inputs)}

    def broadcast_inputs(self, output: Output) -> list[int]:
        """Returns the inputs whose shapes broadcast to that of an elementwise program's output."""
        return sorted(self.source_inputs([output.layout, *self.needed_layouts(output.node)]))

    def needed_layouts(self, root: int) -> Iterable[int]:
        """Yields the layout of each input and each use of random bits that a node needs."""
        for index in self.needed([root]):
            if self.nodes[index].op in ("input", "noise"):
                yield from self.spans[index]

    def text(self) -> str:
        return text_format.dumps(self.inputs, self.nodes, self.layouts, self.outputs)
