"""The gated activation that `transform` is timed on, written for torch, jiterator and CuPy."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchops._bench.case import Call

JITERATOR = "jiterator"
CUPY = "CuPy"


def gated_activation(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x) * y


def with_jiterator(x: Tensor, y: Tensor) -> Call:
    from torch.cuda import jiterator

    kernel = jiterator._create_jit_fn(
        "template <typename T> T gate(T x, T y) { return x / (T(1) + ::exp(T(-1.702) * x)) * y; }"
    )
    return lambda: kernel(x, y)


def with_cupy(x: Tensor, y: Tensor) -> Call:
    """CuPy and torch both start on the default stream, so one pair of events times either."""
    import cupy

    kernel = cupy.ElementwiseKernel(
        "T x, T y",
        "T z",
        "const float a = float(x); z = T(a / (1.0f + expf(-1.702f * a)) * float(y));",
        "gate",
    )
    first, second = cupy.from_dlpack(x), cupy.from_dlpack(y)
    return lambda: kernel(first, second)


CUDA_PEERS: dict[str, Callable[[Tensor, Tensor], Call]] = {
    JITERATOR: with_jiterator,
    CUPY: with_cupy,
}
