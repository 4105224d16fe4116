"""Turns each torch call of a traced function into primitives, or refuses it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._dtypes import CPP_NAMES, compute_type
from torchops._jit import casts, names, promotion
from torchops._jit.functions import FUNCTIONS, TESTS
from torchops._jit.graph import Value
from torchops._jit.program import Node
from torchops._jit.recording import Recording, Symbol

__all__ = ["Recorder", "Symbol"]

MAX_OPERATIONS = 500

_FLAGS = ("inplace", "training")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_OPERANDS = (Tensor, *arguments.NUMBERS)


class Recorder(Recording):
    cast = casts.cast

    def call(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = names.name_of(func)
        if name in ("__repr__", "__format__"):
            return f"<traced {args[0].example.dtype} tensor>"
        if name == "device":
            return self.device
        if name in names.QUESTIONS:
            return func(*map(self.example, args))
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            raise names.too_many(MAX_OPERATIONS, "operations")
        if kwargs.pop("out", None) is not None:
            raise names.refused(
                f"passes out= to {name}", "return the value, and pass out= to transform"
            )
        if name in ("cast", "convert_halfs"):
            func(args[0].example, args[1])  # checks the dtypes
            return self.cast(*args, **kwargs)
        if name in names.CONVERSIONS:
            return self._conversion(name, func, args, kwargs)

        call = self._resolve(name, [*args, *kwargs.values()])
        result = self._elementwise(call, func, args, kwargs)
        if call.entry in ("detach", "positive"):
            self.symbol(args[0]).is_aliased = result.is_aliased = True
        if not (call.in_place or kwargs.get("inplace")):
            return result
        target = self.symbol(args[0])
        if target.is_aliased:
            raise names.refused(
                f"changes an argument, or a tensor with an alias, in place, with {name}",
                "compute a new value, and to update an argument pass it as out=",
            )
        target.value, target.layout_step = result.value, result.layout_step
        return target

    def _resolve(self, name: str, given: list[Any]) -> names.Call:
        call = names.resolve(name)
        tensors = [x for x in given if isinstance(x, Tensor)]
        reduces = name in ("max", "min") and len(tensors) != 2
        if call is None or reduces or (name == "where" and len(given) < 3):
            raise names.refusal(name)
        if call.entry == "prelu" and self.example(tensors[1]).dim():
            raise names.refused(
                "calls prelu with a weight for each channel",
                "write torch.where(x > 0, x, weight * x), with a weight that broadcasts",
            )
        return call

    def _conversion(self, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Symbol:
        x = self.symbol(args[0])
        options = [y.dtype if isinstance(y, Tensor) else y for y in (*args[1:], *kwargs.values())]
        self._check_placement(name, options if name != "type" else [])
        dtype = next((y for y in options if isinstance(y, torch.dtype)), None)
        if dtype is None and name == "type":
            raise names.refusal("type without a torch.dtype")
        if dtype is None and name == "to":
            result = self.new_symbol(x.example, x.value, x.layout_step)
        else:
            result = self.cast(x, dtype or func(x.example).dtype)
        if result.example.dtype == x.example.dtype and not kwargs.get("copy"):
            x.is_aliased = result.is_aliased = True
        return result

    def _check_placement(self, name: str, options: list[Any]) -> None:
        for option in options:
            if isinstance(option, str | torch.device):
                device = torch.device(option)
                if device.type != self.device.type or device.index not in (None, self.device.index):
                    raise names.refused(
                        f"asks {name} for the device {device}", "move the result outside"
                    )
            elif isinstance(option, torch.memory_format) and option != torch.preserve_format:
                raise names.refused(
                    f"asks {name} for a memory_format", "pass an out= with that layout to transform"
                )

    def _elementwise(
        self, call: names.Call, func: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> Symbol:
        placement = [kwargs.pop("device", None), kwargs.pop("memory_format", None)]
        self._check_placement(call.entry, placement)
        args = [self._operand(x) for x in args]
        kwargs = {k: bool(x) if k in _FLAGS else self._operand(x) for k, x in kwargs.items()}
        result, common = self._dtypes(call, func, args, kwargs)

        if func is Tensor.where:  # the method takes the condition second
            args = [kwargs.pop("condition") if "condition" in kwargs else args.pop(1), *args]
        if call.reflected:
            args.reverse()
        values = [self._argument(call, x, common) for x in args]
        keywords = {
            "input" if k == "self" else k: x if k in _FLAGS else self._argument(call, x, common)
            for k, x in kwargs.items()
            if k not in ("inplace", "dtype")
        }
        if call.entry == "nan_to_num":
            keywords["largest"] = torch.finfo(common).max if common.is_floating_point else 0
        recorded: Value = FUNCTIONS[call.entry](*values, **keywords)
        layout = self.layout([*args, *kwargs.values()])
        return self.new_symbol(result, recorded.to(compute_type(result.dtype)), layout)

    def _operand(self, x: Any) -> Any:
        return self.symbol(x) if isinstance(x, Tensor) else arguments.plain_number(x)

    def _dtypes(
        self, call: names.Call, func: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Tensor, torch.dtype]:
        """A stand-in for the result, and the dtype that the operands are brought to."""

        def example(x: Any) -> Any:
            seen = self.example(x)
            if isinstance(seen, Tensor):
                return promotion.stand_in(seen.dtype, seen.dim() == 0)
            return 1 if call.entry in _DIVISIONS and type(seen) is int and seen == 0 else seen

        given = [*args, *(x for k, x in kwargs.items() if k not in _FLAGS)]
        operands = [example(x) for x in given if isinstance(x, _OPERANDS)]
        # An in-place call computes in the promoted type, although its result keeps its own.
        mixes = call.entry != "masked_fill" and sum(isinstance(x, Tensor) for x in operands) > 1
        try:
            examples = {k: example(x) for k, x in kwargs.items()}
            result = promotion.result_of(func, [example(x) for x in args], examples)
            promotes = call.entry in TESTS or (call.in_place and mixes)
            common = promotion.promoted(operands) if promotes else result.dtype
        except (RuntimeError, OverflowError) as error:
            raise TypeError(
                f"torchops.transform: fn calls {call.entry} as torch does not allow: {error}"
            ) from None
        if result.dtype not in CPP_NAMES:
            raise TypeError(
                f"torchops.transform: {call.entry} gives {result.dtype}, which is not supported"
            )
        return result, common

    def _argument(self, call: names.Call, x: Any, common: torch.dtype) -> Any:
        """`x` as the table's entry takes it."""
        if not isinstance(x, _OPERANDS):
            return x
        if call.entry in TESTS:
            return self.rounded(x, common).to(compute_type(common))
        if call.entry.startswith("clamp") and isinstance(x, int) and not common.is_floating_point:
            bound = self.value(x, torch.int64)  # one outside the dtype must not wrap
            return self.graph.add(Node("saturate", common, (bound.index,)))
        return self.value(x, compute_type(common))
