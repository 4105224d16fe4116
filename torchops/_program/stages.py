"""Splits a program with rows into *stages*: small programs that pass values through memory.

One kernel holds no intermediate row, so each of its reductions computes its operand again from the
inputs, and a long chain of them costs the square of its length. A derivative can also need more
operands than a kernel takes, although its forward fits. Stages bound both, at any size.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torchops._program import rows
from torchops._program.graph import Graph, Value
from torchops._program.nodes import REDUCTIONS
from torchops._program.program import Program

# A program runs as one kernel if its longest chain of reductions is at most this. The backward of a
# LayerNorm has three, and that of two in a row has six.
MAX_DEPTH = 8
# These limit a stage's chain of reductions, and the values that it computes or loads per element.
_STAGE_DEPTH, _STAGE_SIZE = 4, 96


class Stage(NamedTuple):
    """A program with one result. It takes the original inputs, and then the stored `sources`."""

    text: str
    sources: tuple[int, ...]


class Concatenation(NamedTuple):
    """Copies stored values into parts of a row, as cat does. With `adds`, it adds them to zeros."""

    sources: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]  # Each source has a start and a length.
    length: int
    dtype: torch.dtype
    adds: bool


class Plan(NamedTuple):
    stored: dict[
        int, Stage | Concatenation
    ]  # The keys are the nodes that are stored, in the order to run.
    outputs: list[Stage]


def depth(program: Program, nodes: Iterable[int]) -> int:
    """Returns the longest chain of reductions among these nodes, which must be in order."""
    depths: dict[int, int] = {}
    for index in nodes:
        below = max((depths.get(arg, 0) for arg in program.nodes[index].args), default=0)
        depths[index] = below + (program.nodes[index].op in REDUCTIONS)
    return max(depths.values(), default=0)


def plan(program: Program, lengths: Sequence[int]) -> Plan:
    """Splits a program into stages. `lengths` holds each layout's length in this call."""
    return _Splitter(program, lengths).plan()


