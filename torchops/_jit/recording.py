"""A trace in progress: its graph, its inputs, and the symbols that stand for its tensors."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchops import _arguments as arguments
from torchops._dtypes import CPP_NAMES, compute_type
from torchops._extension import native
from torchops._jit import names, promotion
from torchops._jit.graph import Graph, Value
from torchops._jit.number import Number, Pin, Source

if TYPE_CHECKING:
    from torchops._jit.recorder import Recorder

MAX_INPUTS = 32

_SYMBOLIC_EXAMPLES = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}


class Symbol(Tensor):
    """A one-element tensor with the dtype of the real one, which hands torch calls to its recorder.

    Working at this level, and not at ATen's, sees a cast to the same dtype and tells a number
    argument from a constant.
    """

    recorder: Recorder
    example: Tensor  # its stand-in, as a plain tensor
    value: Value  # of a half type, this is the float32 that has not been rounded yet
    layout_step: int
    is_aliased: bool  # an argument, or in eager torch one memory with another tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        symbol = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Symbol))
        try:
            with native.Isolated():
                result = symbol.recorder.call(func, list(args), dict(kwargs or {}))
        except TypeError as error:
            symbol.recorder.type_error = error
            raise
        return symbol.recorder.in_grad_mode(result) if isinstance(result, Symbol) else result


class Recording:
    """`sources` make the program's inputs from the arguments of a call.

    With `takes_graph_values`, as under torch.compile, 0-d tensors that the function meets become
    inputs: there they are values of the outer graph, and cannot go stale.
    """

    def __init__(self, args: tuple[Any, ...], *, takes_graph_values: bool = False) -> None:
        self.graph = Graph()
        self.getters = [operator.itemgetter(index) for index in range(len(args))]
        self.sources: list[Source] = []
        self.pins: list[Pin] = []
        self.drawn_seed: int | None = None  # the input that is a freshly drawn seed
        self.operations = self.streams = 0
        # torch's operators replace a TypeError with Python's, which says nothing of the cause.
        self.type_error: TypeError | None = None
        devices = [x.device for x in args if isinstance(x, Tensor)]
        self.device = next((device for device in devices if device.type != "cpu"), devices[0])
        self._args, self._takes_graph_values = args, takes_graph_values
        self._inputs: dict[Source, tuple[Value, int]] = {}
        self._began_with_grad = torch.is_grad_enabled()

    def arguments(self) -> list[Any]:
        """What to call the function with."""
        return [
            self._tensor_input(arg, getter, f"args[{index}]")
            if isinstance(arg, Tensor)
            else Number(arg, getter, self.pins)
            for index, (arg, getter) in enumerate(zip(self._args, self.getters, strict=True))
        ]

    def symbol(self, x: Tensor) -> Symbol:
        """`x` as a tensor of this trace."""
        if isinstance(x, Symbol) and x.recorder is self:
            return x
        if self._takes_graph_values and not isinstance(x, Symbol) and x.dim() == 0:
            return self._tensor_input(x, lambda args: x, "a captured tensor")
        raise names.refused(
            "uses a captured tensor, one that is not among its arguments", "pass it as an argument"
        )

    def new_symbol(self, example: Tensor, value: Value, layout: int) -> Symbol:
        symbol: Any = Tensor._make_subclass(Symbol, example)
        symbol.recorder, symbol.example, symbol.value = self, example, value
        symbol.layout_step, symbol.is_aliased = layout, False
        return symbol  # type: ignore[no-any-return]

    def in_grad_mode(self, result: Symbol) -> Symbol:
        """Detaches what the function computes under its own torch.no_grad()."""
        if self._began_with_grad and not torch.is_grad_enabled() and result.value.is_float:
            value = result.value.to(compute_type(result.value.dtype))
            result.value = value.apply("detach").to(result.value.dtype)
        return result

    def scalar(self, number: Any, dtype: torch.dtype | None) -> Symbol:
        """A 0-d tensor that the function makes from a number."""
        with native.Isolated():
            example = torch.tensor(self.example(number), dtype=dtype)
            value = self.rounded(number, example.dtype)
            return self.new_symbol(example, value, self.input(_zero, torch.int64)[1])

    def example(self, x: Any) -> Any:
        """What torch may be given in place of `x`."""
        if isinstance(x, Tensor):
            return self.symbol(x).example
        x = x.value if type(x) is Number else x
        return _SYMBOLIC_EXAMPLES.get(type(x), x)

    def value(self, x: Any, dtype: torch.dtype) -> Value:
        """A tensor or number in a type that is computed in."""
        if isinstance(x, Tensor):
            return self.symbol(x).value.to(dtype)
        if type(x) is Number:
            return self.input(x.source, arguments.number_dtype(x.value))[0].to(dtype)
        if type(x) in _SYMBOLIC_EXAMPLES:
            return self.input(lambda args: x, arguments.number_dtype(x))[0].to(dtype)
        if isinstance(x, float) and not dtype.is_floating_point:
            return self.graph.number("constant", x, torch.float64).to(dtype)
        return self.graph.number("constant", x, dtype)

    def rounded(self, x: Any, dtype: torch.dtype) -> Value:
        """A tensor or number rounded once to any dtype."""
        if isinstance(x, Tensor) or compute_type(dtype) == dtype:
            return self.value(x, dtype)
        return self.value(x, torch.float64).to(dtype)

    def layout(self, operands: list[Any]) -> int:
        return self.graph.layout([x.layout_step for x in operands if isinstance(x, Symbol)])

    def input(self, source: Source, dtype: torch.dtype) -> tuple[Value, int]:
        if source not in self._inputs:
            if len(self.sources) == MAX_INPUTS:
                raise names.too_many(MAX_INPUTS, "tensors and changing numbers")
            self._inputs[source] = self.graph.input(dtype)
            self.sources.append(source)
        return self._inputs[source]

    def _tensor_input(self, x: Tensor, source: Source, name: str) -> Symbol:
        dtype, is_scalar = x.dtype, x.dim() == 0
        if dtype not in CPP_NAMES:
            raise TypeError(
                f"torchops.transform: {name} is {dtype}; supported are bool and the integer and "
                "real float dtypes"
            )
        with native.Isolated():
            example = promotion.stand_in(dtype, is_scalar)
            symbol = self.new_symbol(example, *self.input(source, dtype))
        symbol.is_aliased = True
        return symbol


def _zero(args: tuple[Any, ...]) -> int:
    """An input that lends its 0-d shape to the tensors that the function makes."""
    return 0
