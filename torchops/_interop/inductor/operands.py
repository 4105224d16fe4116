"""Between Inductor's tensors and the values of a basic program."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler
from torch._inductor.virtualized import ops

from torchops._dtypes import is_float8
from torchops._interop.inductor import instructions, loops
from torchops._interop.inductor.loops import Box, Shape, Term
from torchops._program.basic import held_as

HALVES = (torch.float16, torch.bfloat16)

_view_as = fallback_handler(torch.ops.aten.view.dtype, add_to_fallback_set=False)


def has_e4m3(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _is_foreign(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether Inductor's kernels can take such a tensor only as bytes."""
    is_known = dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    return is_float8(dtype) and not (is_known and (device.type == "cpu" or has_e4m3(device)))


def loadable(box: Box, device: torch.device) -> Box:
    return _view_as(box, torch.uint8) if _is_foreign(box.get_dtype(), device) else box


def _is_in_memory(box: Box) -> bool:
    while isinstance(box, ir.MutableBox | ir.BaseView):
        box = box.data
    return isinstance(box, ir.InputBuffer | ir.ExternKernel)


def settled(box: Box) -> Box:
    """A neighbour may hand over more digits than its dtype has, or an index in fewer bits."""
    dtype, x = box.get_dtype(), loops.read(box)
    if (
        _is_in_memory(box)
        or dtype == torch.bool
        or (dtype.is_floating_point and dtype not in HALVES)
    ):
        return box
    if dtype in HALVES:
        x = x.then(dtype, lambda value: instructions.rounded(value, dtype))
    else:
        x = x.then(dtype, lambda value: ops.to_dtype(value, dtype))
    return x.boxed(box.get_size(), box.get_device())


def entering(box: Box, dtype: torch.dtype) -> Term:
    x, given = loops.read(box), box.get_dtype()
    if is_float8(given):
        x = x.then(torch.uint8, lambda value: ops.to_dtype_bitcast(value, torch.uint8, given))
    return x.then(dtype, lambda value: ops.to_dtype(value, dtype))


def leaving(x: Term, dtype: torch.dtype, shape: Shape, device: torch.device) -> Box:
    """Bytes, if `dtype` is foreign."""
    if dtype in HALVES:
        x = x.then(dtype, lambda value: ops.to_dtype(value, dtype))
    elif held_as(dtype) != dtype:
        stored = torch.uint8 if is_float8(dtype) else dtype
        x = x.then(stored, lambda value: instructions.converted(value, torch.int32, stored))
    if is_float8(dtype) and not _is_foreign(dtype, device):
        x = x.then(dtype, lambda value: ops.to_dtype_bitcast(value, dtype, torch.uint8))
    return x.boxed(shape, device)


def finished(box: Box, like: Tensor) -> Box:
    if box.get_dtype() == like.dtype:
        return box
    return _view_as(ir.ExternKernel.require_exact_strides(box, like.stride()), like.dtype)
