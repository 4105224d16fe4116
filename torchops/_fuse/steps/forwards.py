"""Chooses the modules whose forwards are traced, and gives them their fused forward."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import Module

from torchops._fuse import marks
from torchops._fuse.steps import operations, segments, sizes, source
from torchops._fuse.steps.cutting import Run
from torchops._fuse.steps.path_guard import Refusal
from torchops._trace import bytecode, names, purity, tracer_mode

_NORMS = (nn.LayerNorm.forward, nn.RMSNorm.forward)
_CONTAINERS = (nn.Sequential, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def recognise(module: Module) -> tuple[()] | None:
    is_function = isinstance(inspect.unwrap(type(module).forward), FunctionType)
    return () if is_function and _has_steps(module) else None


def inlined_norms(module: Module) -> Iterator[Module]:
    """Yields torch's own norms that a fused module calls. They can keep their exact classes."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from inlined_norms(child)
        elif type(child).forward in _NORMS:
            yield child


def _has_steps(module: Module) -> bool:
    """Whether tracing may find something: a norm, arithmetic, or steps between children."""
    forward = inspect.unwrap(type(module).forward)
    if forward in _NORMS:
        return True
    if (package := forward.__globals__.get("__name__", "").partition(".")[0]) == "torchops":
        return False
    if package == "torch":
        leaves = [x for x in module.modules() if not any(True for _ in x.children())]
        is_container = isinstance(module, _CONTAINERS) and not marks.is_stack(module)
        return (
            is_container and len(leaves) > 2 and not all(isinstance(x, nn.Linear) for x in leaves)
        )
    if (
        not forward.__code__.co_argcount
        or marks.is_stack(module)
        or type(module).__hash__ is not object.__hash__
    ):
        return False
    reads = bytecode.scan(forward.__code__)
    steps = {(names.resolve(x) or [x])[0] for x in reads.names if operations.is_known(x)}
    if len(steps) > 1 or steps & operations.NORMS or any(True for _ in module.children()):
        return True
    scope = forward.__globals__ | {forward.__code__.co_varnames[0]: module}
    callees = (functools.reduce(_member, x.attributes, scope.get(x.name)) for x in reads.chains)
    return any(inspect.isroutine(x) and not purity.is_pure(x) for x in callees)


def _member(owner: Any, name: str) -> Any:
    return inspect.getattr_static(owner, name, None)


def members(base: type[Module]) -> dict[str, Any] | None:
    original, inner = base.forward, inspect.unwrap(base.forward)
    if not isinstance(inner, FunctionType):
        return None
    code = inner.__code__
    segment = segments.Segment(functools.partial(Run.whole, inner), inner)
    if (fused := source.with_innermost(original, segment)) is None:
        return None

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread not in segments.tracing_threads and thread not in tracer_mode.active:
            # A notebook's autoreload gives a function new code.
            return (fused if inner.__code__ is code else original)(self, *args, **kwargs)
        try:
            return original(self, *args, **kwargs)
        except Refusal as refusal:
            refusal.is_from_a_fused_child = True
            raise

    def layer_norm(self: Module, input: Any) -> Any:
        """torch's own is one kernel, which beats even the look-up of a plan when small."""
        is_plain = type(input) is Tensor and not (segments.tracing_threads or tracer_mode.active)
        is_small = is_plain and input.numel() < sizes.LARGE["cuda" if input.is_cuda else "cpu"]
        return (original if is_small else forward)(self, input)

    chosen = layer_norm if original is nn.LayerNorm.forward else forward
    return {"forward": chosen, purity.STOCK_CLASS: base}
