"""Fuses the gated activation of an MLP, such as ``silu(gate) * up``, into one transform.

The MLP's forward is recorded as a graph of calls of its children. What lies between its
projections becomes a method of its own, which goes through transform.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import Module

from torchops import _torch
from torchops._fuse import calls, snapshots
from torchops._trace import bytecode

_METHOD = "_torchops_gate"
_FUNCTIONS = (("chunk",), ("split",), ("mul",))

Function = Callable[..., Any]


def recognise(module: Module) -> tuple[str, type[Module]] | None:
    """Returns the name and class of the activation child, or None if this is no gated MLP."""
    children, forward = dict(module.named_children()), type(module).forward
    if not children or not _calls_only(forward, children):
        return None
    for name, child in children.items():
        is_stateless = not [*child.parameters(), *child.buffers(), *child.children()]
        if is_stateless and (parts := _split(forward, name)):
            examples = [calls.example(2, 3, 8) for _ in range(parts[1].__code__.co_argcount - 1)]
            program = calls.program_of(parts[1], module, *examples)
            if program and not program.random_layouts and "Dropout" not in type(child).__name__:
                return name, type(child)
    return None


def members(base: type[Module], name: str, kind: type[Module]) -> dict[str, Any] | None:
    original = base.forward
    if not (parts := _split(original, name)):
        return None
    outer, gate = parts

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        return (outer if will_run(self, name, kind) else original)(self, *args, **kwargs)

    def fused(self: Module, input: Any, *operands: Any) -> Any:
        # The caller may write to the MLP's input later. It never sees the projections' results.
        if torch.is_grad_enabled():
            operands = tuple(
                snapshots.snapshot(x) if snapshots.are_aliases(x, input) else x for x in operands
            )
        return calls.transform_or_eager(gate, self, *operands)

    return {"forward": forward, _METHOD: fused}


def will_run(module: Module, name: str, kind: type[Module]) -> bool:
    """Whether the activation can be inlined: it still has its class, and has no hooks."""
    return _torch.is_unhooked(module._modules.get(name), kind)


def _calls_only(forward: Function, children: dict[str, Module]) -> bool:
    """Whether `forward` reads only its input, children and _FUNCTIONS, so its graph stays valid."""
    code = getattr(forward, "__code__", None)
    if code is None or code.co_argcount != 2 or len(calls.required_names(forward) or ()) != 2:
        return False
    reads = bytecode.scan(code)

    def is_fixed(chain: bytecode.AttributeChain) -> bool:
        if chain.scope == "global":
            return forward.__globals__.get(chain.name) is torch and chain.attributes in _FUNCTIONS
        if chain.scope == "local" and chain.name == code.co_varnames[0]:
            return len(chain.attributes) == 1 and chain.attributes[0] in children
        return chain.scope == "local"

    has_blocks = bool(code.co_exceptiontable)  # A graph does not record `with` or `try`.
    return not (has_blocks or reads.problem or reads.compared) and all(map(is_fixed, reads.chains))


class _Children:
    """Replaces `self` while a forward is traced, and records each call of a child as an FX node."""

    def __init__(self, tracer: Any) -> None:
        self.__tracer = tracer

    def __getattr__(self, name: str) -> Function:
        return lambda *args, **kwargs: self.__tracer.create_proxy("call_module", name, args, kwargs)


@functools.cache
def _split(forward: Function, activation: str) -> tuple[Function, Function] | None:
    """Splits `forward` into an outer function and the gated activation that it calls, or None."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    x = fx.Proxy(graph.placeholder(forward.__code__.co_varnames[1]), tracer)
    try:
        graph.output(tracer.create_arg(forward(_Children(tracer), x)))
    except Exception:  # A model's own code may branch on a tensor, or raise anything.
        return None

    def is_inner(node: fx.Node) -> bool:
        return node.target == activation if node.op == "call_module" else node.op != "placeholder"

    *inner, _ = filter(is_inner, graph.nodes)
    outside = [node for node in inner if not set(node.users) <= set(inner)]
    if outside != inner[-1:] or not all(node.users for node in inner) or not _has_gate(inner):
        return None
    operands = dict.fromkeys(x for node in inner for x in node.all_input_nodes if x not in inner)
    # The gated activation runs at the place of its last node, so no call in between may be able to
    # change what its earlier nodes read.
    early = (x for node in inner[:-1] for x in node.all_input_nodes if x in operands)
    if not all(x.op == "call_module" and set(x.users) <= set(inner) for x in early):
        return None
    gate = fx.Graph()
    copies = {x: gate.placeholder(f"operand{index}") for index, x in enumerate(operands)}
    for node in inner:
        copies[node] = gate.node_copy(node, copies.__getitem__)
    gate.output(copies[inner[-1]])
    with graph.inserting_after(inner[-1]):
        inner[-1].replace_all_uses_with(graph.call_module(_METHOD, (x.node, *operands)))
    for node in reversed(inner):
        graph.erase_node(node)
    return _as_function(graph, "forward"), _as_function(gate, "gated_activation")


def _has_gate(nodes: list[fx.Node]) -> bool:
    """Whether the activation's result is multiplied by another tensor."""
    return any(
        node.target in (operator.mul, torch.mul)
        and len(node.all_input_nodes) == 2
        and any(x.op == "call_module" and x in nodes for x in node.all_input_nodes)
        for node in nodes
    )


def _as_function(graph: fx.Graph, name: str) -> Function:
    code = graph.python_code("self")
    exec(code.src, code.globals)
    function: Function = code.globals["forward"]
    function.__qualname__ = name
    return function
