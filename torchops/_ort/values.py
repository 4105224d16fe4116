"""Converts between tensors and OrtValues without copying their memory."""

from __future__ import annotations

import functools
from typing import Any

import numpy
import torch
from torch import Tensor

from torchops import _torch
from torchops._dtypes import name_of
from torchops._ort import memory, protobuf
from torchops._ort.dtypes import BY_TYPE_NAME, CODES, SUPPORTED
from torchops._ort.runtime import capi, onnxruntime, ort_device

_DLPACK_CPU = 1


def to_ortvalue(tensor: Tensor) -> onnxruntime.OrtValue:
    """Returns an OrtValue that shares a row-major contiguous tensor's memory and keeps it alive."""
    what = "torchops.ort.to_ortvalue: tensor"
    memory.check_readable(what, tensor)
    if tensor.dtype not in CODES:
        raise TypeError(f"{what} must be one of {SUPPORTED}, got {name_of(tensor.dtype)}")
    if problem := memory.layout_problem(tensor):
        raise ValueError(
            f"{what} {problem}, so its memory cannot be shared; "
            "pass tensor.resolve_neg().contiguous()"
        )
    tensor = tensor.detach()
    return onnxruntime.OrtValue(_by_dlpack(tensor) or by_address(tensor), tensor)


def from_ortvalue(value: onnxruntime.OrtValue) -> Tensor:
    """Returns a tensor that shares an OrtValue's memory and keeps it alive."""
    what = "torchops.ort.from_ortvalue: value"
    if not isinstance(value, onnxruntime.OrtValue):
        raise TypeError(f"{what} must be an onnxruntime.OrtValue, got {type(value).__name__}")
    inner = value._get_c_value()
    if not inner.has_value():
        raise ValueError(f"{what} must hold a tensor, got an OrtValue that holds nothing")
    dtype = BY_TYPE_NAME.get(inner.data_type())
    if dtype is None:
        raise TypeError(f"{what} must be a tensor of one of {SUPPORTED}, got {inner.data_type()}")
    kind, index = inner.__dlpack_device__()
    if kind == _DLPACK_CPU:
        return view(inner, dtype, torch.device("cpu"), value)
    if inner.device_name().lower() != "cuda":
        raise ValueError(f"{what} must be on the CPU or a CUDA device, got {inner.device_name()}")
    return view(inner, dtype, torch.device("cuda", index), value)


def view(value: Any, dtype: torch.dtype, device: torch.device, owner: object = None) -> Tensor:
    """Returns a tensor on the memory of a `capi.OrtValue`. It keeps the value and `owner` alive."""
    shape = value.shape()
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = (value.data_ptr(), value.tensor_size_in_bytes(), (owner_of(value), owner))
    data = (
        on_host(*memory)
        if device.type == "cpu"
        else torch.as_tensor(_CudaBytes(*memory), device=device)
    )
    return data.view(dtype).view(shape)


def owner_of(value: Any) -> object:
    """Returns an object that keeps the memory of `value` alive.

    `value` may be a mere reference into a binding, whose slot can be bound again. A copy of it
    shares the ownership of the memory.
    """
    copies = capi.OrtValueVector()
    copies.push_back(value)
    return copies


def on_host(address: int, size: int, owner: object) -> Tensor:
    """Returns a uint8 tensor on `size` bytes of host memory, which keeps `owner` alive."""
    return torch.from_numpy(numpy.asarray(_HostBytes(address, size, owner)))


def by_address(tensor: Tensor) -> Any:
    """A `capi.OrtValue` that points at `tensor` and does not own it.

    Binding an output is the one call that makes a value of any type on any device from an address.
    """
    binding = capi.SessionIOBinding(_empty_session()._sess)
    address = tensor.data_ptr() or memory.EMPTY_ADDRESS
    binding.bind_output("x", ort_device(tensor.device), CODES[tensor.dtype], tensor.shape, address)
    return binding.get_outputs()[0]


def _by_dlpack(tensor: Tensor) -> Any:
    """Returns an OrtValue that owns the tensor even in a binding; None if DLPack cannot."""
    try:
        value = capi.OrtValue.from_dlpack(_torch.to_dlpack(tensor))
    except (RuntimeError, capi.Fail):
        return None
    return value if value.element_type() == CODES[tensor.dtype] else None


@functools.cache
def _empty_session() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        protobuf.empty_model("x"), options, ["CPUExecutionProvider"]
    )


class _Bytes:
    """Raw memory and its owner. The subclasses expose it through an array interface."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.interface = {"shape": (size,), "typestr": "|u1", "data": (address, False)}


class _HostBytes(_Bytes):
    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {**self.interface, "version": 3}


class _CudaBytes(_Bytes):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {**self.interface, "version": 2}
