"""Writes a program as text. parser.py reads it back.

The text is an argument of torchops.transform, so exported models store it. It is checked in full
before use and holds no source code. Version 1 is JSON:

    {"version": 1,
     "inputs": ["float16"],                    nodes 0.. and layouts 0.. are the inputs
     "nodes": [["cast", "float32", [0]],       operation, dtype, earlier nodes, and for some a value
               ["constant", "float32", [], "0x1.8p+1"],
               ["mul", "float32", [1, 2]],
               ["cast", "float16", [3]]],
     "layouts": [],                            see layouts.py; a broadcast lists only its operands
     "outputs": [[4, 0]]}                      node and layout

nodes.py lists the operations.

Every later release must read every earlier version. Adding an operation needs no new version.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from torchops._dtypes import name_of
from torchops._program.layouts import LayoutOp
from torchops._program.nodes import Node, Output

VERSION = 1


def dumps(
    inputs: Sequence[torch.dtype],
    nodes: Sequence[Node],
    layouts: Sequence[LayoutOp],
    outputs: Sequence[Output],
) -> str:
    def entry(node: Node) -> list[Any]:
        value = node.value.hex() if isinstance(node.value, float) else node.value
        return [node.op, name_of(node.dtype), node.args, *([] if value is None else [value])]

    fields = {
        "version": VERSION,
        "inputs": [name_of(dtype) for dtype in inputs],
        "nodes": [entry(node) for node in nodes[len(inputs) :]],
        "layouts": [layout_op.entry() for layout_op in layouts],
        "outputs": outputs,
    }
    return json.dumps(fields, separators=(",", ":"))
