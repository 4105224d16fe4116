"""Tracks tensor sizes in a traced function.

A size is a ProxyNumber on the tape, so fn can compute with it and branch on it. Where it shapes a
view, the arithmetic that made it becomes layout ops, so that the program serves every size.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._program.layouts import Shape
from torchops._trace import names, proxy_number
from torchops._trace.proxy_number import ProxyNumber
from torchops._trace.trace_state import TraceState

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "min": torch.sym_min,
    "max": torch.sym_max,
    "broadcast": lambda a, b: b if a == 1 else a,
}
_LAYOUT_OPS = {function: name for name, function in _ARITHMETIC.items()}
_SYMPY_LAYOUT_OPS = {
    **{name.capitalize(): name for name in ("add", "mul", "mod", "min", "max")},
    **{"FloorDiv": "floordiv", "CleanDiv": "floordiv", "PythonMod": "mod"},
}


def computed(op: str, a: Any, b: Any) -> Any:
    return _ARITHMETIC[op](a, b)


def combined(op: str, a: Any, b: Any) -> Any:
    """Applies an op to two sizes, without a check that the trace would depend on."""
    return proxy_number.derive(_ARITHMETIC[op], a, b, elidable=True)


def shape(state: TraceState, layout: int) -> Shape:
    """Returns a layout's sizes, as ProxyNumbers or ints."""
    graph, tape = state.graph, state.tape
    for each in sorted(graph.with_sources([layout]) - state.shapes.keys(), reverse=True):
        if layout_op := graph.layout_op_of(each):
            found = layout_op.shape([state.shapes[x] for x in layout_op.args], combined)
        else:
            x = tape.values[index := state.tape_indices[each]]
            axes = range(-x.dim(), 0) if isinstance(x, Tensor) else ()
            reads = (tape.record(lambda x, k=k: x.shape[k], [index], elidable=True) for k in axes)
            found = tuple(ProxyNumber(tape, read) for read in reads)
        for axis, size in enumerate(found, -len(found)):
            if type(size) is ProxyNumber:
                state.dims.setdefault(proxy_number.tape_index_of(size), (each, axis))
        state.shapes[each] = found
    return state.shapes[layout]


def axis_of(name: str, dim: Any, rank: int) -> int:
    """Returns a dimension as a negative axis. As in torch, a 0-d tensor has the dimension 0."""
    dim, rank = operator.index(proxy_number.specialize(dim)), max(rank, 1)
    if not -rank <= dim < rank:
        raise names.invalid(name, f"dim must be from {-rank} to {rank - 1}, got {dim}")
    return dim % rank - rank  # type: ignore[no-any-return]


def layout_of(state: TraceState, x: Any) -> int:
    """Returns a layout whose length is the integer `x`.

    If `x` does not follow from the inputs' sizes, the trace is specialized on its value.
    """
    graph, tape = state.graph, state.tape
    if type(x) is torch.SymInt:
        found = _symbolic(state, x.node.expr)
        return graph.size(int(x)) if found is None else found
    if type(x) is not ProxyNumber:
        return graph.size(max(-(2**61), min(operator.index(x), 2**61)))
    tape_index = proxy_number.tape_index_of(x)
    if tape_index in state.dims:
        return graph.dim(*state.dims[tape_index])
    function, operands = tape.formulas.get(tape_index, (None, ()))
    if function is operator.neg:
        function, operands = operator.sub, (0, *operands)
    if function not in _LAYOUT_OPS:
        value = proxy_number.current(x)
        is_outer = type(value) is torch.SymInt and state.is_single_use
        return layout_of(state, value if is_outer else proxy_number.specialize(x))
    op, numbers = _LAYOUT_OPS[function], (layout_of(state, each) for each in operands)
    return graph.layout_op(op, *(map(graph.line, numbers) if op == "broadcast" else numbers))


def _symbolic(state: TraceState, expression: Any) -> int | None:
    """Rewrites a SymInt's sympy expression as layout ops on the inputs' sizes, or gives None."""
    if expression.is_Integer:
        return state.graph.size(int(expression))
    for layout, tape_index in enumerate(state.tape_indices):
        x = state.tape.values[tape_index]
        for axis in range(-x.dim(), 0) if isinstance(x, Tensor) and state.is_single_use else ():
            if type(x.shape[axis]) is torch.SymInt and x.shape[axis].node.expr == expression:
                return state.graph.dim(layout, axis)
    op = _SYMPY_LAYOUT_OPS.get(type(expression).__name__)
    operands = [x for each in expression.args if (x := _symbolic(state, each)) is not None]
    if op is None or len(operands) < len(expression.args):
        return None
    return functools.reduce(functools.partial(state.graph.layout_op, op), operands)


def symbolic(state: TraceState, x: Any) -> Any:
    """Returns an integer of fn's as a size of the program: an int, or a ProxyNumber of sizes."""
    return shape(state, layout_of(state, x))[-1]
