"""Rewrites a program in *basic* operations, whose results no compiler is free to choose.

Inductor gets programs in this form. No cast in one overflows, no shift is out of range, and no
integer is divided by zero. Half types are held in float32, and smaller integers and the bytes of
other floats in int32. There are four more operations:

    round       a float32, rounded to the half type that is its value
    e4m3_code   the byte of the nearest float8_e4m3fn
    e4m3_value  the reverse
    position    each element's number in the layout that is its value, as an int64
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from torchops._dtypes import compute_type, is_float8, is_narrow_float
from torchops._program import narrow_floats, saturation
from torchops._program.graph import Graph, Value
from torchops._program.interpreter import interpret
from torchops._program.narrow_floats import F32, I32
from torchops._program.nodes import Node
from torchops._program.program import Program

_WRAPPING = ("add", "sub", "mul", "neg", "bitwise_left_shift")
_LOGARITHMS = {"log": math.log, "log2": math.log2, "log10": math.log10}


def storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that holds a value of `dtype` in a decomposed program."""
    if dtype == torch.bool or dtype.itemsize >= 4:
        return dtype
    return F32 if dtype.is_floating_point and dtype.itemsize == 2 else I32


def decompose(program: Program, has_e4m3: bool, *, flushes: bool) -> Program:
    """Returns the program in basic operations. Its layouts keep their numbers.

    Args:
        has_e4m3: whether the two operations on float8_e4m3fn may be used.
        flushes: whether a logarithm takes a subnormal float32 for zero.
    """
    visitor = _Decomposer(program, has_e4m3, flushes)
    results = interpret(program, visitor, [y.node for y in program.outputs])
    outputs = [y._replace(node=x.index) for y, x in zip(program.outputs, results, strict=True)]
    inputs = tuple(map(storage_dtype, program.inputs))
    return replace(program, inputs=inputs, nodes=tuple(visitor.graph.nodes), outputs=tuple(outputs))


def _wrapped(x: Value, dtype: torch.dtype) -> Value:
    """Wraps an integer into the range of `dtype`."""
    if dtype.itemsize >= 4:
        return x.to(dtype)
    info = torch.iinfo(dtype)
    mask = 2**info.bits - 1
    low: Value = (x & mask).to(I32) if x.dtype.itemsize == 8 else x.to(I32) & mask
    return (low ^ -info.min) + info.min if info.min else low


def _truth(x: Value) -> Value:
    return x if x.dtype == torch.bool else x.apply("ne", 0)


