"""Tests cast with `scale`: its shapes and dtypes, rounding to integers, and gradients."""

import math

import numpy as np
import pytest
import torch
from helpers import oracle, views
from helpers.views import channels_last, layout
from hypothesis import given
from hypothesis import strategies as st

import torchops

TARGETS = oracle.INTEGERS + oracle.FLOATS
QUANTISATIONS = [
    (torch.float32, torch.float8_e4m3fn),
    (torch.bfloat16, torch.float8_e5m2),
    (torch.float8_e4m3fn, torch.bfloat16),
    (torch.float16, torch.int8),
    (torch.uint8, torch.float16),
    (torch.int32, torch.float32),
]


def scales(shape, device, dtype=torch.float32):
    return oracle.cast(torch.rand(shape, dtype=torch.float64) * 4 + 0.1, dtype).to(device)


def check(x, target, scale, **options):
    got = torchops.cast(x, target, scale=scale, **options)
    overflow = options.get("overflow", "default")
    oracle.assert_same(got, oracle.cast(x, target, scale=scale, overflow=overflow), x)
    return got


@pytest.mark.parametrize("target", TARGETS, ids=oracle.name)
@pytest.mark.parametrize("source", oracle.DTYPES, ids=oracle.name)
def test_pair(device, source, target):
    x = oracle.samples(source)[:4099]
    check(x.to(device), target, 0.5)
    check(x.to(device), target, -1 / 3, overflow="saturate")
    check(views.strided(x, device), target, 1 / 3)
    check(x.to(device), target, scales(x.shape, device))


@pytest.mark.parametrize(("source", "target"), QUANTISATIONS, ids=oracle.name)
@pytest.mark.parametrize(
    ("shape", "scale_shape"),
    [
        ((49, 130), ()),
        ((49, 130), (1, 1)),
        ((49, 130), (49, 1)),
        ((49, 130), (130,)),
        ((33, 1024), (33, 1)),
        ((33, 1024), (1024,)),
        ((33, 5, 32), (33, 5, 1)),
        ((2, 128, 3, 128), (2, 1, 3, 1)),
        ((4, 3, 7, 7), (3, 1, 1)),
        ((0, 4), (0, 1)),
    ],
    ids=str,
)
def test_scale_for_a_tensor_row_column_or_block(device, source, target, shape, scale_shape):
    scale = scales(scale_shape, device)
    check(layout(shape).drawn(source, device), target, scale)
    check(layout(shape, offset=1).drawn(source, device), target, scale)
    check(layout(shape, range(len(shape))[::-1]).drawn(source, device), target, scale)


@pytest.mark.parametrize("scale_dtype", oracle.DTYPES, ids=oracle.name)
@pytest.mark.parametrize("target", [torch.float16, torch.float64], ids=oracle.name)
def test_scale_dtypes(device, scale_dtype, target):
    x = torch.randn(33, 64, device=device)
    check(x, target, scales((33, 1), device, scale_dtype))
    check(x, target, scales((64,), device, scale_dtype))
    check(x, target, scales((), device, scale_dtype))
    check(x, target, scales((), "cpu", scale_dtype))


@pytest.mark.parametrize(
    "scale", [3, 0, -0.0, 1, 2**70, True, 1e-42, math.inf, math.nan, np.float32(0.1), np.int8(2)]
)
def test_kinds_of_number(device, scale):
    x = oracle.draw(torch.float32, (300,)).to(device)
    for target in (torch.bfloat16, torch.int16):
        expected = oracle.cast(x, target, scale=float(scale))
        oracle.assert_same(torchops.cast(x, target, scale=scale), expected, x)


@pytest.mark.parametrize("rank", [2, 3, 4])
@given(data=st.data())
def test_random_views(device, rank, data):
    shape = data.draw(views.shapes(rank, rank, limit=40_000))
    source, target = data.draw(st.sampled_from(QUANTISATIONS))
    scale_shape = [data.draw(st.sampled_from([1, n])) for n in shape][
        data.draw(st.integers(0, 1)) :
    ]
    scale_dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
    values = scales(scale_shape, "cpu", scale_dtype)
    scale = data.draw(views.layouts(scale_shape)).holding(values, device)
    x = data.draw(views.layouts(shape)).drawn(source, device)
    out = data.draw(views.layouts(shape, may_expand=False)).empty(target, device)
    check(x, target, scale, out=out)
    views.assert_guards_intact(out)


