"""Tracks tensor sizes in a traced function.

A size is a ProxyNumber on the tape, so fn can compute with it and branch on it. Where it bounds a
slice, the arithmetic that made it becomes layout ops, so that the program serves every length.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._trace import proxy_number
from torchops._trace.proxy_number import ProxyNumber
from torchops._trace.trace_state import ProxyTensor, TraceState

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "min": torch.sym_min,
    "max": torch.sym_max,
}
_LAYOUT_OPS = {function: name for name, function in _ARITHMETIC.items()}
_SYMPY_LAYOUT_OPS = {
    **{name.capitalize(): name for name in ("add", "mul", "mod", "min", "max")},
    **{"FloorDiv": "floordiv", "CleanDiv": "floordiv", "PythonMod": "mod"},
}


def shape(state: TraceState, x: ProxyTensor) -> tuple[Any, ...]:
    """Returns the sizes that fn gets from `x.shape`."""
    backs = reversed(range(x.squeezed, x.rank + x.squeezed))
    sizes = tuple(size(state, x.layout, back) for back in backs)
    if not x.real:
        return sizes
    # A tensor that needs no argument of fn has a real torch.Size. Under torch.compile the sizes
    # stay symbolic, because Dynamo guards them.
    return torch.Size(
        map(proxy_number.current if state.is_single_use else proxy_number.specialize, sizes)
    )


def size(state: TraceState, layout: int, back: int = 0) -> Any:
    """Returns a layout's size in dimension `-1 - back`, as a ProxyNumber or an int."""
    if (layout, back) not in state.sizes:
        found = state.sizes[layout, back] = _size(state, layout, back)
        if type(found) is ProxyNumber and back == 0:
            state.lengths.setdefault(proxy_number.tape_index_of(found), layout)
    return state.sizes[layout, back]


def _size(state: TraceState, layout: int, back: int) -> Any:
    layout_op = state.graph.layout_op_of(layout)
    if layout_op is None:
        return _input_size(state, state.tape_indices[layout], back)
    if layout_op.op == "swizzled":
        matrix = (size(state, layout_op.args[0], each) for each in (1, 0))
        return 1 if back else proxy_number.derive_elidable(_swizzled, *matrix)
    if back or layout_op.op == "broadcast":
        sizes = [size(state, each, back) for each in layout_op.shaping]
        non_unit = [x for x in sizes if type(x) is ProxyNumber or x != 1] or [1]
        return functools.reduce(
            functools.partial(proxy_number.derive_elidable, _broadcast_size), non_unit
        )
    if layout_op.length_of is not None:
        return size(state, layout_op.length_of)
    if layout_op.op == "size":
        return layout_op.number
    function = functools.partial(
        proxy_number.derive_elidable, _ARITHMETIC.get(layout_op.op, operator.add)
    )
    return functools.reduce(function, (size(state, each) for each in layout_op.args))


def _input_size(state: TraceState, tape_index: int, back: int) -> Any:
    if tape_index in state.views:
        source, added = state.views[tape_index]
        return 1 if back == added else _input_size(state, source, back - (back > added))
    if back >= state.rank_at(tape_index):
        return 1
    return ProxyNumber(
        state.tape, state.tape.record(lambda x: x.shape[-1 - back], [tape_index], elidable=True)
    )


def _swizzled(rows: Any, columns: Any) -> Any:
    """Returns the number of swizzled scales, which are padded to tiles of 128 x 4."""
    return (rows + 127) // 128 * ((columns + 3) // 4) * 512


def _broadcast_size(a: Any, b: Any) -> Any:
    return b if a == 1 else a


