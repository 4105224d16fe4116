"""The ONNX form of a program's layouts, and of its operations on rows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchops._dtypes import compute_type
from torchops._onnx import integers
from torchops._onnx.boundary import enter
from torchops._onnx.onnx_value import OnnxValue, number, op, sizes
from torchops._program.layouts import CHECKS
from torchops._program.nodes import Node
from torchops._program.program import Program

Size = int | OnnxValue  # an int where the model fixes it


def _as_value(size: Size) -> OnnxValue:
    return size if isinstance(size, OnnxValue) else number(size, torch.int64)


def _floor_divide(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    return integers.quotient(a - a.apply("Mod", b), b)


_ARITHMETIC: dict[
    str, tuple[Callable[[int, int], int], Callable[[OnnxValue, OnnxValue], OnnxValue]]
] = {
    "add": (int.__add__, OnnxValue.__add__),
    "sub": (int.__sub__, OnnxValue.__sub__),
    "mul": (int.__mul__, OnnxValue.__mul__),
    "floordiv": (int.__floordiv__, _floor_divide),
    "mod": (int.__mod__, lambda a, b: a.apply("Mod", b)),
    "min": (min, lambda a, b: (a < b).where(a, b)),
    "max": (max, lambda a, b: (a > b).where(a, b)),
}


def _combined(name: str, a: Size, b: Size) -> Size:
    static, dynamic = _ARITHMETIC[name]
    return (
        static(a, b)
        if isinstance(a, int) and isinstance(b, int)
        else dynamic(_as_value(a), _as_value(b))
    )


def _broadcast_size(a: Size, b: Size) -> Size:
    if isinstance(a, int):
        return b if a == 1 else a
    return _broadcast_size(b, a) if isinstance(b, int) else a if a is b else a.eq(1).where(b, a)


class RowTranslator:
    """Translates a program's layouts and row operations.

    Like an OnnxValue, a shape has at least one dimension. The exported model does not make the
    layouts' checks.
    """

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self._program, self._inputs = program, inputs
        self._shapes: dict[int, list[Size]] = {}

    def shape(self, layout: int) -> list[Size]:
        if layout not in self._shapes:
            self._shapes[layout] = self._shape(layout) or [1]
        return self._shapes[layout]

    def _shape(self, layout: int) -> list[Size]:
        if layout < len(self._inputs):
            x = self._inputs[layout]
            whole = functools.cache(enter(x).shape)
            return [
                size
                if isinstance(size, int)
                else OnnxValue(op.Gather(whole(), sizes(dim)), torch.int64, is_single=True)
                for dim, size in enumerate(x.shape)
            ]
        layout_op = self._program.layout_op_of(layout)
        shapes = [self.shape(each) for each in layout_op.args]
        if layout_op.op == "broadcast":
            aligned = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
            return [functools.reduce(_broadcast_size, each) for each in aligned][::-1]
        if layout_op.op == "size":
            return [layout_op.number]
        if layout_op.op in CHECKS:
            return shapes[0]
        if layout_op.op == "resize":
            return [*shapes[0][:-1], shapes[1][-1]]
        combine = functools.partial(_combined, "add" if layout_op.op == "join" else layout_op.op)
        leading = shapes[0][:-1] if layout_op.op == "join" else []
        return [*leading, functools.reduce(combine, (each[-1] for each in shapes))]

    def expanded(self, x: OnnxValue, layout: int) -> OnnxValue:
        return _expanded(x, self.shape(layout))

    def apply(self, node: Node, operands: list[OnnxValue]) -> OnnxValue:
        length = self.shape(node.layouts[0])[-1]
        if node.op == "length":
            return _as_value(length)
        if node.op == "column":
            return OnnxValue(op.Range(0, op.Squeeze(_as_value(length).value), 1), torch.int64)
        # ONNX Runtime cannot slice or concatenate every narrow float.
        wide = compute_type(node.dtype)
        x, *others = (
            self.expanded(each.to(wide), layout)
            for each, layout in zip(
                operands[: 1 if node.op == "pick" else None], node.layouts, strict=False
            )
        )
        if node.op == "cat":
            return OnnxValue(op.Concat(x.value, *(y.value for y in others), axis=-1), wide).to(
                node.dtype
            )
        if node.op == "slice":
            start, size = (self.shape(each)[-1] for each in node.layouts[1:])
            bounds = (_as_value(each).value for each in (start, _combined("add", start, size)))
            # Without a step, onnxscript merges two Slices into a Split, and may misplace it.
            return OnnxValue(op.Slice(x.value, *bounds, sizes(-1), sizes(1)), wide).to(node.dtype)
        if node.op == "fold":
            return _reduced_across_rows(x, *map(self.shape, node.layouts))
        rows = [*self.shape(node.layouts[0])[:-1], 1]
        axis = len(rows) - 1  # On an empty tensor, ONNX Runtime 1.30 ignores a negative axis.
        if node.op == "row_sum":
            return _reduced("ReduceSum", axis, x)

        if not isinstance(length, int) or length == 0:  # ONNX Runtime cannot take an empty row
            neutral = _expanded(x.like(_neutral(node)), rows)
            x = OnnxValue(op.Concat(x.value, neutral.value, axis=-1), wide)
        if node.op == "pick":
            inside = (operands[1] >= 0) & (operands[1] < _as_value(length))
            index = _expanded(inside.where(operands[1], 0), rows)
            return inside.where(
                OnnxValue(op.GatherElements(x.value, index.value, axis=-1), wide), 0
            )
        return _extreme("ReduceMax" if node.op == "row_max" else "ReduceMin", axis, x)


def _expanded(x: OnnxValue, shape: list[Size]) -> OnnxValue:
    if all(isinstance(size, int) for size in shape):
        return x.reshaped("Expand", sizes(*shape))  # type: ignore[arg-type]
    return x.reshaped("Expand", op.Concat(*(_as_value(size).value for size in shape), axis=0))


def _neutral(node: Node) -> float:
    if node.dtype.is_floating_point:
        return math.inf if node.op == "row_min" else -math.inf
    limits = torch.iinfo(node.dtype)
    return limits.max if node.op == "row_min" else limits.min


def _along(name: str, axis: int, x: OnnxValue) -> OnnxValue:
    return OnnxValue(getattr(op, name)(x.value, sizes(axis), keepdims=1), x.dtype)


def _reduced(name: str, axis: int, x: OnnxValue) -> OnnxValue:
    if x.is_float:
        return _along(name, axis, x)
    # ONNX Runtime adds integers as floats, so they are summed in parts of 22 bits, which is exact.
    wide, total = x.to(torch.int64), number(0, torch.int64)
    for shift in range(0, 8 * x.dtype.itemsize, 22):
        part = integers.shift_right(wide, wide.like(shift)) & 2**22 - 1
        total += _along(name, axis, part.to(torch.float64)).to(torch.int64) * 2**shift
    return total.to(x.dtype)


def _extreme(name: str, axis: int, x: OnnxValue) -> OnnxValue:
    if x.is_float:  # ONNX does not say what becomes of NaN
        has_nan = _along("ReduceMax", axis, x.is_nan().to(torch.int32)) > 0
        return has_nan.where(math.nan, _along(name, axis, x))
    if x.dtype == torch.int32:
        return _along(name, axis, x)
    # ONNX Runtime compares 64-bit integers wrongly, so the high and low halves are reduced apart.
    high = integers.shift_right(x, x.like(32)).to(torch.float64)
    best = _along(name, axis, high)
    low = high.eq(best).where(
        (x & 2**32 - 1).to(torch.float64), 0 if name == "ReduceMax" else 2**32
    )
    return (best.to(torch.int64) * 2**32 + _along(name, axis, low).to(torch.int64)).to(x.dtype)


def _reduced_across_rows(x: OnnxValue, source: list[Size], target: list[Size]) -> OnnxValue:
    extra = len(source) - len(target)
    axes = [
        index + extra for index, size in enumerate(target) if isinstance(size, int) and size == 1
    ]
    value = op.ReduceSum(x.value, sizes(*axes), keepdims=1) if axes else x.value
    value = op.ReduceSum(value, sizes(*range(extra)), keepdims=0) if extra > 0 else value
    return OnnxValue(value, x.dtype)
