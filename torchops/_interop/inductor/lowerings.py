"""Registers the operators' Inductor lowerings. An unfused call falls back to the operator."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import pointwise_ops
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from torchops._interop.inductor import fusion_rule, operands, program_calls, programs, shuffles


def register(fuses: bool) -> None:
    # AOTAutograd's partitioner may recompute the operators in this list, and need not save their
    # results.
    cheap, ours = pointwise_ops(), [op.overloadpacket for op in fusion_rule.OPERATORS]
    cheap[:] = [op for op in cheap if op not in ours] + ours * fuses
    for op in fusion_rule.OPERATORS:
        lowering.register_lowering(op, type_promotion_kind=None)(_lowered if fuses else _called)


def _lowered(*args: Any, **kwargs: Any) -> Any:
    node = V.graph.current_node
    try:
        if fusion_rule.fuses(node):
            if node.target in shuffles.BY_OPERATOR:
                return shuffles.BY_OPERATOR[node.target](*args, **kwargs)
            return _fused(node)
    except (AttributeError, TypeError, AssertionError, NotImplementedError) as error:
        message = f"torchops: Inductor could not fuse {node.target}, and will call it ({error!r})"
        warnings.warn(message, stacklevel=1)
    return _called(*args, **kwargs)


def _fused(node: fx.Node) -> Any:
    examples, results = _examples(node), program_calls.results(node)
    boxes: list[Any] = []
    for call in program_calls.for_node(node):
        if not call.program.is_elementwise or len(call.program.outputs) > 1:
            for x in call.inputs:
                V.graph.env[x].mark_reuse(2)
        result_indices = range(len(boxes), len(boxes) + len(call.program.outputs))
        users = (fusion_rule.consumers(node, index) for index in result_indices)
        is_last = [all(user.op == "output" for user in each) for each in users]
        given, eager = list(map(_operand, call.inputs)), [examples[x] for x in call.inputs]
        boxes += programs.lowered(call, given, eager, [results[k] for k in result_indices], is_last)
    return boxes[0] if isinstance(node.meta["val"], torch.Tensor) else boxes


def _operand(node: fx.Node) -> Any:
    """Returns an input's TensorBox, forced to its own dtype unless one of our programs made it.

    A shuffle only moves what its producer gives it, so its result is treated like any other op's.
    """
    x = V.graph.env[node]
    is_ours = fusion_rule.producer(node).target in program_calls.BY_OPERATOR
    return operands.in_own_dtype(x) if isinstance(x, ir.IRNode) and not is_ours else x


def _examples(node: fx.Node) -> dict[fx.Node, Any]:
    """Maps each tensor input to a fake one with its eager strides, which passes can change."""
    node_args = (node.args, node.kwargs)
    eager = node.meta.get("eager_input_vals") or fx.map_arg(node_args, program_calls.fake)
    nodes: list[fx.Node] = []
    fx.map_arg(node_args, nodes.append)
    operands = [x for x in nodes if isinstance(program_calls.fake(x), torch.Tensor)]
    tensors = [x for x in tree_leaves(eager) if isinstance(x, torch.Tensor)]
    return dict(zip(operands, tensors, strict=True))


def _called(*args: Any, **kwargs: Any) -> Any:
    """Lowers the node as a call of the operator, on inputs with their eager strides."""
    node = V.graph.current_node
    eager = fx.map_arg((node.args, node.kwargs), _examples(node).get)
    args, kwargs = lowering.constrain_to_fake_tensors(args, kwargs, *eager)
    return lowering.fallback_handler(node.target, add_to_fallback_set=False)(*args, **kwargs)
