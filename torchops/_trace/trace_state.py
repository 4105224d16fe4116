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
from torchops._trace import eager_rounding, names, promotion, proxy_number
from torchops._trace.proxy_number import ProxyNumber, Tape

MAX_INPUTS = 32

_SYMBOLIC_EXAMPLES = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}

Edge = tuple[Any, int]  # a node of torch's autograd graph, and which of its results


@dataclass(eq=False)
class ProxyTensor:
    """A tensor of the trace.

    The function gets `tensor`, an ordinary one-element tensor with the real one's dtype, whose
    calls reach the recorder. Working at that level, and not at ATen's, sees a cast to the same
    dtype and tells a number argument from a constant.
    """

    tensor: Tensor
    value: Value  # of a half type, this is the float32 that has not been rounded yet
    layout: int
    rank: int
    squeezed: bool = False  # the layout has one more dimension, a last one of size 1 (views.py)
    is_aliased: bool = False  # an input, or in eager torch one memory with another tensor
    real: Callable[[], Tensor] | None = None  # computes it, if no argument of fn is needed
    widened_from: torch.dtype | None = None  # the half type that a cast made it from

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def rounded_once(self) -> Value:
        """The value, rounded once. That keeps its order, so a test of it can guard its use."""
        return self.value.to(self.widened_from or self.dtype).to(self.dtype)

    def eager_rounded(self) -> Value:
        """The value as eager torch has it, rounded after each operation."""
        return eager_rounding.eager_rounded(self.value).to(self.dtype)

    @property
    def is_unrounded(self) -> bool:
        return eager_rounding.eager_rounded(self.value).index != self.value.index


@dataclass
class OpResult:
    """What a call gives, until the recorder makes a symbol of it."""

    value: Value
    dtype: torch.dtype
    rank: int
    layout: int
    differentiable: bool = True
    is_alias: bool = False
    target: ProxyTensor | None = None  # of a call in place
    squeezed: bool = False
    widened_from: torch.dtype | None = None

    @staticmethod
    def like(
        x: ProxyTensor, value: Value, dtype: torch.dtype | None = None, **details: Any
    ) -> OpResult:
        return OpResult(value, dtype or x.dtype, x.rank, x.layout, squeezed=x.squeezed, **details)


class EscapedProxy(Tensor):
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


