"""Emulates torch._scaled_mm on the CPU, with the checks of torch's CUDA kernel.

Like cuBLAS it takes only the scales' addresses, and reads their storage in its own layout.
"""

import math

import torch

from helpers.quantize_oracle import E4M3, E8M0, swizzled_offsets

F32 = torch.float32


def _has_layout(scale, shape, strides):
    return (
        scale.dtype == F32
        and scale.shape == shape
        and all(n == 1 or a == b for n, a, b in zip(shape, scale.stride(), strides, strict=True))
    )


def _broadcast(scale, data, height, length):
    rows, columns = data.shape
    return scale.double()[torch.arange(rows) // height][:, torch.arange(columns) // length]


def _tensor(data, scale):
    return scale.double().view(()) if scale.dtype == F32 and scale.numel() == 1 else None


def _row(data, scale):
    return scale.double() if _has_layout(scale, (len(data), 1), (1, 1)) else None


def _1x128(data, scale):
    shape = (len(data), math.ceil(data.shape[1] / 128))
    if not _has_layout(scale, shape, (1, len(data))):
        return None
    assert len(data) % 4 == 0, "cuBLAS wants each column of 1x128 scales aligned"
    return _broadcast(scale, data, 1, 128)


def _128x128(data, scale):
    shape = tuple(math.ceil(size / 128) for size in data.shape)
    if not _has_layout(scale, shape, (shape[1], 1)):
        return None
    pitch = math.ceil(shape[1] / 4) * 4
    return _broadcast(scale.as_strided((shape[0], pitch), (pitch, 1)), data, 128, 128)


def _1x32(data, scale):
    columns = math.ceil(data.shape[1] / 128) * 4
    if scale.dtype != E8M0 or scale.shape != (math.ceil(len(data) / 128) * 128 * columns,):
        return None
    assert scale.is_contiguous() and data.shape[1] % 32 == 0
    return _broadcast(scale.float()[swizzled_offsets(len(data), columns)], data, 1, 32)


# The scaling recipes are listed in the order in which torch tries them.
RECIPES = {
    "tensor": (_tensor, _tensor),
    "row": (_row, _row),
    "128x128 by 1x128": (_128x128, _1x128),
    "1x128 by 128x128": (_1x128, _128x128),
    "1x128 by 1x128": (_1x128, _1x128),
    "1x32": (_1x32, _1x32),
}


def recipe_of(a, b, scale_a, scale_b):
    """Returns the recipe's name, and the scale of each element of `a` and of `b.T`."""
    for name, (left, right) in RECIPES.items():
        factors = left(a, scale_a), right(b.t(), scale_b.t())
        if all(factor is not None for factor in factors):
            return name, *factors
    raise AssertionError(f"no recipe has scales of shapes {scale_a.shape} and {scale_b.shape}")


def scaled_mm(gpu, a, b, scale_a, scale_b, bias, scale_result, dtype):
    capability, has_cublas = gpu.capability, gpu.capability == (9, 0) and gpu.cuda >= (12, 9)
    assert capability >= (8, 9) and scale_result is None and dtype != torch.float64
    assert E4M3 in (a.dtype, b.dtype) and a.shape[1] == b.shape[0] and len(a)
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0
    for data in (a, b.t()):
        assert data.stride(1) == 1 and data.stride(0) % 16 == 0 and data.stride(0) >= data.shape[1]
    assert all(x.data_ptr() % 16 == 0 for x in (a, b, scale_a, scale_b, bias) if x is not None)
    if bias is not None:
        assert bias.dtype == dtype != F32 and bias.shape == b.shape[1:] and bias.stride() == (1,)

    name, left, right = recipe_of(a, b, scale_a, scale_b)
    if name == "row" and not has_cublas:  # torch then uses a CUTLASS kernel.
        assert dtype == torch.bfloat16 and b.dtype == E4M3
        assert scale_a.stride(0) == scale_b.stride(1) == 1
    assert has_cublas or "128" not in name
    assert capability >= (10, 0) or name != "1x32"
    product = (a.double() * left) @ (b.t().double() * right).t()
    return (product if bias is None else product + bias).to(dtype)
