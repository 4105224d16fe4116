"""Fuses a layer by giving it a generated subclass of its own class, with the same name.

A forward set on the instance would stay bound to the original in copies, such as DataParallel's.
Pickles name `blank`, the keys of `KINDS`, "float8" and "quantized": do not move or rename them.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Linear, Module
from torch.nn.utils import parametrize

from torchops import _migrations, _torch
from torchops._fuse import experts, float8_layers, loss_head, marks, quantized_layers
from torchops._fuse.steps import forwards, segments
from torchops._trace import purity
from torchops._weights import layers
from torchops._weights.lazy import Packing, Parts

# Each kind's module has two functions. `recognise(module)` returns a tuple of details, or None if
# the module is not of that kind. `members(base, *details)` returns the subclass's attributes, or
# None. The first kind that recognises a module takes it.
KINDS: dict[str, Any] = {"loss": loss_head, marks.EXPERTS: experts, marks.STEPS: forwards}


class Fused:
    """The base of every generated subclass. Such a class is pickled as the arguments of `blank`."""

    _torchops_fusion: tuple[Any, ...]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        base, *fusion = self._torchops_fusion
        return blank, (getattr(base, marks.FUSION, base), *fusion), self.__getstate__()


def blank(base: Any, kind: str, *details: Any) -> Module:
    """Makes an empty instance for pickle: of the fused subclass, or of `base` if fusing fails.

    A base that is itself generated, as that of quantised and fused experts, comes as a tuple.
    """
    base = _subclass(*base) if isinstance(base, tuple) else base
    fusion = _migrations.upgrade_fusion(kind, *details)
    return object.__new__(_subclass(base, *fusion) or base)


def fuse(model: Module, *, loss: bool, skipped: Collection[Module]) -> list[Module]:
    """Fuses the model's modules in place, and returns those that changed."""
    changed, inlined = [], set[Module]()
    kinds = {kind: fusion for kind, fusion in KINDS.items() if loss or fusion is not loss_head}
    for module in model.modules():
        was_skipped = vars(module).pop(marks.SKIPPED, False)
        if module in skipped:
            vars(module)[marks.SKIPPED] = True
        if was_skipped != (module in skipped):
            changed.append(module)
        is_left = module in skipped or module in inlined or not runs_own_forward(module)
        if not is_left and _fuse_one(module, kinds):
            changed.append(module)
        if marks.kind_of(module) == marks.STEPS:
            inlined.update(forwards.inlined_norms(module))
        segments.forget(module)
    return changed


def _fuse_one(module: Module, kinds: dict[str, Any]) -> bool:
    present, base = marks.kind_of(module), type(module)
    # A model that was fused without its loss can still gain that.
    if present == marks.STEPS and marks.is_fused_class(base):
        base, kinds = purity.stock_class(module), {x: kinds[x] for x in kinds if x == "loss"}
    elif present and not (present == marks.QUANTIZED and experts.is_stacked(module)):
        return False
    elif experts.is_stacked(module):  # Its forward only dispatches, so tracing would find nothing.
        kinds = {marks.EXPERTS: experts}
    for kind, fusion in kinds.items():
        details = fusion.recognise(module)
        if details is not None and (subclass := _subclass(base, kind, *details)):
            _change_class(module, subclass)
            return True
    return False


def to_float8(model: Module, skipped: Collection[Module]) -> list[str | None]:
    """Converts the model's layers in place. Returns None for each, or else why it is left."""
    reasons = float8_layers.reasons(model, skipped)
    for layer, reason in reasons.items():
        is_converted = marks.kind_of(layer) == marks.FLOAT8
        if not (reason or runs_own_forward(layer)):
            reason = reasons[layer] = "its forward was replaced"
        vars(layer).pop(marks.NOT_FLOAT8, None)
        if reason:
            vars(layer)[marks.NOT_FLOAT8] = reason
        if is_converted == bool(reason):
            _change_class(layer, _toggled(type(layer), parametrize.is_parametrized(layer)))
    if not reasons:
        vars(model)[marks.NOT_FLOAT8] = "it has no Linear"
    return list(reasons.values())