class _Decomposer:
    def __init__(self, program: Program, has_e4m3: bool, flushes: bool) -> None:
        self.graph, self._nodes = Graph(), program.nodes
        self._has_e4m3, self._flushes = has_e4m3, flushes
        self._inputs = [self.graph.input(storage_dtype(dtype))[0] for dtype in program.inputs]

    def input(self, index: int) -> Value:
        return self._inputs[index]

    def number(self, index: int, node: Node) -> Value:
        if node.dtype.is_floating_point and node.value == 0 and math.copysign(1, node.value) < 0:
            return -self.graph.number("literal", 0, node.dtype)  # Triton would drop the sign.
        return self.graph.number("literal", node.value, storage_dtype(node.dtype))

    def random_bits(self, index: int, seed: Value, stream: int, layout: int) -> Value:
        position = self.graph.add(Node("position", torch.int64, (), layout))
        return narrow_floats.random_bits(seed, position, stream)

    def cast(
        self, index: int, x: Value, dtype: torch.dtype, saturate: bool, random_bits: Value | None
    ) -> Value:
        source = self._source(index)
        if source == dtype and not saturate:
            return x
        if source == torch.float8_e4m3fn and self._has_e4m3:
            x = self._add("e4m3_value", F32, x)
        elif is_float8(source):
            x = narrow_floats.float8_value(x, source)
        if dtype == torch.bool:
            return _truth(x)
        x = x.to(I32) if source == torch.bool else x
        if not dtype.is_floating_point:
            if x.is_float:
                return saturation.truncated(x, dtype, storage_dtype(dtype))  # type: ignore[no-any-return]
            return _wrapped(saturation.within(x, dtype) if saturate else x, dtype)

        if not x.is_float and is_narrow_float(dtype):
            x = x.to(F32) if source.itemsize <= 2 else saturation.sticky_float64(x)
        if saturate and x.is_float:
            x = x.to(torch.promote_types(x.dtype, compute_type(dtype)))
            largest = torch.finfo(dtype).max
            x = saturation.clamped(x, -largest, largest)
        x = narrow_floats.neighbour(x, dtype, random_bits) if random_bits else x
        if dtype.itemsize >= 4:
            return x.to(dtype)
        return self._narrowed(narrow_floats.before_narrowing(x), dtype)

    def _narrowed(self, x: Value, dtype: torch.dtype) -> Value:
        if dtype.itemsize == 2:
            return self.graph.add(Node("round", F32, (x.index,), dtype))
        if dtype == torch.float8_e4m3fn and self._has_e4m3:
            return self._add("e4m3_code", I32, x)
        return narrow_floats.float8_code(x, dtype)

    def bits(self, index: int, x: Value, dtype: torch.dtype) -> Value:
        if dtype.itemsize < 4:
            return _wrapped(x, torch.uint8 if dtype.is_floating_point else dtype)
        return x.bits(dtype) if dtype.is_floating_point or x.is_float else x.to(dtype)

    def primitive(self, index: int, op: str, operands: list[Value]) -> Value:
        dtype = self._source(index, -1)
        if dtype.is_floating_point:
            return self._on_floats(op, *operands)
        if dtype != torch.bool:
            return self._on_integers(op, dtype, *operands)
        if op.startswith("bitwise"):
            return operands[0].apply(op, *operands[1:])
        first, *others = (x.to(I32) for x in operands)
        return _truth((operands[0] if op == "where" else first).apply(op, *others))

    def _on_floats(self, op: str, x: Value, *others: Value) -> Value:
        if op == "sign_bit":
            return narrow_floats.words(x) < 0
        if op == "copysign":
            return narrow_floats.with_sign_of(abs(x), others[0])
        if op == "rsqrt":
            return 1 / x.apply("sqrt")
        if op in _LOGARITHMS and self._flushes and x.dtype == F32:
            is_tiny = x < torch.finfo(F32).tiny
            y = is_tiny.where(x * 2**24, x).apply(op)
            return is_tiny.where(y - _LOGARITHMS[op](2**24), y)  # type: ignore[no-any-return]
        return x.apply(op, *others)

    def _on_integers(self, op: str, dtype: torch.dtype, a: Value, *others: Value) -> Value:
        b, last = (a, *others)[-1], 8 * dtype.itemsize - 1
        if op == "quotient":
            negates = b.eq(-1) if dtype.is_signed else b.ne(b)
            quotient = a.quotient((b.eq(0) | negates).where(1, b))
            negated = self._on_integers("neg", dtype, a)
            return b.eq(0).where(0, negates.where(negated, quotient))  # type: ignore[no-any-return]
        if op.endswith("shift") and not 0 <= (-1 if b.known is None else b.known) <= last:
            fits = (b >= 0) & (b <= last)
            count = fits.where(b, last)
            shifted = self._on_integers(op, dtype, a, Value(self.graph, count.index, last))
            keeps_sign = dtype.is_signed and op == "bitwise_right_shift"
            return shifted if keeps_sign else fits.where(shifted, 0)
        if op not in _WRAPPING:
            return a.apply(op, *others)
        # In C++ an int32 may not overflow.
        a, *wide = (x.to(torch.int64) if dtype == I32 else x for x in (a, *others))
        return _wrapped(0 - a if op == "neg" else a.apply(op, *wide), dtype)

    def other(self, index: int, node: Node, operands: list[Value]) -> Value:
        args = tuple(x.index for x in operands)
        return self.graph.add(node._replace(dtype=storage_dtype(node.dtype), args=args))

    def _source(self, index: int, position: int = 0) -> torch.dtype:
        return self._nodes[self._nodes[index].args[position]].dtype

    def _add(self, op: str, dtype: torch.dtype, x: Value) -> Value:
        return self.graph.add(Node(op, dtype, (x.index,)))
