"""Sizes in a traced function.

A size is a Number on the tape, so fn can compute with it and branch on it. Where it bounds a slice,
the arithmetic that made it becomes steps of the program, which then serves every length.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._trace import number
from torchops._trace.number import Number
from torchops._trace.recording import Recording, Symbol

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "min": torch.sym_min,
    "max": torch.sym_max,
}
_STEPS = {function: name for name, function in _ARITHMETIC.items()}
_SYMBOLIC_STEPS = {
    **{name.capitalize(): name for name in ("add", "mul", "mod", "min", "max")},
    **{"FloorDiv": "floordiv", "CleanDiv": "floordiv", "PythonMod": "mod"},
}


def shape(trace: Recording, x: Symbol) -> tuple[Any, ...]:
    backs = reversed(range(x.dropped, x.rank + x.dropped))
    sizes = tuple(size(trace, x.layout, back) for back in backs)
    if not x.real:
        return sizes
    # A compiler guards its own sizes, and they stay symbolic.
    return torch.Size(map(number.current if trace.is_for_one_call else number.pinned, sizes))


def size(trace: Recording, layout: int, back: int = 0) -> Any:
    """A Number or an int, for the dimension that lies `back` before the last."""
    if (layout, back) not in trace.sizes:
        found = trace.sizes[layout, back] = _size(trace, layout, back)
        if type(found) is Number and back == 0:
            trace.lengths.setdefault(number.place_of(found), layout)
    return trace.sizes[layout, back]


def _size(trace: Recording, layout: int, back: int) -> Any:
    step = trace.graph.step_of(layout)
    if step is None:
        return _input_size(trace, trace.places[layout], back)
    if step.op == "swizzled":
        matrix = (size(trace, step.args[0], each) for each in (1, 0))
        return 1 if back else number.derive_quietly(_swizzled, *matrix)
    if back or step.op == "broadcast":
        sizes = [size(trace, each, back) for each in step.shaping]
        moving = [x for x in sizes if type(x) is Number or x != 1] or [1]
        return functools.reduce(functools.partial(number.derive_quietly, _wider), moving)
    if step.length_of is not None:
        return size(trace, step.length_of)
    if step.op == "size":
        return step.number
    function = functools.partial(number.derive_quietly, _ARITHMETIC.get(step.op, operator.add))
    return functools.reduce(function, (size(trace, each) for each in step.args))


def _input_size(trace: Recording, place: int, back: int) -> Any:
    if place in trace.views:
        source, added = trace.views[place]
        return 1 if back == added else _input_size(trace, source, back - (back > added))
    if back >= trace.rank_at(place):
        return 1
    return Number(trace.tape, trace.tape.step(lambda x: x.shape[-1 - back], [place], quiet=True))


def _swizzled(rows: Any, columns: Any) -> Any:
    return (rows + 127) // 128 * ((columns + 3) // 4) * 512


def _wider(a: Any, b: Any) -> Any:
    return b if a == 1 else a


def layout_of(trace: Recording, x: Any) -> int:
    """An integer as a layout. The trace depends on the value of one that lengths do not give."""
    graph, tape = trace.graph, trace.tape
    if type(x) is torch.SymInt:
        found = _symbolic(trace, x.node.expr)
        return graph.size(int(x)) if found is None else found
    if type(x) is not Number:
        return graph.size(max(-(2**61), min(operator.index(x), 2**61)))
    place = number.place_of(x)
    if place in trace.lengths:
        return trace.lengths[place]
    function, operands = tape.formulas.get(place, (None, ()))
    if function is operator.neg:
        function, operands = operator.sub, (0, *operands)
    if function not in _STEPS:
        value = number.current(x)
        is_outer = type(value) is torch.SymInt and trace.is_for_one_call
        return layout_of(trace, value if is_outer else number.pinned(x))
    return combined(trace, _STEPS[function], *(layout_of(trace, each) for each in operands))


def _symbolic(trace: Recording, expression: Any) -> int | None:
    """A compiler's size, in terms of the inputs' lengths."""
    if expression.is_Integer:
        return trace.graph.size(int(expression))
    for layout, place in enumerate(trace.places):
        x = trace.tape.values[place]
        length: Any = x.shape[-1] if isinstance(x, Tensor) and x.dim() else None
        if type(length) is torch.SymInt and length.node.expr == expression:
            return layout if trace.is_for_one_call and place not in trace.views else None
    op = _SYMBOLIC_STEPS.get(type(expression).__name__)
    operands = [x for each in expression.args if (x := _symbolic(trace, each)) is not None]
    if op is None or len(operands) < len(expression.args):
        return None
    return functools.reduce(functools.partial(combined, trace, op), operands)


def fixed(trace: Recording, layout: int) -> int | None:
    """Its length, if that is the same in every call."""
    while (step := trace.graph.step_of(layout)) and step.length_of is not None:
        layout = step.length_of
    if step and step.op == "broadcast":
        return 1 if all(fixed(trace, each) == 1 for each in step.args) else None
    if step is None:
        return None if type(_input_size(trace, trace.places[layout], 0)) is Number else 1
    return step.number if step.op == "size" else None


def combined(trace: Recording, op: str, a: int, b: int) -> int:
    first, second = fixed(trace, a), fixed(trace, b)
    if first is not None and second is not None:
        return layout_of(trace, _ARITHMETIC[op](first, second))
    if second == 0 and (op in ("add", "sub") or (op == "max" and _is_natural(trace, a))):
        return a
    if first == 0 and op == "min" and _is_natural(trace, b):
        return a
    return trace.graph.step(op, a, b)


def _is_natural(trace: Recording, layout: int) -> bool:
    """Whether it is known not to be negative."""
    step = trace.graph.step_of(layout)
    if step is None or step.op not in ("size", *_ARITHMETIC):
        return True
    if step.op in ("size", "sub"):
        return step.op == "size" and step.number >= 0
    return (any if step.op == "max" else all)(_is_natural(trace, each) for each in step.args)


def bound(trace: Recording, index: Any, row: int) -> int:
    """A slice's bound as Python takes it: from the end if negative, and within the row."""
    at, zero = layout_of(trace, index), trace.graph.size(0)
    step = functools.partial(combined, trace)
    if _is_natural(trace, at):
        return at if at == row else step("min", at, row)
    if fixed(trace, at) is not None:
        return step("max", step("add", row, at), zero)
    sign = step("max", step("min", at, zero), trace.graph.size(-1))
    return step("min", step("max", step("sub", at, step("mul", sign, row)), zero), row)
