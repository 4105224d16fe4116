"""Changes the layouts of a graph's intermediate tensors. Its results keep those of stock torch."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from torchops._fuse.steps import graph, operations, sizes
from torchops._fuse.steps.graph import Kind, Node, Shapes

_ATTENTION = "scaled_dot_product_attention"
_ATTENTION_ALIGNMENT = 8  # The fused attention kernels need strides that are multiples of this.


def suit_attention(outputs: list[Node]) -> None:
    """Gives attention its operands as its fused kernels take them, and with no copy in front."""
    returned = {node.root for node in outputs}
    for node in graph.ordered(outputs):
        if node.name == _ATTENTION and node not in returned:
            node.args = (*map(_uncopied, node.args[:3]), *node.args[3:])
            mask = node.kwargs.get("attn_mask")
            # With such a mask, as T5's position bias is, torch falls back on float32 matmuls.
            if mask is not None and node.device.type == "cuda" and _has_strided_rows(mask):
                node.kwargs = node.kwargs | {"attn_mask": _row_major(mask, Kind.OTHER)}


def suit_norms(outputs: list[Node], shapes: Shapes) -> None:
    """Transposes a stream whose rows are strided once, so that its norms read adjacent elements."""
    nodes, normed = graph.ordered(outputs), set[Node]()
    for node in reversed(nodes):
        if node.kind is Kind.CHEAP and (node in normed or _reduces_rows(node)):
            normed.update(x for x in node.inputs if _has_strided_rows(x))
    sources = [x for x in normed if x.kind is not Kind.CHEAP and sizes.is_large(shapes, [x])]
    moved = {x: _row_major(x, Kind.COPY) for x in sources}
    returned = {node.root for node in outputs}
    for node in nodes:
        if node.kind is not Kind.CHEAP or moved.keys().isdisjoint(node.inputs):
            continue
        args, kwargs = graph.mapped(
            (node.args, node.kwargs), lambda x: moved.get(x, x) if type(x) is Node else x
        )
        node.args, node.kwargs = args, kwargs
        if _has_strided_rows(node) and node in returned:
            inner = replace(node, example=_contiguous(node), is_observed=False)
            moved.update({} if node.is_observed else {node: inner})
            rule = graph.first_rule
            node.become(operations.derived(Kind.COPY, Tensor.clone, (inner,), node.example, rule))
        elif _has_strided_rows(node):
            node.example, moved[node] = _contiguous(node), node


def _uncopied(x: Node) -> Node:
    if x.name != "contiguous" or x.kind is not Kind.CHEAP or x.is_observed:
        return x
    *outer, last = x.args[0].example.stride()
    is_taken = last == 1 and all(n and n % _ATTENTION_ALIGNMENT == 0 for n in outer)
    return x.args[0] if is_taken else x  # type: ignore[no-any-return]


def _reduces_rows(node: Node) -> bool:
    if node.name in ("layer_norm", "rms_norm"):
        return True
    numbers = [x for x in graph.leaves((node.args, node.kwargs)) if type(x) is int]
    return node.name in operations.REDUCTIONS - operations.NORMS and numbers == [-1]


def _has_strided_rows(node: Node) -> bool:
    x = node.example
    return bool(x.dim() > 1 and x.shape[-1] > 1 and x.stride(-1) > 1 and all(x.stride()))


def _contiguous(node: Node) -> Tensor:
    return torch.empty(node.example.shape, dtype=node.dtype, device="meta")


def _row_major(x: Node, kind: Kind) -> Node:
    return operations.derived(kind, Tensor.contiguous, (x,), _contiguous(x), graph.first_rule)
