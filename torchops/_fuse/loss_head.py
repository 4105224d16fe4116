"""Fuses a model's head with its cross-entropy, so that the logits are not materialised.

While the model is called with labels, its head gives lazy logits (lazy_logits.py). So the
model's own code still does its shifting, scaling and adding of other losses. Any other use of the
logits computes them.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module

from torchops import _torch
from torchops._fuse import lazy_logits, marks
from torchops._fuse.head_inputs import HeadInputs

_LABELS = ("labels", "targets")
_PLAIN = (Tensor, torch.nn.Parameter)

# These models did not take the fused loss in their last call with labels.
_unrecognised: weakref.WeakSet[Module] = weakref.WeakSet()


def recognise(module: Module) -> tuple[str] | None:
    """Returns the path of the module's head. A wrapper such as peft's defers to the inner model."""
    if (path := _head_of(module)) is None:
        return None
    inner = (x for x in module.modules() if x is not module)
    is_wrapper = not hasattr(type(module), "get_output_embeddings") and any(map(_head_of, inner))
    return None if is_wrapper else (path,)


def _labels_of(forward: Any) -> tuple[str, int | None] | None:
    """Returns the labels parameter's name, and its position after `self` unless keyword-only."""
    for index, parameter in enumerate(inspect.signature(forward).parameters.values()):
        if parameter.name in _LABELS:
            return parameter.name, None if parameter.kind == parameter.KEYWORD_ONLY else index - 1
    return None


def _head_of(module: Module) -> str | None:
    """Returns the path of the output embeddings, or else of a last Linear that adds features."""
    if not any(module.children()) or not _labels_of(type(module).forward):
        return None
    head = getattr(module, "get_output_embeddings", lambda: None)()
    if head is None:
        head = next((x for x in reversed([*module.modules()]) if isinstance(x, Linear)), None)
        if head is None or head.out_features <= head.in_features:
            return None
    return next((path for path, x in module.named_modules() if x is head), None)


def members(base: type[Module], path: str) -> dict[str, Any] | None:
    original = base.forward
    if (labels := _labels_of(original)) is None:
        return None
    name, position = labels

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        by_position = args[position] if position is not None and position < len(args) else None
        if kwargs.get(name, by_position) is None or obstacle(self, path) or not _is_eager():
            return original(self, *args, **kwargs)
        head, head_calls, state = (
            self.get_submodule(path),
            list[HeadInputs](),
            _torch.autograd_state(),
        )

        def deferring(input: Tensor) -> Tensor:
            operands: tuple[Any, Any, Any] = (input, head.weight, head.bias)
            is_plain = all(type(x) in _PLAIN for x in operands if x is not None)
            # A checkpoint within the model would run the head again, after this call has ended.
            if not is_plain or not _is_eager() or _torch.autograd_state() != state:
                return F.linear(*operands)
            if input.dim() < 2 or input.is_nested or input.is_meta:
                return F.linear(*operands)
            head_calls.append(HeadInputs(*operands))
            return lazy_logits.linear(*operands, head_calls[-1])

        # The head keeps its class, so that peft, quantisers and resizing still see a Linear.
        vars(head)["forward"] = deferring
        try:
            return original(self, *args, **kwargs)
        finally:
            vars(head).pop("forward", None)
            for head_inputs in head_calls:
                head_inputs.outlive_forward(owns_weight=not _torch.is_managed_by_fsdp(head))
            has_loss = any(head_inputs.has_loss for head_inputs in head_calls)
            (_unrecognised.discard if has_loss else _unrecognised.add)(self)

    return {"forward": forward}


def _is_eager() -> bool:
    """Whether logits may be lazy. Tracers, torch.func and CUDA graph replays need real ones."""
    if torch.compiler.is_compiling() or _torch.are_transforms_active() or _torch.is_in_dual_level():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def obstacle(module: Module, path: str) -> str | None:
    """Returns why the head cannot give lazy logits at present, or None if it can."""
    try:
        head = module.get_submodule(path)
    except AttributeError:
        return f"it no longer has the head {path}"
    if marks.SKIPPED in vars(head):
        return f"its head {path} is skipped"
    if type(head) is not Linear:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        return f"its head {path} is a {kind}, such as an adapter, and no plain Linear"
    if not _torch.is_unhooked(head, Linear):
        return f"its head {path} has hooks"
    if type(head.weight) not in _PLAIN:
        return f"its head {path} has a weight of the class {type(head.weight).__name__}"
    return None


def reason_not_fused(module: Module, path: str) -> str | None:
    """Returns why the loss is not fused, as far as the calls so far show; or None."""
    if module in _unrecognised and not obstacle(module, path):
        return "in its last call with labels, the loss was no F.cross_entropy of the head's logits"
    return obstacle(module, path)
