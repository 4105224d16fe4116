"""The state of a trace in progress: its graph, its inputs, and the proxies for its tensors."""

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

Edge = tuple[Any, int]  # A node of torch's autograd graph, and an output's number.


@dataclass(eq=False)
class ProxyTensor:
    """Stands for a tensor while tracing.

    fn sees only `tensor`, a one-element dummy tensor with the real one's dtype, whose torch calls
    reach the tracer. Tracing at the level of torch functions, and not of ATen, sees a cast to the
    same dtype and tells a number argument from a constant.
    """

    tensor: Tensor
    value: Value  # For a half type, this is the float32 value before rounding.
    layout: int
    rank: int
    is_aliased: bool = False  # It is an input, or would share memory in eager torch.
    # Computes the real tensor, if that needs no argument of fn.
    real: Callable[[], Tensor] | None = None
    widened_from: torch.dtype | None = None  # The half type that a cast widened it from.

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def rounded_once(self) -> Value:
        """Returns the value rounded once. That keeps order, so a comparison can guard its use."""
        return self.value.to(self.widened_from or self.dtype).to(self.dtype)

    def eager_rounded(self) -> Value:
        """Returns the value as eager torch computes it, with a rounding after each operation."""
        return eager_rounding.eager_rounded(self.value).to(self.dtype)

    @property
    def is_unrounded(self) -> bool:
        """Whether eager torch would round somewhere that the traced value does not."""
        return eager_rounding.eager_rounded(self.value).index != self.value.index


@dataclass
class OpResult:
    """The result of a traced call, before the tracer makes a proxy of it."""

    value: Value
    dtype: torch.dtype
    rank: int
    layout: int
    differentiable: bool = True
    is_aliased: bool = False
    target: ProxyTensor | None = None  # The proxy that an in-place call overwrites.
    widened_from: torch.dtype | None = None

    @staticmethod
    def like(
        x: ProxyTensor, value: Value, dtype: torch.dtype | None = None, **details: Any
    ) -> OpResult:
        return OpResult(value, dtype or x.dtype, x.rank, x.layout, **details)


