"""Collects the gradient terms that reach each node, and sums them where it was broadcast.

An elementwise operation is linear in its gradient, so that sum can wait until the gradient reaches
an input, where it ends a kernel in place of needing one more. It does not wait at a statistic,
whose own arithmetic should then be done once, and not for each element.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from torchops._program import axes
from torchops._program.axes import Term
from torchops._program.graph import Value
from torchops._program.program import Program
from torchops._program.sum_factoring import SumFactorer

# These are the axes along which a term is wider than its node, each with the class of its size.
_Broadcast = tuple[tuple[int, int], ...]


class GradientTerms:
    """`values` and `copies` are the program's nodes and layouts in the backward's graph."""

    def __init__(
        self, program: Program, values: list[Value], copies: list[int], size_classes: Sequence[int]
    ) -> None:
        self._program, self._copies, self._graph = program, copies, values[0].graph
        classes = iter(size_classes)
        self._shapes = {x: tuple(itertools.islice(classes, next(classes))) for x in copies}
        self._terms: dict[int, dict[_Broadcast, Term]] = {}
        self._statistics = set[int]()
        for index, node in enumerate(program.nodes):
            if node.op == "reduce" or not self._statistics.isdisjoint(node.args):
                self._statistics.add(index)
        # A kernel takes the parts of such rows in separate loops, which cannot sum into one output.
        along_rows = (("cat", -1), ("slice", (-1, 1)))
        self._divides_rows = any((x.op, x.value) in along_rows for x in program.nodes)
        varying = {x.index: self._axes(self.layout_of(k)) for k, x in enumerate(values)}
        self._factorer = SumFactorer(self._graph, varying, self._axes)

    def __contains__(self, index: int) -> bool:
        return index in self._terms

    def layout_of(self, index: int) -> int:
        """Returns a layout with the shape of a node."""
        spans = [self._copies[layout] for layout in sorted(self._program.spans[index])]
        layout = spans[0] if len(spans) == 1 else self._graph.layout(spans)
        if layout not in self._shapes:
            sizes = itertools.zip_longest(*(self._shapes[x][::-1] for x in spans), fillvalue=0)
            self._shapes[layout] = tuple(map(max, sizes))[::-1]
        return layout

    def is_per_row(self, x: Value) -> bool:
        return self._factorer.is_uniform(x, frozenset([-1]))

    def add(self, index: int, term: Value, space: int) -> None:
        """Adds a term to node `index`. The term is broadcast to the layout `space`."""
        wider = self._axes(space) - self._axes(self.layout_of(index))
        if self._divides_rows and -1 in wider and len(wider) > 1:
            rows = self._graph.resized(space, -1, self._graph.size(1))
            self._shapes[rows] = (*self._shapes[space][:-1], 0)
            return self.add(index, self._factorer.total(term, space, rows), rows)
        terms = self._terms.setdefault(index, {})
        key = tuple((axis, self._shapes[space][axis]) for axis in sorted(wider))
        if key in terms:
            term = terms[key][0] + term
            space = max(terms[key][1], space, key=lambda x: len(self._shapes[x]))
        terms[key] = (term, space)

    def total(self, index: int) -> Value:
        """Returns the node's gradient, in the node's shape."""
        return functools.reduce(operator.add, (self._summed(index, k) for k in self._terms[index]))

    def pending(self, index: int) -> list[Term]:
        """Returns the terms to pass through an elementwise node. Only some are summed first."""
        terms = self._terms[index]
        is_statistic = index in self._statistics
        now = [key for key in terms if is_statistic or all(axis == -1 for axis, _ in key)]
        later = [term for key, term in terms.items() if key not in now]
        if now in ([], [()]):
            return list(terms.values())
        total = functools.reduce(operator.add, (self._summed(index, key) for key in now))
        return [(total, self.layout_of(index)), *later]

    def _summed(self, index: int, key: _Broadcast) -> Value:
        (term, space), own = self._terms[index][key], self.layout_of(index)
        if key:
            return self._factorer.total(term, space, own)
        has_more_dimensions = len(self._shapes[space]) > len(self._shapes[own])
        return axes.total(term, space, own) if has_more_dimensions else term

    def _axes(self, layout: int) -> frozenset[int]:
        """Returns the axes along which a layout's size is not 1."""
        shape = self._shapes[layout]
        return frozenset(axis for axis in range(-len(shape), 0) if shape[axis])
