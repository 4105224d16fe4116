"""Checks the kinds of arguments, and turns numbers into the tensors that the operators take.

Values, shapes and devices are checked by the operators themselves.
"""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._torch import is_compiling, tree_leaves

INTEGERS = (int, torch.SymInt)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (int, float, *SYMBOLIC)


def _kind(value: object) -> str:
    return "Tensor" if isinstance(value, Tensor) else type(value).__name__


def check(op: str, name: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"torchops.{op}: {name} must be {wanted}, got {_kind(value)}")


def check_tensor(op: str, name: str, value: object, wanted: str = "a tensor") -> None:
    check(op, name, value, Tensor, wanted)
    if type(value).__name__ == "NestedTensor":  # a jagged one never reaches the operator's checks
        raise TypeError(f"torchops.{op}: {name} must be an ordinary tensor, got a nested one")


def tensor_list(op: str, name: str, values: Sequence[Tensor]) -> list[Tensor]:
    check(op, name, values, (list, tuple), "a list or tuple of tensors")
    for index, value in enumerate(values):
        check_tensor(op, f"{name}[{index}]", value)
    return list(values)


def is_numpy_scalar(value: Any) -> bool:
    """Under torch.compile it looks like a 0-d array, so that counts too."""
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0


def plain_number(value: Any) -> Any:
    """NumPy's scalars and other real numbers as Python's. Anything else is returned as it is."""
    if is_numpy_scalar(value):
        value = (torch.as_tensor(value) if torch.compiler.is_dynamo_compiling() else value).item()
    if isinstance(value, (*NUMBERS, Tensor)):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value


def fits_int64(value: Any) -> bool:
    if not (isinstance(value, torch.SymInt) or torch.compiler.is_dynamo_compiling()):
        return bool(-(2**63) <= value < 2**63)
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    # One whose value is not known has come out of a tensor.
    return guard_or_true(-(2**63) <= value) and guard_or_true(value < 2**63)


def integer(op: str, name: str, value: Any) -> int:
    value = plain_number(value)
    if isinstance(value, bool) or not isinstance(value, INTEGERS):
        raise TypeError(f"torchops.{op}: {name} must be an int, got {_kind(value)}")
    value = operator.index(value)
    if not fits_int64(value):
        raise ValueError(f"torchops.{op}: {name} must fit in 64 bits, got {value}")
    return int(value)


def number_dtype(value: object) -> torch.dtype:
    if isinstance(value, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(value, INTEGERS) else torch.float64


def number_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    # Of the ways to make it, only a product keeps torch.compile from specialising on the value.
    return torch.ones((), dtype=dtype, device="cpu") * value  # type: ignore[no-any-return]


def _operand(value: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() and is_numpy_scalar(value):
        return torch.as_tensor(value)  # it is one already, and its value would break the graph
    return plain_number(value)


def scale_tensor(op: str, name: str, scale: Any) -> Tensor:
    scale = _operand(scale)
    if isinstance(scale, Tensor):
        return scale
    check(op, name, scale, NUMBERS, "a number or a tensor")
    if isinstance(scale, INTEGERS) and not fits_int64(scale):
        if abs(int(scale)) > sys.float_info.max:
            raise ValueError(
                f"torchops.{op}: {name} must fit in float64, got {int(scale).bit_length()} bits"
            )
        scale = float(scale)
    return number_tensor(scale, torch.float64)


def seed_tensor(op: str, seed: Any) -> Tensor:
    seed = _operand(seed)
    if isinstance(seed, Tensor):
        return seed
    check(op, "seed", seed, INTEGERS, "an int or a tensor")
    if fits_int64(seed):
        return number_tensor(seed, torch.int64)
    seed = (seed + 2**63) % 2**64 - 2**63
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.torchops._integer.default(seed)  # type: ignore[no-any-return]
    return number_tensor(seed, torch.int64)


def draw_seed(device: torch.device) -> Tensor:
    """Draws on the CPU, which saves a launch, unless a CUDA graph may have to draw again."""
    on_device = device.type == "cuda" and (
        is_compiling() or torch.cuda.is_current_stream_capturing()
    )
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=device if on_device else "cpu")


def seed_for(op: str, seed: Any, rounding: str | None, device: torch.device) -> Tensor | None:
    if seed is not None:
        return seed_tensor(op, seed)
    return draw_seed(device) if rounding == "stochastic" else None


def broadcast_scales(scales: Sequence[Any] | None, count: int) -> list[Any]:
    """From no scale, one for all, or one for each."""
    return list(scales) if scales and len(scales) > 1 else list(scales or [None]) * count


def as_tensor(value: Any, op: str = "transform") -> Tensor:
    """An input of a transform."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, INTEGERS) and not fits_int64(value):
        raise ValueError(f"torchops.{op}: an int in args must fit in int64, got {int(value)}")
    return number_tensor(value, number_dtype(value))


def meta_like(x: Any) -> Any:
    """A whole tensor without data. A call on outlines checks shapes and gives the result's."""
    if not isinstance(x, Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def has_proxy(*values: Any) -> bool:
    """Whether torch.fx.symbolic_trace is at work."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return any(isinstance(x, torch.fx.Proxy) for x in tree_leaves(values))


def as_fx_leaf(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Records the call as one node: its work depends on dtypes, which proxies do not have."""
    proxy = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.fx.Proxy))
    return proxy.tracer.create_proxy("call_function", function, args, kwargs)


def has_dtensor(*values: object) -> bool:
    """Whether one is a DTensor. Importing that class would take most of a second."""
    return any(type(value).__name__ == "DTensor" for value in values)
