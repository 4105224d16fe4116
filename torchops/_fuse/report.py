"""Writes the report that torchops.nn.explain returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.nn import LayerNorm, Module

from torchops._fuse import classes, experts, float8_layers, loss_head, marks, quantized_layers
from torchops._fuse.steps import forwards, segments
from torchops._trace import purity

_WHEN = {"loss": " (when it is called with labels, and its own forward is not compiled)"}


class _Report:
    def __init__(self) -> None:
        self.changed, self.left = Counter[str](), Counter[str]()
        self._seen: set[Module] = set()

    def add(self, module: Module, is_covered: bool) -> None:
        """`is_covered` tells that an ancestor's line speaks for a module that was never called."""
        if module in self._seen:
            return
        self._seen.add(module)
        name, kind = type(module).__name__, marks.kind_of(module)
        if marks.SKIPPED in vars(module):
            self.left[f"{name}, with its children: skip names it"] += 1
            return
        if not classes.runs_own_forward(module):
            self.left[f"{name}: its forward was replaced"] += 1
        elif kind == marks.STEPS:
            self._add_steps(module, is_covered)
        elif kind in classes.KINDS:
            details = getattr(module, marks.FUSION)[2:]
            if reason := classes.KINDS[kind].reason_not_fused(module, *details):
                self.left[f"{kind} of {name}: {reason}"] += 1
            else:
                self.changed[f"{kind} of {name}{_WHEN.get(kind, '')}"] += 1
        if kind != "loss" and loss_head.recognise(module):
            is_replaced = not classes.runs_own_forward(module)
            reason = "its forward was replaced" if is_replaced else "fuse was not asked for it"
            self.left[f"loss of {name}: {reason}"] += 1
        elif kind != "experts" and experts.is_stacked(module):
            reason = experts.reason_not_fused(module) or "it has steps that are not known"
            self.left[f"experts of {name}: {reason}"] += 1
        elif not kind and not is_covered and forwards.recognise(module) is not None:
            self.left[f"{name}: it was not there for fuse, or a decorator hides its forward"] += 1
        for child in module.children():
            self.add(child, is_covered or kind == marks.STEPS)

    def add_weights(self, layer: Any) -> None:
        for is_changed, line in quantized_layers.described(layer):
            (self.changed if is_changed else self.left)[line] += 1
        if marks.kind_of(layer) == marks.FLOAT8:
            self.changed[float8_layers.described(layer)] += 1
        elif reason := vars(layer).get(marks.NOT_FLOAT8):
            self.left[f"products of {float8_layers.name_of(layer)}: {reason}"] += 1

    def _add_steps(self, module: Module, is_covered: bool) -> None:
        name = type(module).__name__
        if not segments.was_called(module) and not is_covered:
            is_norm = purity.stock_class(module).forward is LayerNorm.forward
            when = "its first large input" if is_norm else "its first call, with its children"
            self.changed[f"{name}: it is traced at {when}"] += 1
        for outcome in segments.outcomes(module):
            if isinstance(outcome, segments.Cut):
                self.left.update([f"{name}: {outcome.reason}"] * bool(outcome.reason))
            else:
                self.changed.update({f"{x} in {name}": n for x, n in outcome.fusions.items()})


def explained(model: Module, shuffles: int) -> str:
    report = _Report()
    report.changed += Counter({"channel shuffle": shuffles})
    is_fused = any(marks.kind_of(x) in classes.KINDS for x in model.modules())
    reasons = {marks.NOT_FLOAT8, marks.NOT_QUANTIZED}
    has_other_changes = any(marks.kind_of(x) or reasons & vars(x).keys() for x in model.modules())
    if is_fused or not has_other_changes:
        report.add(model, is_covered=False)
    if not report.changed and any(map(segments.was_called, model.modules())):
        report.left[f"{type(model).__name__}: no fusion pays at the sizes of its calls so far"] += 1
    for module in model.modules():
        report.add_weights(module)
    return "\n".join([*_section("changed", report.changed), *_section("left alone", report.left)])


def _section(title: str, counts: Counter[str]) -> Iterator[str]:
    yield f"{title}:" if counts else f"{title}: nothing"
    yield from (f"  {count} x {what}" for what, count in sorted(counts.items()))