def test_integer_targets_round_to_even(device):
    x = torch.tensor([1.004, -0.01], device=device)
    assert torchops.cast(x, torch.uint8, scale=255).tolist() == [255, 0]
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, 0.75], device=device)
    assert torchops.cast(x, torch.int8, scale=1).tolist() == [0, 2, 2, 0, -2, 1]


def test_bytes_survive_a_round_trip_through_float16(device):
    x = torch.arange(256, device=device).to(torch.uint8)
    halves = torchops.cast(x, torch.float16, scale=1 / 255)
    assert torch.equal(torchops.cast(halves, torch.uint8, scale=255), x)


@pytest.mark.parametrize("shape", [(2, 3, 224, 224), (3, 3, 17, 33), (2, 4, 30, 50)], ids=str)
def test_images_change_layout_in_the_same_pass(device, shape):
    for scale in (1 / 255, scales((shape[1], 1, 1), device)):
        x = channels_last(shape).drawn(torch.uint8, device)
        assert check(x, torch.float16, scale, memory_format=torch.contiguous_format).is_contiguous()
        got = check(x.contiguous(), torch.float16, scale, memory_format=torch.channels_last)
        assert got.is_contiguous(memory_format=torch.channels_last)


def test_overflow_raise_checks_the_rounded_product(device):
    x = torch.tensor([1000.0, 1274.0, 1276.0], device=device)
    for scale in (0.1, torch.full((1,), 0.1, device=device)):
        assert torchops.cast(x[:2], torch.int8, scale=scale, overflow="raise").tolist() == [
            100,
            127,
        ]
        with pytest.raises(ValueError, match="1276 at index 2"):
            torchops.cast(x, torch.int8, scale=scale, overflow="raise")


def test_negated_scale(device):
    x, scale = torch.randn(5, 7, device=device), scales((7,), device)
    check(x, torch.float16, torch._neg_view(scale))
    check(x, torch.float16, torch._neg_view(scale[0]), out=torch.empty_like(x).half())


def test_scale_in_place(device):
    x = torch.randn(49, 130, device=device)
    expected = x * 3
    assert torch.equal(torchops.cast(x, x.dtype, scale=3, out=x), expected)
    with pytest.raises(ValueError, match="out overlaps scale"):
        torchops.cast(x, x.dtype, scale=x[0], out=x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=oracle.name)
def test_gradient_is_scaled(device, dtype):
    x = torch.randn(5, 7, device=device, requires_grad=True)
    scale, grad = scales((5, 1), device), torch.randn(5, 7, device=device).to(dtype)
    torchops.cast(x, dtype, scale=scale).backward(grad)
    oracle.assert_same(x.grad, oracle.cast(grad, torch.float32, scale=scale))


def test_scale_that_requires_grad(device):
    x, scale = torch.ones(3, device=device), torch.full((3,), 2.0, device=device).requires_grad_()
    with pytest.raises(ValueError, match="scale must not require grad"):
        torchops.cast(x, torch.float16, scale=scale)
    with torch.no_grad():
        assert torchops.cast(x, torch.float16, scale=scale).tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", oracle.FLOAT8S, ids=oracle.name)
def test_backward_through_scaled_float8_is_refused(device, dtype):
    x = torch.randn(8, device=device, requires_grad=True)
    quantised = torchops.cast(x, dtype, scale=16)
    dequantised = torchops.cast(quantised, torch.float32, scale=1 / 16)
    advice = r"x \+ \(dequantised - x\)\.detach\(\)"
    with pytest.raises(RuntimeError, match=advice):
        dequantised.sum().backward()
    with pytest.raises(RuntimeError, match=advice):
        torchops.cast(x, dtype, scale=16).backward(quantised.detach())
    (x + (dequantised - x).detach()).sum().backward()
    assert x.grad.tolist() == [1] * 8
