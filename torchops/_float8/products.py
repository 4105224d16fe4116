"""The three products of a linear layer, from operands that encoding.py has written."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torchops._codegen import background, service
from torchops._extension import native
from torchops._float8 import copies
from torchops._float8.encoding import FORMAT, TOKEN_MULTIPLE, Encoded
from torchops._ops import scaled_mm
from torchops._trace import tracing


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torchops.nn.to_float8: float8 layers have no second derivative, so their backward "
            "does not take create_graph=True; name them in skip"
        )


def forward(
    x: Encoded, weight: Tensor, bias: Tensor | None, is_frozen: bool, dtype: torch.dtype
) -> Tensor:
    if not is_frozen:
        copies.forget(weight)
    copy = copies.of_frozen_weight(weight, checks=True) if is_frozen else None
    return _on(weight.device, dtype).forward(x.shape, (x.data, x.scale), weight, copy, bias)  # type: ignore[no-any-return]


def input_gradient(dy: Encoded, weight: Tensor, is_frozen: bool, dtype: torch.dtype) -> Tensor:
    copy = copies.of_frozen_weight(weight, checks=False) if is_frozen else None
    return _on(weight.device, dtype).input_gradient(dy.shape, (dy.data, dy.scale), weight, copy)  # type: ignore[no-any-return]


def weight_gradient(dy: Encoded, data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`data` and `scale` are those of the layer's input."""
    return _on(scale.device, dtype).weight_gradient((dy.data, dy.scale), (data, scale))  # type: ignore[no-any-return]


def compile_ahead(weight: Tensor, dy: Encoded | None, is_frozen: bool) -> None:
    """Starts to compile the kernels for a weight like this, and for a gradient like `dy`."""
    programs = service.scheme(FORMAT.name, None, "up", "rows", "nearest", False, [weight.dtype])[1]
    background.start(programs.along_rows, [weight])
    if dy is not None:
        rows = weight.new_empty(weight.shape, dtype=FORMAT.data) if is_frozen else dy.data
        scales = [dy.scale.new_empty(len(rows), 1) for _ in range(1 if is_frozen else 2)]
        background.start(_programs()[len(scales) - 1], scales)
        background.start(_programs()[2], [rows, torch.empty_like(scales[0], dtype=torch.bfloat16)])


@functools.cache
def _on(device: torch.device, dtype: torch.dtype) -> Any:
    """Returns the extension's Float8Products (csrc/ops/float8.h) for results of this dtype."""
    gpu = scaled_mm.gpu_of(device)
    has_kernel = gpu is not None and gpu.has_float8
    has_row_kernel = gpu is not None and gpu.has_row_scales(FORMAT.data, dtype)
    return native.Float8Products(dtype, has_kernel, has_row_kernel, *_programs())


@functools.cache
def _programs() -> list[str]:
    def like(columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(TOKEN_MULTIPLE, columns, dtype=dtype, device="meta")

    with native.ThreadState.pristine():
        calls = (
            (common_scale, (like(1, torch.float32),)),
            (split_scale, (like(1, torch.float32), like(1, torch.float32))),
            (transposed_float8, (like(TOKEN_MULTIPLE, FORMAT.data), like(1, torch.bfloat16))),
        )
        return [tracing.find(fn, args, {})[0].program for fn, args in calls]  # type: ignore[arg-type]


def common_scale(scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a factor for each row, and the one scale that then serves all.

    A factor is a power of two, so it changes only values that become subnormal.
    """
    largest = scale.amax().clamp_min(2.0**-126)
    return (scale / largest).bfloat16(), largest


def split_scale(scale: Tensor, other: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns a factor for each token of two operands, and then a scale for each operand.

    Each operand takes half of a token's exponent, so tokens can differ by the range of both.
    """
    factor, largest = common_scale(scale * other)
    factor = factor.float().clamp_min(2.0**-100)
    half = (factor.sqrt().view(torch.int32) & 0x7F800000).view(torch.float32)
    return (factor / half).bfloat16(), half.bfloat16(), largest, torch.ones_like(largest)


def transposed_float8(rows: Tensor, factor: Tensor) -> Tensor:
    return (rows.float() * factor).to(rows.dtype).t().contiguous()
