"""Describes a model's inputs and outputs (its *ports*): their names, types and shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._dtypes import is_float8, name_of
from torchops._ort import protobuf
from torchops._ort.dtypes import BY_TYPE_NAME, CODES

PREFIX = "torchops.ort.Session"

Shape = tuple[int | str, ...]
UNNAMED = "?"


class TensorType(NamedTuple):
    """The dtype and shape of an input or output.

    A symbolic size is a string, "?" if it has no name. The shape is None for any rank.

    For a type that torch has no tensor for, `dtype` is ONNX's name of the type.
    """

    dtype: torch.dtype | str
    shape: Shape | None


class Port:
    """One input or output.

    Attributes:
        dtype: a torch.dtype if `is_tensor`, and otherwise ONNX's name of the type.
        item: for a sequence of tensors, the port that describes each of them.
    """

    __slots__ = (
        "code",
        "dtype",
        "fits",
        "in_numpy",
        "is_tensor",
        "item",
        "name",
        "optional",
        "shape",
    )

    def __init__(self, name: str, kind: str, shape: Shape | None, optional: bool) -> None:
        self.name = name
        self.is_tensor = kind in BY_TYPE_NAME
        self.dtype: Any = BY_TYPE_NAME.get(kind, kind)
        self.shape = shape
        self.optional = optional
        self.code = CODES.get(self.dtype)
        # torch does not take the flavour of uint64 that ONNX Runtime gives its arrays.
        self.in_numpy = self.is_tensor and not (
            self.dtype in (torch.bfloat16, torch.uint64) or is_float8(self.dtype)
        )
        self.fits = _shape_test(shape)
        inner = _inside("seq", kind)
        self.item = Port(name, inner, None, False) if inner in BY_TYPE_NAME else None

    def __str__(self) -> str:
        if not self.is_tensor:
            return str(self.dtype)
        shape = "any shape" if self.shape is None else f"shape {list(self.shape)}"
        return f"{name_of(self.dtype)} of {shape}"


def _inside(wrapper: str, kind: str) -> str:
    """Unwraps a type name: "seq(tensor(float))" gives "tensor(float)". Another wrapper gives ''."""
    return kind[len(wrapper) + 1 : -1] if kind.startswith(f"{wrapper}(") else ""


def _shape_test(declared: Shape | None) -> Callable[[torch.Size], bool]:
    if declared is None:
        return lambda shape: True
    rank = len(declared)
    fixed = [axis for axis, size in enumerate(declared) if isinstance(size, int)]
    if not fixed:
        return lambda shape: len(shape) == rank
    pick = operator.itemgetter(*fixed)
    sizes = pick(declared)
    return lambda shape: len(shape) == rank and pick(shape) == sizes


def read(session: Any, model: str | bytes) -> tuple[dict[str, Port], dict[str, Port]]:
    """Returns the ports of the inputs, those with a default last, and the ports of the outputs."""
    sides = (session.get_inputs(), session.get_overridable_initializers(), session.get_outputs())
    ambiguous = any(not entry.shape for side in sides for entry in side)
    shaped = protobuf.names_with_a_shape(model) if ambiguous else set()

    def ports(entries: Iterable[Any], has_default: bool = False) -> dict[str, Port]:
        return {entry.name: _port(entry, has_default, shaped) for entry in entries}

    return ports(sides[0]) | ports(sides[1], True), ports(sides[2])


def _port(entry: Any, has_default: bool, shaped: set[str]) -> Port:
    optional = _inside("optional", entry.type)
    sizes = tuple(
        (size or UNNAMED) if not isinstance(size, int) else size if size >= 0 else UNNAMED
        for size in entry.shape
    )
    shape = sizes if sizes or entry.name in shaped else None
    return Port(entry.name, optional or entry.type, shape, bool(optional) or has_default)


def listing(ports: Iterable[Port]) -> str:
    return ", ".join(f"{port.name!r} ({port})" for port in ports) or "none"


def size_conflict(tensors: Iterable[tuple[str, Port, Tensor]]) -> str | None:
    """Describes the first symbolic size on which two tensors disagree.

    Many working models reuse a name for unrelated sizes, so this only explains a failed run.
    """
    seen: dict[str, tuple[int, str]] = {}
    for label, port, x in tensors:
        for symbol, size in zip(port.shape or (), x.shape, strict=False):
            if isinstance(symbol, str) and symbol != UNNAMED:
                known, source = seen.setdefault(symbol, (size, label))
                if size != known:
                    return (
                        f"{label} has shape {list(x.shape)}, but the model expects {port}, "
                        f"and {symbol!r} is {known} in {source}"
                    )
    return None


def types(ports: Mapping[str, Port]) -> dict[str, TensorType]:
    return {name: TensorType(port.dtype, port.shape) for name, port in ports.items()}
