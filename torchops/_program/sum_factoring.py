"""Moves invariant factors out of a backward's sums, so that it needs fewer phases.

A sum whose terms have another sum as a factor must wait for that one. With the factor taken out,
both are found together: a LayerNorm's backward then has three phases, not four.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from torchops._program import axes
from torchops._program.graph import Graph, Value

_LINEAR = ("add", "sub", "neg", "mul")
_MAX_TERMS = 4

Axes = frozenset[int]
_EVERY_AXIS = frozenset(range(-64, 0))


class SumFactorer:
    """Builds a backward's sums. The nodes that exist already are the forward's, and stay.

    `varying` holds the axes along which those vary, and `axes_of` gives those of a layout.
    """

    def __init__(
        self, graph: Graph, varying: dict[int, Axes], axes_of: Callable[[int], Axes]
    ) -> None:
        self._graph, self._first = graph, len(graph.nodes)
        self._varying, self._axes_of = varying, axes_of
        self._waits_for_sum: list[bool] = []  # This says if a node depends on a backward's sum.

    def is_uniform(self, x: Value, along: Axes) -> bool:
        """Returns whether `x` is constant along these axes, and extends both tables up to `x`."""
        for index in range(len(self._waits_for_sum), x.index + 1):
            node = self._graph.nodes[index]
            if index not in self._varying:
                own = _EVERY_AXIS if node.layouts or node.op == "input" else frozenset()
                own = own.union(*(self._varying[arg] for arg in node.sources()))
                is_reduced = node.op == "reduce"
                self._varying[index] = self._axes_of(node.layouts[1]) if is_reduced else own
            is_sum = node.op == "reduce" and index >= self._first
            self._waits_for_sum.append(is_sum or any(self._waits_for_sum[arg] for arg in node.args))
        return self._varying[x.index].isdisjoint(along)

    def total(self, term: Value, source: int, result: int) -> Value:
        """Returns the sum of `term`, factored if no sum then has to wait for another."""
        along = self._axes_of(source) - self._axes_of(result)
        self.is_uniform(term, along)
        pending, parts = [(term.like(1), term)], list[tuple[Value, Value]]()
        while self._waits_for_sum[term.index] and pending and len(pending + parts) <= _MAX_TERMS:
            factor, x = pending.pop()
            if expanded := self._expanded(factor, x, along):
                pending += expanded
            else:
                parts.append((factor, x))
        # An input's gradient ends its kernel, and a factor after it would take another.
        if pending or result >= 0 or any(self._waits_for_sum[x.index] for _, x in parts):
            return axes.total(term, source, result)
        return functools.reduce(operator.add, (f * axes.total(x, source, result) for f, x in parts))

    def _expanded(self, factor: Value, x: Value, along: Axes) -> list[tuple[Value, Value]]:
        """Rewrites `factor * x` as a sum of (invariant factor, value) products, or gives []."""
        node = self._graph.nodes[x.index]
        if x.index < self._first or node.op not in _LINEAR:
            return []
        args = [Value(self._graph, index) for index in node.args]
        if node.op == "mul":
            a, b = sorted(args, key=lambda arg: self.is_uniform(arg, along))
            return [(factor * b, a)] if self.is_uniform(b, along) else []
        if node.op == "neg":
            return [(-factor, args[0])]
        if not self._waits_for_sum[x.index]:
            return []
        return [(factor, args[0]), (-factor if node.op == "sub" else factor, args[1])]
