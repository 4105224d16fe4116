"""A trace in progress: its graph, its inputs, and the symbols that stand for its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torchops import _arguments as arguments
from torchops._dtypes import STORED_AS, compute_type
from torchops._program.graph import Graph, Value
from torchops._trace import names, number, promotion, rounding
from torchops._trace.number import Number, Tape

MAX_INPUTS = 32

_SYMBOLIC_EXAMPLES = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}

Edge = tuple[Any, int]  # a node of torch's autograd graph, and which of its results


@dataclass(eq=False)
class Symbol:
    """A tensor of the trace.

    The function gets `tensor`, an ordinary one-element tensor with the real one's dtype, whose
    calls reach the recorder. Working at that level, and not at ATen's, sees a cast to the same
    dtype and tells a number argument from a constant.
    """

    tensor: Tensor
    value: Value  # of a half type, this is the float32 that has not been rounded yet
    layout: int
    rank: int
    dropped: bool = False  # the layout has one more dimension, a last one of size 1 (views.py)
    is_aliased: bool = False  # an input, or in eager torch one memory with another tensor
    real: Callable[[], Tensor] | None = None  # computes it, if no argument of fn is needed
    widened_from: torch.dtype | None = None  # the half type that a cast made it from

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def stored(self) -> Value:
        """The value, rounded once. That keeps its order, so a test of it can guard its use."""
        return self.value.to(self.widened_from or self.dtype).to(self.dtype)

    def stepwise(self) -> Value:
        """The value as eager torch has it, rounded after each operation."""
        return rounding.stepwise(self.value).to(self.dtype)

    @property
    def has_extra_digits(self) -> bool:
        return rounding.stepwise(self.value).index != self.value.index


@dataclass
class Outcome:
    """What a call gives, until the recorder makes a symbol of it."""

    value: Value
    dtype: torch.dtype
    rank: int
    layout: int
    differentiable: bool = True
    is_alias: bool = False
    target: Symbol | None = None  # of a call in place
    dropped: bool = False
    widened_from: torch.dtype | None = None

    @staticmethod
    def like(x: Symbol, value: Value, dtype: torch.dtype | None = None, **details: Any) -> Outcome:
        return Outcome(value, dtype or x.dtype, x.rank, x.layout, dropped=x.dropped, **details)


class Escaped(Tensor):
    """What a symbol's tensor becomes when its trace ends, lest it pass for data."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        raise RuntimeError(
            "torchops.transform: this tensor was kept from inside fn, where tensors hold no data; "
            "return it from fn"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return "<a tensor from inside a transform>"


