"""Asks torch for each operation's result dtype, by running it on one-element dummy tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import STORAGE_ONLY, is_float8


def dummy_tensor(dtype: torch.dtype, is_scalar: bool, *, tracked: bool = False) -> Tensor:
    """Returns a one-element CPU tensor. With `tracked`, a float one has a grad_fn."""
    shape = () if is_scalar else (1,)
    if dtype in STORAGE_ONLY:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if not (tracked and dtype.is_floating_point):
        return torch.ones(shape, dtype=dtype, device="cpu")
    with torch.enable_grad():
        return torch.ones(shape, dtype=dtype, device="cpu", requires_grad=True).clone()


def promoted(operands: list[Any]) -> torch.dtype:
    """Returns the dtype to which torch promotes these dummy tensors and numbers."""

    def promote(a: Any, b: Any) -> Tensor:
        is_scalar = not any(isinstance(x, Tensor) and x.dim() for x in (a, b))
        return dummy_tensor(torch.result_type(a, b), is_scalar)

    tensors_first = sorted(operands, key=lambda x: not isinstance(x, Tensor))
    return functools.reduce(promote, tensors_first).dtype  # type: ignore[no-any-return]


def result_of(func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    """Calls `func`, which checks its arguments, and returns a dummy tensor like its result."""
    given = (*args, *kwargs.values())
    tensors = [x for x in given if isinstance(x, Tensor) and x.dtype != torch.bool]
    if all(_substitute(x.dtype) == x.dtype for x in tensors):
        result = _call(func, args, kwargs)
        return dummy_tensor(result.dtype, result.dim() == 0)
    common = promoted(tensors)

    def swapped(x: Any) -> Any:
        is_promoted = any(x is t for t in tensors)
        return dummy_tensor(_substitute(common), x.dim() == 0) if is_promoted else x

    result = _call(func, [swapped(x) for x in args], {k: swapped(x) for k, x in kwargs.items()})
    is_swapped = result.dtype == _substitute(common) and "dtype" not in kwargs
    return dummy_tensor(common if is_swapped else result.dtype, result.dim() == 0)


def _call(func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    result = func(*args, **kwargs)
    result = result[0] if isinstance(result, tuple) else result
    if not isinstance(result, Tensor):
        raise TypeError("torchops.transform: an operand is neither a tensor nor a number")
    return result


def _substitute(dtype: torch.dtype) -> torch.dtype:
    """Returns a stand-in dtype for float8 and the wide unsigned types, which promotes alike.

    torch has almost no kernels for those types themselves.
    """
    if is_float8(dtype):
        return torch.bfloat16
    return torch.int64 if dtype in (torch.uint16, torch.uint32, torch.uint64) else dtype