class TraceState:
    """`operands` are the arguments of the call, and then the modules' tensors that it may read.

    Attributes:
        places: where on the tape each of the program's inputs is.
        module_tensors: the places of the real tensors that become inputs when used, by identity.
        edges: the value that each edge of the symbols' own autograd graph stands for.
        views: for the place of each unsqueezed input, its source's, and the dimensions after the
            new one.
        sizes: by layout, and dimension from the last (lengths.py).
        lengths: the layout whose length is at a place.
    """

    def __init__(self, operands: Sequence[Any], tracks: Callable[[Tensor], bool]) -> None:
        self.is_single_use = False
        self.views: dict[int, tuple[int, int]] = {}
        self.sizes: dict[tuple[int, int], Any] = {}
        self.lengths: dict[int, int] = {}
        self.squeezed_edges: set[Edge] = set()
        self.graph, self.tape = Graph(), Tape(operands)
        self.places: list[int] = []
        self.module_tensors: dict[int, int] = {}
        self.edges: dict[Edge, Value] = {}
        self.by_edge: dict[Edge, ProxyTensor] = {}
        self.proxies: dict[
            int, ProxyTensor
        ] = {}  # by the identity of the stand-in or the real tensor
        self.drawn_seed: int | None = None  # the place of a freshly drawn seed
        self.streams = 0
        self.backward_checks: list[Callable[..., None]] = []
        devices = [x.device for x in operands if isinstance(x, Tensor)]
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self._tracks = tracks
        self._inputs: dict[int, tuple[Value, int]] = {}
        self._made: list[Tensor] = []
        self._shape_lender = -1

    def close(self) -> None:
        for tensor in self._made:
            tensor.__class__ = EscapedProxy

    def find(self, x: Tensor) -> ProxyTensor | None:
        if id(x) in self.proxies or type(x) is not Tensor or not self.by_edge:
            return self.proxies.get(id(x))
        return self.by_edge.get((x.grad_fn, x.output_nr))  # a result that autograd saved

    def proxy(self, x: Tensor) -> ProxyTensor:
        """`x` as a tensor of this trace."""
        if found := self.find(x):
            return found
        if id(x) not in self.module_tensors:
            raise names.refused(
                "uses a captured tensor, or one from a factory such as torch.arange: it is neither "
                "among its arguments nor a module's",
                "pass it as an argument",
            )
        proxy = self.proxies[id(x)] = self.tensor_input(
            self.module_tensors[id(x)], "a module's tensor"
        )
        proxy.real = lambda: x
        return proxy

    def admit(self, x: Tensor) -> None:
        """Lets a real tensor be an input, of this call alone."""
        if id(x) not in self.module_tensors:
            self.module_tensors[id(x)] = self.tape.constant(x)

    def tensor_input(self, place: int, name: str) -> ProxyTensor:
        x = self.tape.values[place]
        if x.dtype not in STORED_AS:
            raise TypeError(
                f"torchops.transform: {name} is {x.dtype}; supported are bool and the integer and "
                "real float dtypes"
            )
        tracked = self._tracks(x)
        tensor = promotion.dummy_tensor(x.dtype, x.dim() == 0, tracked=tracked)
        if isinstance(x, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, tensor.requires_grad)
        if type(x) in (Tensor, torch.nn.Parameter):
            vars(tensor).update(vars(x))
        proxy = self.new_proxy(tensor, *self.input(place, x.dtype), x.dim())
        proxy.is_aliased = True
        return proxy

    def new_proxy(
        self, tensor: Tensor, value: Value, layout: int, rank: int, squeezed: bool = False
    ) -> ProxyTensor:
        proxy = self.proxies[id(tensor)] = ProxyTensor(tensor, value, layout, rank, squeezed)
        self._made.append(tensor)
        self.note_edge(proxy)
        return proxy

    def note_edge(self, proxy: ProxyTensor) -> None:
        if edge := edge_of(proxy.tensor):
            self.edges[edge] = proxy.value
            self.squeezed_edges.update([edge] if proxy.squeezed else [])

    def scalar(self, given: Any, dtype: torch.dtype | None) -> ProxyTensor:
        """A 0-d tensor that the function makes from a number."""
        tensor = torch.tensor(self.example(given), dtype=dtype)
        if self._shape_lender < 0:  # an input that lends its 0-d shape to all of them
            self._shape_lender = self.tape.constant(0)
        layout = self.input(self._shape_lender, torch.int64)[1]
        proxy = self.new_proxy(tensor, self.rounded(given, tensor.dtype), layout, 0)
        proxy.value = Value(self.graph, proxy.value.index)  # torch treats no tensor as a number
        return proxy

    def example(self, x: Any) -> Any:
        """What torch may be given in place of `x`."""
        if isinstance(x, Tensor):
            return promotion.dummy_tensor(x.dtype, x.dim() == 0)
        x = proxy_number.current(x)
        return _SYMBOLIC_EXAMPLES.get(type(x), x)

    def value(self, x: Any, dtype: torch.dtype) -> Value:
        """A tensor or number in a type that is computed in."""
        if isinstance(x, Tensor):
            return self.proxy(x).value.to(dtype)
        if type(x) in _SYMBOLIC_EXAMPLES:
            x = ProxyNumber(self.tape, self.tape.constant(x))
        if type(x) is ProxyNumber:
            kind = arguments.number_dtype(proxy_number.current(x))
            return self.input(proxy_number.slot_of(x), kind)[0].to(dtype)
        if isinstance(x, float) and not dtype.is_floating_point:
            return self.graph.number("constant", x, torch.float64).to(dtype)
        return self.graph.number("constant", x, dtype)

    def rounded(self, x: Any, dtype: torch.dtype) -> Value:
        """A tensor or number rounded once to any dtype."""
        if isinstance(x, Tensor) or compute_type(dtype) == dtype:
            return self.value(x, dtype)
        return self.value(x, torch.float64).to(dtype)

    def layout(self, operands: Sequence[Any]) -> int:
        return self.graph.layout([self.proxy(x).layout for x in operands if isinstance(x, Tensor)])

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
        made = next((index for index, view in self.views.items() if view == (place, back)), None)
        if made is None:
            made = self.tape.defer(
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
