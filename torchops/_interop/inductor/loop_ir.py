"""Builds Inductor's loop-level IR for a program in basic operations, as an interpreter visitor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings, permute, pointwise_cat, view
from torch._inductor.utils import convert_shape_to_inductor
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

    def then(self, dtype: torch.dtype, make: Callable[[Any], Any]) -> LoopValue:
        """Returns `make` applied to this value, elementwise."""
        return LoopValue(dtype, make, (self,))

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
        # This runs `inner_fn`, so any error is raised here, where the lowering can fall back.
        box.data.data.inner_fn_opcount()
        return box


def _is_one(size: Any) -> bool:
    return V.graph.sizevars.guard_or_false(sympy.Eq(size, 1))  # type: ignore[no-any-return]


def within(shape: Shape) -> Callable[[Index], list[Any]]:
    """Returns a function that maps an index to that of a tensor of `shape` that is broadcast."""
    ones = list(map(_is_one, shape))
    return lambda i: [sympy.S.Zero if one else i[at] for at, one in enumerate(ones, -len(shape))]


def read(box: TensorBox) -> LoopValue:
    to_source_index, load = within(box.get_size()), box.make_loader()
    barrier = instructions.optimisation_barrier
    return LoopValue(box.get_dtype(), lambda index: barrier(load(to_source_index(index))))


def numbered(shape: Shape, strides: Shape) -> LoopValue:
    """Returns each element's offset under `strides`, as an int64 value."""
    to_source_index = within(shape)
    return _counter(lambda i: sum(map(operator.mul, to_source_index(i), strides), sympy.S.Zero))


def _counter(expression: Callable[[Index], Any]) -> LoopValue:
    """Returns a sympy expression in the index as an int64 value."""
    x = LoopValue(torch.int64, lambda index: ops.index_expr(expression(index), torch.int64))
    x = x.then(torch.int64, instructions.optimisation_barrier)
    return x.then(torch.int64, lambda n: ops.to_dtype(n, torch.int64))


@dataclass
class LoopVisitor:
    """The interpreter's visitor that makes a LoopValue of each node.

    `shapes` holds each layout's shape, and `positions` gives its elements' numbers for the random
    bits. A view or reduction `op` is lowered by the method `_op`.
    """

    program: Program
    inputs: Sequence[LoopValue]
    device: torch.device
    shapes: Sequence[Sequence[Any]]
    positions: Callable[[int], LoopValue]

    def input(self, index: int) -> LoopValue:
        return self.inputs[index]

    def number(self, at: int, node: Node) -> LoopValue:
        return LoopValue(node.dtype, lambda index: instructions.number(node.value, node.dtype))

    def random_bits(self, index: int, seed: LoopValue, stream: int, layout: int) -> LoopValue:
        raise AssertionError("random_bits is not a basic operation")

    def cast(self, index: int, x: LoopValue, dtype: torch.dtype, *rounding: Any) -> LoopValue:
        return x.then(dtype, lambda value: instructions.converted(value, x.dtype, dtype))

    def bits(self, index: int, x: LoopValue, dtype: torch.dtype) -> LoopValue:
        return x.then(dtype, lambda value: ops.to_dtype_bitcast(value, dtype, x.dtype))

    def primitive(self, index: int, op: str, operands: list[LoopValue]) -> LoopValue:
        on_gpu = self.device.type == "cuda"
        make = functools.partial(instructions.computed, op, operands[-1].dtype, on_gpu)
        return LoopValue(self.program.nodes[index].dtype, make, tuple(operands))

    def other(self, index: int, node: Node, operands: list[LoopValue]) -> LoopValue:
        if node.op == "round":
            return operands[0].then(node.dtype, lambda x: instructions.rounded(x, node.value))
        if node.op == "position":
            return self.positions(node.value)
        if not node.layouts:
            return self.primitive(index, node.op, operands)
        shapes = [convert_shape_to_inductor(self.shapes[k] or [1]) for k in node.layouts]
        return getattr(self, f"_{node.op}")(node, operands, *shapes)  # type: ignore[no-any-return]

    def _reduce(self, node: Node, x: list[LoopValue], source: Shape, result: Shape) -> LoopValue:
        kept = [*[sympy.S.One] * len(source), *result][len(result) :]
        dims = [d for d, size in enumerate(source) if _is_one(kept[d]) and not _is_one(size)]
        if not dims:
            return x[0]
        box = x[0].boxed(source, self.device)
        if node.value == "sum":
            return read(lowerings[aten.sum.dim_IntList](box, dims, True, dtype=node.dtype))
        return read(lowerings[getattr(aten, f"a{node.value}").default](box, dims, True))

    def _reshape(self, node: Node, x: list[LoopValue], source: Shape, result: Shape) -> LoopValue:
        return read(view(self._reused(x[0], source), result))

    _blocks = _reshape  # support.py has checked that no block is partial.

    def _permute(self, node: Node, x: list[LoopValue], source: Shape, result: Shape) -> LoopValue:
        order = [*range(-len(source), -len(node.value)), *node.value]
        return read(permute(self._reused(x[0], source), order))

    def _length(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        return _counter(lambda index: shape[-1])

    def _index(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        return numbered(shape, [int(axis == node.value) for axis in range(-len(shape), 0)])

    def _pick(self, node: Node, x: list[LoopValue], source: Shape, result: Shape) -> LoopValue:
        """Lowers a gather along the row. A column outside the row gives 0."""

        def picked(index: Index) -> Any:
            column, zero = x[1].at(index), instructions.number(0, torch.int64)
            length = self._length(node, [], source).at(index)
            inside = ops.logical_and(ops.le(zero, column), ops.lt(column, length))
            safe = ops.indirect_indexing(ops.where(inside, column, zero), source[-1], check=False)
            value = x[0].at([*index[:-1], safe])
            return ops.where(inside, value, instructions.number(0, node.dtype))

        return read(self._reused(LoopValue(node.dtype, picked), result))

    def _slice(
        self, node: Node, x: list[LoopValue], whole: Shape, start: Shape, part: Shape
    ) -> LoopValue:
        (axis, step), own, source = node.value, within(part), read(self._reused(x[0], whole))

        def sliced(index: Index) -> Any:
            moved = own(index)
            moved[axis] = moved[axis] * step + start[-1]
            return source.at(moved)

        return LoopValue(node.dtype, sliced)

    def _cat(self, node: Node, x: list[LoopValue], *shapes: Shape) -> LoopValue:
        parts = [
            self._reused(part, shape)
            for part, shape in zip(x, shapes, strict=False)
            if not V.graph.sizevars.guard_or_false(sympy.Eq(shape[node.value], 0))
        ]
        if not parts:
            return LoopValue(node.dtype, lambda index: instructions.number(0, node.dtype))
        dim = len(shapes[-1]) + node.value
        return read(parts[0] if len(parts) == 1 else pointwise_cat(parts, dim))

    def _spread(self, node: Node, x: list[LoopValue], shape: Shape) -> LoopValue:
        return LoopValue(node.dtype, lambda i: x[0].at([*i[:-1], FloorDiv(i[-1], node.value)]))

    def _reused(self, x: LoopValue, shape: Shape) -> TensorBox:
        """Boxes `x`, and realizes it if it is large.

        Each segment of a row inlines the expression again, so nested slices would grow without
        bound.
        """
        box = x.boxed(shape, self.device)
        if box.data.data.inner_fn_opcount().num_ops > _MAX_INLINED_OPS:
            box.realize()
        return box


_MAX_INLINED_OPS = 200
