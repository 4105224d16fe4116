"""Tests the conversion oracle itself, against fractions, NumPy, and torch's exact widening."""

import bisect
from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import oracle


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=oracle.name)
def test_widening_agrees_with_torch(dtype):
    x = oracle.samples(dtype)
    oracle.assert_same(oracle.cast(x, torch.float64), x.double(), x)


@pytest.mark.parametrize("source", [torch.float64, torch.int64, torch.uint64], ids=oracle.name)
def test_narrowing_to_float32_agrees_with_numpy(source):
    x = oracle.samples(source)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(x.numpy().astype(np.float32))
    oracle.assert_same(oracle.cast(x, torch.float32), expected, x)


@pytest.mark.parametrize("dtype", oracle.NARROW_FLOATS, ids=oracle.name)
@pytest.mark.parametrize("source", [torch.float64, torch.uint64], ids=oracle.name)
def test_rounding_picks_the_closest_value(source, dtype):
    grid = oracle.from_bits(range(oracle.FORMATS[dtype].max_code + 1), dtype).double().tolist()
    x = oracle.samples(source)[:3000]
    for value, got in zip(x.tolist(), oracle.cast(x, dtype).double().tolist(), strict=True):
        if 0 < value <= grid[-1]:
            above = bisect.bisect_left(grid, value)
            distance = {c: abs(Fraction(grid[c]) - Fraction(value)) for c in (above - 1, above)}
            assert got == grid[min(distance, key=lambda code: (distance[code], code % 2))]


@pytest.mark.parametrize("dtype", oracle.INTEGERS, ids=oracle.name)
def test_integer_results_agree_with_python(dtype):
    info = torch.iinfo(dtype)
    for source in (torch.float64, torch.int64, torch.uint64):
        x = oracle.samples(source)[:3000]
        clamped = [int(min(max(v, info.min), info.max)) if v == v else 0 for v in x.tolist()]
        assert oracle.cast(x, dtype, overflow="saturate").tolist() == clamped
        if source != torch.float64:
            wrapped = [(v - info.min) % 2**info.bits + info.min for v in x.tolist()]
            assert oracle.cast(x, dtype).tolist() == wrapped
