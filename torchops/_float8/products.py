"""The three products of a linear layer, from operands that encoding.py has written."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._codegen import background, service
from torchops._float8 import copies
from torchops._float8.encoding import FORMAT, Encoded
from torchops._ops import scaled_mm
from torchops._ops.linear import of_laid_out as linear
from torchops._ops.quantisation import quantize
from torchops._ops.transform import transform
from torchops._trace import tracing

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Narrower layers stay as they are: the passes over their activations cost what the products save.
MIN_WIDTH = 512
# On a GPU, a call needs MIN_TOKENS to pay for quantising the weight. Its further launches cost the
# host about 0.4 ms, which the GPU hides only in a block of enough work. A block's work grows with
# the tokens times the square of the model's width, which is the weight's narrower side.
MIN_TOKENS = 1024
MIN_WORK = 2**35


def fewest_tokens(weight: Sequence[int]) -> int:
    """Returns the number of tokens from which a GPU multiplies a weight of this shape in float8."""
    return max(MIN_TOKENS, (MIN_WORK - 1) // min(weight) ** 2 + 1)


def pays(device: torch.device, tokens: Any, weight: Sequence[int]) -> bool:
    """Whether a call runs in float8. The CPU gains nothing at any size, and emulates every call."""
    if device.type != "cuda":
        return device.type == "cpu" and bool(tokens > 0)
    fewest = 1 if os.environ.get("TORCHOPS_FLOAT8") == "always" else fewest_tokens(weight)
    return bool(tokens >= fewest) and _is_supported(device)


def lacks_tensor_cores(device: torch.device) -> bool:
    return (gpu := scaled_mm.gpu_of(device)) is not None and not gpu.has_float8


def warn_of_gpu(stacklevel: int) -> None:
    warnings.warn(
        "torchops.nn.to_float8 leaves the layers on this GPU as they are: float8 products need "
        "compute capability 8.9 or later",
        stacklevel=stacklevel + 1,
    )


@_torch.constant_under_dynamo
def _is_supported(device: torch.device) -> bool:
    return _check_once(device)


@functools.cache
def _check_once(device: torch.device) -> bool:
    if lacks := lacks_tensor_cores(device):
        warn_of_gpu(stacklevel=1)
    return not lacks


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torchops.nn.to_float8: float8 layers have no second derivative, so their backward "
            "does not take create_graph=True; name them in skip"
        )


def forward(
    x: Encoded, weight: Tensor, bias: Tensor | None, is_frozen: bool, dtype: torch.dtype
) -> Tensor:
    """Returns the result as a matrix, with a row for each token."""
    if not is_frozen:
        copies.forget(weight)
    rows = copies.of_frozen_weight(weight, _by_rows) if is_frozen else _by_rows(weight)
    return linear(x.matrix(), rows, None if bias is None else bias.to(dtype), dtype, fast=True)


def input_gradient(dy: Encoded, weight: Tensor, is_frozen: bool, dtype: torch.dtype) -> Tensor:
    """Returns the gradient as a matrix, with a row for each token."""
    if not is_frozen:
        return linear(dy.matrix(), _by_rows(weight.t()), None, dtype, fast=True)
    data, scale, _ = _transposed(*copies.of_frozen_weight(weight, _by_rows), 1.0)
    return linear(
        dy.matrix(), (data, scale.expand(len(data), 1).contiguous()), None, dtype, fast=True
    )


def weight_gradient(dy: Encoded, columns: Tensor, x_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """This sums over the tokens, so their scales do not factor out. All of them go into `dy`.

    Their number has no bound, so the sum is not left to the tensor cores' short accumulators.
    """
    data, scale, one = _transposed(dy.rows, dy.scale, x_scale)
    return linear((data, scale), (columns, one), None, dtype, fast=False)


def bias_gradient(dy: Tensor, dtype: torch.dtype) -> Tensor:
    """As a transform, this takes less than half the time of torch's sum."""
    return dy.sum(0, dtype=torch.promote_types(dy.dtype, dtype)).to(dtype)


def compile_ahead(weight: Tensor, dy: Encoded | None, is_frozen: bool) -> None:
    """Starts to compile the kernels for a weight like this, and for a gradient like `dy`."""
    programs = service.scheme(FORMAT.name, None, "up", "rows", "nearest", False, [weight.dtype])[1]
    background.start(programs.along_rows, [weight])
    if dy is not None:
        rows = weight.new_empty(weight.shape, dtype=FORMAT.data) if is_frozen else dy.rows
        scale = dy.scale.new_empty(len(rows), 1)
        for fn, args in (
            (common_scale, (scale, 1.0 if is_frozen else scale.new_empty(scale.shape))),
            (transposed_float8, (rows, scale.new_empty(scale.shape, dtype=torch.bfloat16))),
        ):
            trace, inputs = tracing.find(fn, args, {})
            background.start(trace.program, list(map(arguments.as_tensor, inputs)))


def _by_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """With powers of two for scales, a weight and its transpose round to the same values."""
    q = quantize(weight, FORMAT.name, scale_rounding="up")
    return q.data, q.scale


def _transposed(rows: Tensor, scale: Tensor, other: Tensor | float) -> tuple[Tensor, ...]:
    """Returns the transpose of `rows * scale * other`, its one scale, and a scale of 1."""
    factor, largest, one = transform(common_scale, scale, other)
    return transform(transposed_float8, rows, factor), largest, one


def common_scale(scale: Tensor, other: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's factor is a power of two, so it changes only values that become subnormal."""
    both = scale * other
    largest = both.amax().clamp_min(2.0**-126)
    return (both / largest).bfloat16(), largest, torch.ones_like(largest)


def transposed_float8(rows: Tensor, factor: Tensor) -> Tensor:
    return (rows.float() * factor).to(rows.dtype).t().contiguous()
