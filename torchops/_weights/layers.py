"""Keeps the parts of a quantised weight in a module, as frozen parameters.

For `weight` they are `weight_data`, `weight_scale` and so on. As plain tensors, they work with DDP,
offloading and safetensors. `weight` itself is an attribute of the module's generated class.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchops._dtypes import FLOATS
from torchops._weights import lazy
from torchops._weights.lazy import LazyWeight, Packing, Parts

# A generated class lists its quantised weights in this attribute.
_NAMES = "_torchops_weights"


class WeightAttribute:
    """Gives a module's quantised weight as a LazyWeight."""

    def __init__(self, name: str) -> None:
        self.packing = f"{name}_packing"
        self.parts = tuple(f"{name}_{part}" for part in Parts._fields)

    def read(self, module: Module) -> tuple[Packing, Parts]:
        parts = [getattr(module, name) for name in self.parts]
        return Packing(*getattr(module, self.packing)), Parts(*parts)

    def __get__(self, module: Module | None, owner: Any = None) -> Any:
        if module is None:
            return self
        packing, parts = self.read(module)
        if torch.compiler.is_compiling():
            return lazy.decode(packing, parts)
        return lazy.lazy_weight(packing, *parts)


def names_of(module: Module) -> tuple[str, ...]:
    return getattr(type(module), _NAMES, ())


def store(module: Module, name: str, packing: Packing, parts: Parts) -> None:
    """Replaces a parameter by `parts`, which are from `as_parameters`."""
    attribute = WeightAttribute(name)
    delattr(module, name)
    setattr(module, attribute.packing, tuple(packing))
    for key, x in zip(attribute.parts, parts, strict=True):
        module.register_parameter(key, cast(Parameter, x))


def as_parameters(weight: LazyWeight) -> Parts:
    return weight.parts.map(lambda x: Parameter(x, requires_grad=False))


def members(base: Any, names: Sequence[str]) -> dict[str, Any]:
    """Returns the attributes of a subclass of `base` whose weights `names` are quantised."""
    attributes = {name: WeightAttribute(name) for name in names}

    def _apply(self: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A change of dtype applies to the decoded weight, and leaves the parts alone."""
        own = set[int]()
        for attribute in attributes.values():
            packing, parts = attribute.read(self)
            own.update(map(id, parts))
            dtype = fn(torch.empty(0, dtype=packing.dtype, device=parts.data.device)).dtype
            if dtype in FLOATS:
                setattr(self, attribute.packing, tuple(packing._replace(dtype=dtype)))

        def keeping_dtypes(x: Tensor) -> Tensor:
            if id(x) in own and (probe := fn(x.new_empty(0))).dtype != x.dtype:
                return x.to(probe.device)
            return fn(x)

        return base._apply(self, keeping_dtypes, recurse)

    def _save_to_state_dict(self: Module, state: Any, prefix: str, keep_vars: bool) -> None:
        """A weight's own key holds its description, so no other kind of layer loads the state."""
        for name, attribute in attributes.items():
            text = _description(*attribute.read(self)).encode()
            state[prefix + name] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
        base._save_to_state_dict(self, state, prefix, keep_vars)

    def _load_from_state_dict(self: Module, state: Any, prefix: str, *rest: Any) -> None:
        state, errors = dict(state), rest[-1]
        for name, attribute in attributes.items():
            packing, parts = attribute.read(self)
            wanted, given = _description(packing, parts), state.pop(prefix + name, None)
            if given is not None and (found := _text_of(given)) != wanted:
                return errors.append(f"{prefix}{name} is {found} in the state, but {wanted} here.")  # type: ignore[no-any-return]
            scale = state.get(prefix + attribute.parts[1])
            if scale is not None and scale.dtype != parts.scale.dtype:
                parts.scale.data = parts.scale.to(scale.dtype)
        return base._load_from_state_dict(self, state, prefix, *rest)  # type: ignore[no-any-return]

    def extra_repr(self: Module) -> str:
        format = attributes[names[0]].read(self)[0].format
        return ", ".join(filter(None, [base.extra_repr(self), f"format={format!r}"]))

    methods = (_apply, _save_to_state_dict, _load_from_state_dict, extra_repr)
    return attributes | {x.__name__: x for x in methods} | {_NAMES: tuple(names)}


def _description(packing: Packing, parts: Parts) -> str:
    flags = {"split": packing.is_split, "transposed": packing.is_transposed}
    flags["sorted"] = parts.order is not None
    return json.dumps({"format": packing.format, "block": packing.block} | flags)


def _text_of(x: Tensor) -> str:
    is_text = x.dtype == torch.uint8 and x.dim() == 1
    return bytes(x.tolist()).decode(errors="replace") if is_text else "dense"
