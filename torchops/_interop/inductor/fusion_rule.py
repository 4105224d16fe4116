"""Decides which calls Inductor fuses. docs/compile.md states the rule and the figures behind it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.partitioners import get_default_op_list
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torchops._dtypes import DTYPES, is_float8
from torchops._interop.inductor import program_calls, shuffles, support
from torchops._interop.inductor.program_calls import element_count, fake

aten = torch.ops.aten

# Up to this many elements, calling the operator costs more than Inductor's kernel can lose. On the
# H100, a fused call of 2^18 elements with no neighbour had 0.89 to 0.99 of the call's speed.
# So no call on CUDA counts as small.
SMALL = {"cuda": 0, "cpu": 2**12}
# A neighbour counts if the tensor that it shares is at least this fraction of the call's largest.
_MIN_SHARE = 1 / 4

OPERATORS = (*program_calls.BY_OPERATOR, *shuffles.BY_OPERATOR)
_OVER_LISTS = (torch.ops.torchops.cast_many.default, torch.ops.torchops.transform_many.default)
_ALSO_FUSIBLE = (
    *(aten.cat, aten.constant_pad_nd, aten.copy, aten.copy_, aten.embedding, aten.repeat),
    *(aten.select_scatter, aten.slice_scatter, torch.ops.prims.rev),
)


def fuses(node: fx.Node) -> bool:
    """Whether to fuse a call: it can be fused, and is small or has a fusible neighbour."""
    if not _can_fuse(node):
        return False
    results = program_calls.results(node)
    if node.target in _OVER_LISTS and len(found := program_calls.for_node(node)) > 1:
        return _each_has_a_neighbour(node, found)
    if _is_small(node):
        return True
    sources = [x for x in node.all_input_nodes if isinstance(fake(x), Tensor)]
    least = max(map(element_count, _tensors(node))) * _MIN_SHARE
    neighbours = [producer(x) for x in sources if element_count(fake(x)) >= least]
    for index, y in enumerate(results):
        neighbours += consumers(node, index) if element_count(y) >= least else ()
    return any(map(_is_fusible, neighbours))


def _each_has_a_neighbour(node: fx.Node, found: list[program_calls.ProgramCall]) -> bool:
    """Whether every item has a fusible neighbour, so that fusing it adds no launch."""
    results, width = program_calls.results(node), len(found[0].program.outputs)
    read_by_one = {
        user.args[1] // width  # type: ignore[operator]
        for user in node.users
        if user.target is operator.getitem and any(map(_is_fusible, consumers(user)))
    }

    def has_producer(index: int, x: fx.Node) -> bool:
        is_as_large = element_count(fake(x)) >= element_count(results[index * width])
        return is_as_large and _is_fusible(producer(x))

    others = ((index, call) for index, call in enumerate(found) if index not in read_by_one)
    return all(any(has_producer(index, x) for x in call.inputs) for index, call in others)


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def producer(node: Any) -> Any:
    """Returns the node that computes `node`'s data, looking through views."""
    while _is_view(node):
        node = node.args[0]
    return node


def consumers(node: fx.Node, result: int | None = None) -> Iterator[fx.Node]:
    """Yields the users of a node's results, or of one result, looking through views."""
    for user in node.users:
        if user.target is operator.getitem and result not in (None, user.args[1]):
            continue
        yield from consumers(user) if _is_view(user) else [user]


@functools.cache
def _fusible_operators() -> set[Any]:
    return {*get_default_op_list().fusible_ops, *_ALSO_FUSIBLE}


def _is_fusible(node: fx.Node) -> bool:
    if node.target in OPERATORS:
        return _can_fuse(node)
    return getattr(node.target, "overloadpacket", None) in _fusible_operators()


def _tensors(node: fx.Node) -> list[Tensor]:
    given = map(fake, node.all_input_nodes)
    return [*program_calls.results(node), *(x for x in given if isinstance(x, Tensor))]


def _is_small(node: fx.Node) -> bool:
    tensors = _tensors(node)
    return max(map(element_count, tensors)) <= SMALL[tensors[0].device.type]


def _can_fuse(node: fx.Node) -> bool:
    """Whether Inductor computes the call exactly and, unless it is small, no slower."""
    if not program_calls.results(node):
        return False
    tensors = _tensors(node)
    device = tensors[0].device.type
    if not support.settings_are_exact(device) or has_free_unbacked_symbols(tensors):
        return False
    if any(x.is_neg() or element_count(x) == 0 for x in tensors):
        return False
    if node.target in shuffles.BY_OPERATOR:
        dtype, *others = {x.dtype for x in tensors}
        is_scalar = device == "cpu" and dtype in support.SCALAR_ON_CPU
        return not others and dtype in DTYPES and not is_float8(dtype) and not is_scalar
    found = program_calls.for_node(node)
    if not found or not all(support.is_exact(call, device) for call in found):
        return False
    if device == "cpu" and any(map(support.reduces, found)) and _reads_what_is_overwritten(node):
        return False
    return _is_small(node) or not any(support.is_slower(call, device) for call in found)


def _reads_what_is_overwritten(node: fx.Node) -> bool:
    """Whether the graph writes in place to a tensor that the call's loops may load.

    Inductor's C++ backend fuses the loops around a reduction, and takes every user of a buffer for
    a reader of it. It fails with a KeyError on a write that only has to wait for that buffer.
    """
    writes = node.graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {producer(write.args[0]) for write in writes}
    seen, pending = set(), list(node.all_input_nodes) if written else []
    while pending:
        if (source := producer(pending.pop())) not in seen:
            seen.add(source)
            if source.target in OPERATORS or _is_fusible(source):
                pending += source.all_input_nodes
    return not written.isdisjoint(seen)
