"""Writes a program as text. parser.py reads it back.

The text is an argument of torchops.transform, so exported models store it. It is checked in full
before use and holds no source code. Version 2 is JSON. This program is `x.sum(-1, True) * 3`:

    {"version": 2,
     "inputs": ["float32"],                          nodes 0.. and layouts 0.. are the inputs
     "nodes": [["reduce", "float32", [0], "sum", [0, 2]],
               ["constant", "float32", [], "0x1.8p+1"],
               ["mul", "float32", [1, 2]]],          operation, dtype, operands, value, layouts
     "layouts": [["size", [], [1]],
                 ["resize", [0, 1], [-1]]],          operation, operands, constants
     "outputs": [[3, 2]]}                            node and layout

nodes.py and layouts.py list the operations. A node may leave out a trailing value or layouts.

Every later release must read every earlier version, and _migrations.py upgrades those. Adding an
operation needs no new version.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from torchops._dtypes import name_of
from torchops._program.layouts import LayoutOp
from torchops._program.nodes import Node, Output

VERSION = 2


def dumps(
    inputs: Sequence[torch.dtype],
    nodes: Sequence[Node],
    layouts: Sequence[LayoutOp],
    outputs: Sequence[Output],
) -> str:
    def entry(node: Node) -> list[Any]:
        value = node.value.hex() if isinstance(node.value, float) else node.value
        fields = [node.op, name_of(node.dtype), node.args, value, node.layouts]
        return fields[: 5 if node.layouts else 3 if value is None else 4]

    fields = {
        "version": VERSION,
        "inputs": [name_of(dtype) for dtype in inputs],
        "nodes": [entry(node) for node in nodes[len(inputs) :]],
        "layouts": layouts,
        "outputs": outputs,
    }
    return json.dumps(fields, separators=(",", ":"))
