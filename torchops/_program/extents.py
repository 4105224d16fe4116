"""Symbolic lengths and offsets along a row, for planning a launch.

An extent is a linear expression in the lengths of layouts. As with Dynamo's SymInts, a comparison
uses this call's values and records a guard, so that one plan serves every call that passes them.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torchops._program.program import Program


class Extent(NamedTuple):
    """A constant plus a sum of multiples of layouts' lengths."""

    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()  # Each term is (layout, factor).

    def plus(self, other: Extent, factor: int = 1) -> Extent:
        terms = dict(self.terms)
        for layout, times in other.terms:
            terms[layout] = terms.get(layout, 0) + factor * times
        kept = tuple(sorted(term for term in terms.items() if term[1]))
        return Extent(self.constant + factor * other.constant, kept)

    def minus(self, other: Extent) -> Extent:
        return self.plus(other, -1)


ZERO, ONE = Extent(0), Extent(1)


class LengthGuard(NamedTuple):
    """A comparison of an extent with 0, and the outcome that a launch relies on."""

    extent: Extent
    test: str  # This is "==" or "<".
    outcome: bool
    modulus: int = 0  # Unless this is 0, the extent's remainder is compared.


class ExtentComparer:
    """Compares extents under this call's `lengths` of the layouts, and collects the guards."""

    def __init__(self, program: Program, lengths: Sequence[int]) -> None:
        self._program, self._lengths = program, lengths
        self.guards: dict[LengthGuard, None] = {}
        self._values: dict[Extent, int] = {}

    def length(self, layout: int) -> Extent:
        """Returns a layout's length, in terms of the earliest layout that is known to share it."""
        while layout >= len(self._program.inputs):
            layout_op = self._program.layout_op_of(layout)
            if layout_op.op == "size":
                return Extent(layout_op.number)
            if layout_op.length_of is None:
                break
            layout = layout_op.length_of
        return Extent(0, ((layout, 1),))

    def equal(self, a: Extent, b: Extent) -> bool:
        return self._test(a.minus(b), "==")

    def less(self, a: Extent, b: Extent) -> bool:
        return self._test(a.minus(b), "<")

    def divides(self, divisor: int, extent: Extent) -> bool:
        return self._test(extent, "==", divisor)

    def index_in(self, known: list[Extent], extent: Extent) -> int:
        """Returns the index of an equal extent in `known`, appending `extent` if there is none."""
        if extent in known:
            return known.index(extent)
        # Guards already keep the known ones apart, so an equal one needs only its own guard.
        value = self._value(extent)
        equals = [index for index, other in enumerate(known) if self._value(other) == value]
        for index in equals or range(len(known)):
            if self.equal(known[index], extent):
                return index
        known.append(extent)
        return len(known) - 1

    def insert(self, ordered: list[Extent], extent: Extent) -> None:
        """Inserts `extent` in a sorted list unless an equal is there, and guards the order."""
        index = bisect.bisect_left(ordered, self._value(extent), key=self._value)
        if index < len(ordered) and ordered[index] == extent:
            return
        for below, above in itertools.pairwise(
            [*ordered[max(index - 1, 0) : index], extent, *ordered[index : index + 1]]
        ):
            self.less(below, above)
        if index == len(ordered) or not self.equal(ordered[index], extent):
            ordered.insert(index, extent)

    def _value(self, extent: Extent) -> int:
        if (value := self._values.get(extent)) is None:
            terms = (self._lengths[index] * times for index, times in extent.terms)
            value = self._values[extent] = extent.constant + sum(terms)
        return value

    def _test(self, extent: Extent, test: str, modulus: int = 0) -> bool:
        value = self._value(extent) % modulus if modulus else self._value(extent)
        outcome = value == 0 if test == "==" else value < 0
        if extent.terms:
            self.guards[LengthGuard(extent, test, outcome, modulus)] = None
        return outcome
