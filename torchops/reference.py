"""Reference kernels: short and slow, with the same conversion rules as the tuned ones.

They take contiguous tensors and have no autograd. Tests compare the tuned kernels with them, and
the benchmark uses them as a baseline.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._codegen import reference_kernel, service
from torchops._extension import native
from torchops._program.parser import parse
from torchops._trace import tracing

__all__ = ["cast", "convert_halfs", "shuffle_channel", "transform"]


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts int64 to int32, or int32 to int64."""
    arguments.check_tensor("reference.cast", "x", x)
    arguments.check("reference.cast", "dtype", dtype, torch.dtype, "a torch.dtype")
    result: Tensor = native.reference_cast(x, dtype)
    return result


def convert_halfs(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Converts a float16 tensor to `dtype`."""
    arguments.check_tensor("reference.convert_halfs", "x", x)
    arguments.check("reference.convert_halfs", "dtype", dtype, torch.dtype, "a torch.dtype")
    result: Tensor = native.reference_convert_halfs(x, dtype)
    return result


def shuffle_channel(x: Tensor, groups: int) -> Tensor:
    """Shuffles the channels of an NCHW tensor."""
    arguments.check_tensor("reference.shuffle_channel", "x", x)
    groups = arguments.integer("reference.shuffle_channel", "groups", groups)
    result: Tensor = native.reference_shuffle_channel(x, groups)
    return result


def transform(fn: Callable[..., Tensor], *args: Tensor) -> Tensor:
    """Applies `fn` to one tensor, or to two of one shape, with the kernel of transform.cuh."""
    op = "reference.transform"
    if len(args) not in (1, 2):
        raise TypeError(f"torchops.{op}: args must be one or two tensors, got {len(args)}")
    for index, x in enumerate(args):
        arguments.check_tensor(op, f"args[{index}]", x)
    trace, _ = tracing.find(fn, args, {})
    program = parse(trace.program)
    if (
        trace.returns_tuple
        or trace.inputs is not None
        or program.random_layouts
        or not program.is_elementwise
    ):
        raise ValueError(
            f"torchops.{op}: fn must return one tensor, and neither make tensors, round "
            "stochastically nor use views or reductions"
        )
    signature = service.signature(trace.program)
    kernel = service.load(
        reference_kernel.source(trace.program, args[0].is_cuda), args[0].get_device()
    )
    slots = [0] * len(args) + signature.constants
    result: Tensor = native.reference_transform(
        kernel.entry, slots, args, signature.results[0].dtype
    )
    return result
