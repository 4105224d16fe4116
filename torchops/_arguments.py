"""Checks the types of arguments, and turns numbers into the tensors that the operators take.

Values, shapes and devices are checked by the operators themselves.
"""

from __future__ import annotations

import contextlib
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._torch import is_compiling, is_in_dual_level, tree_leaves

INTEGERS = (int, torch.SymInt)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (int, float, *SYMBOLIC)


def _kind(value: object) -> str:
    return "Tensor" if isinstance(value, Tensor) else type(value).__name__


def check(op: str, name: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    """Raises TypeError unless `value` is one of `kinds`, which `wanted` describes in words."""
    if not isinstance(value, kinds):
        raise TypeError(f"torchops.{op}: {name} must be {wanted}, got {_kind(value)}")


def check_tensor(op: str, name: str, value: object, wanted: str = "a tensor") -> None:
    check(op, name, value, Tensor, wanted)
    # A jagged tensor would never reach the operator's own checks.
    if type(value).__name__ == "NestedTensor":
        raise TypeError(f"torchops.{op}: {name} must be an ordinary tensor, got a nested one")


def tensor_list(op: str, name: str, values: Sequence[Tensor]) -> list[Tensor]:
    check(op, name, values, (list, tuple), "a list or tuple of tensors")
    for index, value in enumerate(values):
        check_tensor(op, f"{name}[{index}]", value)
    return list(values)


def is_numpy_scalar(value: Any) -> bool:
    """Whether `value` is a NumPy scalar, or a 0-d array, as Dynamo presents such a scalar."""
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0


def plain_number(value: Any) -> Any:
    """Converts NumPy scalars and other real numbers to Python's. Other values pass unchanged."""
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

    # A SymInt whose value is unknown was read from a tensor, and so it is taken to fit.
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
    # Returns a number as a 0-d CPU tensor.
    return torch.ones((), dtype=dtype, device="cpu") * value  # type: ignore[no-any-return]


def _operand(value: Any) -> Any:
    """Returns a scale or a seed as a Python number or a tensor, where it can be one."""
    if torch.compiler.is_dynamo_compiling() and is_numpy_scalar(value):
        # Dynamo already holds it as a tensor, and reading its value would break the graph.
        return torch.as_tensor(value)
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
    """Returns a seed as a tensor. An int is wrapped into int64."""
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
    """Draws a seed from torch's generator.

    Drawing on the CPU saves a launch. The GPU draws when compiling or capturing, because each
    replay of a CUDA graph needs a new seed.
    """
    on_device = device.type == "cuda" and (
        is_compiling() or torch.cuda.is_current_stream_capturing()
    )
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=device if on_device else "cpu")


def seed_for(op: str, seed: Any, rounding: str | None, device: torch.device) -> Tensor | None:
    """Returns the given seed as a tensor; or else a new one, if the rounding is stochastic."""
    if seed is not None:
        return seed_tensor(op, seed)
    return draw_seed(device) if rounding == "stochastic" else None


def broadcast_scales(scales: Sequence[Any] | None, count: int) -> list[Any]:
    """Returns a scale or None for each of `count` tensors, given no scale, one, or one each."""
    return list(scales) if scales and len(scales) > 1 else list(scales or [None]) * count


def as_tensor(value: Any, op: str = "transform") -> Tensor:
    """Returns an input of a transform as a tensor. A number becomes a 0-d CPU tensor."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, INTEGERS) and not fits_int64(value):
        raise ValueError(f"torchops.{op}: an int in args must fit in int64, got {int(value)}")
    return number_tensor(value, number_dtype(value))


def meta_like(x: Any) -> Any:
    """Returns a meta tensor with the global shape and strides of `x`. Other values pass unchanged.

    An operator that is called on meta tensors checks their shapes and gives those of its results.
    """
    if not isinstance(x, Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def is_cpu_scalar(x: Tensor) -> bool:
    """Whether `x` is a 0-d CPU tensor, which can be an operand on any device."""
    return x.is_cpu and x.dim() == 0


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off on the device of `x`. Entering it costs host time, so only if it is on."""
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else contextlib.nullcontext()


def refuse_forward_mode(op: str) -> None:
    """Guards an operator whose autograd is registered from Python: torch drops its tangents."""
    if is_in_dual_level():
        raise RuntimeError(
            f"torchops.{op} has no forward-mode derivative in an exported program; differentiate "
            "the module that was exported"
        )


def has_fx_proxy(*values: Any) -> bool:
    """Whether any leaf of `values` is a Proxy of torch.fx.symbolic_trace."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return any(isinstance(x, torch.fx.Proxy) for x in tree_leaves(values))


def as_fx_leaf(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Records a call as one FX node. Its body depends on dtypes, which FX proxies do not have."""
    proxy = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.fx.Proxy))
    return proxy.tracer.create_proxy("call_function", function, args, kwargs)


def has_dtensor(*values: object) -> bool:
    """Whether any value is a DTensor. It goes by name, as the import takes most of a second."""
    return any(type(value).__name__ == "DTensor" for value in values)