def layout_of(state: TraceState, x: Any) -> int:
    """Returns a layout whose length is the integer `x`.

    If `x` does not follow from the inputs' lengths, the trace is specialized on its value.
    """
    graph, tape = state.graph, state.tape
    if type(x) is torch.SymInt:
        found = _symbolic(state, x.node.expr)
        return graph.size(int(x)) if found is None else found
    if type(x) is not ProxyNumber:
        return graph.size(max(-(2**61), min(operator.index(x), 2**61)))
    tape_index = proxy_number.tape_index_of(x)
    if tape_index in state.lengths:
        return state.lengths[tape_index]
    function, operands = tape.formulas.get(tape_index, (None, ()))
    if function is operator.neg:
        function, operands = operator.sub, (0, *operands)
    if function not in _LAYOUT_OPS:
        value = proxy_number.current(x)
        is_outer = type(value) is torch.SymInt and state.is_single_use
        return layout_of(state, value if is_outer else proxy_number.specialize(x))
    return length_op(state, _LAYOUT_OPS[function], *(layout_of(state, each) for each in operands))


def _symbolic(state: TraceState, expression: Any) -> int | None:
    """Rewrites a SymInt's sympy expression as layout ops on the inputs' lengths, or gives None."""
    if expression.is_Integer:
        return state.graph.size(int(expression))
    for layout, tape_index in enumerate(state.tape_indices):
        x = state.tape.values[tape_index]
        length: Any = x.shape[-1] if isinstance(x, Tensor) and x.dim() else None
        if type(length) is torch.SymInt and length.node.expr == expression:
            return layout if state.is_single_use and tape_index not in state.views else None
    op = _SYMPY_LAYOUT_OPS.get(type(expression).__name__)
    operands = [x for each in expression.args if (x := _symbolic(state, each)) is not None]
    if op is None or len(operands) < len(expression.args):
        return None
    return functools.reduce(functools.partial(length_op, state, op), operands)


def static_length(state: TraceState, layout: int) -> int | None:
    """Returns a layout's length if that is the same in every call, and otherwise None."""
    while (layout_op := state.graph.layout_op_of(layout)) and layout_op.length_of is not None:
        layout = layout_op.length_of
    if layout_op and layout_op.op == "broadcast":
        return 1 if all(static_length(state, each) == 1 for each in layout_op.args) else None
    if layout_op is None:
        return None if type(_input_size(state, state.tape_indices[layout], 0)) is ProxyNumber else 1
    return layout_op.number if layout_op.op == "size" else None


def length_op(state: TraceState, op: str, a: int, b: int) -> int:
    """Returns a layout whose length is `op` of those of `a` and `b`, with constants folded."""
    first, second = static_length(state, a), static_length(state, b)
    if first is not None and second is not None:
        return layout_of(state, _ARITHMETIC[op](first, second))
    if second == 0 and (op in ("add", "sub") or (op == "max" and _is_non_negative(state, a))):
        return a
    if first == 0 and op == "min" and _is_non_negative(state, b):
        return a
    return state.graph.layout_op(op, a, b)


def _is_non_negative(state: TraceState, layout: int) -> bool:
    """Whether a layout's length is known not to be negative."""
    layout_op = state.graph.layout_op_of(layout)
    if layout_op is None or layout_op.op not in ("size", *_ARITHMETIC):
        return True
    if layout_op.op in ("size", "sub"):
        return layout_op.op == "size" and layout_op.number >= 0
    return (any if layout_op.op == "max" else all)(
        _is_non_negative(state, each) for each in layout_op.args
    )


def bound(state: TraceState, index: Any, row: int) -> int:
    """Returns a slice's bound as a layout: counted from the end if negative, and clamped."""
    position, zero = layout_of(state, index), state.graph.size(0)
    layout_op = functools.partial(length_op, state)
    if _is_non_negative(state, position):
        return position if position == row else layout_op("min", position, row)
    if static_length(state, position) is not None:
        return layout_op("max", layout_op("add", row, position), zero)
    sign = layout_op("max", layout_op("min", position, zero), state.graph.size(-1))
    return layout_op(
        "min", layout_op("max", layout_op("sub", position, layout_op("mul", sign, row)), zero), row
    )
