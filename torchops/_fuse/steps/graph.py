"""The recorded torch calls of a layer, with their shapes as functions of the operands' shapes."""

from __future__ import annotations

import enum
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchops._trace import proxy_number
from torchops._trace.proxy_number import ProxyNumber, Size, Tape

Shape = tuple[int, ...]


class Kind(enum.Enum):
    OPERAND = enum.auto()
    VIEW = enum.auto()  # It costs nothing, inside a kernel or outside.
    CHEAP = enum.auto()  # It is bound by memory, and transform takes it.
    COPY = enum.auto()  # It changes the layout, in a kernel of its own.
    PRODUCT = enum.auto()  # It is F.linear(x, weight, bias), followed by (x, A, B, scale) tuples.
    OTHER = enum.auto()


@dataclass(eq=False)
class Node:
    """One call. Its arguments hold nodes for tensors, and ProxyNumbers for symbolic sizes.

    Attributes:
        example: a meta tensor like the result, or a list of them for a call with several results.
        shape_rule: computes the result's shape from the arguments, with shapes for their tensors.
            By default the call is repeated on meta tensors.
        is_alias: whether it shares its first input's memory.
        is_observed: whether the caller gets it, and may ask for its gradient or hook it. Its users
            must then be its successors in autograd's graph, so nothing may bypass it.
        has_alias: whether stock torch would let another tensor share its memory.
    """

    kind: Kind
    name: str
    func: Any
    args: tuple[Any, ...]
    example: Any
    device: torch.device
    requires_grad: bool
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape_rule: Callable[..., Any] | None = None
    has_alias: bool = False
    is_alias: bool = False
    is_observed: bool = False
    serial: int = field(default_factory=itertools.count().__next__)
    shape_index: int | None = None  # The shape's place on the tape, once it has been asked for.

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype  # type: ignore[no-any-return]

    @property
    def inputs(self) -> list[Node]:
        return nodes_in((self.args, self.kwargs))

    @property
    def root(self) -> Node:
        """The node whose memory this one views, or else itself."""
        return self.inputs[0].root if self.kind is Kind.VIEW or self.is_alias else self

    def become(self, other: Node) -> None:
        """Makes every user of this node compute `other` instead."""
        vars(self).update(vars(other), shape_index=self.shape_index, is_observed=self.is_observed)


Users = dict[Node, list[Any]]  # None stands for the caller.


