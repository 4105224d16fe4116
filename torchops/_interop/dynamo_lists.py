"""transform_many under torch.compile, without a graph break. Imported only while compiling.

It works as transform does (dynamo.py), but the inner graph holds `fn` once for each item. Each
item's subgraph is traced on its own, and one operator call takes them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._interop import dynamo, lists
from torchops._trace.lists import Args, item_of, merged


def transform_many(
    eager: Callable[..., Any], fn: Callable[..., Any], args: Args, calls: list[Args], out: Any
) -> Any:
    if not is_dynamo_compiling():  # Something in `fn` broke the graph.
        return torch.compiler.disable(eager)(fn, *args, out=out)
    tensors = [[x for x in call if isinstance(x, Tensor)] for call in calls]
    sizes = [[size for x in item_tensors for size in x.shape] for item_tensors in tensors]
    outs = out
    if isinstance(out, list | tuple):
        outs = [list(y) if isinstance(y, list | tuple) else y for y in out]

    def body() -> Any:
        rows = []
        for index, call in enumerate(calls):
            proxies = list(dynamo.enter(tensors[index], sizes[index]))
            results = fn(*[proxies.pop(0) if isinstance(x, Tensor) else x for x in call])
            copies = tuple(dynamo.leave(results, outs if index == 0 else None))
            rows.append(copies[0] if isinstance(results, Tensor) else copies)
        return rows

    rows = dynamo.without_autocast(_fused, body, tensors[0][0].device.type)
    if isinstance(rows[0], Tensor):
        return list(rows if out is None else out)
    if out is not None:
        return tuple([list(column) for column in out])
    return tuple([[row[j] for row in rows] for j in range(len(rows[0]))])


skip_code(transform_many.__code__)


def _item_subgraphs(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Splits the graph into each item's nodes, which end at its outermost `leave`."""
    nodes, depth = [], 0
    for node in graph.nodes:
        nodes += [node] if node.op != "placeholder" else []
        depth += (node.target is dynamo.enter) - (node.target is dynamo.leave)
        if node.target is dynamo.leave and depth == 0:
            yield nodes
            nodes = []


def _fused(module: fx.GraphModule) -> Callable[..., Any]:
    """Returns a function that traces each item's subgraph, and makes one call for all items."""

    def call(*operands: Any) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        placeholders, draw = set(values), functools.cache(arguments.draw_seed)
        singles = []
        numbers: dict[object, Any] = {}
        outs = []
        for place, nodes in enumerate(_item_subgraphs(module.graph)):
            read = dict.fromkeys(
                x for node in nodes for x in node.all_input_nodes if x in placeholders
            )
            item_operands = [values[x] for x in read]
            trace, out = dynamo.record(
                item_operands, functools.partial(_run, module, nodes, values)
            )
            _, item = item_of([trace], tuple(item_operands), place, draw)  # type: ignore[misc]
            # Each item computes a shared symbolic number anew. Merge them, or each would become a
            # tensor.
            inputs = [
                x if isinstance(x, Tensor) else numbers.setdefault((type(x), repr(x)), x)
                for x in item.inputs
            ]
            singles.append((trace, item._replace(inputs=inputs)))
            outs.append(out)
        results = lists.run(merged(singles), outs[0])
        columns = results if isinstance(results, tuple) else (results,)
        return tuple(y for row in zip(*columns, strict=True) for y in row)

    return call


def _run(module: fx.GraphModule, nodes: list[fx.Node], values: Any, tracer: Any) -> Any:
    interpreter = dynamo.Interpreter(module, tracer)
    interpreter.env = values
    for node in nodes:
        values[node] = interpreter.run_node(node)
    return values[nodes[-1]]
