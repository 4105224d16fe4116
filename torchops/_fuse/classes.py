"""Fuses a layer by giving it a generated subclass of its own class, with the same name.

A forward set on the instance would stay bound to the original in copies, such as DataParallel's.
Pickles name `blank` and the keys of `KINDS`: do not move or rename them.
"""

from __future__ import annotations

import functools
from collections import Counter
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from torchops import _torch
from torchops._fuse import gated_activation, loss_head, norms, rotary

# Each kind's module has three functions. `recognise(module)` returns a tuple of details, or None if
# the layer is not of that kind. `members(base, *details)` returns the subclass's attributes, or
# None. `will_run(module, *details)` says whether the fused code runs, or None if that depends on
# the call.
KINDS: dict[str, Any] = {
    "RMS norm": norms,
    "rotary embedding": rotary,
    "gated activation": gated_activation,
    "loss": loss_head,
}


class Fused:
    """The base of every generated subclass. Such a class is pickled as the arguments of `blank`."""

    _torchops_fusion: tuple[Any, ...]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank, self._torchops_fusion, self.__getstate__()


def blank(base: type[Module], kind: str, *details: Any) -> Module:
    """Makes an empty instance for pickle: of the fused subclass, or of `base` if fusing fails."""
    return object.__new__(_subclass(base, kind, *details) or base)


def fuse(model: Module, *, loss: bool) -> Counter[str]:
    """Fuses the model's layers in place. Counts the fusions that will run, by kind and class."""
    changed = Counter[str]()
    kinds = {kind: fusion for kind, fusion in KINDS.items() if loss or fusion is not loss_head}
    for module in model.modules():
        if isinstance(module, Fused) or not runs_own_forward(module):
            continue
        for kind, fusion in kinds.items():
            details = fusion.recognise(module)
            if details is not None and (subclass := _subclass(type(module), kind, *details)):
                is_hooked = _is_hooked(module)
                module.__class__ = subclass
                if is_hooked:
                    vars(module)["_old_forward"] = MethodType(subclass.forward, module)
                else:
                    vars(module).pop("forward", None)
                changed.update(filter(None, [label(module)]))
                break
    return changed


def _is_hooked(module: Module) -> bool:
    """Whether accelerate's hooks wrap the class's forward, which they keep as `_old_forward`."""
    return _torch.is_own_forward(module, vars(module).get("_old_forward"))


def runs_own_forward(module: Module) -> bool:
    """Whether a call reaches the forward of the module's class, directly or through accelerate."""
    is_replaced = "forward" in vars(module) and not _torch.is_own_forward(module, module.forward)
    return not is_replaced or _is_hooked(module)


def label(module: Any) -> str | None:
    """Returns a fused module's kind and class as text, or None if its fusion will not run."""
    base, kind, *details = module._torchops_fusion
    if (runs := KINDS[kind].will_run(module, *details)) is False:
        return None
    return f"{kind} of {base.__name__}" + ("" if runs else " (in calls that take its branch)")


def _subclass(base: Any, kind: str, *details: Any) -> type[Module] | None:
    """Returns the fused subclass. It is cached by `base.forward`, as libraries patch classes."""
    return _cached_subclass(base, base.forward, kind, *details)


@functools.cache
def _cached_subclass(
    base: type[Module], original: Any, kind: str, *details: Any
) -> type[Module] | None:
    if (members := KINDS[kind].members(base, *details)) is None:
        return None
    fused = members["forward"]

    @functools.wraps(original)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        # Compilers fuse the original code themselves, and exporters can translate only that code. A
        # class that was patched after fusing runs its new forward.
        if is_compiling() or torch.jit.is_tracing() or base.forward is not original:  # type: ignore[attr-defined]
            return base.forward(self, *args, **kwargs)
        return fused(self, *args, **kwargs)

    members |= {"forward": forward, "_torchops_fusion": (base, kind, *details)}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (base, Fused), members | names)
