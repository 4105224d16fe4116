"""Finds the dimensions along which a program's call can be cut into independent calls.

DTensor shards along those, and a loss is cut into chunks of tokens. Shapes are inferred with a
label in place of each size. Labels merge where sizes must agree, and one is *pinned* if the program
reduces, slices, counts or computes with its dimension.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torchops._program.layouts import LayoutOp, Shape, is_one, size_of
from torchops._program.nodes import QUANT_VIEWS
from torchops._program.parser import parse

Labels = tuple[int | None, ...]


def labels(text: str, shapes: Sequence[Sequence[Any]]) -> tuple[list[Labels], list[Labels]]:
    """Labels the dimensions of the inputs, and of the outputs.

    Dimensions with one label can be cut together. One that cannot be cut, or has size 1, gets None.
    """
    return _labels(text, tuple(tuple(map(is_one, shape)) for shape in shapes))


class _Label:
    def __init__(self) -> None:
        self.parent, self.is_pinned = self, False

    @property
    def root(self) -> _Label:
        while self.parent is not self.parent.parent:
            self.parent = self.parent.parent
        return self.parent


def _root(size: Any) -> Any:
    return size.root if isinstance(size, _Label) else size


def _pin(*sizes: Any) -> None:
    for size in sizes:
        if isinstance(size, _Label):
            size.root.is_pinned = True


def _combine(op: str, a: Any, b: Any) -> Any:
    if op == "broadcast" and isinstance(a, _Label) and isinstance(b, _Label):
        a.root.is_pinned |= b.root.is_pinned
        b.root.parent = a.root
        return a
    _pin(a, b, made := _Label())
    return made


def _relate(x: LayoutOp, operands: list[Shape], result: Shape) -> None:
    """Merges or pins the labels that a layout op requires to be equal."""
    if x.op == "reshape":
        before, after = (
            [_root(n) for n in each if not is_one(n)] for each in (operands[0], result)
        )
        for end in (0, -1):
            while before and after and before[end] is after[end]:
                del before[end], after[end]
        _pin(*before, *after)
    elif x.op == "same":
        _combine("broadcast", size_of(operands[0], x.numbers[0]), size_of(operands[1], -1))
    elif x.op in ("join", "aligned", "scales"):
        for sizes in zip(*(each[::-1] for each in operands[x.op == "scales" :]), strict=False):
            functools.reduce(functools.partial(_combine, "broadcast"), sizes)


@functools.lru_cache(maxsize=256)
def _labels(text: str, ones: tuple[tuple[bool, ...], ...]) -> tuple[list[Labels], list[Labels]]:
    program = parse(text)
    shapes: list[Shape] = [tuple(1 if one else _Label() for one in shape) for shape in ones]
    for x in program.layouts:
        operands = [shapes[index] for index in x.args]
        shapes.append(x.shape(operands, _combine))
        _relate(x, operands, shapes[-1])
    # A backward's nodes count too, as it runs on the same parts.
    for node in (node for node in program.nodes if node.layouts):
        used = [shapes[layout] for layout in node.layouts]
        if node.op == "reduce":
            source, result = used
            _pin(*(source[k] for k in range(-len(source), 0) if is_one(size_of(result, k))))
        elif node.op in ("slice", "cat", "index"):
            axis = node.value[0] if node.op == "slice" else node.value
            _pin(*(size_of(shape, axis) for shape in used))
        elif node.op in ("take", "scatter"):
            # The indices of a take can be cut, but never the table.
            _pin(*(size_of(shape, node.value) for shape in used[: 1 + (node.op == "scatter")]))
        elif node.op in ("length", "pick", *QUANT_VIEWS):
            _pin(*(size_of(shape, -1) for shape in used))

    def numbered(shape: Shape) -> Labels:
        roots = map(_root, shape)
        return tuple(id(x) if isinstance(x, _Label) and not x.is_pinned else None for x in roots)

    outputs = [numbered(shapes[y.layout]) for y in program.outputs]
    return list(map(numbered, shapes[: len(ones)])), outputs
