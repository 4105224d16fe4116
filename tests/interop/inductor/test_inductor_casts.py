"""Tests that the conversion rules hold where Inductor fuses a cast with neighbouring operators."""

import math

import pytest
import torch
from helpers import oracle
from helpers.fusing import (
    between_neighbours,
    compiled,
    fuse_regardless_of_speed,  # noqa: F401
)
from helpers.sweeps import cases

from torchops import cast, cast_many, convert_halfs, shuffle_channel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fuse_regardless_of_speed")]

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
E4M3 = torch.float8_e4m3fn


def stays_a_call(source, target, device):
    pair = (source, target)
    mixes = torch.int64 in pair and any(dtype.is_floating_point for dtype in pair)
    return device == "cpu" and (mixes or torch.uint32 in pair or torch.uint64 in pair)


@pytest.mark.parametrize(("source", "device"), cases(oracle.DTYPES, quick=(E4M3,)), ids=oracle.name)
def test_every_pair(source, device):
    x = oracle.samples(source)
    conversions = [
        (dtype, overflow) for dtype in oracle.DTYPES for overflow in ("default", "saturate")
    ]
    results, calls = between_neighbours(
        lambda x: [cast(x, dtype, overflow=overflow) for dtype, overflow in conversions],
        x.to(device),
    )
    for (dtype, overflow), y in zip(conversions, results, strict=True):
        oracle.assert_same(y, oracle.cast(x, dtype, overflow=overflow), x, f"{dtype} {overflow}")
    assert len(calls) == sum(stays_a_call(source, dtype, device) for dtype, _ in conversions)


@pytest.mark.parametrize(
    ("source", "device"), cases([BF16, F32, torch.uint8, E4M3], quick=[BF16]), ids=oracle.name
)
def test_scales(source, device):
    x, scale = oracle.draw(source, (40, 67)), torch.rand(40, 1) * 9
    targets = (F16, F64, E4M3, torch.int8, torch.int32)
    results, calls = between_neighbours(
        lambda x, scale: [cast(x, dtype, scale=by) for dtype in targets for by in (scale, 1 / 3)],
        x.to(device),
        scale.to(device),
    )
    wanted = [oracle.cast(x, dtype, scale=by) for dtype in targets for by in (scale, 1 / 3)]
    for y, expected in zip(results, wanted, strict=True):
        oracle.assert_same(y, expected, x)
    assert not calls


@pytest.mark.parametrize(
    ("source", "device"), cases([F16, BF16, F32, F64], quick=[F32]), ids=oracle.name
)
def test_a_seed_gives_the_same_bits(source, device):
    def stochastic(x):
        return [
            cast(y, dtype, rounding="stochastic", seed=-5, overflow=overflow)
            for dtype in (*oracle.NARROW_FLOATS, F32)
            for y, overflow in ((x, "default"), (x.mT[:, 1:], "saturate"))
        ] + cast_many([x, x], BF16, rounding="stochastic", seed=9, scale=1.1)

    x = oracle.draw(source, (90, 131)).to(device)
    results, calls = between_neighbours(stochastic, x)
    for y, expected in zip(results, stochastic(x), strict=True):
        oracle.assert_same(y, expected)
    assert not calls


@pytest.mark.parametrize("half", [BF16, F16], ids=oracle.name)
def test_roundings_are_kept(half, device):
    def fn(x, y, a, b):
        total = x + y
        return cast(cast(total, half), F32), cast(a * b, F32), cast(total, half).float() * 2

    x, y = torch.randn(2, 9000, device=device)
    args = (x, y, x.to(half), y.to(half))
    results, calls = compiled(fn, *args)
    assert all(map(torch.equal, results, fn(*args))) and not calls
    assert torch.equal(results[0], (x + y).to(half).float())
    assert torch.equal(results[1], results[1].to(half).float())


def test_a_cast_after_a_shuffle_still_gets_a_rounded_product(device):
    def fn(a, b):
        return cast(shuffle_channel(a * b, 3), F32)

    args = torch.randn(2, 5, 60, device=device, dtype=BF16)
    result, calls = compiled(fn, *args)
    assert torch.equal(result, fn(*args)) and not calls


def test_values_that_torchs_own_casts_get_wrong(device):
    x = torch.tensor([math.nan, math.inf, 3e9], device=device)
    y = torch.tensor([65519.999999], dtype=F64, device=device)
    results, calls = between_neighbours(
        lambda x, y, h: (cast(x, torch.int32), cast(y, F16), convert_halfs(h, torch.int8)),
        x,
        y,
        x.half(),
    )
    assert [y.tolist() for y in results] == [[0, 2**31 - 1, 2**31 - 1], [65504], [0, 127, 127]]
    assert not calls


def test_constants_and_indices_are_converted_too(device):
    def fn(x):
        index = torch.arange(250, 250 + len(x), device=device, dtype=torch.int32)
        return (
            x + cast(torch.full_like(x, 1.001), BF16),
            x + cast(index, torch.int8),
            x + cast(index, BF16),
            x + cast(torch.full_like(x, 1.001, dtype=BF16), F32),
        )

    x = torch.zeros(99, device=device)
    results, calls = compiled(fn, x)
    assert all(map(torch.equal, results, fn(x))) and not calls