class EscapedProxy(Tensor):
    """The class that dummy tensors get when their trace ends, so that any later use raises."""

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
    """The graph, tape and proxies of a trace in progress.

    `operands` are the call's arguments, and then the module tensors that it may read. `tracks`
    tells whether an input's dummy tensor is to require a gradient.

    Attributes:
        tape_indices: where on the tape each of the program's inputs is.
        module_tensors: the tape indices of the real tensors that become inputs when used, by
            identity.
        edges: the value that each edge of the dummy tensors' autograd graph stands for.
        shapes: the sizes found so far, by layout (sizes.py).
        dims: maps a size's tape index to a layout and an axis that have that size.
    """

    def __init__(self, operands: Sequence[Any], tracks: Callable[[Tensor], bool]) -> None:
        self.is_single_use = self.needs_real_sizes = False
        self.shapes: dict[int, tuple[Any, ...]] = {}
        self.dims: dict[int, tuple[int, int]] = {}
        self.graph, self.tape = Graph(), Tape(operands)
        self.tape_indices: list[int] = []
        self.module_tensors: dict[int, int] = {}
        self.edges: dict[Edge, Value] = {}
        self.by_edge: dict[Edge, ProxyTensor] = {}
        # Proxies are found by the id of their dummy tensor, or of a module's real tensor.
        self.proxies: dict[int, ProxyTensor] = {}
        self.drawn_seed: int | None = None  # the tape index of a freshly drawn seed
        self.streams = 0
        self.backward_checks: list[Callable[..., None]] = []
        devices = [x.device for x in operands if isinstance(x, Tensor)]
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self._tracks = tracks
        self._inputs: dict[int, tuple[Value, int]] = {}
        self._made: list[Tensor] = []
        self._shape_lender = -1

    def close(self) -> None:
        """Ends the trace, and makes any later use of its dummy tensors an error."""
        for tensor in self._made:
            tensor.__class__ = EscapedProxy

    def find(self, x: Tensor) -> ProxyTensor | None:
        if id(x) in self.proxies or type(x) is not Tensor or not self.by_edge:
            return self.proxies.get(id(x))
        # Autograd unpacks a saved result as a new tensor, so look that up by its edge.
        return self.by_edge.get((x.grad_fn, x.output_nr))

    def proxy(self, x: Tensor) -> ProxyTensor:
        """Returns the proxy for `x`. A module's tensor becomes an input on its first use."""
        if found := self.find(x):
            return found
        if id(x) not in self.module_tensors:
            raise names.refused(
                "uses a captured tensor, or one from a factory such as torch.eye: it is neither "
                "among its arguments nor a module's",
                "pass it as an argument",
            )
        proxy = self.tensor_input(self.module_tensors[id(x)], "a module's tensor")
        self.proxies[id(x)] = proxy
        proxy.real = lambda: x
        return proxy

    def admit(self, x: Tensor) -> None:
        """Lets a real tensor become an input, for this call only."""
        if id(x) not in self.module_tensors:
            self.module_tensors[id(x)] = self.tape.constant(x)

    def tensor_input(self, tape_index: int, name: str) -> ProxyTensor:
        """Makes the tensor at `tape_index` an input of the program, and returns its proxy."""
        x = self.tape.values[tape_index]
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
        proxy = self.new_proxy(tensor, *self.input(tape_index, x.dtype), x.dim())
        proxy.is_aliased = True
        return proxy

    def new_proxy(self, tensor: Tensor, value: Value, layout: int, rank: int) -> ProxyTensor:
        proxy = self.proxies[id(tensor)] = ProxyTensor(tensor, value, layout, rank)
        vars(tensor)["expand"] = proxy_number.packed_expand(tensor)
        self._made.append(tensor)
        self.note_edge(proxy)
        return proxy

    def note_edge(self, proxy: ProxyTensor) -> None:
        """Records the value that the dummy tensor's current autograd edge stands for."""
        if edge := edge_of(proxy.tensor):
            self.edges[edge] = proxy.value

    def scalar(self, given: Any, dtype: torch.dtype | None) -> ProxyTensor:
        """Returns the proxy for a 0-d tensor that fn makes from a number."""
        tensor = torch.tensor(self.example(given), dtype=dtype)
        if self._shape_lender < 0:  # All such tensors take their layout from one 0-d input.
            self._shape_lender = self.tape.constant(0)
        layout = self.input(self._shape_lender, torch.int64)[1]
        proxy = self.new_proxy(tensor, self.rounded(given, tensor.dtype), layout, 0)
        # Forget that the value is a known number: torch has no special cases for a tensor's value.
        proxy.value = Value(self.graph, proxy.value.index)
        return proxy

    def example(self, x: Any) -> Any:
        """Returns a dummy tensor or concrete number to give to torch in place of `x`."""
        if isinstance(x, Tensor):
            return promotion.dummy_tensor(x.dtype, x.dim() == 0)
        x = proxy_number.current(x)
        return _SYMBOLIC_EXAMPLES.get(type(x), x)

    def value(self, x: Any, dtype: torch.dtype) -> Value:
        """Returns a tensor or number as a Value of `dtype`, which must be a compute type."""
        if isinstance(x, Tensor):
            return self.proxy(x).value.to(dtype)
        if type(x) in _SYMBOLIC_EXAMPLES:
            x = ProxyNumber(self.tape, self.tape.constant(x))
        if type(x) is ProxyNumber:
            kind = arguments.number_dtype(proxy_number.current(x))
            return self.input(proxy_number.tape_index_of(x), kind)[0].to(dtype)
        if isinstance(x, float) and not dtype.is_floating_point:
            return self.graph.number("constant", x, torch.float64).to(dtype)
        return self.graph.number("constant", x, dtype)

    def rounded(self, x: Any, dtype: torch.dtype) -> Value:
        """Returns a tensor or number as a Value, rounded once to any `dtype`."""
        if isinstance(x, Tensor) or compute_type(dtype) == dtype:
            return self.value(x, dtype)
        return self.value(x, torch.float64).to(dtype)

    def layout(self, operands: Sequence[Any]) -> int:
        return self.graph.layout([self.proxy(x).layout for x in operands if isinstance(x, Tensor)])

    def input(self, tape_index: int, dtype: torch.dtype) -> tuple[Value, int]:
        """Returns the value and layout of an input, which it adds on first use."""
        if tape_index not in self._inputs:
            if len(self.tape_indices) == MAX_INPUTS:
                raise names.too_many(MAX_INPUTS, "tensors and changing numbers")
            self._inputs[tape_index] = self.graph.input(dtype)
            self.tape_indices.append(tape_index)
        return self._inputs[tape_index]


def edge_of(x: Tensor) -> Edge | None:
    """Returns the autograd edge that the gradient of `x` flows along, if it has one."""
    if not x.requires_grad:
        return None
    return (x.grad_fn, x.output_nr) if x.grad_fn else (get_gradient_edge(x).node, 0)
