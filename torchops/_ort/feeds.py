"""Makes an input what the model expects, or says why it cannot be."""

from __future__ import annotations

import torch
from torch import Tensor

from torchops._dtypes import name_of
from torchops._ops.casts import cast
from torchops._ort import memory
from torchops._ort.dtypes import CODES
from torchops._ort.ports import PREFIX, Port


def prepare(port: Port, given: object, device: torch.device, strict: bool) -> Tensor:
    """`given` itself if ONNX Runtime can read it as it is, and otherwise a copy."""
    what = f"{PREFIX}: input {port.name!r}"
    x = memory.check_readable(what, given)
    if x.dtype != port.dtype and _kind(x.dtype) != _kind(port.dtype):
        raise TypeError(
            f"{what} is {name_of(x.dtype)}, but the model expects {port}; only the width of an "
            "integer or a float is converted, so use torchops.cast"
        )
    if not port.fits(x.shape):
        raise ValueError(f"{what} has shape {list(x.shape)}, but the model expects {port}")

    problem = memory.layout_problem(x)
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
        x = x.contiguous().resolve_neg()
    return x.to(device)


def _kind(dtype: torch.dtype) -> str:
    if dtype not in CODES or dtype == torch.bool:
        return name_of(dtype)
    return "float" if dtype.is_floating_point else "integer"
