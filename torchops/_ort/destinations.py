"""Checks the tensors of a run's `out`, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._dtypes import name_of
from torchops._ort import memory
from torchops._ort.ports import PREFIX, Port

# Each entry is an input's port, a tensor that ONNX Runtime can read, its shape and its address.
Ready = list[tuple[Port, Tensor, torch.Size, int]]


def check(port: Port, given: object, device: torch.device, alignment: int) -> None:
    """Raises unless ONNX Runtime can write the output `port` directly into `given`."""
    what = f"{PREFIX}: out[{port.name!r}]"
    if not port.is_tensor:
        raise TypeError(f"{what} cannot be given: only tensors can, and the model gives {port}")
    x = memory.check_readable(what, given)
    if x.dtype != port.dtype:
        raise TypeError(f"{what} is {name_of(x.dtype)}, but the model gives {port}")
    if not port.fits(x.shape):
        raise ValueError(f"{what} has shape {list(x.shape)}, but the model gives {port}")
    if x.device != device:
        raise ValueError(f"{what} is on {x.device}, but the session is on {device}")
    if problem := memory.layout_problem(x, alignment):
        raise ValueError(f"{what} {problem}, so it cannot be written directly")
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{what} requires grad, and a session has no derivative; use no_grad()")
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{what} is an inference tensor, which only inference_mode() may write")


def aligned(
    out: Mapping[str, Tensor], feeds: Mapping[str, Any], ready: Ready, alignment: int
) -> Mapping[str, Tensor]:
    """Returns `out` with misaligned tensors copied. One that is also an input shares its copy."""
    bound = dict(out)
    for name, x in out.items():
        if x.data_ptr() % alignment:
            fed = (copy for port, copy, *_ in ready if _is_same(x, feeds[port.name]))
            copy = next(fed, None)
            is_like = copy is not None and copy.dtype == x.dtype
            bound[name] = copy if is_like else x.detach().clone()  # type: ignore[assignment]
    return bound


class _AddressRange(NamedTuple):
    """The range of addresses that an input or an entry of `out` spans."""

    device: int
    start: int
    stop: int
    written: bool
    name: str

    def __str__(self) -> str:
        return f"out[{self.name!r}]" if self.written else f"input {self.name!r}"


def check_overlap(feeds: Mapping[str, Tensor | None], out: Mapping[str, Tensor]) -> None:
    """Raises if an entry of `out` overlaps another tensor, unless it is exactly an input."""
    extents = sorted(
        _AddressRange(x.get_device(), *memory.span(x), tensors is out, name)
        for tensors in (feeds, out)
        for name, x in tensors.items()
        if isinstance(x, Tensor) and x.numel()
    )
    unfinished: list[_AddressRange] = []
    for extent in extents:
        unfinished = [e for e in unfinished if e.device == extent.device and e.stop > extent.start]
        for other in unfinished:
            if not (extent.written or other.written):
                continue
            written, second = (extent, other) if extent.written else (other, extent)
            if second.written or not _is_same(out[written.name], feeds[second.name]):
                raise ValueError(
                    f"{PREFIX}: {written} overlaps {second}; an entry of out may be the very "
                    "tensor fed as an input, and may share no other memory"
                )
        unfinished.append(extent)


def _is_same(written: Tensor, fed: Tensor | None) -> bool:
    return written is fed or (
        isinstance(fed, Tensor)
        and (fed.data_ptr(), fed.shape, fed.dtype)
        == (written.data_ptr(), written.shape, written.dtype)
        and memory.layout_problem(fed) is None
    )
