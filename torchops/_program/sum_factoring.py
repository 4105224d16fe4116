"""Moves row-invariant factors out of a backward's row sums, so that it needs fewer phases.

A sum whose terms have another sum as a factor must wait for that one. With the factor taken out,
both are found together: a LayerNorm's backward then has three phases, not four.
"""

from __future__ import annotations

import functools
import operator

from torchops._program import rows
from torchops._program.graph import Graph, Value
from torchops._program.nodes import REDUCTIONS

_LINEAR = ("add", "sub", "neg", "mul")
_MAX_TERMS = 4


class SumFactorer:
    """Builds a backward's row sums. The nodes that exist already are the forward's, and stay."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._first = graph, len(graph.nodes)
        self._uniform: list[bool] = []  # For each node, this says if it is constant along its row.
        self._waits_for_sum: list[bool] = []  # This says if it depends on a sum of the backward.

    def is_uniform(self, x: Value) -> bool:
        """Returns whether `x` is constant along its row, and extends both tables up to `x`."""
        for index in range(len(self._uniform), x.index + 1):
            node = self._graph.nodes[index]
            is_formula = bool(node.args) and not node.layouts
            self._uniform.append(
                node.op in (*REDUCTIONS, "length", "constant", "literal")
                or (is_formula and all(self._uniform[arg] for arg in node.args))
            )
            is_backward_sum = node.op in REDUCTIONS and index >= self._first
            self._waits_for_sum.append(
                is_backward_sum or any(self._waits_for_sum[arg] for arg in node.args)
            )
        return self._uniform[x.index]

    def total(self, term: Value, layout: int) -> Value:
        """Returns the row sum of `term`, factored if no sum then has to wait for another."""
        self.is_uniform(term)
        if not self._waits_for_sum[term.index]:
            return rows.row_sum(term, layout)
        pending, parts = [(term.like(1), term)], list[tuple[Value, Value]]()
        while pending and len(pending) + len(parts) <= _MAX_TERMS:
            factor, x = pending.pop()
            if expanded := self._expanded(factor, x):
                pending += expanded
            else:
                parts.append((factor, x))
        if pending or any(self._waits_for_sum[x.index] for _, x in parts):
            return rows.row_sum(term, layout)
        return functools.reduce(operator.add, (f * rows.row_sum(x, layout) for f, x in parts))

    def _expanded(self, factor: Value, x: Value) -> list[tuple[Value, Value]]:
        """Rewrites `factor * x` as a sum of (row-invariant factor, value) products, or gives []."""
        node = self._graph.nodes[x.index]
        if x.index < self._first or node.op not in _LINEAR:
            return []
        args = [Value(self._graph, index) for index in node.args]
        if node.op == "mul":
            a, b = sorted(args, key=self.is_uniform)
            return [(factor * b, a)] if self.is_uniform(b) else []
        if node.op == "neg":
            return [(-factor, args[0])]
        if not self._waits_for_sum[x.index]:
            return []
        return [(factor, args[0]), (-factor if node.op == "sub" else factor, args[1])]
