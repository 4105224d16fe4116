"""Turns an index into a tensor into the offset and strides with which a kernel accesses it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torchops._program import swizzle
from torchops._program.launch import Granularity, Role
from torchops._program.plan.extents import Memory, Shape, Size
from torchops._program.plan.index import Affine, Index, Kind, Refine, Var, aligned, variables

_GRANULARITIES = {Kind.GROUP: Granularity.quant_group, Kind.PAIR: Granularity.pair}
# A row of several loops is unrolled along the innermost, up to this size, if that makes it one
# loop.
_MAX_UNROLLED = 4


class NotOneLoop(Exception):
    """The row has several variables, and a tensor's strides do not let them run as one."""


class Access(NamedTuple):
    """A strided part of a tensor. The offset and the strides count its entries.

    Attributes:
        outer: the stride for each outer variable.
        var: a variable of the row that it moves along, or None if each row has one entry.
        row_index: which of the tensor's own rows it is in; None if it runs across them.
        gather: for a gathered row, the lowered node of its index, and the bytes for each step.
    """

    role: Any
    memory: Memory
    offset: Size
    outer: Shape
    stride: Size = 0
    var: Var | None = None
    row_index: Index | None = None
    is_swizzled: bool = False
    gather: tuple[int, Size] | None = None

    @property
    def length(self) -> Size | None:
        """The length of the loop that it is in, if any."""
        in_loop = self.var and self.var.kind != Kind.GATHER
        return math.prod(self.var.context) if self.var and in_loop else None

    @property
    def granularity(self) -> Any:
        return _GRANULARITIES.get(self.var.kind if self.var else Kind.COLUMN, Granularity.element)

    @property
    def pattern(self) -> tuple[Any, ...]:
        """With the tensor and the offset, this tells which entries each iteration accesses."""
        form = (self.granularity, self.is_swizzled, self.gather)
        return (*form, self.stride, self.length, self.outer)


def access(role: Any, memory: Memory, index: Index, rank: int) -> Access:
    """Returns the access to `memory` at an index, in a kernel with `rank` outer variables."""
    index = aligned(index, memory.shape)
    for x, size in zip(index, memory.shape, strict=True):
        is_whole = type(x.offset) is int and not x.offset and [n for _, n in x.terms] == [1]
        if not (x.terms[0][0].count <= size if is_whole else 0 <= x.offset and x.last < size):
            raise ValueError("torchops.transform: program is not valid: it reads outside a tensor")
    parts = [x.times(stride) for x, stride in zip(index, memory.strides, strict=True)]
    flat = Affine(sum(x.offset for x in parts), tuple(term for x in parts for term in x.terms))
    rows, columns = ({var.kind for var in variables(x)} for x in (index[:-1], index[-1:]))
    row_index = index[:-1] if rows <= {Kind.OUTER} and Kind.OUTER not in columns else None
    return flat_access(role, memory, flat, rank)._replace(row_index=row_index)


def flat_access(role: Any, memory: Memory, flat: Affine, rank: int) -> Access:
    outer = {var.position: step for var, step in flat.terms if var.kind == Kind.OUTER}
    found = Access(role, memory, flat.offset, tuple(outer.get(at, 0) for at in range(rank)))
    gathered = [(var, step) for var, step in flat.terms if var.kind == Kind.GATHER]
    along = {x.position: (x, n) for x, n in flat.terms if x.kind not in (Kind.OUTER, Kind.GATHER)}
    if not (along or gathered):
        return found
    var, stride = along[max(along)] if along else gathered[0]
    for row, step in gathered if along else ():
        if role != Role.input or var.kind != Kind.COLUMN:
            raise Refine(row, "cut", 1)  # The gather answers any refinement with a buffer.
        found = found._replace(gather=(row.context, step * memory.dtype.itemsize))
    if var.kind == Kind.COLUMN:
        sizes = var.context
        strides = [along[at][1] if at in along else 0 for at in range(len(sizes))]
        if any(strides[at - 1] != strides[at] * sizes[at] for at in range(1, len(sizes))):
            if sizes[-1] <= _MAX_UNROLLED:
                raise Refine(var._replace(position=len(sizes) - 1), "cut", 1)
            raise NotOneLoop
    return found._replace(stride=stride, var=var)


def paired_access(role: Any, memory: Memory, index: Index, rank: int) -> Access | None:
    """Returns the access to the bytes of float4 elements, if the row's loop covers whole ones."""
    x = index[-1].in_groups(2, Kind.PAIR) if index else None
    var = x.terms[-1][0] if x and x.terms else None
    if not (x and var and var.kind == Kind.PAIR and var.size % 2 == 0):
        return None
    return access(role, memory, (*index[:-1], x), rank)._replace(var=var, stride=memory.strides[-1])


def swizzled_access(
    role: Any, memory: Memory, index: Index, matrix: Shape, rank: int
) -> Access | None:
    """Returns the access to swizzled scales, if the rows are the kernel's and it begins a tile."""
    rows, columns = aligned(index, matrix)
    is_by_rows = [(v.kind, n) for v, n in rows.terms] == [(Kind.OUTER, 1)] * rank
    is_in_groups = [(v.kind, n) for v, n in columns.terms] == [(Kind.GROUP, 1)] * (matrix[1] != 1)
    is_aligned = rows.offset == 0 and columns.offset % swizzle.COLUMNS == 0
    if rank > 1 or not (is_by_rows and is_in_groups and is_aligned):
        return None
    is_inside = rows.last < matrix[0] and columns.last < matrix[1]
    if len(memory.shape) != 1 or memory.shape[0] != swizzle.size(*matrix) or not is_inside:
        raise ValueError("torchops.transform: program is not valid: swizzled scales do not fit")
    (stride,), var = memory.strides, columns.terms[0][0] if columns.terms else None
    # The stride of the rows leads from one row of tiles to the next.
    offset, band = columns.offset * swizzle.ROWS * stride, swizzle.size(1, matrix[1]) * stride
    return Access(role, memory, offset, (band,) * rank, stride, var, is_swizzled=True)


def lead_of(loads: list[Access]) -> Access | None:
    """Returns the load that moves the most memory: the first that varies with the most loops."""
    in_memory = (x for x in loads if x.role == Role.input)
    return max(in_memory, key=lambda x: sum(n != 0 for n in (x.stride, *x.outer)), default=None)
