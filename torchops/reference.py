"""The plain kernels: short, slow, and by the same conversion rules as the tuned ones.

They take contiguous tensors and have no autograd. Tests compare the tuned kernels with them, and
the benchmark uses them as a baseline.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._extension import native

__all__ = ["cast", "convert_halfs", "shuffle_channel", "transform"]


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """int64 to int32, or back."""
    arguments.check_tensor("reference.cast", "x", x)
    arguments.check("reference.cast", "dtype", dtype, torch.dtype, "a torch.dtype")
    result: Tensor = native.reference_cast(x, dtype)
    return result


def convert_halfs(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """float16 to any dtype."""
    arguments.check_tensor("reference.convert_halfs", "x", x)
    arguments.check("reference.convert_halfs", "dtype", dtype, torch.dtype, "a torch.dtype")
    result: Tensor = native.reference_convert_halfs(x, dtype)
    return result


def shuffle_channel(x: Tensor, groups: int) -> Tensor:
    """The channel shuffle of an NCHW tensor."""
    arguments.check_tensor("reference.shuffle_channel", "x", x)
    groups = arguments.integer("reference.shuffle_channel", "groups", groups)
    result: Tensor = native.reference_shuffle_channel(x, groups)
    return result


def transform(fn: Callable[..., Tensor], *args: Tensor) -> Tensor:
    """`fn` of one tensor, or of two with one shape, through the plain loop of transform.cuh."""
    from torchops._jit import plain

    op = "reference.transform"
    if len(args) not in (1, 2):
        raise TypeError(f"torchops.{op}: args must be one or two tensors, got {len(args)}")
    for index, x in enumerate(args):
        arguments.check_tensor(op, f"args[{index}]", x)
    return plain.run(fn, args)
