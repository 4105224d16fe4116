"""Sorts torch's functions: those that a kernel fuses, those that stay calls, and the rest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import STORED_AS
from torchops._float8.linear import float8_linear
from torchops._fuse.steps import graph, sizes
from torchops._fuse.steps.graph import Kind, Node
from torchops._trace import calls, names

ITEM = "item of"  # This names a node that picks one of a call's results.
EXPERTS = "experts"  # This names a call of a module of stacked experts.
QUANTIZED_WEIGHT = "quantised weight"  # This names the making of a LazyWeight from its parts.
NORMS = frozenset("layer_norm rms_norm group_norm".split())
REDUCTIONS = NORMS | set(
    """sum mean amax amin var std norm linalg_norm linalg_vector_norm normalize softmax log_softmax
    logsumexp""".split()
)
# These give a view or a copy, as their operand's strides allow.
MAY_ALIAS = frozenset("reshape reshape_as flatten contiguous".split())
_VIEWS = MAY_ALIAS | set(
    """view view_as unflatten squeeze unsqueeze transpose swapaxes permute movedim t T mT expand
    expand_as broadcast_to __getitem__ narrow select chunk split split_with_sizes unbind""".split()
)
_SHAPE_KEEPING = NORMS | {"softmax", "log_softmax", "normalize", "dropout"}
_ROW_KERNELS = ("layer_norm", "softmax", "log_softmax")
_JOINS = frozenset("cat concat concatenate stack glu".split())
PRODUCTS = frozenset("linear addmm matmul __matmul__ mm".split())
CONVOLUTIONS = frozenset(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
DRAWS = frozenset("rand randn rand_like randn_like".split())
# These run only with a `device`, since a trace hides the mode that sets the default one.
FACTORIES = frozenset("arange zeros ones full rand randn".split())
# These change no operand, so a trace may run them. They stay calls of their own.
_CALLS = CONVOLUTIONS.union(
    DRAWS,
    FACTORIES,
    """bmm baddbmm einsum outer scaled_dot_product_attention pad interpolate repeat roll flip tril
    repeat_interleave triu topk max min argmax cumsum gather index_select detach data avg_pool1d
    avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d pixel_shuffle view_as_real view_as_complex
    new_zeros new_ones new_full embedding""".split(),
)
_KNOWN = REDUCTIONS | _VIEWS | _SHAPE_KEEPING | _JOINS | PRODUCTS | _CALLS | names.CONVERSIONS


def is_known(name: str) -> bool:
    return name in _KNOWN or names.resolve(name) is not None


def can_run(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call changes nothing, and does not depend on a mode that a trace hides."""
    if kwargs.get("requires_grad"):
        return False
    if name == "embedding":
        return "max_norm" in kwargs and kwargs["max_norm"] is None
    if name in FACTORIES or name in names.SCALAR_FACTORIES:
        is_placed = name in FACTORIES and kwargs.get("device") is not None
        return is_placed or bool(calls.scalar_factory(name, args, kwargs))
    return is_known(name)


def classify(node: Node, is_view: bool) -> None:
    """Gives a recorded call with one result its kind and its shape rule."""
    name, inputs = node.name, node.inputs
    is_elementwise = name not in _KNOWN
    if name in _SHAPE_KEEPING or name in names.CONVERSIONS:
        node.shape_rule = graph.first_rule
    elif name == "scaled_dot_product_attention":
        node.shape_rule = graph.attention_rule
    elif is_elementwise and name != "prelu" and (name != "where" or len(node.args) > 1):
        node.shape_rule = graph.broadcast_rule

    if not all(map(_is_fusible, (node, *inputs))) or name in _CALLS or name in PRODUCTS:
        return
    if name in _VIEWS:
        has_indices = name == "__getitem__" and len(inputs) > 1
        if not has_indices and node.dtype == inputs[0].dtype and (is_view or name in MAY_ALIAS):
            node.kind = Kind.VIEW if is_view else Kind.CHEAP
    elif name in names.CONVERSIONS:
        converts = node.dtype != inputs[0].dtype and "memory_format" not in node.kwargs
        if converts and node.device == inputs[0].device:
            node.become(cast(inputs[0], node.dtype, node.example))
    elif (
        name in _ROW_KERNELS and (1, *node.example.shape)[-1] < sizes.SHORTEST_ROW[node.device.type]
    ):
        return
    # Integers stay with torch, which raises where transform wraps or gives 0.
    elif not is_view and (node.dtype.is_floating_point or node.dtype == torch.bool):
        node.kind = Kind.CHEAP


def cast(x: Node, dtype: torch.dtype, example: Tensor | None = None) -> Node:
    if example is None:
        strides, step = [0] * x.example.dim(), 1
        for axis in sorted(reversed(range(len(strides))), key=x.example.stride):
            strides[axis], step = step, step * x.example.shape[axis]
        example = torch.empty_strided(x.example.shape, strides, dtype=dtype, device="meta")
    return derived(Kind.CHEAP, Tensor.to, (x, dtype), example, graph.first_rule)


def derived(
    kind: Kind, func: Any, args: tuple[Any, ...], example: Tensor, rule: Any = None
) -> Node:
    """Returns a node for a call that a rewrite adds."""
    inputs = graph.nodes_in(args)
    requires_grad = torch.is_grad_enabled() and example.is_floating_point()
    requires_grad = requires_grad and any(x.requires_grad for x in inputs)
    name = names.name_of(func)
    return Node(kind, name, func, args, example, inputs[0].device, requires_grad, shape_rule=rule)


def is_cast(node: Node) -> bool:
    return node.kind is Kind.CHEAP and node.func is Tensor.to


def is_float8(node: Node) -> bool:
    return node.kind is Kind.PRODUCT and node.func is float8_linear


def _is_fusible(node: Node) -> bool:
    is_on_a_device = node.device.type in ("cpu", "cuda")
    return is_on_a_device and node.dtype in STORED_AS and node.example.numel() > 0
