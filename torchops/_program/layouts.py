"""Layouts: the shapes and strides in a program, as expressions in those of its inputs.

The last size of a layout is its *length*; a 0-d one has length 1. An integer is a layout too, with
that length and no other dimension. csrc/ops/shapes.h evaluates these layout ops for each call:

    broadcast   the layout of an elementwise result. With no operand it has no shape; as the first
                operand of another broadcast, it then makes that one row-major
    size        a number
    add sub mul floordiv mod min max
                Python's arithmetic on two lengths
    resize      the first operand, with the length of the second
    join        the operands side by side, as from torch.cat
    columns     the operand's shape, column-major in its last two dimensions
    swizzled    the one dimension that holds a matrix under scale_layout="swizzled"

These return their first operand, after a check:

    same        its length is the second's
    filled      its length is not 0
    aligned     it has one element for each row of the second
    even        its length is even
    scales      the second operand has the shape of the third
"""

from __future__ import annotations

from typing import Any, NamedTuple

ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "min", "max")
CHECKS = ("same", "filled", "aligned", "even", "scales")
_ARITIES = {
    **dict.fromkeys(("filled", "even", "columns", "swizzled"), 1),
    **dict.fromkeys(("resize", "same", "aligned", *ARITHMETIC), 2),
    "scales": 3,
}


class LayoutOp(NamedTuple):
    op: str
    args: tuple[int, ...] = ()
    number: int = 0  # Only "size" uses this.

    @property
    def shaping(self) -> tuple[int, ...]:
        """The operands that give the result dimensions, and not only a length."""
        if self.op in ("broadcast", "join"):
            return self.args
        return () if self.op in ARITHMETIC else self.args[:1]

    @property
    def length_of(self) -> int | None:
        """The operand whose length the result has, if that is known."""
        if self.op in (*CHECKS, "columns") or (self.op == "broadcast" and len(self.args) == 1):
            return self.args[0]
        return self.args[1] if self.op == "resize" else None

    def entry(self) -> list[Any]:
        """Returns the op's JSON form in a program's text."""
        if self.op == "size":
            return ["size", self.number]
        return list(self.args) if self.op == "broadcast" else [self.op, *self.args]

    @staticmethod
    def read(entry: Any, earlier: int) -> LayoutOp | None:
        """Parses an entry whose operands must be below `earlier`, or gives None if malformed."""
        if not isinstance(entry, list):
            return None
        is_named = entry and isinstance(entry[0], str)
        op, args = (entry[0], entry[1:]) if is_named else ("broadcast", entry)
        if any(type(x) is not int for x in args):
            return None
        if op == "size":
            return LayoutOp(op, (), args[0]) if len(args) == 1 and abs(args[0]) < 2**62 else None
        fits = op == "broadcast" or (bool(args) if op == "join" else _ARITIES.get(op) == len(args))
        return LayoutOp(op, tuple(args)) if fits and all(0 <= x < earlier for x in args) else None
