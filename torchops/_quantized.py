"""Quantized."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Block = str | int | tuple[int, int] | None


@dataclass(frozen=True, eq=False)
class Quantized:
    """What `quantize` gives, and `dequantize` takes. It can be made from a checkpoint's tensors.

    Attributes:
        data: the elements; float4 has two in a byte.
        scale: one for each block, such that ``x ≈ data * scale``.
        format: "fp8", "fp8_e5m2", "int8", "mxfp8", "mxfp4" or "nvfp4".
        block: as for `quantize`. None is the format's default.
        tensor_scale: the second factor of "nvfp4": one for all, or one for each matrix.
        scale_layout: "rows", "columns" or "swizzled".
    """

    data: Tensor
    scale: Tensor
    format: str
    block: Block = None
    tensor_scale: Tensor | float | None = None
    scale_layout: str = "rows"

    def __getstate__(self) -> dict[str, Any]:
        """Without NumPy's numbers, which `torch.load` would refuse."""
        return {name: _plain(value) for name, value in vars(self).items()}


def _plain(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return tuple(map(_plain, x))
    return x.tolist() if type(x).__module__ == "numpy" else x


Quantized.__module__ = "torchops"  # as pickles name it
torch.serialization.add_safe_globals([Quantized])
