"""Writes the report that torchops.nn.explain returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch.nn import Module

from torchops._fuse import classes, loss_head

_WHEN_LOSS = " (when it is called with labels, and its own forward is not compiled)"
_NOT_TAKEN = {
    "rotary embedding": "its settings choose another branch",
    "gated activation": "its activation has hooks, or was replaced",
}


def explained(model: Module, shuffles: int) -> str:
    changed, left = +Counter({"channel shuffle": shuffles}), Counter[str]()
    for module in model.modules():
        if isinstance(module, classes.Fused):
            base, kind, *details = module._torchops_fusion
            if label := classes.label(module):
                changed[label + _WHEN_LOSS * (kind == "loss")] += 1
            else:
                reason = _NOT_TAKEN.get(kind) or loss_head.reason_not_fused(module, *details)
                left[f"{kind} of {base.__name__}: {reason}"] += 1
        elif loss_head.recognise(module):
            is_replaced = not classes.runs_own_forward(module)
            reason = "its forward was replaced" if is_replaced else "fuse was not asked for it"
            left[f"loss of {type(module).__name__}: {reason}"] += 1
    return "\n".join([*_section("changed", changed), *_section("left alone", left)])


def _section(title: str, counts: Counter[str]) -> Iterator[str]:
    yield f"{title}:" if counts else f"{title}: nothing"
    yield from (f"  {count} x {what}" for what, count in sorted(counts.items()))
