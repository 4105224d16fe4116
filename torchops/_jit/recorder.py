"""Records what a function does to its tensors.

The function gets Symbols: one-element tensors with the dtypes of the real ones, which hand every
torch call to the Recorder. Working at this level, and not at ATen's, sees a cast to the same dtype
and tells a number argument from a constant.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchops import _arguments as arguments
from torchops._dtypes import CPP_NAMES, compute_type, is_float8, wrap
from torchops._extension import native
from torchops._jit import names, promotion
from torchops._jit.functions import FUNCTIONS
from torchops._jit.graph import Graph, Value
from torchops._jit.number import Number, Pin, Source
from torchops._jit.program import Node

MAX_INPUTS = 32
MAX_OPERATIONS = 500
MAX_STOCHASTIC_CASTS = 16

_FLAGS = ("inplace", "training")
_TESTS = frozenset(
    "eq ne lt le gt ge isnan isfinite isinf isposinf isneginf signbit logical_and logical_or logical_xor logical_not".split()
)
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


class Symbol(Tensor):
    recorder: Recorder
    example: Tensor  # its stand-in, as a plain tensor
    value: Value  # of a half type, this is the float32 that has not been rounded yet
    layout_step: int
    is_argument: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        symbol = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Symbol))
        with native.Isolated():
            return symbol.recorder.call(func, list(args), dict(kwargs or {}))


class Recorder:
    """One trace. `sources` make the program's inputs from the arguments of a call.

    With `takes_graph_values`, as under torch.compile, symbolic numbers and 0-d tensors that the
    function meets become inputs: there they are values of the outer graph, and cannot go stale.
    """

    def __init__(self, args: tuple[Any, ...], *, takes_graph_values: bool = False) -> None:
        self.graph = Graph()
        self.sources: list[Source] = []
        self.pins: list[Pin] = []
        self.drawn_seed: int | None = None
        self._args, self._takes_graph_values = args, takes_graph_values
        devices = [x.device for x in args if isinstance(x, Tensor)]
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        self._inputs: dict[Source, tuple[Value, int]] = {}
        self._operations = self._streams = 0
        self.getters = [operator.itemgetter(index) for index in range(len(args))]

    def arguments(self) -> list[Any]:
        """What to call the function with."""
        given: list[Any] = []
        for index, (arg, getter) in enumerate(zip(self._args, self.getters, strict=True)):
            if isinstance(arg, Tensor):
                given.append(self._tensor_input(arg, getter, f"args[{index}]"))
            else:
                given.append(Number(arg, getter, self.pins))
        return given

    def symbol(self, x: Tensor) -> Symbol:
        """`x` as a tensor of this trace."""
        if isinstance(x, Symbol) and x.recorder is self:
            return x
        if self._takes_graph_values and not isinstance(x, Symbol) and x.dim() == 0:
            return self._tensor_input(x, lambda args: x, "a captured tensor")
        raise names.refused(
            "uses a captured tensor, one that is not among its arguments", "pass it as an argument"
        )

    def call(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = names.name_of(func)
        if name in ("__repr__", "__format__"):
            return f"<traced {args[0].example.dtype} tensor>"
        if name == "device":
            return self._device
        if name in names.QUESTIONS:
            return func(*map(self._example, args))
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise names.refused(
                f"has more than {MAX_OPERATIONS} operations", "split it into several transforms"
            )
        if kwargs.pop("out", None) is not None:
            raise names.refused(
                f"passes out= to {name}", "return the value, and pass out= to transform"
            )
        if name in ("cast", "convert_halfs"):
            func(args[0].example, args[1])  # checks the dtypes
            return self.cast(*args, **kwargs)
        if name in names.CONVERSIONS:
            return self._conversion(name, func, args, kwargs)
        call = names.resolve(name)
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if (
            call is None
            or (name in ("max", "min") and len(operands) != 2)
            or (name == "where" and len(args) + len(kwargs) < 3)
        ):
            raise names.refusal(name)
        if call.entry == "prelu" and self.symbol(operands[1]).example.dim():
            raise names.refused(
                "calls prelu with a weight for each channel",
                "write torch.where(x > 0, x, weight * x), with a weight that broadcasts",
            )
        result = self._elementwise(call, func, args, kwargs)
        if not (call.in_place or kwargs.get("inplace")):
            return result
        target = self.symbol(args[0])
        if target.is_argument:
            raise names.refused(
                f"changes an argument in place, with {name}",
                "return the new value, and pass the tensor as out=",
            )
        target.value, target.layout_step = result.value, result.layout_step
        return target

    def scalar(self, number: Any, dtype: torch.dtype | None) -> Symbol:
        """A 0-d tensor that the function makes from a number."""
        with native.Isolated():
            example = torch.tensor(self._example(number), dtype=dtype)
            value = self._rounded(number, example.dtype)
            return self._symbol(example, value, self._input(_zero, torch.int64)[1])

    def cast(
        self,
        x: Tensor,
        dtype: torch.dtype,
        overflow: str = "default",
        rounding: str = "nearest",
        scale: Any = None,
        seed: Any = None,
        memory_format: torch.memory_format | None = None,
        out: Tensor | None = None,
    ) -> Symbol:
        if (
            overflow == "raise"
            or memory_format not in (None, torch.preserve_format)
            or out is not None
        ):
            raise names.refused(
                "calls torchops.cast with overflow='raise', memory_format or out",
                "do that cast outside",
            )
        source = self.symbol(x)
        scale, seed = arguments.plain_number(scale), arguments.plain_number(seed)
        with native.Isolated():
            torch.ops.torchops.cast.default(  # checks the options
                source.example.reshape(1),
                dtype,
                overflow=overflow,
                rounding=rounding,
                scale=None
                if scale is None
                else arguments.scale_tensor("cast", "scale", self._example(scale)),
                seed=arguments.seed_tensor("cast", 0 if seed is None else self._example(seed)),
            )
            value = source.value if scale is None else self._scaled(source, scale, dtype)
            layout = self._layout([source, scale])
            operands = [value.index]
            if rounding == "stochastic":
                operands.append(self._noise(seed, layout).index)
            if (overflow, rounding, dtype) != ("default", "nearest", value.dtype):
                value = self.graph.add(
                    Node("saturate" if overflow == "saturate" else "cast", dtype, tuple(operands))
                )
            return self._symbol(promotion.stand_in(dtype, source.example.dim() == 0), value, layout)

    def _scaled(self, x: Symbol, scale: Any, dtype: torch.dtype) -> Value:
        source = x.example.dtype
        carrier = torch.float64 if native.scales_in_float64(source, dtype) else torch.float32
        factor = self._value(scale, carrier)
        product: Value = x.value.to(carrier) * (
            factor.no_derivative() if isinstance(scale, Tensor) else factor
        )
        if is_float8(source) or is_float8(dtype):
            product = product.no_derivative()
        return product if dtype.is_floating_point else product.rint()

    def _noise(self, seed: Any, layout: int) -> Value:
        if self._streams == MAX_STOCHASTIC_CASTS:
            raise names.refused(
                f"has more than {MAX_STOCHASTIC_CASTS} stochastic casts",
                "split it into several transforms",
            )
        if seed is None:
            if self.drawn_seed is None:
                self.drawn_seed = len(self.sources)
                device = self._device
                self._input(lambda args: arguments.draw_seed(device), torch.int64)
            value = self._inputs[self.sources[self.drawn_seed]][0]
        elif type(seed) is Number:
            value = self._value(seed.derive(_as_int64, seed), torch.int64)
        else:
            value = self._value(_as_int64(seed) if isinstance(seed, int) else seed, torch.int64)
        self._streams += 1
        return self.graph.add(
            Node("noise", torch.uint32, (value.index,), (self._streams - 1, layout))
        )

    def _conversion(self, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Symbol:
        x = self.symbol(args[0])
        given = [*args[1:], *kwargs.values()]
        dtypes = [
            y.example.dtype if isinstance(y, Symbol) else y.dtype if isinstance(y, Tensor) else y
            for y in given
        ]
        self._check_placement(name, dtypes)
        dtype = next((y for y in dtypes if isinstance(y, torch.dtype)), None)
        if dtype is None and name == "to":
            return x
        if dtype is None and name == "type":
            raise names.refusal("type without a torch.dtype")
        return self.cast(x, dtype or func(x.example).dtype)

    def _check_placement(self, name: str, options: list[Any]) -> None:
        for option in options:
            if isinstance(option, str | torch.device):
                device = torch.device(option)
                if device.type != self._device.type or device.index not in (
                    None,
                    self._device.index,
                ):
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
        self._check_placement(
            call.entry, [kwargs.pop("device", None), kwargs.pop("memory_format", None)]
        )
        args = [self._operand(x) for x in args]
        kwargs = {
            name: bool(x) if name in _FLAGS else self._operand(x) for name, x in kwargs.items()
        }

        def example(x: Any) -> Any:
            seen = self._example(x)
            divides_by_zero = call.entry in _DIVISIONS and isinstance(seen, int) and seen == 0
            return 1 if divides_by_zero else seen.clone() if isinstance(seen, Tensor) else seen

        try:
            result = promotion.result_of(
                func, [example(x) for x in args], {name: example(x) for name, x in kwargs.items()}
            )
            if result is NotImplemented:
                return result  # type: ignore[return-value]
            kwargs = {name: x for name, x in kwargs.items() if name not in ("inplace", "dtype")}
            operands = [
                x for x in (*args, *kwargs.values()) if isinstance(x, (Tensor, *arguments.NUMBERS))
            ]
            # An in-place call computes in the promoted type, although its result keeps its own.
            widens = call.entry in _TESTS or (
                call.in_place
                and call.entry != "masked_fill"
                and sum(isinstance(x, Tensor) for x in operands) > 1
            )
            common = (
                promotion.promoted([self._example(x) for x in operands]) if widens else result.dtype
            )
        except (RuntimeError, OverflowError) as error:
            raise TypeError(
                f"torchops.transform: fn calls {call.entry} as torch does not allow: {error}"
            ) from None
        if result.dtype not in CPP_NAMES:
            raise TypeError(
                f"torchops.transform: {call.entry} gives {result.dtype}, which is not supported"
            )

        def value(x: Any) -> Any:
            if not isinstance(x, (Tensor, *arguments.NUMBERS)):
                return x
            if call.entry in _TESTS:
                return self._rounded(x, common).to(compute_type(common))
            if (
                call.entry.startswith("clamp")
                and not isinstance(x, Tensor)
                and not common.is_floating_point
            ):
                return self.graph.add(
                    Node("saturate", common, (self._value(x, torch.int64).index,))
                )
            return self._value(x, compute_type(common))

        if func is Tensor.where:  # the method takes the condition second
            args = [kwargs.pop("condition") if "condition" in kwargs else args.pop(1), *args]
        keywords = {
            "input" if name == "self" else name: x if name in _FLAGS else value(x)
            for name, x in kwargs.items()
        }
        if call.entry == "nan_to_num":
            keywords["largest"] = torch.finfo(common).max if common.is_floating_point else 0
        ordered = args[::-1] if call.reflected else args
        recorded: Value = FUNCTIONS[call.entry](*map(value, ordered), **keywords)
        layout = self._layout([*ordered, *kwargs.values()])
        return self._symbol(result, recorded.to(compute_type(result.dtype)), layout)

    def _operand(self, x: Any) -> Any:
        return self.symbol(x) if isinstance(x, Tensor) else arguments.plain_number(x)

    def _example(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self.symbol(x).example
        x = x.value if type(x) is Number else x
        return _SYMBOLIC_EXAMPLES.get(type(x), x)

    def _rounded(self, x: Any, dtype: torch.dtype) -> Value:
        """Rounded once to `dtype`, which may be one that is not computed in."""
        if compute_type(dtype) == dtype:
            return self._value(x, dtype)
        if isinstance(x, Tensor):
            return self.symbol(x).value.to(dtype)
        return self._value(x, torch.float64).to(dtype)

    def _value(self, x: Any, dtype: torch.dtype) -> Value:
        if isinstance(x, Tensor):
            return self.symbol(x).value.to(dtype)
        if type(x) is Number:
            return self._input(x.source, arguments.number_dtype(x.value))[0].to(dtype)
        if type(x) in _SYMBOLIC_EXAMPLES:
            return self._input(lambda args: x, arguments.number_dtype(x))[0].to(dtype)
        if isinstance(x, float) and not dtype.is_floating_point:
            return self.graph.number("constant", x, torch.float64).to(dtype)
        return self.graph.number("constant", x, dtype)

    def _layout(self, operands: list[Any]) -> int:
        steps = [x.layout_step for x in operands if isinstance(x, Symbol)]
        return self.graph.layout(steps)

    def _input(self, source: Source, dtype: torch.dtype) -> tuple[Value, int]:
        if source not in self._inputs:
            if len(self.sources) == MAX_INPUTS:
                raise names.refused(
                    f"takes more than {MAX_INPUTS} tensors and changing numbers",
                    "split it into several transforms",
                )
            self._inputs[source] = self.graph.input(dtype)
            self.sources.append(source)
        return self._inputs[source]

    def _tensor_input(self, x: Tensor, source: Source, name: str) -> Symbol:
        dtype, is_scalar = x.dtype, x.dim() == 0
        if dtype not in CPP_NAMES:
            raise TypeError(
                f"torchops.transform: {name} is {dtype}; supported are bool and the integer and real float dtypes"
            )
        with native.Isolated():
            symbol = self._symbol(promotion.stand_in(dtype, is_scalar), *self._input(source, dtype))
        symbol.is_argument = True
        return symbol

    def _symbol(self, example: Tensor, value: Value, layout: int) -> Symbol:
        symbol: Symbol = Tensor._make_subclass(Symbol, example)
        symbol.recorder, symbol.example, symbol.value = self, example, value
        symbol.layout_step, symbol.is_argument = layout, False
        return symbol


_SYMBOLIC_EXAMPLES = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}


def _zero(args: tuple[Any, ...]) -> int:
    """An input that lends its 0-d shape to the tensors that the function makes."""
    return 0


def _as_int64(seed: int) -> int:
    return wrap(seed, torch.int64) if isinstance(seed, int) else seed
