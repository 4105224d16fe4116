"""Keeps the parts of a quantised weight in a module, as frozen parameters.

For `weight` they are `weight_data`, `weight_scale` and so on. As plain tensors, they work with DDP,
offloading and safetensors. `weight` itself is an attribute of the module's generated class.
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchops._dtypes import FLOATS
from torchops._weights import lazy
from torchops._weights.lazy import LazyWeight, Packing, Parts

# A generated class lists its quantised weights in this attribute.
_NAMES = "_torchops_weights"


class WeightAttribute:
    """Gives a module's quantised weight as a LazyWeight.

    The module also has a parameter of that name, which is None. A parametrization, which is how
    peft adapts experts, removes that for as long as it stands in for the weight.
    """

    def __init__(self, name: str) -> None:
        # save_pretrained would cut up any tensor whose name begins as those of the experts do.
        self.name, self.key = name, name if name == "weight" else f"quantized_{name}"
        self.packing = f"{self.key}_packing"
        self.parts = tuple(f"{self.key}_{part}" for part in Parts._fields)

    def read(self, module: Module) -> tuple[Packing, Parts]:
        parts = [getattr(module, name) for name in self.parts]
        return Packing(*getattr(module, self.packing)), Parts(*parts)

    def __get__(self, module: Module | None, owner: Any = None) -> Any:
        if module is None:
            return self
        packing, parts = self.read(module)
        if torch.compiler.is_compiling():
            return lazy.decode(packing, parts)
        if self.name not in module._parameters:
            raise AttributeError(self.name)
        return lazy.lazy_weight(packing, *parts)


def names_of(module: Module) -> tuple[str, ...]:
    return getattr(type(module), _NAMES, ())


def store(module: Module, name: str, packing: Packing, parts: Parts) -> None:
    """Replaces a parameter by `parts`, which are from `as_parameters`."""
    attribute = WeightAttribute(name)
    module._parameters[name] = None
    setattr(module, attribute.packing, tuple(packing))
    for key, x in zip(attribute.parts, parts, strict=True):
        module.register_parameter(key, cast(Parameter, x))


def as_parameters(weight: LazyWeight) -> Parts:
    return weight.parts.map(lambda x: Parameter(x, requires_grad=False))


def members(names: Sequence[str]) -> dict[str, Any]:
    """Returns the attributes of a subclass of QuantizedModule that has these quantised weights."""
    return {name: WeightAttribute(name) for name in names} | {_NAMES: tuple(names)}


class QuantizedModule(Module):
    """The first base of the generated class of a module with quantised weights."""

    def _attributes(self) -> list[WeightAttribute]:
        return list(map(WeightAttribute, names_of(self)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A change of dtype applies to the decoded weight, and leaves the parts alone."""
        own = set[int]()
        for attribute in self._attributes():
            packing, parts = attribute.read(self)
            own.update(map(id, parts))
            dtype = fn(torch.empty(0, dtype=packing.dtype, device=parts.data.device)).dtype
            if dtype in FLOATS:
                setattr(self, attribute.packing, tuple(packing._replace(dtype=dtype)))

        def keeping_dtypes(x: Tensor) -> Tensor:
            if id(x) in own and (probe := fn(x.new_empty(0))).dtype != x.dtype:
                return x.to(probe.device)
            return fn(x)

        return super()._apply(keeping_dtypes, recurse)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        """A weight's own key holds its description, so no other kind of layer loads the state."""
        for attribute in self._attributes():
            text = _description(*attribute.read(self)).encode()
            state[prefix + attribute.key] = torch.tensor(
                list(text), dtype=torch.uint8, device="cpu"
            )
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        state, errors = dict(state), rest[-1]
        for attribute in self._attributes():
            name, (packing, parts) = attribute.name, attribute.read(self)
            wanted = _description(packing, parts)
            given = state.pop(prefix + attribute.key, state.get(prefix + name))
            if given is not None and (found := _text_of(given)) != wanted:
                errors.append(f"{prefix}{name} is {found} in the state, but {wanted} here.")
                return
            scale = state.get(prefix + attribute.parts[1])
            if scale is not None and scale.dtype != parts.scale.dtype:
                parts.scale.data = parts.scale.to(scale.dtype)
        super()._load_from_state_dict(state, prefix, *rest)

    def register_parameter(self, name: str, param: Any) -> None:
        if name in names_of(self):
            raise RuntimeError(lazy.READ_ONLY)
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Any, *args: Any, **kwargs: Any) -> None:
        """A parametrization that is removed puts its original back in this way."""
        if name not in names_of(self):
            return super().register_buffer(name, tensor, *args, **kwargs)
        if type(tensor) is not LazyWeight:
            raise RuntimeError(lazy.READ_ONLY)
        self._parameters[name] = None
        return None

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        """peft finds the experts' weights here. Other callers would try to move or shard them."""
        found, names = super().named_parameters(*args, **kwargs), names_of(self)
        if names == ("weight",) or not sys._getframe(1).f_globals["__name__"].startswith("peft."):
            return found
        return itertools.chain(((name, getattr(self, name)) for name in names), found)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise RuntimeError(
                "torchops: a quantised weight cannot be trained; name its module in the skip of "
                "nn.quantize"
            )
        return super().requires_grad_(False)

    def extra_repr(self) -> str:
        format = self._attributes()[0].read(self)[0].format
        return ", ".join(filter(None, [super().extra_repr(), f"format={format!r}"]))


def _description(packing: Packing, parts: Parts) -> str:
    flags = {"split": packing.is_split, "transposed": packing.is_transposed}
    flags["sorted"] = parts.order is not None
    return json.dumps({"format": packing.format, "block": packing.block} | flags)


def _text_of(x: Tensor) -> str:
    is_text = x.dtype == torch.uint8 and x.dim() == 1
    return bytes(x.tolist()).decode(errors="replace") if is_text else "dense"
