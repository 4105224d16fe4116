"""The quantisation rules in NumPy, by tables of values, sharing no code with the kernels."""

import math

import numpy as np
import torch

F32 = np.float32
FLOAT4, E8M0, E4M3 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.float8_e4m3fn


def _code_values(exponent_bits, fraction_bits, count):
    """Returns the values of the first `count` codes of a float format."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**fraction_bits
    codes = (divmod(code, steps) for code in range(count))
    return np.array([(bool(e) + f / steps) * 2.0 ** (max(e, 1) - bias) for e, f in codes])


# Each format has its data's dtype, the values of its unsigned codes, and its block, if fixed.
FORMATS = {
    "fp8": (E4M3, _code_values(4, 3, 127), None),
    "fp8_e5m2": (torch.float8_e5m2, _code_values(5, 2, 124), None),
    "int8": (torch.int8, np.arange(128.0), None),
    "mxfp8": (E4M3, _code_values(4, 3, 127), 32),
    "mxfp4": (FLOAT4, _code_values(2, 1, 8), 32),
    "nvfp4": (FLOAT4, _code_values(2, 1, 8), 16),
}
E4M3_VALUES = FORMATS["fp8"][1]


def nearest_codes(table, sizes):
    """Returns the code nearest to each magnitude. Ties go to even, and overflow saturates."""
    middles = (table[1:] + table[:-1]) / 2
    below, above = (np.searchsorted(middles, sizes, side) for side in ("left", "right"))
    return np.where(below % 2 == 0, below, above)


def block_sizes(shape, format, block):
    """Returns a block's size along each dimension, or None where it spans the dimension."""
    block = block or FORMATS[format][2] or "row"
    if block == "tensor":
        return [None] * len(shape)
    last = [None] if block == "row" else list(block) if isinstance(block, tuple) else [block]
    sizes = [None if size == -1 else size for size in [*[1] * len(shape), *last]]
    return sizes[len(sizes) - len(shape) :]


def largest_of_blocks(x, sizes):
    largest = np.abs(x)
    for axis, size in enumerate(sizes):
        if size is None:
            largest = largest.max(axis, keepdims=True, initial=0)
        elif x.shape[axis]:
            largest = np.maximum.reduceat(largest, range(0, x.shape[axis], size), axis)
    return np.asarray(largest)


