"""Imports ONNX Runtime, and names its devices.

`capi` is the compiled layer under ONNX Runtime's Python classes. Binding through it takes a third
of the time.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

try:
    import onnxruntime
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "torchops.ort needs ONNX Runtime 1.30 or later: pip install onnxruntime, or "
        "pip install onnxruntime-gpu for the CUDA provider",
        name=error.name,
    ) from error

from onnxruntime.capi import _pybind_state as capi

__all__ = ["capi", "onnxruntime", "ort_device"]

_NVIDIA = 0x10DE  # the PCI vendor id, which ONNX Runtime counts as part of a device


@functools.cache
def ort_device(device: torch.device) -> Any:
    kinds = capi.OrtDevice
    if device.type == "cpu":
        return kinds(kinds.cpu(), kinds.default_memory(), 0, 0)
    return kinds(kinds.cuda(), kinds.default_memory(), _NVIDIA, device.index)
