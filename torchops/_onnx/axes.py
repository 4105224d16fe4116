"""The ONNX form of a program's layouts, and of its operations on axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchops._dtypes import compute_type
from torchops._onnx import integers
from torchops._onnx.boundary import enter
from torchops._onnx.onnx_value import OnnxValue, number, op, sizes
from torchops._program.axes import identity
from torchops._program.layouts import Shape, is_one, size_of
from torchops._program.nodes import INDEXED, Node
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
    if name == "broadcast":
        return _broadcast_size(a, b)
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


class AxisTranslator:
    """Translates a program's layouts and operations on axes.

    An OnnxValue has at least one dimension, so a 0-d layout has the shape (1,) here. The exported
    model does not make the layouts' checks.
    """

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self._program, self._inputs = program, inputs

    @functools.cached_property
    def _shapes(self) -> list[Shape]:
        shapes = self._program.shapes(map(_shape_of, self._inputs), _combined)
        return [shape or (1,) for shape in shapes]

    def expanded(self, x: OnnxValue, layout: int) -> OnnxValue:
        return _expanded(x, self._shapes[layout])

    def apply(self, node: Node, operands: list[OnnxValue]) -> OnnxValue:
        source, result = (self._shapes[node.layouts[end]] for end in (0, -1))
        if node.op == "length":
            return _as_value(source[-1])
        if node.op == "index":
            size = size_of(result, node.value)
            line = op.Range(0, op.Squeeze(_as_value(size).value), 1)
            return OnnxValue(op.Reshape(line, _joined([-1, *[1] * (-1 - node.value)])), torch.int64)
        if node.op == "scatter":
            raise ValueError("torchops.onnx: the backward of a tensor index cannot be exported")
        # ONNX Runtime cannot move every narrow float.
        wide = compute_type(node.dtype)
        moved = operands[: 1 if node.op in INDEXED else None]
        x, *others = map(self.expanded, (each.to(wide) for each in moved), node.layouts)
        if node.op in ("reduce", "pick"):
            return (
                _reduced_to(node, x, source, result)
                if node.op == "reduce"
                else _picked(x, operands[1], (*result[:-1], source[-1]), result)
            )
        if node.op == "take":
            return _taken(x, operands[1], node.value, source, result)
        if node.op == "cat":
            value = op.Concat(x.value, *(y.value for y in others), axis=node.value)
        elif node.op == "reshape":
            value = op.Reshape(x.value, _joined(result), allowzero=1)
        elif node.op == "permute":
            order = [*range(-len(source), -len(node.value)), *node.value]
            value = op.Transpose(x.value, perm=[axis + len(source) for axis in order])
        else:
            (axis, step), start = node.value, self._shapes[node.layouts[1]][-1]
            end = _combined("add", start, _combined("mul", result[axis], step))
            # Without a step, onnxscript merges two Slices into a Split, and may misplace it.
            value = op.Slice(x.value, _joined([start]), _joined([end]), sizes(axis), sizes(step))
        return OnnxValue(value, wide).to(node.dtype)


def _shape_of(x: Any) -> Shape:
    whole = functools.cache(lambda: enter(x).shape())
    return tuple(
        size
        if isinstance(size, int)
        else OnnxValue(op.Gather(whole(), sizes(dim)), torch.int64, is_single=True)
        for dim, size in enumerate(x.shape)
    )


def _joined(shape: Sequence[Size]) -> Any:
    if all(isinstance(size, int) for size in shape):
        return sizes(*shape)  # type: ignore[arg-type]
    return op.Concat(*(_as_value(size).value for size in shape), axis=0)


def _not_empty(x: OnnxValue, shape: Shape, axis: int, neutral: float) -> OnnxValue:
    """Appends a neutral element along an axis that may be empty, which ONNX Runtime cannot take."""
    if isinstance(shape[axis], int) and shape[axis]:
        return x
    extra = _expanded(x.like(neutral), (*shape[:axis], 1, *shape[axis + 1 :]))
    return OnnxValue(op.Concat(x.value, extra.value, axis=axis), x.dtype)


def _is_inside(index: OnnxValue, size: Size) -> OnnxValue:
    return (index >= 0) & (index < _as_value(size))


def _taken(x: OnnxValue, index: OnnxValue, axis: int, source: Shape, result: Shape) -> OnnxValue:
    index = _expanded(_is_inside(index, source[axis]).where(index, 0), result)
    x = _not_empty(x, source, len(source) + axis, 0)
    return OnnxValue(op.GatherElements(x.value, index.value, axis=axis), x.dtype)


def _picked(x: OnnxValue, index: OnnxValue, source: Shape, result: Shape) -> OnnxValue:
    return _is_inside(index, source[-1]).where(_taken(x, index, -1, source, result), 0)


def _reduced_to(node: Node, x: OnnxValue, source: Shape, result: Shape) -> OnnxValue:
    shape = list(source)
    # On an empty tensor, ONNX Runtime 1.30 ignores a negative axis.
    for axis in reversed(range(len(source))):
        if is_one(size_of(result, axis - len(source))) and not is_one(source[axis]):
            if node.value == "sum":
                x = _reduced("ReduceSum", axis, x)
            else:
                x = _not_empty(x, tuple(shape), axis, identity(node))
                x = _extreme("Reduce" + node.value.capitalize(), axis, x)
            shape[axis] = 1
    extra = range(len(source) - len(result))
    return OnnxValue(op.Squeeze(x.value, sizes(*extra)), x.dtype) if extra else x


def _expanded(x: OnnxValue, shape: Shape) -> OnnxValue:
    return x.reshaped("Expand", _joined(shape))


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
