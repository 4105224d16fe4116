"""Handles calls with strings, sequences or maps. IOBinding cannot, so they go through NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._ort import feeds
from torchops._ort.ports import PREFIX, Port


def check_numpy_dtype(side: str, port: Port) -> None:
    """Raises if the port's tensors have a dtype that NumPy lacks."""
    tensor_port = port.item or port
    if tensor_port.is_tensor and not tensor_port.in_numpy and tensor_port.dtype != torch.uint64:
        raise TypeError(
            f"{PREFIX}: {side} {port.name!r} is {port}, which NumPy lacks; ONNX Runtime passes "
            "everything through NumPy in a call that has a string, a sequence or a map"
        )


def fed(port: Port, given: Any, strict: bool) -> Any:
    """Converts an input that is not a tensor to the form that InferenceSession takes."""
    if port.item is None:
        return given
    arguments.check(
        "ort.Session", f"input {port.name!r}", given, (list, tuple), "a list of tensors"
    )
    check_numpy_dtype("input", port)
    return [feeds.prepare(port.item, x, torch.device("cpu"), strict).numpy() for x in given]


def collect(
    wanted: list[Port], given: list[Any], out: Mapping[str, Tensor], device: torch.device
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for port, value in zip(wanted, given, strict=True):
        if value is None:
            continue
        if port.item is not None:
            value = [_tensor(array).to(device) for array in value]
        elif port.is_tensor:
            value = _tensor(value).to(device)
        results[port.name] = value
    written = {name: x for name, x in out.items() if name in results}
    for name, x in written.items():
        if x.shape != results[name].shape:
            raise ValueError(
                f"{PREFIX}: out[{name!r}] has shape {list(x.shape)}, "
                f"but the model gives {list(results[name].shape)}"
            )
    for name, x in written.items():
        x.detach().copy_(results[name])
    return results | written


def _tensor(array: numpy.ndarray) -> Tensor:
    """Wraps an array. The view normalises ONNX Runtime's flavour of uint64, which torch refuses."""
    return torch.from_numpy(array.view(array.dtype.str))
