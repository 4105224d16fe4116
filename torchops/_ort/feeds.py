"""Converts an input to the dtype, layout and device that the model expects, or raises."""

from __future__ import annotations

import numpy
import torch
from torch import Tensor

from torchops._dtypes import name_of
from torchops._ops.casts import cast
from torchops._ort import memory, values
from torchops._ort.dtypes import CODES, SUPPORTED
from torchops._ort.ports import PREFIX, Port


def prepare(
    port: Port, given: object, device: torch.device, strict: bool, alignment: int = 1
) -> Tensor:
    """Returns `given` as a tensor that ONNX Runtime can read. It copies only if it must."""
    what = f"{PREFIX}: input {port.name!r}"
    if isinstance(given, numpy.ndarray | numpy.generic):
        given = _from_numpy(what, numpy.asarray(given), strict)
    if not isinstance(given, Tensor):
        raise TypeError(f"{what} must be a tensor or a NumPy array, got {type(given).__name__}")
    x = memory.check_readable(what, given)
    if x.dtype != port.dtype and _kind(x.dtype) != _kind(port.dtype):
        raise TypeError(
            f"{what} is {name_of(x.dtype)}, but the model expects {port}; only the width of an "
            "integer or a float is converted, so use torchops.cast"
        )
    if not port.fits(x.shape):
        raise ValueError(f"{what} has shape {list(x.shape)}, but the model expects {port}")

    problem = memory.layout_problem(x, alignment if x.device == device else 1)
    if strict:
        refusal = "strict=True refuses the copy"
        if x.dtype != port.dtype:
            raise TypeError(
                f"{what} is {name_of(x.dtype)}, but the model expects {port}; {refusal}"
            )
        if x.device != device:
            raise ValueError(f"{what} is on {x.device}, but the session is on {device}; {refusal}")
        if problem:
            raise ValueError(f"{what} {problem}; {refusal}")

    x = x.detach()
    if x.dtype != port.dtype:
        try:
            x = cast(x, port.dtype, overflow="raise", memory_format=torch.contiguous_format)
        except ValueError as error:
            raise ValueError(f"{what} does not fit the model's {port}: {error}") from None
    elif problem:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.to(device)


def _from_numpy(what: str, array: numpy.ndarray, strict: bool) -> Tensor:
    """Wraps an array. Unlike torch.from_numpy, it takes read-only, any strides and ml_dtypes."""
    dtype = getattr(torch, array.dtype.name, None)
    if dtype not in CODES:
        raise TypeError(f"{what} must be one of {SUPPORTED}, got an array of {array.dtype}")
    plain = numpy.require(array, array.dtype.newbyteorder("="), ("C", "A"))
    if strict and not numpy.may_share_memory(plain, array) and array.size:
        raise ValueError(
            f"{what} is an array that is not row-major, aligned and in native byte order; "
            "strict=True refuses the copy"
        )
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return values.on_host(plain.ctypes.data, plain.nbytes, plain).view(dtype).view(array.shape)


def _kind(dtype: torch.dtype) -> str:
    if dtype not in CODES or dtype == torch.bool:
        return name_of(dtype)
    return "float" if dtype.is_floating_point else "integer"
