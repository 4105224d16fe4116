"""Tests the errors that quantize and dequantize give for bad real or fake input."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
from helpers import views
from helpers.quantize_oracle import assert_same, draw
from torch._subclasses import FakeTensorMode

from torchops import Quantized, dequantize, quantize

real_or_fake = pytest.mark.parametrize("mode", [contextlib.nullcontext, FakeTensorMode])


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape or (4, 64), dtype=dtype)


def having(format, **options):
    return lambda: quantize(ones(), format, **options)


def changed(format, dtype=torch.float32, options=(), **changes):
    def call():
        q = quantize(ones(), format, **dict(options))
        fields = {name: x(q) if callable(x) else x for name, x in changes.items()}
        return dequantize(dataclasses.replace(q, **fields), dtype)

    return call


WRONG_KINDS = {
    "x must be a tensor, got list": lambda: quantize([1.0], "fp8"),
    "x must be torch.float16, torch.bfloat16 or torch.float32, got torch.float64": lambda: quantize(
        ones(dtype=torch.float64), "fp8"
    ),
    "got torch.int32": lambda: quantize(ones(dtype=torch.int32), "int8"),
    "format must be a string, got dtype": having(torch.float8_e4m3fn),
    r"a length or \(rows, columns\), got float": having("fp8", block=32.0),
    "block must be an int, got bool": having("fp8", block=True),
    r"block\[1\] must be an int, got NoneType": having("fp8", block=(1, None)),
    "scale_layout must be a string, got NoneType": having("fp8", scale_layout=None),
    "tensor_scale must be a number or a tensor, got str": having("nvfp4", tensor_scale="1"),
    "tensor_scale must be float16.*got torch.int64": lambda: quantize(
        ones(), "nvfp4", tensor_scale=ones(1, dtype=torch.int64)
    ),
    "seed must be an int or a tensor, got float": having("fp8", rounding="stochastic", seed=0.5),
    "q must be a torchops.Quantized, got Tensor": lambda: dequantize(ones()),
    "q.data must be a tensor, got NoneType": changed("fp8", data=None),
    "q.data must be torch.int8, got torch.float8_e4m3fn": changed(
        "int8", data=lambda q: q.data.view(torch.float8_e4m3fn)
    ),
    "q.data must be torch.int8, got torch.uint8": changed(
        "int8", data=lambda q: q.data.view(torch.uint8)
    ),
    "scale must be a number or a tensor, got list": having("fp8", scale=[1.0]),
    "scale must be torch.float16, .* got torch.int64": lambda: quantize(
        ones(), "fp8", scale=ones(1, dtype=torch.int64)
    ),
    "q.scale must be torch.float8_e8m0fnu or torch.uint8, got torch.float32": changed(
        "mxfp8", scale=lambda q: ones(4, 2)
    ),
    "dtype must be .* or torch.float64, got torch.int8": changed("int8", torch.int8),
}
WRONG_VALUES = {
    "format must be 'fp8', .* or 'nvfp4', got 'fp4'": having("fp4"),
    "block must be 'row', .* got 'column'": having("fp8", block="column"),
    "positive or -1, got 0": having("fp8", block=0),
    r"positive or -1, got \(-2, 4\)": having("fp8", block=(-2, 4)),
    r"\(rows, columns\), got \(1, 2, 3\)": having("fp8", block=(1, 2, 3)),
    "block must fit in 64 bits": having("fp8", block=2**64),
    "block must be 32 for 'mxfp8', got 'row'": having("mxfp8", block="row"),
    "block must be 16 for 'nvfp4', got 32": having("nvfp4", block=32),
    "scale_rounding must be None for 'nvfp4', got 'up'": having("nvfp4", scale_rounding="up"),
    "scale_rounding must be 'up' or 'floor' for 'mxfp8'": having("mxfp8", scale_rounding="even"),
    "tensor_scale must be None for 'fp8'": having("fp8", tensor_scale=1.0),
    "tensor_scale must lie from .* got 0": having("nvfp4", tensor_scale=0),
    "tensor_scale must lie from .* got nan": having("nvfp4", tensor_scale=float("nan")),
    r"one element, got shape \(2,\)": lambda: quantize(ones(), "nvfp4", tensor_scale=ones(2)),
    "scale_layout must be 'rows' or 'columns' for 'fp8'": having("fp8", scale_layout="swizzled"),
    "'rows' for block='tensor'": having("fp8", block="tensor", scale_layout="columns"),
    "rounding must be 'nearest' for 'int8'": having("int8", rounding="stochastic"),
    r"even size for a 4-bit format, got shape \(4, 33\)": lambda: quantize(ones(4, 33), "mxfp4"),
    "2 dimensions for a block of several rows": lambda: quantize(ones(8), "fp8", block=(2, 2)),
    "2 dimensions for scale_layout='columns'": lambda: quantize(
        ones(8), "fp8", scale_layout="columns"
    ),
    "2 dimensions for scale_layout='swizzled'": lambda: quantize(
        ones(2, 2, 32), "mxfp8", scale_layout="swizzled"
    ),
    r"q.scale must have shape \(4, 2\) .* got \(4, 1\)": changed("fp8", block=32),
    r"q.scale must have shape \(4, 1\) .* got \(\)": changed(
        "fp8", options={"block": "tensor"}, block="row"
    ),
    r"q.scale must have shape \(4, 1\) .* got \(1, 4\)": changed(
        "fp8", block=None, scale=lambda q: q.scale.T
    ),
    r"q.scale must have shape \(\) .* got \(4, 1\)": changed("fp8", block="tensor"),
    r"q.scale must have shape \(512,\)": changed("mxfp8", scale_layout="swizzled"),
    r"got \(4, 128\), transposed": changed(
        "mxfp8", options={"scale_layout": "swizzled"}, scale=lambda q: q.scale.view(128, 4).T
    ),
    r"q.tensor_scale must have one element, or one for each matrix .* got shape \(4,\)": changed(
        "nvfp4", tensor_scale=lambda q: ones(4)
    ),
    "scale_rounding must be None, 'up' or 'dtype' for 'fp8'": having("fp8", scale_rounding="floor"),
    "scale_rounding must be None when scale is given": having("fp8", scale=1, scale_rounding="up"),
    "scale must be None for 'mxfp8'": having("mxfp8", scale=1.0),
    "scale must lie from .* got -1": having("fp8", scale=-1),
    r"scale must have shape \(2, 2\) .* got \(3, 2\)": lambda: quantize(
        ones(), "fp8", block=(2, 32), scale=ones(3, 2)
    ),
    "scale must be on device cpu, got meta": lambda: quantize(
        ones(), "fp8", scale=ones(4, 1).to("meta")
    ),
    "q.scale must be on device cpu, got meta": changed("fp8", scale=lambda q: q.scale.to("meta")),
    "q.tensor_scale must be given for 'nvfp4'": changed("nvfp4", tensor_scale=None),
    "q.tensor_scale must be None for 'mxfp4'": changed("mxfp4", tensor_scale=2.0),
}


@real_or_fake
@pytest.mark.parametrize(("message", "call"), WRONG_KINDS.items(), ids=WRONG_KINDS)
def test_type_error(mode, message, call):
    with mode(), pytest.raises(TypeError, match=f"^torchops.(de)?quantize: .*{message}"):
        call()


@real_or_fake
@pytest.mark.parametrize(("message", "call"), WRONG_VALUES.items(), ids=WRONG_VALUES)
def test_value_error(mode, message, call):
    with mode(), pytest.raises(ValueError, match=f"^torchops.(de)?quantize: .*{message}"):
        call()


@pytest.mark.parametrize("format", ["int8", "mxfp4"])
def test_a_bad_out_is_not_written(device, format):
    q = quantize(draw((4, 64)).to(device), format)
    for view, dtype, message in [
        (views.layout((4, 32)), torch.float32, "shape"),
        (views.layout((4, 64)), torch.float16, "dtype"),
        (views.layout((4, 64), expanded={0}), torch.float32, "overlap"),
    ]:
        out = view.empty(dtype, device)
        with pytest.raises((TypeError, ValueError), match=f"dequantize: out .*{message}"):
            dequantize(q, out=out)
        views.assert_untouched(out)


def test_out_must_not_hold_the_scales():
    data, scale = torch.ones(4, 1, dtype=torch.int8), ones(4, 1)
    with pytest.raises(ValueError, match="out .*q.scale"):
        dequantize(Quantized(data, scale, "int8"), out=scale)


def test_numpy_numbers_and_lists_serve_as_blocks():
    x = draw((40, 64))
    for given, plain in [
        (np.int64(32), 32),
        ([16, np.int32(-1)], (16, -1)),
        (torch.Size([8, 8]), (8, 8)),
    ]:
        q = quantize(x, "fp8", block=given)
        assert q.block == plain and type(q.block) is type(plain)
        assert_same(q.data, quantize(x, "fp8", block=plain).data)
