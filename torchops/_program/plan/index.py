"""Loop variables, affine indices in them, and the regions of an iteration space that they cover."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torchops._program.plan.extents import Shape, Size


class Kind(enum.Enum):
    OUTER = enum.auto()  # It counts the rows.
    COLUMN = enum.auto()  # It runs along the row. Several may do so together, as one loop.
    GROUP = enum.auto()  # It counts the quantisation groups of the row's loop.
    PAIR = enum.auto()  # It counts the pairs of float4 elements of that loop.
    GATHER = enum.auto()  # It has one value for each row, which the kernel computes.


class Var(NamedTuple):
    """A loop variable. It is named by what it is, so that equal accesses of two stores coincide.

    Attributes:
        position: its number among the outer variables, or among those of the row.
        size: the elements that it runs over.
        each: the elements for each of its values.
        context: the sizes of all the row's variables; for GATHER, the lowered node of its value.
    """

    kind: Kind
    position: int
    size: Size
    each: int = 1
    context: Any = None

    @property
    def count(self) -> Size:  # type: ignore[override]
        return (self.size + (self.each - 1)) // self.each


class Affine(NamedTuple):
    """An index along one axis: an offset, plus a positive step for each variable."""

    offset: Size = 0
    terms: tuple[tuple[Var, Size], ...] = ()

    @property
    def last(self) -> Size:
        return self.offset + sum(step * (var.count - 1) for var, step in self.terms)

    def times(self, factor: Size, offset: Size = 0) -> Affine:
        terms = tuple((var, step * factor) for var, step in self.terms)
        return Affine(self.offset * factor + offset, terms)

    def in_groups(self, each: int, kind: Kind) -> Affine | None:
        """Divides an index by `each`, if its groups of that many begin with the row's loop."""
        terms = []
        for var, step in self.terms:
            if var.kind == Kind.COLUMN and len(var.context) == 1 and step == 1:
                terms.append((var._replace(kind=kind, each=each), 1))
            elif var.kind == Kind.OUTER and step % each == 0:
                terms.append((var, step // each))
            else:
                return None
        is_aligned = not self.terms or self.offset % each == 0
        return Affine(self.offset // each, tuple(terms)) if is_aligned else None


Index = tuple[Affine, ...]


def aligned(index: Index, shape: Shape) -> Index:
    """Returns the index into a tensor of `shape` that is broadcast."""
    padded = (*[Affine()] * len(shape), *index)[len(index) :]
    return tuple(x if n != 1 else Affine() for x, n in zip(padded, shape, strict=True))


def variables(index: Index) -> list[Var]:
    return [var for x in index for var, _ in x.terms]


class Refine(Exception):
    """Asks the owner of a loop variable to refine it, and to try again.

    Attributes:
        how: "cut" divides the loop's range at `amount`. "split" makes two loops, of which the inner
            has that size. "group" makes it run over `amount` elements in groups of `each`.
        node: the node that needs a buffer if the owner cannot do that.
    """

    def __init__(self, var: Var, how: str, amount: Size, node: int = -1, each: int = 1) -> None:
        self.var, self.how, self.amount, self.node, self.each = var, how, amount, node, each


def cut_at(x: Affine, end: Size) -> Refine:
    """Returns a refinement towards regions in which `x` is wholly below `end`, or not at all."""
    var, step = max(x.terms, key=lambda term: term[1])
    reach = x.last - step * (var.count - 1)
    return Refine(var, "cut", ((end - reach - 1) // step + 1 if reach < end else 1) * var.each)


def reshaped(index: Index, result: Shape, source: Shape) -> Index | None:
    """Maps an index into a reshape's result to its operand, or gives None if that is not affine."""
    given = [(x, n) for x, n in zip(aligned(index, result), result, strict=True) if n != 1]
    axes = [axis for axis, size in enumerate(source) if size != 1]
    found = [Affine()] * len(source)
    for end in (0, -1):  # The sizes that both shapes begin or end with pass through.
        while axes and given and given[end][1] == source[axes[end]]:
            found[axes.pop(end)] = given.pop(end)[0]
    flat = Affine()
    for x, size in given:
        flat = Affine(flat.offset * size + x.offset, flat.times(size).terms + x.terms)
    for axis in reversed(axes[1:]):
        size, inner, outer = source[axis], [], []
        for var, step in flat.terms:
            if step % size == 0:
                outer.append((var, step // size))
            elif step * (var.count - 1) < size:
                inner.append((var, step))
            elif size % step == 0 and var.size % (size // step * var.each) == 0:
                raise Refine(var, "split", size // step * var.each)
            else:
                return None
        found[axis] = Affine(flat.offset % size, tuple(inner))
        flat = Affine(flat.offset // size, tuple(outer))
        if found[axis].last >= size:
            return None
    for axis in axes[:1]:
        found[axis] = flat
    return tuple(found)


class Dim(NamedTuple):
    """One loop of a region. It advances `step` along an axis for `each` of its elements."""

    axis: int
    step: Size
    size: Size
    is_row: bool = False
    each: int = 1


class Region(NamedTuple):
    """A strided part of an iteration space: its start on each axis, and its loops, in order."""

    starts: Shape
    dims: tuple[Dim, ...]

    @staticmethod
    def whole(shape: Shape, is_row: bool = False) -> list[Region]:
        """Returns the region that covers a shape, or none if that is empty."""
        dims = [Dim(axis, 1, size, is_row) for axis, size in enumerate(shape) if size > 1]
        return [Region((0,) * len(shape), tuple(dims))] if all(n > 1 or n for n in shape) else []

    def with_row(self, positions: Collection[int]) -> Region:
        dims = (dim._replace(is_row=at in positions) for at, dim in enumerate(self.dims))
        return self._replace(dims=tuple(dims))

    def sizes(self, is_row: bool) -> Shape:
        return tuple(dim.size for dim in self.dims if dim.is_row == is_row)

    @property
    def length(self) -> Size:
        return math.prod(self.sizes(True))

    def variables(self) -> list[Var]:
        found, row = list[Var](), self.sizes(True)
        for at, dim in enumerate(self.dims):
            position = sum(other.is_row == dim.is_row for other in self.dims[:at])
            kind = Kind.GROUP if dim.each > 1 else Kind.COLUMN if dim.is_row else Kind.OUTER
            found.append(Var(kind, position, dim.size, dim.each, row if dim.is_row else None))
        return found

    def index(self, named: Sequence[Var] = ()) -> Index:  # type: ignore[override]
        pairs = list(zip(named or self.variables(), self.dims, strict=True))
        return tuple(
            Affine(start, tuple((var, dim.step) for var, dim in pairs if dim.axis == axis))
            for axis, start in enumerate(self.starts)
        )

    def position_of(self, var: Var) -> int:
        is_row = var.kind != Kind.OUTER
        return [at for at, dim in enumerate(self.dims) if dim.is_row == is_row][var.position]

    def refined(self, refine: Refine) -> list[Region]:
        at = self.position_of(refine.var)
        dim, amount = self.dims[at], refine.amount

        def replaced(*dims: Dim, advance: Size = 0) -> Region:
            starts = list(self.starts)
            starts[dim.axis] += advance
            kept = (x for x in dims if x.each > 1 or x.size > 1)
            return Region(tuple(starts), (*self.dims[:at], *kept, *self.dims[at + 1 :]))

        if refine.how == "group":
            return [replaced(dim._replace(size=amount, each=refine.each))]
        first, advance = dim._replace(size=amount), dim.step * (amount // dim.each)
        if refine.how == "split":
            is_row = dim.is_row and dim.each == 1
            return [replaced(Dim(dim.axis, advance, dim.size // amount, is_row), first)]
        return [replaced(first), replaced(dim._replace(size=dim.size - amount), advance=advance)]
