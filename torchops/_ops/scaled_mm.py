"""Multiplies two float8 records with torch's `scaled_mm`, in the layouts that its kernels need.

torch infers a scaling recipe from the scales' shapes and strides, and hands their addresses to
cuBLAS or CUTLASS. Coarser scales are repeated until they fit a recipe, which changes no value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchops import _torch
from torchops._dtypes import E8M0
from torchops._ops.quantized_fields import QuantizedFields
from torchops._ops.transform import transform
from torchops._program import swizzle
from torchops._program.formats import FORMATS
from torchops._program.schemes import ALL
from torchops._program.swizzle import ceil_div

# Addresses and row pitches must be multiples of this many bytes. The weight's number of rows must
# be a multiple of it too, since that is the length of the result's rows.
_ALIGNMENT = 16
_SCALES_ALIGNED = _ALIGNMENT // torch.float32.itemsize
_BLOCK, _MX_BLOCK = 128, 32
_FLOAT8 = ("fp8", "fp8_e5m2", "mxfp8")


class Gpu(NamedTuple):
    """The properties of a GPU and its libraries that decide which scaling recipes it has."""

    capability: tuple[int, int]
    cuda: tuple[int, ...]  # the version that torch was built with

    @property
    def has_float8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_cublas_recipes(self) -> bool:
        """Whether cuBLAS applies float32 scales of rows and of blocks."""
        return self.capability[0] == 9 and self.cuda >= (12, 9)

    def has_row_scales(self, weight: torch.dtype, out: torch.dtype) -> bool:
        """Whether cuBLAS or torch's CUTLASS kernel applies a scale for each row."""
        is_cutlass = out == torch.bfloat16 and weight == torch.float8_e4m3fn
        return self.has_cublas_recipes or (
            is_cutlass and self.capability in ((8, 9), (9, 0), (10, 0))
        )


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    version = tuple(map(int, torch.version.cuda.split(".")))
    return Gpu(torch.cuda.get_device_capability(device), version)


