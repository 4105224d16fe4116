"""Tests the conversion rules: every pair of dtypes against the oracle, and known hard cases."""

import itertools
import math
import re

import numpy as np
import pytest
import torch
from helpers import oracle, views

import torchops

NAN, INF = math.nan, math.inf
every_pair = pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(oracle.DTYPES, repeat=2)), ids=oracle.name
)


def both_strategies(x, device):
    return {"dense": x.to(device), "strided": views.strided(x, device)}.items()


@every_pair
@pytest.mark.parametrize("overflow", ["default", "saturate"])
def test_pair(device, source, target, overflow):
    x = oracle.samples(source)
    expected = oracle.cast(x, target, overflow=overflow)
    for strategy, given in both_strategies(x, device):
        oracle.assert_same(torchops.cast(given, target, overflow=overflow), expected, x, strategy)


def borderline(x, refused):
    """Returns the indices of the smallest and largest refused values of each sign, and of a NaN."""
    values = oracle.cast(x, torch.float64).numpy()
    chosen = list(np.flatnonzero(refused & np.isnan(values))[:1])
    for side in (values > 0, values < 0):
        members = np.flatnonzero(refused & side)
        members = members[np.argsort(np.abs(values[members]))]
        chosen += [*members[:3], *members[-1:]]
    return chosen


@every_pair
def test_pair_raises_exactly_on_overflow(device, source, target):
    x = oracle.samples(source)
    expected, refused = oracle.convert(x, target)
    fitting = np.flatnonzero(~refused)
    for strategy, given in both_strategies(oracle.gather(x, fitting), device):
        got = torchops.cast(given, target, overflow="raise")
        oracle.assert_same(got, oracle.gather(expected, fitting), given, strategy)
    for at, culprit in enumerate(borderline(x, refused)):
        index = np.resize(fitting, 70)
        index[[5 * at, 69]] = culprit
        for _, given in both_strategies(oracle.gather(x, index), device):
            with pytest.raises(ValueError, match=f"at index {5 * at},"):
                torchops.cast(given, target, overflow="raise")


@pytest.mark.parametrize(
    ("source", "values", "target", "overflow", "expected"),
    [
        (torch.float64, [65519.999999], torch.float16, "default", [65504]),
        (torch.float64, [1 + 2**-11 + 2**-30], torch.float16, "default", [1.0009765625]),
        (torch.int64, [16842753], torch.bfloat16, "default", [16908288]),
        (torch.float32, [NAN, INF, 3e9], torch.int32, "default", [0, 2**31 - 1, 2**31 - 1]),
        (torch.float32, [500, INF, -INF], torch.float8_e4m3fn, "default", [448, 448, -448]),
        (torch.float32, [-3, 300, 1e20], torch.uint8, "default", [0, 255, 255]),
        (torch.float32, [1.0635], torch.float8_e4m3fn, "default", [1.125]),
        (torch.int64, [2**32 + 7], torch.int32, "default", [7]),
        (torch.int64, [2**32 + 7], torch.int32, "saturate", [2**31 - 1]),
        (torch.float32, [449], torch.float8_e4m3fn, "raise", [448]),
        (torch.float32, [-0.5, 255.9], torch.uint8, "raise", [0, 255]),
        (torch.float32, [INF, NAN], torch.float16, "raise", [INF, NAN]),
        (torch.float32, [65520, -1e9], torch.float16, "default", [INF, -INF]),
        (torch.float16, [-INF], torch.float32, "saturate", [torch.finfo(torch.float32).min]),
        (torch.float32, [-0.0, -1e-30], torch.float8_e4m3fnuz, "default", [0.0, 0.0]),
        (torch.float32, [-0.0, -1e-30], torch.float8_e5m2fnuz, "default", [0.0, 0.0]),
        (torch.float64, [NAN, -0.0, 5e-324], torch.bool, "default", [1, 0, 1]),
    ],
    ids=oracle.name,
)
def test_known_results(device, source, values, target, overflow, expected):
    x = torch.tensor(values, dtype=source)
    expected = torch.tensor(expected, dtype=torch.float64)
    got = torchops.cast(x.to(device), target, overflow=overflow)
    oracle.assert_same(got.cpu().double(), expected)
    oracle.assert_same(oracle.cast(x, target, overflow=overflow).double(), expected)


@pytest.mark.parametrize(
    ("source", "value", "target", "spelled"),
    [
        (torch.int64, 2**32 + 7, torch.int32, "4294967303"),
        (torch.uint64, 2**64 - 1, torch.int64, "18446744073709551615"),
        (torch.int8, -1, torch.uint64, "-1"),
        (torch.float32, INF, torch.float8_e4m3fn, "inf"),
        (torch.float32, NAN, torch.int8, "nan"),
        (torch.float16, 256.5, torch.uint8, "256.5"),
    ],
    ids=oracle.name,
)
def test_raise_names_the_value_and_leaves_out_alone(device, source, value, target, spelled):
    x = torch.tensor([1, 2, value, 3], dtype=source).to(device)
    out = views.layout(x.shape).empty(target, device)
    with pytest.raises(ValueError, match=re.escape(f"value {spelled} at index 2,")):
        torchops.cast(x, target, overflow="raise", out=out)
    views.assert_untouched(out)
    assert out._version == 0


def test_raise_names_the_first_in_row_major_order(device):
    x = torch.zeros(700, 600, device=device).t()
    x[300:, :] = 1000
    x[17, 650] = 999
    with pytest.raises(ValueError, match=re.escape("value 999 at index (17, 650)")):
        torchops.cast(x, torch.int8, overflow="raise")


def test_last_element_past_2_to_the_24(device):
    x = torch.zeros(2**24 + 1, dtype=torch.float16, device=device)
    x[-1] = 3
    out = torch.ones(x.shape, dtype=torch.uint8, device=device)
    torchops.cast(x, torch.uint8, out=out)
    assert out[-1] == 3 and out.count_nonzero() == 1


@pytest.mark.parametrize("target", oracle.DTYPES, ids=oracle.name)
@pytest.mark.parametrize("overflow", ["default", "saturate"])
def test_convert_halfs(device, target, overflow):
    halves = oracle.samples(torch.float16)
    expected = oracle.cast(halves[1:], target, overflow=overflow)
    x = halves.to(device)[1:]
    oracle.assert_same(torchops.convert_halfs(x, target, overflow=overflow), expected, x)
    out = views.layout(x.shape, offset=3).empty(target, device)
    assert torchops.convert_halfs(x, target, overflow=overflow, out=out) is out
    oracle.assert_same(out, expected, x)
    views.assert_guards_intact(out)


def test_convert_halfs_defaults_and_raises(device):
    x = torch.tensor([1.5, 300], dtype=torch.float16, device=device)
    oracle.assert_same(torchops.convert_halfs(x), torch.tensor([1.5, 300]))
    with pytest.raises(ValueError, match="convert_halfs: x has the value 300 at index 1"):
        torchops.convert_halfs(x, torch.int8, overflow="raise")