def mapped(x: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to the leaves of a call's arguments."""
    if type(x) in (tuple, list, Size, torch.Size):
        return (list if type(x) is list else tuple)(mapped(each, function) for each in x)
    if type(x) is dict:
        return {key: mapped(each, function) for key, each in x.items()}
    if type(x) is slice:
        return slice(*mapped((x.start, x.stop, x.step), function))
    return function(x)


def leaves(x: Any) -> list[Any]:
    found: list[Any] = []
    mapped(x, found.append)
    return found


def nodes_in(x: Any) -> list[Node]:
    return [each for each in leaves(x) if type(each) is Node]


def ordered(outputs: Iterable[Node]) -> list[Node]:
    """Returns the nodes that the outputs need, each after its inputs."""
    found: dict[Node, None] = {}
    pending = [(node, False) for node in reversed([*outputs])]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            found[node] = None
        elif node not in found:
            pending += [(node, True), *((x, False) for x in reversed(node.inputs))]
    return list(found)


def users_of(outputs: list[Node]) -> Users:
    """Returns the users of each node that the outputs need, in the order of `ordered`."""
    users: Users = {node: [None] * (node in outputs) for node in ordered(outputs)}
    for node in users:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
    return users


def broadcast_rule(*args: Any, **kwargs: Any) -> Shape:
    return _broadcast([x.shape for x in leaves((args, kwargs)) if isinstance(x, Tensor)])


def _broadcast(shapes: list[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    padded = ((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*padded, strict=True))


def first_rule(input: Tensor, *_: Any, **__: Any) -> Shape:
    return tuple(input.shape)


def product_rule(x: Tensor, weight: Tensor, *_: Any) -> Shape:
    return (*x.shape[:-1], weight.shape[0])


def attention_rule(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Shape:
    batch = _broadcast([x.shape[:-3] for x in (query, key, value)])
    return (*batch, *query.shape[-3:-1], value.shape[-1])


class Shapes:
    """Symbolic shapes, on a tape whose one operand is the tuple of a call's operands.

    The tape runs before a plan does, and once for each set of shapes. So every branch on a size is
    checked before the first launch, and a size never forces a tensor to exist.
    """

    def __init__(self, operands: Callable[[], tuple[Any, ...]]) -> None:
        self.tape, self._operands = Tape([()]), operands
        self._sizes: dict[tuple[int, int], ProxyNumber] = {}

    def number(self, place: int) -> ProxyNumber:
        """Returns the proxy for an operand that is an int."""
        return ProxyNumber(self.tape, self._from_operands(lambda operands: operands[place]))

    def of(self, node: Node) -> Size:
        index = self._index(node)
        for axis in range(node.example.dim()):
            if (index, axis) not in self._sizes:
                size = self.tape.record(operator.itemgetter(axis), [index], elidable=True)
                self._sizes[index, axis] = ProxyNumber(self.tape, size)
        return Size(self._sizes[index, axis] for axis in range(node.example.dim()))

    def elements(self, node: Node) -> Any:
        return ProxyNumber(self.tape, self.tape.record(math.prod, [self._index(node)], True))

    def are_equal(self, a: Node, b: Node) -> bool:
        """Whether two nodes have one shape. The plan then holds only while the answer does."""
        found = self.tape.record(operator.eq, [self._index(a), self._index(b)])
        return bool(self.tape.specialize(found))

    def copy(self, source: Node, node: Node) -> None:
        """Gives `node` the shape of `source`."""
        node.shape_index = self._index(source)

    def pin_length(self, node: Node) -> None:
        """Makes the plan hold only for the node's present rank, or number of results."""
        self.tape.specialize(self.tape.record(len, [self._index(node)]))

    def _from_operands(self, function: Callable[[Any], Any]) -> int:
        self.tape.values[0] = self._operands()
        return self.tape.record(function, [0], elidable=True)

    def _index(self, node: Node) -> int:
        if node.shape_index is not None:
            return node.shape_index
        if node.kind is Kind.OPERAND:
            (place,) = node.args
            node.shape_index = self._from_operands(lambda operands: tuple(operands[place].shape))
            return node.shape_index
        sources = [0]

        def slot(x: Any) -> Any:
            if type(x) is Node:
                sources.append(self._index(x))
                dtype = getattr(x.example, "dtype", None)
                # Autocast lets a call mix float dtypes, which meta tensors do not allow.
                is_mixed = dtype and dtype.is_floating_point and node.kind is not Kind.VIEW
                return _Slot(
                    len(sources) - 1, torch.float32 if is_mixed and node.name != "view" else dtype
                )
            if type(x) is ProxyNumber:
                sources.append(proxy_number.tape_index_of(x))
                return _Slot(len(sources) - 1, None)
            return x

        rule = _on_shapes(node.shape_rule or node.func, mapped((node.args, node.kwargs), slot))
        node.shape_index = self.tape.record(rule, sources, elidable=True)
        return node.shape_index


@dataclass(frozen=True)
class _Slot:
    """Stands for one of a tape entry's sources. With a dtype, that is a tensor's shape."""

    place: int
    dtype: torch.dtype | None


def _on_shapes(function: Callable[..., Any], template: Any) -> Callable[..., Any]:
    def rule(*sources: Any) -> Any:
        def filled(x: Any) -> Any:
            if type(x) is not _Slot:
                return x
            value = sources[x.place]
            return torch.empty(value, dtype=x.dtype, device="meta") if x.dtype else value

        args, kwargs = mapped(template, filled)
        try:
            result = function(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"asks for a size that shapes do not give: {error}") from None
        if isinstance(result, Tensor):
            return tuple(result.shape)
        return tuple(tuple(x.shape) if isinstance(x, Tensor) else x for x in result)

    return rule