def quantize(
    model: Module, format: str, block: tuple[int, int], skipped: Collection[Module]
) -> list[Module]:
    """Quantises the model's weights in place, and returns the modules that changed."""
    reasons = quantized_layers.reasons(model, format, skipped)
    chosen = [x for x, reason in reasons.items() if reason is None]
    quantized_layers.check_resident(chosen)
    # Tensors that are made in inference mode could not be saved for an adapter's backward.
    with torch.inference_mode(False):
        for module, weights in quantized_layers.encoded(model, set(chosen), format, block):
            hold_quantized(module, weights)
    for module in reasons.keys() - chosen:
        vars(module)[marks.NOT_QUANTIZED] = reasons[module]
    return chosen


def hold_quantized(module: Module, weights: dict[str, tuple[Packing, Parts]]) -> None:
    """Replaces these parameters. Fused experts stay fused, and a float8 layer ends being one."""
    kind, base = marks.kind_of(module), type(module)
    base = getattr(base, marks.FUSION)[0] if marks.is_fused_class(base) else base
    for name, (packing, parts) in weights.items():
        layers.store(module, name, packing, parts)
    vars(module).pop(marks.NOT_QUANTIZED, None)
    subclass = _subclass(base, marks.QUANTIZED, *weights)
    _change_class(module, _subclass(subclass, kind) if kind == marks.EXPERTS else subclass)


def _toggled(kind: Any, is_parametrized: bool = False) -> Any:
    """Returns a float8 layer's class without float8, or another's with it.

    A parametrization's subclass must stay outermost, and FSDP's may have come after ours. Copies of
    a model share such a class, so it is made again over the new base.
    """
    if marks.is_fused_class(kind):
        return getattr(kind, marks.FUSION)[0]
    if not (is_parametrized or hasattr(kind, marks.FUSION)):
        return _subclass(kind, marks.FLOAT8)
    bases = tuple(_toggled(x) if issubclass(x, Linear) else x for x in kind.__bases__)
    return type(kind.__name__, bases, dict(vars(kind)))


def _change_class(module: Module, kind: Any) -> None:
    is_hooked, has_own = _is_hooked(module), runs_own_forward(module)
    module.__class__ = kind
    if is_hooked:
        vars(module)["_old_forward"] = MethodType(kind.forward, module)
    elif has_own:
        vars(module).pop("forward", None)


def _is_hooked(module: Module) -> bool:
    """Whether accelerate's hooks wrap the class's forward, which they keep as `_old_forward`."""
    return _torch.is_own_forward(module, vars(module).get("_old_forward"))


def runs_own_forward(module: Module) -> bool:
    """Whether a call reaches the forward of the module's class, directly or through accelerate."""
    is_replaced = "forward" in vars(module) and not _torch.is_own_forward(module, module.forward)
    return not is_replaced or _is_hooked(module)


def _subclass(base: Any, kind: str, *details: Any) -> type[Module] | None:
    """Returns the fused subclass. It is cached by `base.forward`, as libraries patch classes."""
    return _cached_subclass(base, base.forward, kind, *details)


@functools.cache
def _cached_subclass(
    base: type[Module], original: Any, kind: str, *details: Any
) -> type[Module] | None:
    if kind == marks.FLOAT8:
        members = float8_layers.members(base)
    elif kind == marks.QUANTIZED:
        members = quantized_layers.members(base, *details)
    elif (members := KINDS[kind].members(base, *details)) is None:
        return None
    else:
        members["forward"] = _with_stock_routes(base, original, members["forward"])
    members[marks.FUSION] = (base, kind, *details)
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    mixins = (layers.QuantizedModule,) * (kind == marks.QUANTIZED)
    return type(base.__name__, (*mixins, base, Fused), members | names)


def _with_stock_routes(base: Any, original: Any, fused: Any) -> Any:
    @functools.wraps(original)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        # Compilers fuse the original code themselves, and exporters can translate only that code. A
        # class that was patched after fusing runs its new forward.
        is_stock = is_compiling() or torch.jit.is_tracing() or marks.SKIPPED in self.__dict__  # type: ignore[attr-defined]
        if is_stock or base.forward is not original:  # type: ignore[attr-defined]
            return base.forward(self, *args, **kwargs)
        return fused(self, *args, **kwargs)

    return forward
