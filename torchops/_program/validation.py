"""The rules that a parsed program must obey: the forms of its operations, and its limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchops._dtypes import FLOAT4, STORAGE_ONLY
from torchops._extension import native
from torchops._program.layouts import ARITHMETIC, LayoutOp
from torchops._program.nodes import CASTS, CODECS, INDEXED, MAX_STREAMS, NUMBERS, QUANT_VIEWS, Node
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Program

_F32, _I64, _U32 = torch.float32, torch.int64, torch.uint32
_FLOATS = (_F32, torch.float64)
_MAX_RANK = 64
# These are the numbers of operands of the layout ops that take a fixed number.
_ARITIES = {
    "size": 0,
    **dict.fromkeys(("dim", "permute", "filled", "even", "columns", "swizzled"), 1),
    **dict.fromkeys(("resize", "same", "aligned", *ARITHMETIC), 2),
    "scales": 3,
}
_LAYOUT_COUNTS = {
    **dict.fromkeys("noise custom expand keep index length spread unpairs unswizzle".split(), 1),
    **dict.fromkeys(("reduce", "reshape", "permute", *INDEXED, "blocks", "pairs", "swizzle"), 2),
    "slice": 3,
}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check_program(program: Program) -> None:
    """Checks the rules that concern the program as a whole, and raises ValueError."""
    computed = {program.nodes[index].op for index in program.computed}
    is_forward = computed.isdisjoint(("unknown", "refusal", "pullback"))
    require(is_forward, "a result is computed from what only a backward has")
    count, most = len(program.inputs + program.outputs), native.MAX_OPERANDS
    require(
        count + len(program.random_layouts) <= most, f"it has more than {most} inputs and outputs"
    )
    count, most = len(program.inputs) + len(program.constants), native.MAX_SLOTS
    require(count <= most, f"it has more than {most} inputs and constants")


def is_valid_layout_op(x: LayoutOp) -> bool:
    if x.op in ("dim", "resize", "join", "same", "filled"):
        fits = len(x.numbers) == 1 and _is_axis(x.numbers[0])
    elif x.op in ("size", "reshape"):
        fits = len(x.numbers) == 1 and (x.op == "size" or 0 <= x.numbers[0] <= _MAX_RANK)
    else:
        fits = _is_order(x.numbers) if x.op == "permute" else not x.numbers
    is_variadic = x.op == "broadcast" or (x.op in ("join", "reshape") and bool(x.args))
    return fits and (is_variadic or _ARITIES.get(x.op) == len(x.args))


def is_valid_node(node: Node, operands: Sequence[Node]) -> bool:
    """Checks a node's value, its number of layouts, and its dtype against its operands'."""
    op, dtype, value, types = node.op, node.dtype, node.value, [x.dtype for x in operands]
    layouts = len(types) + 1 if op == "cat" else _LAYOUT_COUNTS.get(op, 0)
    is_stored = op in ("bits", "reshape", *QUANT_VIEWS) or {dtype, *types}.isdisjoint(STORAGE_ONLY)
    if len(node.layouts) != layouts or not is_stored or not _is_valid_value(op, value):
        return False
    if op in PRIMITIVES:
        return PRIMITIVES[op].result_type(types) == dtype
    if op in CASTS:
        return len(types) == 1 or (types[1:] == [_U32] and dtype.is_floating_point)
    if op == "bits":
        return [x.itemsize for x in types] == [dtype.itemsize] and torch.bool not in (dtype, *types)
    if op == "pullback":
        return len(types) % 2 == 0 and all(x in _FLOATS for x in (dtype, *types))
    if op == "custom":
        roles = [x.op for x in operands[1:]]
        fits = roles == ["pullback", "unknown", "unknown"] and dtype in _FLOATS
        return fits and [types[0], *types[2:]] == [dtype] * 3
    signatures: dict[str, list[tuple[torch.dtype, ...]]] = {
        **CODECS,
        **dict.fromkeys((*NUMBERS, "unknown", "refusal"), [(dtype,)]),
        **dict.fromkeys(
            "reshape permute slice expand keep swizzle unswizzle".split(), [(dtype,) * 2]
        ),
        **dict.fromkeys(("index", "length"), [(_I64,)]),
        **dict.fromkeys(("blocks", "spread"), [(_F32, _F32)]),
        "reduce": [(x, x) for x in (*_FLOATS, torch.int32, _I64, torch.uint64)],
        "cat": [(dtype,) * max(layouts, 2)],
        **dict.fromkeys(INDEXED, [(x, _I64, x) for x in _FLOATS]),
        "noise": [(_I64, _U32)],
        "pairs": [(_U32, FLOAT4)],
        "unpairs": [(FLOAT4, _U32)],
    }
    require(op in signatures, f"the operation {op!r} is unknown")
    return (*types, dtype) in signatures[op]


def _is_valid_value(op: str, value: Any) -> bool:
    if op in ("cat", "index", "take", "scatter"):
        return _is_axis(value)
    if op in ("noise", "blocks", "spread"):
        return _is_within(value, *((0, MAX_STREAMS) if op == "noise" else (1, 2**62)))
    if op == "slice":
        is_pair = type(value) is tuple and len(value) == 2
        return is_pair and _is_axis(value[0]) and _is_within(value[1], 1, 2**62)
    if op in ("reduce", "permute"):
        return value in ("sum", "max", "min") if op == "reduce" else _is_order(value)
    return op in NUMBERS or type(value) is {"unknown": int, "refusal": str}.get(op, type(None))


def _is_within(value: Any, first: int, end: int) -> bool:
    return type(value) is int and first <= value < end


def _is_axis(value: Any) -> bool:
    return _is_within(value, -_MAX_RANK, 0)


def _is_order(axes: Any) -> bool:
    is_list = type(axes) is tuple and bool(axes) and all(map(_is_axis, axes))
    return is_list and sorted(axes) == list(range(-len(axes), 0))