def broadcast_scale(scale, shape, sizes):
    for axis, size in enumerate(sizes):
        scale = scale.take(np.arange(shape[axis]) // (size or max(shape[axis], 1)), axis)
    return scale


def swizzled(matrix):
    rows, columns = matrix.shape
    across = math.ceil(columns / 4)
    flat = np.zeros(math.ceil(rows / 128) * across * 512, matrix.dtype)
    flat[swizzled_offsets(rows, columns)] = matrix
    return flat


def swizzled_offsets(rows, columns):
    r, c = np.indices((rows, columns))
    tile = r // 128 * math.ceil(columns / 4) + c // 4
    return tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def _plain_scale(largest, limit, rounding=None, least=-126):
    size = np.where(largest > 0, largest, F32(1e-10))
    power = np.asarray(2.0 ** np.maximum(_exponents(size, limit, "up"), least)).astype(F32)
    scale = power if rounding else np.where(size < F32(1e-10), power, size / F32(limit))
    return np.where(np.isfinite(largest), scale, F32("nan"))


def _exponents(largest, limit, rounding):
    """Powers of two are exact in float64, and so are their products with the limit."""
    candidates = np.arange(-127, 128)
    if rounding == "floor":
        starts = 2.0 ** (candidates + math.floor(math.log2(limit)))
        return candidates[np.maximum(np.searchsorted(starts, largest, "right") - 1, 0)]
    return candidates[np.minimum(np.searchsorted(limit * 2.0**candidates, largest), 254)]


@np.errstate(all="ignore")
def scaled(x, format, block=None, scale_rounding=None, tensor_scale=None):
    """Returns the unrounded scaled elements, the scales (bytes, if narrow) and the tensor scale."""
    x = x.detach().cpu().float().resolve_neg().numpy()
    limit, sizes = FORMATS[format][1][-1], block_sizes(x.shape, format, block)
    largest = largest_of_blocks(x, sizes)
    is_finite = np.isfinite(largest)
    if format.startswith("mx"):
        exponents = _exponents(largest, limit, scale_rounding)
        scale = np.where(is_finite, exponents + 127, 255).astype(np.uint8)
        elements = (x / broadcast_scale(np.asarray(2.0**exponents), x.shape, sizes)).astype(F32)
    elif format == "nvfp4":
        found = _plain_scale(np.abs(x).max(initial=0), 2688, least=-120)
        tensor_scale = F32(found if tensor_scale is None else float(tensor_scale))
        is_finite = is_finite & np.isfinite(tensor_scale)
        codes = nearest_codes(E4M3_VALUES, np.clip(largest / F32(6) / tensor_scale, 2**-6, 448))
        factor = F32(1) / tensor_scale / E4M3_VALUES[codes].astype(F32)
        scale = np.where(is_finite, codes, 0x7F).astype(np.uint8)
        elements = x * broadcast_scale(factor, x.shape, sizes)
    else:
        scale = _plain_scale(largest, limit, scale_rounding)
        elements = x / broadcast_scale(scale, x.shape, sizes)
    return (
        np.where(broadcast_scale(np.asarray(is_finite), x.shape, sizes), elements, F32(0)),
        scale,
        tensor_scale,
    )


def _tensor(array, dtype):
    return torch.from_numpy(np.array(array, order="C")).view(dtype)


def quantize(x, format, block=None, scale_rounding=None, tensor_scale=None, scale_layout="rows"):
    """Returns the data, the scale and the tensor scale."""
    dtype, table, fixed = FORMATS[format]
    elements, scale, tensor_scale = scaled(x, format, block, scale_rounding, tensor_scale)
    codes, negative = nearest_codes(table, np.abs(elements)), np.signbit(elements)
    if dtype == torch.int8:
        data = np.where(negative, -codes, codes).astype(np.int8)
    else:
        data = np.asarray(codes + negative * (8 if dtype == FLOAT4 else 128)).astype(np.uint8)
    data = data[..., ::2] + 16 * data[..., 1::2] if dtype == FLOAT4 else data
    scale = scale.reshape(()) if block == "tensor" else scale
    scale = swizzled(scale) if scale_layout == "swizzled" else scale
    return (
        _tensor(data, dtype),
        _tensor(scale, {None: torch.float32, 32: E8M0, 16: E4M3}[fixed]),
        None if tensor_scale is None else torch.tensor(tensor_scale),
    )


def as_bytes(x):
    return x.view(torch.uint8).cpu().numpy()


def elements(q):
    """Returns the unscaled values of q.data, in float32."""
    dtype, table, _ = FORMATS[q.format]
    codes = as_bytes(q.data)
    if dtype == torch.int8:
        return codes.view(np.int8).astype(F32)
    if dtype == FLOAT4:
        codes = np.stack([codes % 16, codes // 16], -1).reshape(
            *codes.shape[:-1], 2 * codes.shape[-1]
        )
    sign = 8 if dtype == FLOAT4 else 128
    return (np.where(codes >= sign, -1, 1) * table[codes % sign]).astype(F32)


@np.errstate(all="ignore")
def dequantize(q, dtype=torch.float32):
    values = elements(q)
    sizes = block_sizes(values.shape, q.format, q.block)
    scale = q.scale.cpu().float().numpy() if q.scale.element_size() > 1 else as_bytes(q.scale)
    if q.scale_layout == "swizzled":
        scale = scale[swizzled_offsets(len(values), math.ceil(values.shape[1] / sizes[1]))]
    if q.format == "nvfp4":
        scale = np.append(E4M3_VALUES, np.nan)[scale].astype(F32) * F32(float(q.tensor_scale))
    elif q.format.startswith("mx"):
        scale = np.where(scale == 255, np.nan, 2.0 ** (scale - 127.0)).astype(F32)
    product = values * (
        scale if q.block == "tensor" else broadcast_scale(scale, values.shape, sizes)
    )
    limit = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return _tensor(product, torch.float32).clamp(-limit, limit).to(dtype)


def assert_same(got, wanted, label=""):
    """Compares bit for bit, but ignores the payloads of NaN in floats wider than a byte."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), label
    got, wanted = got.cpu(), wanted.cpu()
    if got.element_size() == 1:
        differ = got.view(torch.uint8) != wanted.view(torch.uint8)
    else:
        is_equal = (got == wanted) & (got.signbit() == wanted.signbit())
        differ = ~(is_equal | (got.isnan() & wanted.isnan()))
    assert not differ.any(), f"{label}: {differ.sum()} differ, the first at {differ.nonzero()[0]}"


def check(q, x, **options):
    """Asserts that `q` is what the rules give for x."""
    wanted = quantize(x, q.format, **options)
    for name, expected in zip(("data", "scale", "tensor_scale"), wanted, strict=True):
        if expected is None:
            assert getattr(q, name) is None
        else:
            assert_same(getattr(q, name), expected, f"{name} of {tuple(x.shape)}, {options}")


def draw(shape, dtype=torch.float32, seed=0):
    """Returns random values whose magnitudes differ by row and by column, with some zeros."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator)
    for d in range(len(shape)):
        sizes = [n if at == d else 1 for at, n in enumerate(shape)]
        x = x * 2 ** (torch.rand(sizes, generator=generator) * 6 - 3)
    return (x * (torch.rand(shape, generator=generator) > 0.05)).to(dtype)
