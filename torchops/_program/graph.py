"""Builds programs. A Value is a node with Python's operators, so that formulas read as formulas."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchops._dtypes import compute_type, wrap
from torchops._program import kernel_names
from torchops._program.layouts import LayoutOp
from torchops._program.nodes import Node, Output
from torchops._program.parser import parse
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Program

# Only the tracer reads this operation (eager_rounding.py). `finish` replaces it by its operand.
ROUNDING_MARK = "mark"


class Value:
    """A node of a Graph, with a method for every primitive.

    A Python number that is combined with a Value becomes a literal of that Value's dtype.
    """

    def __init__(self, graph: Graph, index: int, known: Any = None) -> None:
        self.graph, self.index = graph, index
        self.known = known  # For a constant or literal, this is the Python number.

    @property
    def dtype(self) -> torch.dtype:
        return self.graph.nodes[self.index].dtype

    @property
    def op(self) -> str:
        return self.graph.nodes[self.index].op

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def like(self, number: Any) -> Value:
        """Returns a number as a literal of this dtype. A Value is returned unchanged."""
        is_value = isinstance(number, Value)
        return number if is_value else self.graph.number("literal", number, self.dtype)

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.graph.add(Node("cast", dtype, (self.index,)))

    def bits(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.graph.add(Node("bits", dtype, (self.index,)))

    def with_derivatives(self, gradient_to: Value | None, tangent_of: Value | None) -> Value:
        """Returns the same value, with the derivatives of other values. None stops that mode."""
        if not self.is_float:
            return self
        wide = self.to(compute_type(self.dtype))
        others = [0 if x is None else x.to(wide.dtype) for x in (gradient_to, tangent_of)]
        return wide.apply("steer", *others).to(self.dtype)

    def with_derivative_of(self, formula: Value) -> Value:
        """Returns the same value with the derivative of `formula`, for where its own is wrong."""
        return self.with_derivatives(formula, formula)

    def truth(self) -> Value:
        """Converts to bool, undoing a cast from bool if there is one."""
        node = self.graph.nodes[self.index]
        if node.op == "cast" and self.graph.nodes[node.args[0]].dtype == torch.bool:
            return Value(self.graph, node.args[0])
        return self.to(torch.bool)

    def sign(self) -> Value:
        return (self > 0).where(self.like(1), (self < 0).where(self.like(-1), 0))  # type: ignore[no-any-return]

    def apply(self, op: str, *others: Any) -> Value:
        operands = [self, *others]
        selects = PRIMITIVES[op].selects
        model = next(x for x in operands[selects:] if isinstance(x, Value))
        values = [model.like(x) for x in operands]
        dtype = PRIMITIVES[op].result_type([x.dtype for x in values])
        if dtype is None:
            raise TypeError(f"torchops.transform: {op} does not take {model.dtype}")
        return self.graph.add(Node(op, dtype, tuple(x.index for x in values)))

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op not in PRIMITIVES:
            raise AttributeError(op)
        return functools.partial(self.apply, op)

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __abs__(self) -> Value:
        return self.apply("magnitude")

    def __invert__(self) -> Value:
        return self.apply("bitwise_xor", -1)

    @staticmethod
    def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
        if reflected:
            return lambda self, other: self.like(other).apply(op, self)
        return lambda self, other: self.apply(op, other)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")


class Graph:
    """A program under construction, with common subexpressions eliminated as they are added.

    Inputs can be added at any time, so until `finish` a layout is an input's number, or ~n for
    layout op n.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._inputs: list[int] = []
        self._layout_ops: list[LayoutOp] = []
        self._layout_op_numbers: dict[LayoutOp, int] = {}
        self._cse_cache: dict[object, int] = {}

    def input(self, dtype: torch.dtype) -> tuple[Value, int]:
        """Adds an input, and returns its value and its layout."""
        self._inputs.append(len(self.nodes))
        self.nodes.append(Node("input", dtype))
        return Value(self, len(self.nodes) - 1), len(self._inputs) - 1

    def add(self, node: Node) -> Value:
        # Constants are never shared: the operations must not depend on which of them are equal.
        key = object() if node.op == "constant" else (*node[:3], repr(node.value), node.layouts)
        index = self._cse_cache.setdefault(key, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Value(self, index)

    def number(self, op: str, number: bool | int | float, dtype: torch.dtype) -> Value:
        """Adds a constant or literal. `dtype` must be one that C++ computes in."""
        value: bool | int | float
        if dtype.is_floating_point:
            value = ctypes.c_float(number).value if dtype == torch.float32 else float(number)
        else:
            value = bool(number) if dtype == torch.bool else wrap(int(number), dtype)
        return Value(self, self.add(Node(op, dtype, (), value)).index, number)

    def layout(self, operands: Sequence[int]) -> int:
        """Returns the layout of an elementwise result; with no operand, row-major order."""
        args = tuple(dict.fromkeys(operands))
        first, second, *_ = (*map(self.layout_op_of, args), None, None)
        if first and {args[0], *(first.args if first.op == "broadcast" else ())}.issuperset(args):
            return args[0]
        if not first and len(args) == 2 and second == LayoutOp("broadcast", args[:1]):
            return args[1]
        return self.layout_op("broadcast", *args)

    def row_major(self, layout: int) -> int:
        return self.layout([self.layout([]), layout])

    def size(self, number: int) -> int:
        return self.layout_op("size", numbers=(number,))

    def dim(self, layout: int, axis: int) -> int:
        """Returns a layout whose length is another's size along an axis."""
        return layout if axis == -1 else self.layout_op("dim", layout, numbers=(axis,))

    def line(self, length: int, axis: int = -1) -> int:
        """Returns a layout that has another's length along an axis, and size 1 along later ones."""
        size = self.layout_op("dim", length, numbers=(-1,))
        return self.layout_op("reshape", size, size, *[self.size(1)] * (-1 - axis), numbers=(1,))

    def resized(self, layout: int, axis: int, size: int) -> int:
        return self.layout_op("resize", layout, size, numbers=(axis,))

    def layout_op(self, op: str, *args: int, numbers: tuple[int, ...] = ()) -> int:
        layout_op = LayoutOp(op, args, numbers)
        index = self._layout_op_numbers.setdefault(layout_op, len(self._layout_ops))
        if index == len(self._layout_ops):
            self._layout_ops.append(layout_op)
        return ~index

    def layout_op_of(self, layout: int) -> LayoutOp | None:
        """Returns the op that makes a layout, or None for an input's layout."""
        return self._layout_ops[~layout] if layout < 0 else None

    def source_inputs(self, layouts: Iterable[int]) -> set[int]:
        """Returns the inputs that these layouts depend on."""
        return {layout for layout in self.with_sources(layouts) if layout >= 0}

    def with_sources(self, layouts: Iterable[int]) -> set[int]:
        """Returns these layouts and all that they depend on."""
        reached = set(layouts)
        for layout_op in range(len(self._layout_ops) - 1, -1, -1):
            reached.update(self._layout_ops[layout_op].args if ~layout_op in reached else ())
        return reached

    def widened(self, layout: int, other: int) -> int:
        """Returns `layout` broadcast with `other`, or unchanged if it is known to cover that."""
        layout_ops = filter(None, map(self.layout_op_of, self.with_sources([other])))
        is_plain = all(layout_op.op == "broadcast" for layout_op in layout_ops)
        if is_plain and self.source_inputs([other]) <= self.source_inputs([layout]):
            return layout
        return self.layout([layout, other])

    def replay(
        self,
        program: Program,
        add_node: Callable[[int, Node], Value] | None = None,
        add_layout: Callable[[LayoutOp], int] | None = None,
    ) -> tuple[list[Value], list[int]]:
        """Copies a program into the graph, and returns the copies of its nodes and layouts.

        The callbacks take the place of plain copying. They get operands that are copied already.
        """
        inputs = [self.input(dtype) for dtype in program.inputs]
        values, layouts = [value for value, _ in inputs], [layout for _, layout in inputs]
        for x in program.layouts:
            x = x._replace(args=tuple(layouts[index] for index in x.args))
            layout = (
                add_layout(x) if add_layout else self.layout_op(x.op, *x.args, numbers=x.numbers)
            )
            layouts.append(layout)
        for index, node in enumerate(program.nodes[len(inputs) :], len(inputs)):
            args = tuple(values[arg].index for arg in node.args)
            node = node._replace(args=args, layouts=tuple(layouts[x] for x in node.layouts))
            values.append(add_node(index, node) if add_node else self.add(node))
        return values, layouts

    def substituted(self, roots: Sequence[int], known: dict[int, Value]) -> list[Value]:
        """Rebuilds the roots with each node in `known` replaced by the value that it maps to."""
        new_index = {index: value.index for index, value in known.items()}
        for index in range(min(new_index), max(roots) + 1):
            node = self.nodes[index]
            if index not in new_index and not new_index.keys().isdisjoint(node.args):
                args = tuple(new_index.get(arg, arg) for arg in node.args)
                new_index[index] = self.add(node._replace(args=args)).index
        return [Value(self, new_index.get(root, root)) for root in roots]

    def finish(self, outputs: Sequence[tuple[Value, int]]) -> Program:
        """Returns the program with these (value, layout) outputs, with dead code removed."""
        # A backward needs all its Function's results, also those that nothing else uses.
        siblings: dict[int, list[int]] = {}
        for index, node in enumerate(self.nodes):
            if node.op == "custom":
                siblings.setdefault(node.args[1], []).append(index)
        live, pending = set(), [value.index for value, _ in outputs]
        while pending:
            if (index := pending.pop()) not in live:
                live.add(index)
                pending += [*self.nodes[index].args, *siblings.get(index, ())]
        marks = sorted(index for index in live if self.nodes[index].op == ROUNDING_MARK)
        order = self._inputs + sorted(live.difference(self._inputs, marks))
        new_index = {index: at for at, index in enumerate(order)}
        for index in marks:
            new_index[index] = new_index[self.nodes[index].args[0]]

        laid_out = [layout for index in live for layout in self.nodes[index].layouts]
        used = self.with_sources([*laid_out, *(layout for _, layout in outputs)])
        layout_ops = [layout_op for layout_op in range(len(self._layout_ops)) if ~layout_op in used]
        kept = [*range(len(self._inputs)), *(~layout_op for layout_op in layout_ops)]
        new_layout = {layout: at for at, layout in enumerate(kept)}

        def renumbered(node: Node) -> Node:
            args = tuple(new_index[index] for index in node.args)
            return node._replace(args=args, layouts=tuple(new_layout[x] for x in node.layouts))

        def moved(layout_op: LayoutOp) -> LayoutOp:
            return layout_op._replace(args=tuple(new_layout[layout] for layout in layout_op.args))

        return Program(
            tuple(self.nodes[index].dtype for index in self._inputs),
            tuple(renumbered(self.nodes[index]) for index in order),
            tuple(moved(self._layout_ops[layout_op]) for layout_op in layout_ops),
            tuple(Output(new_index[value.index], new_layout[layout]) for value, layout in outputs),
        )


@functools.lru_cache(maxsize=64)
def with_seed_offset(text: str) -> str:
    """Returns the program with one more input, an int64 that is added to every seed."""
    program, graph = parse(text), Graph()
    offset = functools.cache(lambda: graph.input(torch.int64)[0])

    def add_node(index: int, node: Node) -> Value:
        if node.op == "noise":
            node = node._replace(args=((Value(graph, node.args[0]) + offset()).index,))
        return graph.add(node)

    values, layouts = graph.replay(program, add_node)
    outputs = [(values[node], layouts[layout]) for node, layout in program.outputs]
    return kernel_names.register_derived(graph.finish(outputs).text(), text)