class _Operand(NamedTuple):
    """One side of the product.

    `height` and `length` are a block's sides; ALL means that it spans the dimension.
    """

    data: Tensor
    scale: Tensor
    height: int
    length: int
    is_swizzled: bool

    def is_multiple_of(self, length: int) -> bool:
        """Whether every boundary between blocks along a row is a multiple of `length`."""
        return self.length == ALL or self.length % length == 0

    def scales(self, length: int, height: int = 1) -> Tensor:
        """Returns a matrix of scales for blocks of these sides, which divide the record's."""
        shape, scale = self.data.shape, self.scale
        if self.is_swizzled:
            scale = swizzle.unswizzled(scale, (shape[0], ceil_div(shape[1], self.length)))
        rows = ceil_div(shape[-2], height) if len(shape) > 1 else 1
        columns = 1 if length == ALL else ceil_div(shape[-1], length)
        if scale.shape == (rows, columns) and len(shape) == 2:
            return scale
        scale = _repeated(torch.atleast_2d(scale), -2, self.height // height, rows)
        scale = _repeated(scale, -1, self.length // length, columns)
        return scale.expand(*shape[:-2], rows, columns).reshape(-1, columns)


def _operand(q: QuantizedFields) -> _Operand:
    data = q.data.view(FORMATS[q.format].data) if q.data.dtype == torch.uint8 else q.data
    scale = q.scale.view(E8M0) if q.scale.dtype == torch.uint8 else q.scale
    height, length = (
        (1, FORMATS[q.format].block or ALL) if q.block is None else q.block or (ALL, ALL)
    )
    # A 0-d CPU scale is read as a number, because copying it to the GPU would synchronise.
    if scale.device != data.device:
        scale = torch.full((), scale.item(), dtype=torch.float32, device=data.device)
    is_swizzled = q.scale_layout == "swizzled"
    if length >= data.shape[-1] and not is_swizzled:
        length = ALL
    return _Operand(data, scale, height, length, is_swizzled)


def _repeated(scale: Tensor, dim: int, times: int, size: int) -> Tensor:
    """Repeats each scale `times` along `dim`, up to `size`. A size of 1 is left to broadcast."""
    if scale.shape[dim] in (1, size):
        return scale
    return scale.repeat_interleave(times, dim).narrow(dim, 0, size)


def _laid_out(
    x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Returns `x` if it is aligned and has this layout and dtype; or else a zero-padded copy."""
    if x.shape != shape:
        copy = torch.empty_strided(shape, strides, dtype=dtype, device=x.device).zero_()
        copy[tuple(map(slice, x.shape))] = x
        return copy
    if x.stride() == strides and x.dtype == dtype and x.data_ptr() % _ALIGNMENT == 0:
        return x
    return torch.empty_strided(shape, strides, dtype=dtype, device=x.device).copy_(x)


def _matrix(data: Tensor, row_multiple: int, column_multiple: int = _ALIGNMENT) -> Tensor:
    """Returns `data` as an aligned row-major matrix, with its sizes padded to these multiples."""
    if data.dim() != 2:
        data = data.reshape(-1, data.shape[-1])
    (rows, columns), pitch = data.shape, data.stride(0)
    shape = (rows + -rows % row_multiple, columns + -columns % column_multiple)
    if pitch < columns or pitch % _ALIGNMENT or shape != (rows, columns):
        pitch = shape[1]
    return _laid_out(data, shape, (pitch, 1), data.dtype)


# Each recipe returns the input, the weight and their scales as `scaled_mm` takes them, except that
# the weight is not yet transposed.
_Arranged = tuple[Tensor, Tensor, Tensor, Tensor]


def _tensorwise(x: _Operand, w: _Operand) -> _Arranged:
    scales = (each.scale.view(()) if each.scale.dim() else each.scale for each in (x, w))
    x_scale, w_scale = (_laid_out(scale, (), (), torch.float32) for scale in scales)
    return _matrix(x.data, 1), _matrix(w.data, _ALIGNMENT), x_scale, w_scale


def _unscaled(x: _Operand, w: _Operand) -> _Arranged:
    """Uses scales of 1, where no kernel applies row scales. A later pass scales the product."""
    one = torch.ones((), dtype=torch.float32, device=x.data.device)
    return _matrix(x.data, 1), _matrix(w.data, _ALIGNMENT), one, one


def _rowwise(x: _Operand, w: _Operand) -> _Arranged:
    a, b = _matrix(x.data, 1), _matrix(w.data, _ALIGNMENT)
    x_scale = _laid_out(x.scales(ALL), (a.shape[0], 1), (1, 1), torch.float32)
    w_scale = _laid_out(w.scales(ALL), (b.shape[0], 1), (1, 1), torch.float32)
    return a, b, x_scale, w_scale.t()


def _blockwise(x: _Operand, w: _Operand) -> _Arranged:
    # 1x128 scales are column-major, and each of their columns must be aligned.
    a, b = _matrix(x.data, _SCALES_ALIGNED), _matrix(w.data, _ALIGNMENT)
    m, n, columns = a.shape[0], b.shape[0], ceil_div(a.shape[1], _BLOCK)
    x_scale = _laid_out(x.scales(_BLOCK), (m, columns), (1, m), torch.float32)
    if w.height != ALL and w.height % _BLOCK:
        return a, b, x_scale, _laid_out(w.scales(_BLOCK), (n, columns), (1, n), torch.float32).t()
    # cuBLAS reads 128x128 scales in rows that are padded to the alignment, while torch insists on
    # the shape and strides of unpadded ones. So the view describes what torch wants to see, and
    # its storage holds what cuBLAS reads.
    rows, pitch = ceil_div(n, _BLOCK), columns + -columns % _SCALES_ALIGNED
    padded = _laid_out(w.scales(_BLOCK, _BLOCK), (rows, pitch), (pitch, 1), torch.float32)
    return a, b, x_scale, padded.as_strided((columns, rows), (1, columns))


def _microscaled(x: _Operand, w: _Operand) -> _Arranged:
    def scales(q: _Operand) -> Tensor:
        # The kernel also reads a tile's spare columns, which another writer may not have cleared.
        is_usable = q.is_swizzled and q.data.shape[1] % _BLOCK == 0
        scale = q.scale if is_usable else swizzle.swizzled(q.scales(_MX_BLOCK))
        return _laid_out(scale, scale.shape, (1,), E8M0)

    a, b = _matrix(x.data, 1, _MX_BLOCK), _matrix(w.data, _ALIGNMENT, _MX_BLOCK)
    return a, b, scales(x), scales(w)


def _recipe(
    gpu: Gpu, x: _Operand, w: _Operand, out_dtype: torch.dtype
) -> Callable[[_Operand, _Operand], _Arranged] | None:
    """Chooses a recipe that this GPU has and that expresses both operands' scales, or None."""
    if x.length == w.length == ALL:
        if x.scale.numel() == w.scale.numel() == 1:
            return _tensorwise
        return _rowwise if gpu.has_row_scales(w.data.dtype, out_dtype) else _unscaled
    if gpu.has_cublas_recipes and x.is_multiple_of(_BLOCK) and w.is_multiple_of(_BLOCK):
        return _blockwise
    is_mx = all(each.scale.dtype == E8M0 and each.is_multiple_of(_MX_BLOCK) for each in (x, w))
    return _microscaled if is_mx and gpu.capability >= (10, 0) else None


def takes(gpu: Gpu, input: QuantizedFields, weight: QuantizedFields, dtype: torch.dtype) -> bool:
    """Whether the float8 tensor cores take these formats. Their sums are too coarse for float64."""
    return (
        gpu.has_float8
        and dtype != torch.float64
        and all(q.format in _FLOAT8 and q.data.numel() for q in (input, weight))
        and not input.format == weight.format == "fp8_e5m2"
    )


def linear(
    gpu: Gpu,
    input: QuantizedFields,
    weight: QuantizedFields,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor | None:
    """Returns the product of checked records as a matrix, or None if no recipe fits."""
    x, w = _operand(input), _operand(weight)
    # The kernels add only a bias of the result's dtype, and none to float32.
    is_one_pass = bias is None or bias.dtype == dtype != torch.float32
    recipe = _recipe(gpu, x, w, dtype if is_one_pass else torch.float32)
    if recipe is None:
        return None
    a, b, x_scale, w_scale = recipe(x, w)
    n = w.data.shape[0]
    m = x.data.numel() // x.data.shape[-1]
    if is_one_pass and recipe is not _unscaled:
        if bias is not None:
            bias = _laid_out(bias, (b.shape[0],), (1,), dtype)
        y = _torch.scaled_mm(a, b.t(), x_scale, w_scale, bias, None, dtype)
        return y if y.shape == (m, n) else y[:m, :n].contiguous()

    y = _torch.scaled_mm(a, b.t(), x_scale, w_scale, None, None, torch.float32)
    factors = (x.scales(ALL).float(), w.scales(ALL).float().t()) if recipe is _unscaled else (1, 1)
    out = torch.empty(m, n, dtype=dtype, device=y.device)
    transform(
        lambda y, row, column, bias: (y * (row * column) + bias).to(dtype),
        y[:m, :n],
        *factors,
        0 if bias is None else bias,
        out=out,
    )
    return out
