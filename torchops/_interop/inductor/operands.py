"""Converts between Inductor's tensors and the values of a program in basic operations."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler
from torch._inductor.virtualized import ops

from torchops._dtypes import is_float8
from torchops._interop.inductor import instructions, loop_ir
from torchops._interop.inductor.loop_ir import LoopValue, Shape, TensorBox
from torchops._program.decomposition import storage_dtype

HALVES = (torch.float16, torch.bfloat16)

_view_as = fallback_handler(torch.ops.aten.view.dtype, add_to_fallback_set=False)


def has_e4m3(device: torch.device) -> bool:
    """Whether the device has instructions that convert to and from float8_e4m3fn."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _needs_byte_view(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether Inductor's kernels can take a tensor of this dtype only as bytes."""
    is_known = dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    return is_float8(dtype) and not (is_known and (device.type == "cpu" or has_e4m3(device)))


def loadable(box: TensorBox, device: torch.device) -> TensorBox:
    return _view_as(box, torch.uint8) if _needs_byte_view(box.get_dtype(), device) else box


def _is_in_memory(box: TensorBox) -> bool:
    while isinstance(box, ir.MutableBox | ir.BaseView):
        box = box.data
    return isinstance(box, ir.InputBuffer | ir.ExternKernel)


def in_own_dtype(box: TensorBox) -> TensorBox:
    """Forces a fused producer's values into their dtype.

    Inductor may pass on a half with float32's precision, or an integer index in fewer bits.
    """
    dtype, x = box.get_dtype(), loop_ir.read(box)
    is_exact = dtype == torch.bool or (dtype.is_floating_point and dtype not in HALVES)
    if is_exact or _is_in_memory(box):
        return box
    if dtype in HALVES:
        x = x.then(dtype, lambda value: instructions.rounded(value, dtype))
    else:
        x = x.then(dtype, lambda value: ops.to_dtype(value, dtype))
    return x.boxed(box.get_size(), box.get_device())


def load_operand(box: TensorBox, dtype: torch.dtype) -> LoopValue:
    """Reads a tensor as values of `dtype`. A float8 tensor gives its bit patterns."""
    x, stored_dtype = loop_ir.read(box), box.get_dtype()
    if is_float8(stored_dtype):
        x = x.then(torch.uint8, lambda y: ops.to_dtype_bitcast(y, torch.uint8, stored_dtype))
    return x.then(dtype, lambda value: ops.to_dtype(value, dtype))


def store_result(x: LoopValue, dtype: torch.dtype, shape: Shape, device: torch.device) -> TensorBox:
    """Returns `x` as a tensor of `dtype`, or of bytes if Inductor's kernels lack that dtype."""
    if dtype in HALVES:
        x = x.then(dtype, lambda value: ops.to_dtype(value, dtype))
    elif storage_dtype(dtype) != dtype:
        stored = torch.uint8 if is_float8(dtype) else dtype
        x = x.then(stored, lambda value: instructions.converted(value, torch.int32, stored))
    if is_float8(dtype) and not _needs_byte_view(dtype, device):
        x = x.then(dtype, lambda value: ops.to_dtype_bitcast(value, dtype, torch.uint8))
    return x.boxed(shape, device)


def finished(box: TensorBox, like: Tensor) -> TensorBox:
    """Views a result that was stored as bytes in the dtype of `like`, with its strides."""
    if box.get_dtype() == like.dtype:
        return box
    return _view_as(ir.ExternKernel.require_exact_strides(box, like.stride()), like.dtype)
