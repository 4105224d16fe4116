"""Symbolic sizes, strides and offsets, for planning a call.

As with Dynamo's SymInts, an Extent has this call's value, and a comparison records a guard. The
arithmetic and the guards are steps that the operator repeats for each call (csrc/ops/program.cpp).
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchops._program.program import Program

Size = Any  # This is an int or an Extent.
Shape = tuple[Size, ...]

# These are in the order of Plan::Step::Op.
_STEPS = ("constant", "add", "sub", "mul", "floordiv", "mod", "eq", "ne", "lt", "ge")
_NOT_OVERWRITTEN, _PASSED_BY_VALUE = -1, -2


class Extent:
    """An integer that is a fact of the call, or is computed from such facts."""

    def __init__(self, steps: Steps, slot: int, value: int) -> None:
        self.steps, self.slot, self.value = steps, slot, value

    def __hash__(self) -> int:
        """Makes extents of equal value one key of a dict. The look-up records the guard."""
        return hash(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Extent) and self.steps.guard("eq", "ne", self, other)

    def __lt__(self, other: Size) -> bool:
        return self.steps.guard("lt", "ge", self, other)

    def __gt__(self, other: Size) -> bool:
        return self.steps.guard("lt", "ge", other, self)

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        """Returns the value, and makes the plan hold only for that value."""
        self.steps.guard("eq", "ne", self, self.value)
        return self.value

    @staticmethod
    def _operators(op: str) -> tuple[Callable[[Extent, Size], Size], ...]:
        return lambda a, b: a.steps.apply(op, a, b), lambda a, b: a.steps.apply(op, b, a)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")


class Steps:
    """The recorded steps. Slots number the facts, and then each step's result."""

    def __init__(self, facts: Sequence[int]) -> None:
        self.facts = [Extent(self, slot, value) for slot, value in enumerate(facts)]
        self.recorded: dict[tuple[int, int, int], Extent] = {}

    def slot(self, x: Size) -> int:
        return (self._record("constant", x, 0, x) if type(x) is int else x).slot  # type: ignore[no-any-return]

    def apply(self, op: str, a: Size, b: Size) -> Size:
        if op in ("add", "mul") and type(a) is int:
            a, b = b, a
        if type(b) is int and b == (0 if op in ("add", "sub") else 1):
            return 0 if op == "mod" else a
        if (type(a) is int and a == 0 and op != "sub") or (type(b) is int and b == 0):
            return 0
        value = getattr(operator, op)(_value(a), _value(b))
        return self._record(op, self.slot(a), self.slot(b), value)

    def guard(self, op: str, opposite: str, a: Size, b: Size) -> bool:
        holds: bool = getattr(operator, op)(_value(a), _value(b))
        if a is not b:
            self._record(op if holds else opposite, self.slot(a), self.slot(b), 0)
        return holds

    def _record(self, op: str, a: int, b: int, value: int) -> Extent:
        made = Extent(self, len(self.facts) + len(self.recorded), value)
        return self.recorded.setdefault((_STEPS.index(op), a, b), made)


def _value(x: Size) -> int:
    return x if type(x) is int else x.value  # type: ignore[no-any-return]


class Memory(NamedTuple):
    """An input, an output or a buffer of the plan, which numbers them in that order."""

    number: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    address: Size = 0  # A buffer is aligned for any dtype, so 0 can stand for its address.

    def viewed(self, shape: Shape) -> Memory | None:
        """Returns the same elements in another shape, if only sizes of 1 differ or it is dense."""
        own = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n != 1]
        sizes, steps = [n for n, _ in own], iter([stride for _, stride in own])
        if sizes == non_unit(shape):
            strides = tuple(0 if n == 1 else next(steps) for n in shape)
            return self._replace(shape=shape, strides=strides)
        is_dense = tuple(steps) == row_major(sizes)
        return self._replace(shape=shape, strides=row_major(shape)) if is_dense else None


def non_unit(shape: Shape) -> list[Size]:
    return [size for size in shape if size != 1]


def row_major(shape: Sequence[Size]) -> Shape:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * size)
    return tuple(strides[: len(shape)][::-1])


class Call:
    """The facts of one call, in the order in which csrc/ops/plan.cpp lists them.

    Attributes:
        shapes: the shape of each of the program's layouts.
        scalar_inputs: the inputs that reach a kernel by value, and not in memory.
        overwritten: for each input that is also an output, that output's number in the plan.
        positions: for each layout that numbers elements for random bits, those numbers.
    """

    def __init__(self, program: Program, facts: Sequence[int]) -> None:
        self.steps = Steps(facts)
        rest: Iterator[Extent] = iter(self.steps.facts)

        def take(count: Size) -> Shape:
            return tuple(next(rest) for _ in range(int(count)))

        self.shapes = [take(next(rest)) for _ in range(len(program.inputs) + len(program.layouts))]
        tensors = [(program.nodes[node].dtype, self.shapes[k]) for node, k in program.outputs]
        tensors[:0] = zip(program.inputs, self.shapes, strict=False)
        memory = [Memory(k, *x, take(len(x[1])), next(rest)) for k, x in enumerate(tensors)]
        count = len(program.inputs)
        self.inputs, self.outputs = memory[:count], memory[count:]
        roles = list(map(int, take(count)))
        self.scalar_inputs = {k for k, role in enumerate(roles) if role == _PASSED_BY_VALUE}
        self.overwritten = {k: count + j for k, j in enumerate(roles) if j > _NOT_OVERWRITTEN}
        numbered = ((k, self.shapes[k]) for k in program.random_layouts)
        self.positions = {k: Memory(-1, torch.uint64, x, take(len(x))) for k, x in numbered}