class Recording:
    """`operands` are the arguments of the call, and then the modules' tensors that it may read.

    Attributes:
        places: where on the tape each of the program's inputs is.
        state: the places of the real tensors that become inputs when used, by their identity.
        edges: the value that each edge of the symbols' own autograd graph stands for.
        views: for the place of each unsqueezed input, its source's, and the dimensions after the
            new one.
        sizes: by layout, and dimension from the last (lengths.py).
        lengths: the layout whose length is at a place.
    """

    def __init__(self, operands: Sequence[Any], tracks: Callable[[Tensor], bool]) -> None:
        self.is_for_one_call = False
        self.views: dict[int, tuple[int, int]] = {}
        self.sizes: dict[tuple[int, int], Any] = {}
        self.lengths: dict[int, int] = {}
        self.dropped_edges: set[Edge] = set()
        self.graph, self.tape = Graph(), Tape(operands)
        self.places: list[int] = []
        self.state: dict[int, int] = {}
        self.edges: dict[Edge, Value] = {}
        self.by_edge: dict[Edge, Symbol] = {}
        self.symbols: dict[int, Symbol] = {}  # by the identity of the stand-in or the real tensor
        self.drawn_seed: int | None = None  # the place of a freshly drawn seed
        self.streams = 0
        self.watches: list[Callable[..., None]] = []
        devices = [x.device for x in operands if isinstance(x, Tensor)]
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self._tracks = tracks
        self._inputs: dict[int, tuple[Value, int]] = {}
        self._made: list[Tensor] = []
        self._shape_lender = -1

    def close(self) -> None:
        for tensor in self._made:
            tensor.__class__ = Escaped

    def find(self, x: Tensor) -> Symbol | None:
        if id(x) in self.symbols or type(x) is not Tensor or not self.by_edge:
            return self.symbols.get(id(x))
        return self.by_edge.get((x.grad_fn, x.output_nr))  # a result that autograd saved

    def symbol(self, x: Tensor) -> Symbol:
        """`x` as a tensor of this trace."""
        if found := self.find(x):
            return found
        if id(x) not in self.state:
            raise names.refused(
                "uses a captured tensor, or one from a factory such as torch.arange: it is neither "
                "among its arguments nor a module's",
                "pass it as an argument",
            )
        symbol = self.symbols[id(x)] = self.tensor_input(self.state[id(x)], "a module's tensor")
        symbol.real = lambda: x
        return symbol

    def admit(self, x: Tensor) -> None:
        """Lets a real tensor be an input, of this call alone."""
        if id(x) not in self.state:
            self.state[id(x)] = self.tape.constant(x)

    def tensor_input(self, place: int, name: str) -> Symbol:
        x = self.tape.values[place]
        if x.dtype not in STORED_AS:
            raise TypeError(
                f"torchops.transform: {name} is {x.dtype}; supported are bool and the integer and "
                "real float dtypes"
            )
        tracked = self._tracks(x)
        tensor = promotion.stand_in(x.dtype, x.dim() == 0, tracked=tracked)
        if isinstance(x, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, tensor.requires_grad)
        if type(x) in (Tensor, torch.nn.Parameter):
            vars(tensor).update(vars(x))
        symbol = self.new_symbol(tensor, *self.input(place, x.dtype), x.dim())
        symbol.is_aliased = True
        return symbol

    def new_symbol(
        self, tensor: Tensor, value: Value, layout: int, rank: int, dropped: bool = False
    ) -> Symbol:
        symbol = self.symbols[id(tensor)] = Symbol(tensor, value, layout, rank, dropped)
        self._made.append(tensor)
        self.note_edge(symbol)
        return symbol

    def note_edge(self, symbol: Symbol) -> None:
        if edge := edge_of(symbol.tensor):
            self.edges[edge] = symbol.value
            self.dropped_edges.update([edge] if symbol.dropped else [])

    def scalar(self, given: Any, dtype: torch.dtype | None) -> Symbol:
        """A 0-d tensor that the function makes from a number."""
        tensor = torch.tensor(self.example(given), dtype=dtype)
        if self._shape_lender < 0:  # an input that lends its 0-d shape to all of them
            self._shape_lender = self.tape.constant(0)
        layout = self.input(self._shape_lender, torch.int64)[1]
        symbol = self.new_symbol(tensor, self.rounded(given, tensor.dtype), layout, 0)
        symbol.value = Value(self.graph, symbol.value.index)  # torch treats no tensor as a number
        return symbol

    def example(self, x: Any) -> Any:
        """What torch may be given in place of `x`."""
        if isinstance(x, Tensor):
            return promotion.stand_in(x.dtype, x.dim() == 0)
        x = number.current(x)
        return _SYMBOLIC_EXAMPLES.get(type(x), x)

    def value(self, x: Any, dtype: torch.dtype) -> Value:
        """A tensor or number in a type that is computed in."""
        if isinstance(x, Tensor):
            return self.symbol(x).value.to(dtype)
        if type(x) in _SYMBOLIC_EXAMPLES:
            x = Number(self.tape, self.tape.constant(x))
        if type(x) is Number:
            kind = arguments.number_dtype(number.current(x))
            return self.input(number.place_of(x), kind)[0].to(dtype)
        if isinstance(x, float) and not dtype.is_floating_point:
            return self.graph.number("constant", x, torch.float64).to(dtype)
        return self.graph.number("constant", x, dtype)

    def rounded(self, x: Any, dtype: torch.dtype) -> Value:
        """A tensor or number rounded once to any dtype."""
        if isinstance(x, Tensor) or compute_type(dtype) == dtype:
            return self.value(x, dtype)
        return self.value(x, torch.float64).to(dtype)

    def layout(self, operands: Sequence[Any]) -> int:
        return self.graph.layout([self.symbol(x).layout for x in operands if isinstance(x, Tensor)])

    def input(self, place: int, dtype: torch.dtype) -> tuple[Value, int]:
        if place not in self._inputs:
            if len(self.places) == MAX_INPUTS:
                raise names.too_many(MAX_INPUTS, "tensors and changing numbers")
            self._inputs[place] = self.graph.input(dtype)
            self.places.append(place)
        return self._inputs[place]

    def input_at(self, place: int) -> tuple[Value, int]:
        return self._inputs[place]

    def view(self, place: int, back: int) -> int:
        """The place of a tensor with a new dimension, which has `back` others after it."""
        made = next((at for at, view in self.views.items() if view == (place, back)), None)
        if made is None:
            made = self.tape.later(
                lambda x: x.unsqueeze(-1 - back), [place], self.tape.values[place]
            )
            self.views[made] = (place, back)
        return made

    def origin(self, place: int) -> int:
        return self.origin(self.views[place][0]) if place in self.views else place

    def rank_at(self, place: int) -> int:
        if place in self.views:
            return self.rank_at(self.views[place][0]) + 1
        x = self.tape.values[place]
        return x.dim() if isinstance(x, Tensor) else 0


def edge_of(x: Tensor) -> Edge | None:
    if not x.requires_grad:
        return None
    return (x.grad_fn, x.output_nr) if x.grad_fn else (get_gradient_edge(x).node, 0)
