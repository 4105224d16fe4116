"""The record Quantized, which holds a quantised tensor's data, scales and format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Block = str | int | tuple[int, int] | None


@dataclass(frozen=True, eq=False)
class Quantized:
    """The result of `quantize` and the input of `dequantize`. It can hold a checkpoint's tensors.

    Attributes:
        data: the elements; the 4-bit formats have two in a byte.
        scale: one for each block, such that ``x ≈ data * scale``.
        format: "fp8", "fp8_e5m2", "int8", "int4", "uint4", "uint8", "mxfp8", "mxfp4" or "nvfp4".
        block: the elements that share a scale, as for `quantize`. None is the format's default.
        tensor_scale: the second scale of "nvfp4": one for the tensor, or one for each matrix.
        scale_layout: "rows", "columns" or "swizzled".
        zero_point: for "uint4" and "uint8", what each block subtracts from its data.
    """

    data: Tensor
    scale: Tensor
    format: str
    block: Block = None
    tensor_scale: Tensor | float | None = None
    scale_layout: str = "rows"
    zero_point: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Converts NumPy numbers to Python's, since `torch.load` would refuse them."""
        return {name: _plain(value) for name, value in vars(self).items()}


def _plain(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return tuple(map(_plain, x))
    return x.tolist() if type(x).__module__ == "numpy" else x


Quantized.__module__ = "torchops"  # Pickles name the class by this module.
torch.serialization.add_safe_globals([Quantized])
