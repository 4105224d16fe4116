"""Checks a tensor's memory before its address is handed to ONNX Runtime."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from torchops import _torch

_NOTHING = ctypes.create_string_buffer(64)
# An empty tensor's address is null, which ONNX Runtime refuses. This one is never read.
EMPTY_ADDRESS = ctypes.addressof(_NOTHING)


def check_readable(what: str, x: object) -> Tensor:
    """Returns `x` if its elements lie in CPU or CUDA memory. `what` begins the message if not."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{what} must be a tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        kind = "a nested tensor" if x.is_nested else x.layout
        raise TypeError(f"{what} must be a strided tensor, got {kind}")
    if x.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{what} must be on the CPU or a CUDA device, got {x.device}")
    if _torch.has_own_dispatch(x):
        raise TypeError(f"{what} must be a tensor that holds its own data, got {type(x).__name__}")
    if not _torch.has_storage(x):
        raise TypeError(f"{what} must be a tensor that holds its own data, got one from torch.func")
    storage = x.untyped_storage()
    if x.numel() and (
        _torch.is_zero_tensor(x) or span(x)[1] > storage.data_ptr() + storage.nbytes()
    ):
        raise ValueError(f"{what} must have data, got a tensor whose storage is freed or too small")
    return x


def layout_problem(x: Tensor, alignment: int = 1) -> str | None:
    """Returns why ONNX Runtime, which has no strides, would misread `x`; or None."""
    if not x.is_contiguous():
        return f"is not row-major contiguous (shape {tuple(x.shape)}, strides {x.stride()})"
    if x.is_neg():
        return "is a negated view"
    return f"is not aligned to {alignment} bytes" if x.data_ptr() % alignment else None


def span(x: Tensor) -> tuple[int, int]:
    """The address of the first byte of a tensor that is not empty, and the one after its last."""
    start = x.data_ptr()
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return start, start + (last + 1) * x.element_size()
