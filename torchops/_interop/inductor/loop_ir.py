"""Builds Inductor's loop-level IR for a program in basic operations, as an interpreter visitor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings, pointwise_cat, view
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from torchops._interop.inductor import instructions
from torchops._program.nodes import Node
from torchops._program.program import Program

aten = torch.ops.aten

TensorBox = Any  # An Inductor tensor, which may not be realized in a buffer yet.
Shape = list[Any]
Index = Sequence[Any]


@dataclass(frozen=True, eq=False)
class LoopValue:
    """An expression that can be evaluated at any index. Indices align at the last dimension."""

    dtype: torch.dtype
    make: Callable[..., Any]  # Takes the operands' values, or the index if there are no operands.
    operands: tuple[LoopValue, ...] = ()
    rows: Sequence[Any] = ()  # The value's shape without its last dimension.

    def then(self, dtype: torch.dtype, make: Callable[[Any], Any]) -> LoopValue:
        """Returns `make` applied to this value, elementwise."""
        return LoopValue(dtype, make, (self,), self.rows)

    def at(self, index: Index) -> Any:
        """Emits the ops for the value at `index`, each subexpression once, without recursion."""
        values: dict[LoopValue, Any] = {}
        pending = [self]
        while pending:
            current = pending[-1]
            if missing := [x for x in current.operands if x not in values]:
                pending += reversed(missing)
            elif pending.pop() not in values:
                operand_values = [values[x] for x in current.operands] or [index]
                values[current] = current.make(*operand_values)
        return values[self]

    def boxed(self, shape: Shape, device: torch.device) -> TensorBox:
        """Returns the value as a Pointwise tensor of `shape`."""
        box: TensorBox = ir.Pointwise.create(
            device=device, dtype=self.dtype, inner_fn=self.at, ranges=shape
        )
        # Counting the ops runs `inner_fn`, so any error is raised here, where the lowering can fall
        # back.
        box.data.data.inner_fn_opcount()
        return box


def _is_one(size: Any) -> bool:
    return V.graph.sizevars.guard_or_false(sympy.Eq(size, 1))  # type: ignore[no-any-return]


def _common_rows(terms: Sequence[LoopValue]) -> Shape:
    dims = itertools.zip_longest(*(reversed(x.rows) for x in terms), fillvalue=sympy.S.One)
    return [next((n for n in sizes if not _is_one(n)), sympy.S.One) for sizes in dims][::-1]


def within(shape: Shape) -> Callable[[Index], list[Any]]:
    """Returns a function that maps an index to that of a tensor of `shape` that is broadcast."""
    ones = list(map(_is_one, shape))
    return lambda index: [
        sympy.S.Zero if is_one else index[at] for at, is_one in enumerate(ones, -len(shape))
    ]


def read(box: TensorBox) -> LoopValue:
    to_source_index, load, rows = within(box.get_size()), box.make_loader(), box.get_size()[:-1]
    return LoopValue(
        box.get_dtype(),
        lambda index: instructions.optimisation_barrier(load(to_source_index(index))),
        rows=rows,
    )


def numbered(shape: Shape, strides: Shape) -> LoopValue:
    """Returns each element's offset under `strides`, as an int64 value."""
    to_source_index = within(shape)

    def position(index: Index) -> Any:
        offset = sum(
            (i * step for i, step in zip(to_source_index(index), strides, strict=True)),
            sympy.S.Zero,
        )
        return instructions.optimisation_barrier(ops.index_expr(offset, torch.int64))

    offsets = LoopValue(torch.int64, position, rows=shape[:-1])
    return offsets.then(torch.int64, lambda x: ops.to_dtype(x, torch.int64))


