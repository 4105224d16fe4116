"""Layouts: the shapes and strides in a program, as expressions in those of its inputs.

The last size of a layout is its *length*. An integer is a layout too, with that length and no other
dimension. An axis is negative, and one that a layout lacks has size 1. csrc/ops/shapes.h evaluates
these layout ops for each call. Their constants are in brackets:

    size        a number; [that number]
    dim         the operand's size along an axis; [axis]
    add sub mul floordiv mod min max
                Python's arithmetic on two lengths
    broadcast   the layout of an elementwise result. With no operand it has no shape; as the first
                operand of another broadcast, it then makes that one row-major
    resize      the first operand, with the length of the second along an axis; [axis]
    join        the operands side by side, as from torch.cat; [axis]
    reshape     the first operand, with its last dimensions replaced by the other operands' lengths;
                [how many it replaces]
    permute     the operand with its last axes reordered; [the axis that takes each place]
    columns     the operand's shape, column-major in its last two dimensions
    swizzled    the one dimension that holds a matrix under scale_layout="swizzled"

These return their first operand, after a check:

    same        its size along an axis is the second's length; [axis]
    filled      its size along an axis is not 0; [axis]
    aligned     it has one element for each row of the second
    even        its length is even
    scales      the second operand has the shape of the third
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "min", "max")
NUMBER_OPS = ("size", "dim", *ARITHMETIC)

Shape = tuple[Any, ...]
# Applies an op of ARITHMETIC, or "broadcast", to two sizes of whatever type the caller has.
Combine = Callable[[str, Any, Any], Any]


class LayoutOp(NamedTuple):
    op: str
    args: tuple[int, ...] = ()
    numbers: tuple[int, ...] = ()

    @property
    def shaping(self) -> tuple[int, ...]:
        """The operands that give the result dimensions, and not only a size."""
        if self.op in ("broadcast", "join"):
            return self.args
        return () if self.op in NUMBER_OPS else self.args[:1]

    def shape(self, operands: Sequence[Shape], combine: Combine) -> Shape:
        """Infers the result's shape, for the tracer and the exports. It makes no checks."""
        op, number = self.op, self.numbers[0] if self.numbers else 0
        if op == "broadcast":
            return broadcast(operands, combine)
        if op == "size":
            return (number,)
        x, lengths = operands[0], [size_of(each, -1) for each in operands]
        if op in NUMBER_OPS:
            return (size_of(x, number) if op == "dim" else combine(op, *lengths),)
        if op == "reshape":
            return (*x[: max(len(x) - number, 0)], *lengths[1:])
        if op == "permute":
            return (*x[: -len(self.numbers)], *(size_of(x, axis) for axis in self.numbers))
        if op == "swizzled":  # The scales are padded to tiles of 128 x 4.
            down = combine("floordiv", combine("add", x[0], 127), 128)
            across = combine("floordiv", combine("add", x[1], 3), 4)
            return (combine("mul", combine("mul", down, across), 512),)
        if op not in ("resize", "join"):
            return x
        sizes = [size_of(each, number) for each in operands] if op == "join" else lengths[1:]
        size = functools.reduce(functools.partial(combine, "add"), sizes)
        if len(x) < -number and is_one(size):
            return x
        return tuple(size if k == number else size_of(x, k) for k in range(min(-len(x), number), 0))


def size_of(shape: Shape, axis: int) -> Any:
    return shape[axis] if len(shape) >= -axis else 1


def is_one(size: Any) -> bool:
    """Whether a size is 1 in every call. A symbolic size is not compared, as that adds a guard."""
    return type(size) is int and size == 1


def broadcast(shapes: Iterable[Shape], combine: Combine) -> Shape:
    def common(a: Any, b: Any) -> Any:
        return a if is_one(b) or a is b else b if is_one(a) else combine("broadcast", a, b)

    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(common, sizes) for sizes in axes)[::-1]
