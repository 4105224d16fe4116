"""Reads a program from its text (text_format.py), which may come from anywhere and is checked."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch

from torchops import _migrations
from torchops._dtypes import DTYPES, STORAGE_ONLY, is_narrow_float, name_of, wrap
from torchops._program.layouts import LayoutOp
from torchops._program.nodes import NUMBERS, Node, Output
from torchops._program.program import Program
from torchops._program.text_format import VERSION
from torchops._program.validation import check_program, is_valid_layout_op, is_valid_node, require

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
    is_known = type(version) is int and 1 <= version <= VERSION
    require(is_known, f"this torchops reads versions 1 to {VERSION}, got {version!r}")
    lists = ("inputs", "nodes", "layouts", "outputs")
    fits = fields.keys() == {"version", *lists} and all(type(fields[key]) is list for key in lists)
    require(fits, f"it must hold a version and the lists {', '.join(lists)}")
    require(fields["inputs"] and fields["outputs"], "it needs an input and an output")
    count = max(len(fields["nodes"]), len(fields["layouts"]))
    require(count <= MAX_NODES, f"it has more than {MAX_NODES} operations")

    fields = _migrations.upgrade_program(fields)

    inputs = tuple(_dtype(name) for name in fields["inputs"])
    layouts = tuple(_layout_op(x, k) for k, x in enumerate(fields["layouts"], len(inputs)))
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
    is_entry = isinstance(entry, list) and list(map(type, entry)) == [str, list, list]
    fits = is_entry and all(type(x) is int and abs(x) < 2**62 for x in entry[2])
    require(fits, f"{entry!r} is no operation on layouts")
    layout_op = LayoutOp(entry[0], _indices(entry[1], earlier), tuple(entry[2]))
    require(is_valid_layout_op(layout_op), f"{entry!r} is no operation on layouts")
    return layout_op


def _indices(entry: Any, count: int) -> tuple[int, ...]:
    valid = isinstance(entry, list) and all(type(k) is int and 0 <= k < count for k in entry)
    require(valid, f"{entry!r} is not a list of indices below {count}")
    return tuple(entry)


def _pair(entry: Any, first_count: int, second_count: int) -> tuple[int, int]:
    require(isinstance(entry, list) and len(entry) == 2, f"{entry!r} is not a pair")
    return _indices(entry[:1], first_count)[0], _indices(entry[1:], second_count)[0]


def _node(entry: Any, earlier: list[Node], layout_count: int) -> Node:
    """Parses one node, and checks it against its operands among the `earlier` nodes."""
    is_entry = isinstance(entry, list) and len(entry) in (3, 4, 5) and isinstance(entry[0], str)
    require(is_entry, f"{entry!r} is not an operation")
    op, dtype, args = entry[0], _dtype(entry[1]), _indices(entry[2], len(earlier))
    value, layouts = [*entry[3:], None][0], _indices([*entry[4:], []][0], layout_count)
    value = _number(value, dtype) if op in NUMBERS else value
    node = Node(op, dtype, args, tuple(value) if type(value) is list else value, layouts)
    fits = is_valid_node(node, [earlier[index] for index in args])
    require(fits, f"{entry!r} has the wrong operands, value or layouts")
    return node


def _number(value: Any, dtype: torch.dtype) -> bool | int | float:
    if dtype.is_floating_point:
        is_wide = isinstance(value, str) and not is_narrow_float(dtype)
        require(is_wide, f"{value!r} is not a float32 or float64 in hexadecimal")
        return float.fromhex(value)
    is_integer = dtype != torch.bool and type(value) is int and wrap(value, dtype) == value
    fits = is_integer or (dtype == torch.bool and type(value) is bool)
    require(fits, f"{value!r} is not a {name_of(dtype)}")
    return value  # type: ignore[no-any-return]