@dataclass
class LoopVisitor:
    """The interpreter's visitor that makes a LoopValue of each node.

    `shape_of` gives a layout's shape, and `positions` its elements' numbers for the random bits. A
    row operation `op` is lowered by the method `_op`.
    """

    program: Program
    inputs: Sequence[LoopValue]
    device: torch.device
    shape_of: Callable[[int], Shape]
    positions: Callable[[int], LoopValue]

    def input(self, index: int) -> LoopValue:
        return self.inputs[index]

    def number(self, at: int, node: Node) -> LoopValue:
        return LoopValue(node.dtype, lambda index: instructions.number(node.value, node.dtype))

    def random_bits(self, index: int, seed: LoopValue, stream: int, layout: int) -> LoopValue:
        raise AssertionError("random_bits is not a basic operation")

    def cast(
        self,
        index: int,
        x: LoopValue,
        dtype: torch.dtype,
        saturate: bool,
        random_bits: LoopValue | None,
    ) -> LoopValue:
        return x.then(dtype, lambda value: instructions.converted(value, x.dtype, dtype))

    def bits(self, index: int, x: LoopValue, dtype: torch.dtype) -> LoopValue:
        return x.then(dtype, lambda value: ops.to_dtype_bitcast(value, dtype, x.dtype))

    def primitive(self, index: int, op: str, operands: list[LoopValue]) -> LoopValue:
        on_gpu = self.device.type == "cuda"
        make = functools.partial(instructions.computed, op, operands[-1].dtype, on_gpu)
        return LoopValue(
            self.program.nodes[index].dtype, make, tuple(operands), _common_rows(operands)
        )

    def row_op(self, index: int, node: Node, operands: list[LoopValue]) -> LoopValue:
        if node.op == "round":
            return operands[0].then(node.dtype, lambda x: instructions.rounded(x, node.value))
        if node.op == "position":
            return self.positions(node.value)
        if not node.layouts:
            return self.primitive(index, node.op, operands)
        shapes = [self.shape_of(layout) or [sympy.S.One] for layout in node.layouts]
        # Only the length is taken from a layout, because a gradient can have more rows than its
        # layout.
        if node.op != "fold":
            shapes = [[*_common_rows(operands), shape[-1]] for shape in shapes]
        return getattr(self, f"_{node.op}")(node, operands, *shapes)  # type: ignore[no-any-return]

    def _boxed(self, x: LoopValue, shape: Shape) -> TensorBox:
        return x.boxed(shape, self.device)

    def _row_sum(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        box = self._boxed(x[0], shape)
        return read(lowerings[aten.sum.dim_IntList](box, [-1], True, dtype=node.dtype))

    def _row_max(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        return read(lowerings[aten.amax.default](self._boxed(x[0], shape), [-1], True))

    def _row_min(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        return read(lowerings[aten.amin.default](self._boxed(x[0], shape), [-1], True))

    def _fold(self, node: Node, x: list[LoopValue], source: Shape, target: Shape) -> LoopValue:
        """Lowers a cross-row reduction: sums over the dimensions in which `target` is broadcast."""
        kept = within(target)(range(1, len(source) + 1))
        dims = [dim for dim in range(len(source)) if dim + 1 not in kept]
        box = self._boxed(x[0], source)
        return read(lowerings[aten.sum.dim_IntList](box, dims, True) if dims else box)

    def _length(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        length = LoopValue(torch.int64, lambda index: ops.index_expr(shape[-1], torch.int64))
        return length.then(
            torch.int64, lambda n: ops.to_dtype(instructions.optimisation_barrier(n), torch.int64)
        )

    def _column(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        return numbered(shape[-1:], [1])

    def _pick(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        """Lowers a gather along the row. A column outside the row gives 0."""
        rows = within(shape)

        def picked(index: Index) -> Any:
            column, zero = x[1].at(index), instructions.number(0, torch.int64)
            length = self._length(node, [], shape).at(index)
            inside = ops.logical_and(ops.le(zero, column), ops.lt(column, length))
            safe = ops.indirect_indexing(ops.where(inside, column, zero), shape[-1], check=False)
            return ops.where(
                inside, x[0].at([*rows(index)[:-1], safe]), instructions.number(0, node.dtype)
            )

        return read(self._reused(LoopValue(node.dtype, picked), [*shape[:-1], sympy.S.One]))

    def _slice(
        self, node: Node, x: list[LoopValue], whole: Shape, start: Shape, part: Shape
    ) -> LoopValue:
        to_part_index, source = within(part), read(self._reused(x[0], whole))
        return LoopValue(
            node.dtype,
            lambda i: source.at([*i[:-1], to_part_index(i)[-1] + start[-1]]),
            rows=x[0].rows,
        )

    def _cat(self, node: Node, x: list[LoopValue], *shapes: Shape) -> LoopValue:
        rows = shapes[-1][:-1]
        parts = [
            self._reused(part, [*rows, shape[-1]])
            for part, shape in zip(x, shapes, strict=False)
            if not V.graph.sizevars.guard_or_false(sympy.Eq(shape[-1], 0))
        ]
        if not parts:
            return LoopValue(node.dtype, lambda index: instructions.number(0, node.dtype))
        return read(parts[0] if len(parts) == 1 else pointwise_cat(parts, len(rows)))

    def _block_max(self, node: Node, x: list[LoopValue], shape: Shape, result: Shape) -> LoopValue:
        blocks = view(self._boxed(x[0], shape), [*result, node.value[0]])
        return read(lowerings[aten.amax.default](blocks, [-1], False))

    def _spread(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        """Repeats each block's value for every element of the block."""
        block, rows = node.value[0], x[0].rows
        return LoopValue(
            node.dtype, lambda i: x[0].at([*i[:-1], FloorDiv(i[-1], block)]), rows=rows
        )

    def _reused(self, x: LoopValue, shape: Shape) -> TensorBox:
        """Boxes `x`, and realizes it if it is large.

        Each segment of a row inlines the expression again, so nested slices would grow without
        bound.
        """
        box = self._boxed(x, shape)
        if box.data.data.inner_fn_opcount().num_ops > _MAX_INLINED_OPS:
            box.realize()
        return box


_MAX_INLINED_OPS = 200
