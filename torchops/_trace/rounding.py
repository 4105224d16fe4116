"""Half-precision values as eager torch has them, which is rounded after every operation.

A trace computes them in float32, and marks each place where eager torch would round. A finished
program has no marks.
"""

from __future__ import annotations

import torch

from torchops._dtypes import is_narrow_float
from torchops._program.graph import MARK, Value
from torchops._program.program import Node


def marked(x: Value, dtype: torch.dtype) -> Value:
    """`x` is the value of a tensor of that dtype."""
    node = x.graph.nodes[x.index]
    if not is_narrow_float(dtype) or x.dtype != torch.float32 or node.op == MARK:
        return x
    return x.graph.add(Node(MARK, x.dtype, (x.index,), dtype))


def stepwise(x: Value) -> Value:
    """The same formula, with a rounding at each mark. Other uses of its parts stay as they are."""
    graph, reached, pending = x.graph, set[int](), [x.index]
    while pending:
        # The backward of an autograd.Function names that Function's nodes, so they are not copied.
        if (at := pending.pop()) not in reached and graph.nodes[at].op != "custom":
            reached.add(at)
            pending += graph.nodes[at].args
    made: dict[int, int] = {}
    for at in sorted(reached):
        node = graph.nodes[at]
        args = tuple(made.get(arg, arg) for arg in node.args)
        if node.op == MARK:
            made[at] = Value(graph, args[0]).to(node.value).to(node.dtype).index
        elif args != node.args:
            made[at] = graph.add(node._replace(args=args)).index
    return Value(graph, made.get(x.index, x.index))
