"""Reproduces eager torch's half-precision values, which are rounded after every operation.

A trace computes them in float32, and marks each place where eager torch would round. A finished
program has no marks.
"""

from __future__ import annotations

import torch

from torchops._dtypes import is_narrow_float
from torchops._program.graph import ROUNDING_MARK, Value
from torchops._program.nodes import Node


def marked(x: Value, dtype: torch.dtype) -> Value:
    """Marks `x` as rounded to `dtype` in eager torch, if that is a float narrower than float32."""
    node = x.graph.nodes[x.index]
    if not is_narrow_float(dtype) or x.dtype != torch.float32 or node.op == ROUNDING_MARK:
        return x
    return x.graph.add(Node(ROUNDING_MARK, x.dtype, (x.index,), dtype))


def eager_rounded(x: Value) -> Value:
    """Copies the expression for `x` with a rounding at each mark. Other uses are unaffected."""
    graph, reached, pending = x.graph, set[int](), [x.index]
    while pending:
        # The backward of an autograd.Function names that Function's nodes, so they are not copied.
        if (index := pending.pop()) not in reached and graph.nodes[index].op != "custom":
            reached.add(index)
            pending += graph.nodes[index].args
    replacements: dict[int, int] = {}
    for index in sorted(reached):
        node = graph.nodes[index]
        args = tuple(replacements.get(arg, arg) for arg in node.args)
        if node.op == ROUNDING_MARK:
            replacements[index] = Value(graph, args[0]).to(node.value).to(node.dtype).index
        elif args != node.args:
            replacements[index] = graph.add(node._replace(args=args)).index
    return Value(graph, replacements.get(x.index, x.index))