class _Splitter:
    def __init__(self, program: Program, lengths: Sequence[int]) -> None:
        self._program, self._lengths = program, lengths
        self._needed = program.needed([y.node for y in program.outputs])
        self._operands = {
            index: [program.nodes[index].args[k] for k in program.nodes[index].sources("value")]
            for index in self._needed
        }
        self._uses = Counter(y.node for y in program.outputs)
        self._uses.update(arg for args in self._operands.values() for arg in set(args))
        self._length_layouts = rows.lengths(program, {k for k, n in enumerate(lengths) if n == 1})
        self._stored: dict[int, Stage | Concatenation] = {}
        self._swizzled: set[int] = set()  # These scales do not lie in rows, so none is stored.

    def plan(self) -> Plan:
        for index in self._needed:
            op, operands = self._program.nodes[index].op, self._operands[index]
            if op.endswith("swizzle") or (op != "spread" and self._swizzled.intersection(operands)):
                self._swizzled.add(index)
            if op == "cat":
                self._stored[index] = self._joined(index)
            elif op == "add" and len(set(operands)) == 2 and all(map(self._is_padded, operands)):
                self._stored[index] = self._merged(*operands)
            else:
                self._shrink(index)
        return Plan(self._stored, [self._stage(*y) for y in self._program.outputs])

    def _joined(self, index: int) -> Concatenation:
        node, start = self._program.nodes[index], 0
        parts, is_padded = [], False
        for arg, layout in zip(node.args, node.layouts, strict=False):
            source, length = self._program.nodes[arg], self._lengths[layout]
            if (source.op, source.value) == ("literal", 0) and node.dtype.is_floating_point:
                is_padded = True
            elif length:
                self._store(arg)
                parts.append((arg, (start, length)))
            start += length
        sources, spans = zip(*parts, strict=True) if parts else ((), ())
        return Concatenation(sources, spans, start, node.dtype, is_padded)

    def _is_padded(self, index: int) -> bool:
        """Returns whether the node is a cat with zeros that has only one user."""
        join = self._stored.get(index)
        return isinstance(join, Concatenation) and join.adds and self._uses[index] == 1

    def _merged(self, *operands: int) -> Concatenation:
        """Merges the sum of two zero-padded Concatenations into one Concatenation.

        A slice's gradient is padded with zeros, and adding n of them must not take n whole rows.
        """
        a, b = (self._stored.pop(index) for index in operands)
        assert isinstance(a, Concatenation) and isinstance(b, Concatenation)
        return a._replace(sources=a.sources + b.sources, spans=a.spans + b.spans)

    def _shrink(self, index: int) -> None:
        """Stores values that the node is computed from, until a stage can compute it."""
        if self._depth(index) > _STAGE_DEPTH:
            # Storing a value with one use would leave the next reduction as deep as this one.
            pending = list(self._operands[index])
            while pending:
                if self._depth(source := pending.pop()) >= _STAGE_DEPTH:
                    if self._uses[source] > 1 or self._program.nodes[source].op in REDUCTIONS:
                        self._store(source)
                    if source not in self._stored:
                        pending += self._operands[source]
        for source in sorted(self._operands[index], key=lambda x: -len(self._values(x))):
            if len(self._values(index)) > _STAGE_SIZE:
                self._store(source)

    def _is_leaf(self, index: int) -> bool:
        return index in self._stored or index < len(self._program.inputs)

    def _values(self, root: int) -> set[tuple[int, int, int]]:
        """Returns what a stage evaluates for `root`, as (node, gather, offset along the row).

        A node counts once for each location where it is wanted. `gather` is the "pick" node that it
        lies under, or -1.
        """
        found, pending = set(), [(root, -1, 0)]
        while pending:
            index, gather, offset = value = pending.pop()
            if value in found:
                continue
            found.add(value)
            node = self._program.nodes[index]
            if node.op == "slice":
                offset += self._lengths[node.layouts[1]]
            elif node.op in (*REDUCTIONS, "pick"):
                gather, offset = index if node.op == "pick" else -1, 0
            if not self._is_leaf(index):
                pending += ((arg, gather, offset) for arg in self._operands[index])
        return found

    def _nodes(self, root: int) -> list[int]:
        return sorted({index for index, _, _ in self._values(root)})

    def _depth(self, root: int) -> int:
        return depth(
            self._program, (index for index in self._nodes(root) if not self._is_leaf(index))
        )

    def _store(self, index: int) -> None:
        if not self._is_leaf(index) and index not in self._swizzled:
            self._stored[index] = self._stage(index, None)

    def _stage(self, root: int, result_layout: int | None) -> Stage:
        """Builds the stage that computes `root` from the inputs and the stored values.

        Without a `result_layout`, the result has the broadcast rows of all that it is computed
        from.
        """
        program, graph = self._program, Graph()
        inputs = dataclasses.replace(program, nodes=program.nodes[: len(program.inputs)])
        input_values, layouts = graph.replay(inputs)
        values: dict[int, Value] = {}
        sources, shaping = [], []
        for index in self._nodes(root):
            node = program.nodes[index].with_layouts(layouts.__getitem__)
            if index in self._stored:
                values[index], layout = graph.input(node.dtype)
                sources.append(index)
                shaping.append(layout)
            elif node.op == "input":
                values[index] = input_values[index]
                shaping.append(layouts[index])
            elif node.is_identity:
                values[index] = values[node.args[0]]
            else:
                values[index] = graph.add(
                    node._replace(args=tuple(values[x].index for x in node.args))
                )
                shaping += node.layouts if node.op == "noise" else ()
        if result_layout is None:
            length_layout = self._length_layouts[root]
            length = graph.size(1 if length_layout is None else self._lengths[length_layout])
            leading = (graph.layout_op("resize", layout, graph.size(1)) for layout in shaping)
            layout = graph.row_major(graph.layout([length, *leading]))
        else:
            layout = layouts[result_layout]
        return Stage(graph.finish([(values[root], layout)]).text(), tuple(sources))
