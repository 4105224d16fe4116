"""Tests int4, uint4 and uint8, and scales that are rounded to the input's dtype."""

import io
import math

import numpy as np
import pytest
import torch
from helpers import quantize_oracle as rules
from helpers.quantize_oracle import F32, assert_same, draw
from helpers.sweeps import cases

import torchops
from torchops import Quantized, dequantize, quantize

# Each format has its least and largest code, and its default block.
FORMATS = {"int4": (-8, 7, 128), "uint4": (0, 15, 128), "uint8": (0, 255, "row")}
every_format = pytest.mark.parametrize("format", FORMATS)


def codes_of(q):
    data = q.data.cpu().numpy()
    if "4" in q.format:
        data = np.stack([data % 16, data // 16], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    return (data.astype(np.int32) + 8) % 16 - 8 if q.format == "int4" else data.astype(np.int32)


def check(q, x, rounds=None):
    """Asserts the manual's rule for finite values of ordinary size."""
    low, high, _ = FORMATS[q.format]
    values, sizes = x.cpu().float().numpy(), rules.block_sizes(x.shape, "int8", q.block)
    below, above = (rules.largest_of_blocks(np.maximum(y, 0), sizes) for y in (-values, values))
    half = np.maximum(below, above) if low else below / 2 + above / 2
    scale = np.asarray(np.where(half > 0, half / F32((high - low) / 2), q.scale.cpu().numpy()))
    if low if rounds is None else rounds:
        bias = F32(2**-25 if x.dtype == torch.float16 else 0)
        rounded = torch.tensor(scale + bias).to(x.dtype).float().numpy()
        scale = np.where(half > 0, rounded, scale)
    zero = np.zeros_like(scale) if low else np.minimum(np.rint(below / scale), high)
    assert np.array_equal(q.scale.cpu().numpy().reshape(scale.shape), scale)
    assert low or np.array_equal(q.zero_point.cpu().numpy().reshape(zero.shape), zero)
    scale, zero = (rules.broadcast_scale(y, x.shape, sizes) for y in (scale, zero))
    quotient = torch.tensor(values * (F32(1) / scale)).to(x.dtype if low else torch.float32)
    codes = np.clip(np.rint(quotient.double().numpy() + zero), low, high)
    assert np.array_equal(codes_of(q), codes)
    assert_same(dequantize(q) + 0.0, torch.tensor((codes.astype(F32) - zero) * scale) + 0.0)


@every_format
@pytest.mark.parametrize("block, device", cases([None, "row", 6, 32, 5000], [None]))
def test_blocks_along_rows(format, block, device):
    for shape in ((5, 576), (3, 2, 10_002), (258,), (0, 64), (3, 0)):
        x = draw(shape, torch.bfloat16).to(device)
        check(q := quantize(x, format, block=block), x)
        assert q.block == (block or FORMATS[format][2]) and q.data.dtype == torch.uint8


@pytest.mark.parametrize("block", ["tensor", (16, 32), (-1, 2), (-1, -1)], ids=str)
@pytest.mark.parametrize("format, device", cases(FORMATS, ["uint4"]))
def test_blocks_of_several_rows(format, block, device):
    x = draw((2, 37, 66)).to(device)
    check(quantize(x, format, block=block), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("format, device", cases(FORMATS, ["int4"]))
def test_views_and_dtypes(format, dtype, device):
    whole = draw((256, 384), dtype).to(device)
    for x in (whole.t(), whole[1:, 3:-1], whole[:, ::3], whole[:1].expand(3, -1), whole / 3000):
        check(q := quantize(x, format), x)
    out = torch.empty(384, 256, dtype=dtype, device=device).t()
    assert_same(dequantize(q, dtype, out=out), dequantize(q).to(dtype))
    check(q := quantize(whole, format, block=128, scale_layout="columns"), whole)
    assert q.scale.mT.is_contiguous()


@every_format
def test_zeros_are_exact_and_a_bad_block_is_nan(format, device):
    x = draw((7, 256), torch.bfloat16).to(device)
    x[1], x[2], x[3] = x[1].abs() + 5, -x[2].abs() - 5, 0
    x[1:3, 9], x[4, 200], x[5, 200], x[6, 200] = 0, math.nan, math.inf, -math.inf
    x[0, :2] = torch.tensor([3e38, -3e38])
    y = dequantize(q := quantize(x, format), x.dtype)
    is_bad = torch.zeros_like(x, dtype=torch.bool)
    is_bad[4:, 128 * ("4" in format) :] = True
    assert torch.equal(y.isnan(), is_bad) and not codes_of(q)[is_bad.cpu()].any()
    assert not y[(x == 0) & ~is_bad].any()
    assert ((y.float() - x).abs() <= 0.1 * x.abs().amax(1, keepdim=True))[:4].all()


def test_the_even_element_is_low(device):
    q = quantize(torch.tensor([[1.0, -2, 7.5, -7.5]], device=device), "int4")
    assert q.data.tolist() == [[0xE1, 0x87]] and q.scale.tolist() == [[1]]
    data, scale, zero = (torch.tensor([[x]], device=device) for x in (0x3A, 0.5, 4))
    record = Quantized(data.to(torch.uint8), scale, "uint4", zero_point=zero)
    assert dequantize(record).tolist() == [[3, -0.5]]


def test_a_static_scale_saturates(device):
    x = torch.tensor([[1.0, -1e30, 1e30, 0.8]], device=device)
    assert dequantize(quantize(x, "int4", scale=0.5)).tolist() == [[1, -4, 3.5, 1]]
    assert dequantize(quantize(x * 1e30, "int4", scale=0.5)).isnan().all()


@pytest.mark.parametrize("format, device", cases(["fp8", "fp8_e5m2", "int8", "uint8"], ["int8"]))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scales_in_the_inputs_dtype_clip_nothing(format, dtype, device):
    x = (draw((300, 64)) * torch.logspace(-6, 2, 300)[:, None]).to(device, dtype)
    q = quantize(x, format, scale_rounding="dtype")
    assert torch.equal(q.scale.to(dtype).float(), q.scale)
    step = q.scale if "int" in format else x.float().abs().amax(1, keepdim=True) / 8 + q.scale
    assert ((dequantize(q) - x).abs() <= step).all()


@pytest.mark.parametrize("format, device", cases(FORMATS, ["uint4"]))
def test_inside_a_transform_vmap_compile_and_a_pickle(format, device):
    def there_and_back(x):
        return dequantize(quantize(x, format, block=32), x.dtype)

    x = draw((3, 4, 96)).to(device)
    wanted = there_and_back(x)
    assert_same(torchops.transform(there_and_back, x), wanted)
    assert_same(torch.vmap(there_and_back)(x), wanted)
    for backend in ["aot_eager", "inductor"][: 1 + (device == "cuda")]:
        torch.compiler.reset()
        assert_same(torch.compile(there_and_back, fullgraph=True, backend=backend)(x), wanted)
    q = torch.vmap(lambda y: quantize(y, format, block=32))(x)
    torch.save(q, file := io.BytesIO())
    assert_same(dequantize(torch.load(io.BytesIO(file.getvalue()))), wanted)
    torch.library.opcheck(torch.ops.torchops.quantize, (x, format), test_utils="test_faketensor")


X, BYTES = torch.ones(4, 8), torch.ones(4, 8, dtype=torch.uint8)
ERRORS = {
    "even size for a 4-bit format": lambda: quantize(X[:, :7], "int4"),
    "block must be of even length for 'uint4'": lambda: quantize(X, "uint4", block=3),
    "block must be of even length for 'int4'": lambda: quantize(X, "int4", block=(2, 3)),
    "at least 2 dimensions": lambda: quantize(X[0], "uint8", block=(2, 2)),
    "rounding must be 'nearest'": lambda: quantize(X, "int4", rounding="stochastic"),
    "scale must be None for 'uint8'": lambda: quantize(X, "uint8", scale=1.0),
    "q.zero_point must be a tensor for": lambda: dequantize(Quantized(BYTES, X[:, :1], "uint8")),
    "q.zero_point must be None for 'int4'": lambda: dequantize(
        Quantized(BYTES, X[:, :1], "int4", zero_point=BYTES[:, :1])
    ),
    r"q.zero_point must have shape \(4, 1\)": lambda: dequantize(
        Quantized(BYTES, X[:, :1], "uint8", zero_point=BYTES)
    ),
    "q.zero_point must be torch.uint8": lambda: dequantize(
        Quantized(BYTES, X[:, :1], "uint8", zero_point=X[:, :1])
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()
