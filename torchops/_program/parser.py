"""Reads a program from its text (text_format.py), which may come from anywhere and is checked."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch

from torchops._dtypes import DTYPES, STORAGE_ONLY, is_narrow_float, name_of, wrap
from torchops._program.layouts import LayoutOp
from torchops._program.nodes import (
    BLOCK_OPS,
    CASTS,
    CODECS,
    FIRST_LAYOUT,
    MAX_STREAMS,
    NUMBERS,
    Node,
    Output,
)
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Program
from torchops._program.text_format import VERSION
from torchops._program.validation import (
    COMPUTE_FLOATS,
    check_program,
    is_valid_block_op,
    is_valid_row_op,
    require,
)

# A traced function stays far below this, which leaves room for its derivatives.
MAX_NODES = 200_000
_BY_NAME = {name_of(dtype): dtype for dtype in (*DTYPES, *STORAGE_ONLY)}


@functools.lru_cache(maxsize=256)
def parse(text: str | bytes) -> Program:
    """Reads and checks a program. Anything malformed is a ValueError."""
    try:
        require(len(text) <= 100 * MAX_NODES, "it is too long")
        return _parse(json.loads(text))
    except (ValueError, RecursionError, OverflowError) as error:
        raise ValueError(f"torchops.transform: program is not valid: {error}") from None


def _parse(fields: Any) -> Program:
    require(isinstance(fields, dict), "it must be a JSON object")
    version = fields.get("version")
    require(
        type(version) is int and version == VERSION,
        f"this torchops reads version {VERSION}, got {version!r}",
    )
    lists = ("inputs", "nodes", "layouts", "outputs")
    require(
        fields.keys() == {"version", *lists}
        and all(isinstance(fields[key], list) for key in lists),
        f"it must hold a version and the lists {', '.join(lists)}",
    )
    require(fields["inputs"] and fields["outputs"], "it needs an input and an output")
    require(
        max(len(fields["nodes"]), len(fields["layouts"])) <= MAX_NODES,
        f"it has more than {MAX_NODES} operations",
    )

    inputs = tuple(_dtype(name) for name in fields["inputs"])
    layouts = tuple(
        _layout_op(entry, index) for index, entry in enumerate(fields["layouts"], len(inputs))
    )
    layout_count = len(inputs) + len(layouts)
    nodes = [Node("input", dtype) for dtype in inputs]
    for entry in fields["nodes"]:
        nodes.append(_node(entry, nodes, layout_count))
    outputs = tuple(Output(*_pair(entry, len(nodes), layout_count)) for entry in fields["outputs"])

    program = Program(inputs, tuple(nodes), layouts, outputs)
    check_program(program)
    return program


def _dtype(name: Any) -> torch.dtype:
    require(isinstance(name, str) and name in _BY_NAME, f"{name!r} is not a supported dtype")
    return _BY_NAME[name]


def _layout_op(entry: Any, earlier: int) -> LayoutOp:
    layout_op = LayoutOp.read(entry, earlier)
    if layout_op is None:
        raise ValueError(f"{entry!r} is no operation on layouts with indices below {earlier}")
    return layout_op


def _indices(entry: Any, count: int) -> tuple[int, ...]:
    valid = isinstance(entry, list) and all(
        type(index) is int and 0 <= index < count for index in entry
    )
    require(valid, f"{entry!r} is not a list of indices below {count}")
    return tuple(entry)


def _pair(entry: Any, first_count: int, second_count: int) -> tuple[int, int]:
    require(isinstance(entry, list) and len(entry) == 2, f"{entry!r} is not a pair")
    return _indices(entry[:1], first_count)[0], _indices(entry[1:], second_count)[0]


def _node(entry: Any, earlier: list[Node], layout_count: int) -> Node:
    """Parses one node, and checks it against its operands among the `earlier` nodes."""
    require(
        isinstance(entry, list) and len(entry) in (3, 4) and isinstance(entry[0], str),
        f"{entry!r} is not an operation",
    )
    op, dtype, args = entry[0], _dtype(entry[1]), _indices(entry[2], len(earlier))
    types = [earlier[index].dtype for index in args]
    require(
        (len(entry) == 4) == (op in (*NUMBERS, *FIRST_LAYOUT, "unknown", "refusal")),
        f"{entry!r} has a missing or stray value",
    )
    value: Any = None
    if op not in ("bits", *BLOCK_OPS) and not {dtype, *types}.isdisjoint(STORAGE_ONLY):
        fits = False
    elif op in CODECS:
        fits = (*types, dtype) in CODECS[op]
    elif op in BLOCK_OPS:
        value, first = _indices(entry[3], 2**62), FIRST_LAYOUT[op]
        _indices(entry[3][first:], layout_count)
        fits = 0 not in value[:first] and is_valid_block_op(op, dtype, types, len(value) - first)
    elif op in NUMBERS:
        fits, value = not args, _number(entry[3], dtype)
    elif op == "noise":
        fits, value = (
            types == [torch.int64] and dtype == torch.uint32,
            _pair(entry[3], MAX_STREAMS, layout_count),
        )
    elif op == "bits":
        fits = [x.itemsize for x in types] == [dtype.itemsize] and torch.bool not in (dtype, *types)
    elif op in ("unknown", "refusal"):
        value = entry[3]
        fits = not args and type(value) is (int if op == "unknown" else str)
    elif op == "pullback":
        fits = len(args) % 2 == 0 and all(x in COMPUTE_FLOATS for x in (dtype, *types))
    elif op == "custom":
        value = _pair(entry[3], 2, layout_count)
        roles = [earlier[index].op for index in args[1:]]
        fits = roles == ["pullback", "unknown", "unknown"] and dtype in COMPUTE_FLOATS
        fits = fits and [types[0], *types[2:]] == [dtype] * 3
    elif op in FIRST_LAYOUT:
        value = _indices(entry[3], layout_count)
        fits = is_valid_row_op(op, dtype, types, len(value))
    elif op in CASTS:
        fits = len(args) == 1 or (types[1:] == [torch.uint32] and dtype.is_floating_point)
    else:
        require(op in PRIMITIVES, f"the operation {op!r} is unknown")
        fits = PRIMITIVES[op].result_type(types) == dtype
    require(fits, f"{entry!r} has the wrong number or types of operands")
    return Node(op, dtype, args, value)


def _number(value: Any, dtype: torch.dtype) -> bool | int | float:
    if dtype.is_floating_point:
        require(
            isinstance(value, str) and not is_narrow_float(dtype),
            f"{value!r} is not a float32 or float64 in hexadecimal",
        )
        return float.fromhex(value)
    fits = (
        type(value) is bool
        if dtype == torch.bool
        else type(value) is int and wrap(value, dtype) == value
    )
    require(fits, f"{value!r} is not a {name_of(dtype)}")
    return value  # type: ignore[no-any-return]
