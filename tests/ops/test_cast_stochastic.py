"""Tests rounding="stochastic". Seeds are fixed, and statistical bounds are 5 standard errors."""

import itertools
import math

import numpy as np
import pytest
import torch
from helpers import oracle, views
from hypothesis import given
from hypothesis import strategies as st

import torchops

COUNT = 1 << 16
NARROWINGS = [
    *itertools.product([torch.float32, torch.float64], oracle.NARROW_FLOATS),
    *itertools.product([torch.float16, torch.bfloat16], oracle.FLOAT8S),
    (torch.float64, torch.float32),
]
HALFWAY = 1 + 2**-8  # This lies halfway between two bfloat16 values.


def rounded(x, dtype=torch.bfloat16, **options):
    return torchops.cast(x, dtype, rounding="stochastic", **options)


def halfway(device, shape=(COUNT,)):
    return torch.full(shape, HALFWAY, device=device)


def signs(result):
    """Returns +1 where a halfway value went up, and -1 where it went down."""
    return np.where(result.cpu().float().numpy() > 1, 1.0, -1.0)


def assert_uncorrelated(a, b):
    assert abs((a * b).mean()) < 5 / math.sqrt(a.size)


def assert_proportion(x, dtype, value, low, high, **options):
    got = rounded(x, dtype, **options).cpu().double().numpy()
    assert ((got == low) | (got == high)).all(), (value, low, high, np.unique(got))
    p = (value - low) / (high - low)
    assert abs((got == high).mean() - p) < 5 * math.sqrt(p * (1 - p) / got.size), (value, p)


@pytest.mark.parametrize(("source", "target"), NARROWINGS, ids=oracle.name)
@pytest.mark.parametrize("region", ["zero", "subnormal", "last_subnormal", "binade_end", "top"])
def test_probability_is_by_distance(device, source, target, region):
    f = oracle.FORMATS[target]
    code = {
        "zero": 0,
        "subnormal": 2,
        "last_subnormal": (1 << f.fraction) - 1,
        "binade_end": (f.bias << f.fraction) - 1,
        "top": f.max_code - 1,
    }[region]
    low, high = oracle.from_bits([code, code + 1], target).double().tolist()
    for seed, (fraction, sign) in enumerate([(1 / 16, 1), (0.3, -1), (0.5, 1), (0.875, -1)]):
        value = torch.tensor(sign * (low + fraction * (high - low)), dtype=source).item()
        x = torch.full((COUNT,), value, dtype=source, device=device)
        assert_proportion(x, target, value, sign * low, sign * high, seed=seed)


@pytest.mark.parametrize("target", oracle.NARROW_FLOATS, ids=oracle.name)
def test_values_far_below_the_least_subnormal(device, target):
    least = 2.0 ** oracle.FORMATS[target].least_exponent
    x = torch.full((1 << 20,), least / 1024, dtype=torch.float32, device=device)
    assert_proportion(x, target, least / 1024, 0, least, seed=1)
    x = torch.full((COUNT,), least * 2.0**-70, dtype=torch.float64, device=device)
    assert not oracle.bits(rounded(x, target, seed=1)).any()


@pytest.mark.parametrize(
    ("source", "target", "value", "low", "high"),
    [
        (torch.uint8, torch.float8_e4m3fn, 133, 128, 144),
        (torch.int8, torch.float8_e5m2, -67, -64, -80),
        (torch.int16, torch.bfloat16, 1027, 1024, 1032),
        (torch.uint16, torch.float16, 40001, 40000, 40032),
        (torch.int32, torch.float32, 2**26 + 1, 2**26, 2**26 + 8),
        (torch.uint32, torch.bfloat16, 2**31 + 2**22, 2**31, 2**31 + 2**24),
        (torch.int64, torch.float32, -(2**60) - 2**35, -(2**60), -(2**60) - 2**37),
        (torch.int64, torch.float64, 2**60 + 64, 2**60, 2**60 + 256),
        (torch.uint64, torch.float64, 2**64 - 512, 2**64 - 2048, 2**64),
        (torch.float16, torch.bfloat16, 1 + 2**-10, 1, 1 + 2**-7),
        (torch.bfloat16, torch.float16, 5 * 2**-26, 2**-24, 2**-23),
        (torch.float8_e4m3fn, torch.float8_e5m2, 1.125, 1, 1.25),
    ],
    ids=oracle.name,
)
def test_other_sources(device, source, target, value, low, high):
    x = torch.tensor([value], dtype=source).to(device).expand(COUNT)
    assert_proportion(x, target, value, low, high, seed=3)


def test_the_scale_is_applied_before_rounding(device):
    x = torch.full((COUNT,), 0.515625, device=device)
    for scale in (2, torch.full((1,), 2.0, device=device)):
        assert_proportion(x, torch.float8_e4m3fn, 1.03125, 1, 1.125, scale=scale, seed=4)


@pytest.mark.parametrize("target", oracle.FLOATS, ids=oracle.name)
@pytest.mark.parametrize("source", oracle.DTYPES, ids=oracle.name)
def test_result_is_a_neighbour(device, source, target):
    """Exact values, NaN and values past the largest finite one have only one possible result."""
    x = oracle.samples(source)
    largest = oracle.from_bits([oracle.FORMATS[target].max_code], target).double().item()
    past = (oracle.cast(x, torch.float64).abs() > largest).numpy()
    near, far = (oracle.cast(x, target, rounding=way) for way in ("toward_zero", "away"))
    for overflow, source_view in (
        ("default", x.to(device)),
        ("saturate", views.strided(x, device)),
    ):
        got = rounded(source_view, target, overflow=overflow, seed=5).cpu()
        nearest = oracle.cast(x, target, overflow=overflow)
        stray = oracle.differs(got, near) & oracle.differs(got, far)
        wrong = np.flatnonzero(np.where(past, oracle.differs(got, nearest), stray))[:4]
        assert not len(wrong), (overflow, oracle.bits(x)[wrong], oracle.bits(got)[wrong])


@pytest.mark.parametrize("target", oracle.NARROW_FLOATS, ids=oracle.name)
def test_nan_with_every_bit_set(device, target):
    x = oracle.from_bits([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001] * 1000, torch.float32)
    assert rounded(x.to(device), target).cpu().float().isnan().all()


def test_a_transform_rounds_extreme_values_to_bfloat16_as_cast_does(device):
    words = [0x7F7E8000, 0x7F7F0000, 0x7F7F0001, 0x7F7F7FFF, 0x7F7F8000, 0x7F800000, 0x7FFFFFFF, 1]
    ends = torch.tensor(words, dtype=torch.int32).view(torch.float32)
    x = torch.randn(16, 64, 64, device=device)
    x.diagonal(dim1=1, dim2=2).copy_(torch.cat([ends, -ends])[:, None])
    oracle.assert_same(torchops.transform(rounded, x, seed=1), rounded(x, seed=1).cpu())


def test_small_updates_accumulate(device):
    x = torch.ones(2048, dtype=torch.bfloat16, device=device)
    for _ in range(1000):
        x = rounded(x.float() + 2**-10)
    assert abs(x.double().mean() - (1 + 1000 * 2**-10)) < 0.01
    assert x.double().std() < 0.1


def test_elements_are_uncorrelated(device):
    directions = signs(rounded(halfway(device, (1 << 18,)), seed=0))
    for lag in [*range(1, 18), *(1 << power for power in range(5, 18))]:
        assert_uncorrelated(directions[:-lag], directions[lag:])
    assert np.abs(directions.reshape(-1, 16).mean(0)).max() < 5 / math.sqrt(directions.size / 16)
    power = np.abs(np.fft.rfft(directions)) ** 2 / directions.size
    assert power.max() < 25  # no period stands out


def test_seeds_are_uncorrelated(device):
    x = halfway(device)
    directions = [signs(rounded(x, seed=seed)) for seed in (0, 1, 2, 3, 2**32, 2**40, 2**63, -1)]
    for a, b in itertools.permutations(directions, 2):
        for lag in (0, 1, 2, 4):
            assert_uncorrelated(a[lag:], b[: COUNT - lag])


def test_one_element_is_uncorrelated_over_counting_seeds(device):
    x = halfway(device, (1,))
    directions = signs(torch.cat([rounded(x, seed=step) for step in range(4000)]))
    assert_uncorrelated(directions, 1)
    assert_uncorrelated(directions[1:], directions[:-1])


def test_expanded_elements_draw_their_own_random_bits(device):
    directions = signs(rounded(halfway(device).expand(2, COUNT), seed=1))
    assert_uncorrelated(directions[0], directions[1])


def test_without_a_seed_the_generator_decides(device):
    x = halfway(device)
    torch.manual_seed(7)
    first, second = rounded(x), rounded(x)
    assert_uncorrelated(signs(first), signs(second))
    torch.manual_seed(7)
    assert torch.equal(rounded(x), first)


def test_every_form_of_a_seed_gives_the_same_bits(device):
    x = halfway(device, (999,))
    expected = rounded(x, seed=-5)
    for seed in (
        2**64 - 5,
        -(2**70) - 5,
        np.int32(-5),
        torch.tensor(-5),
        torch.tensor(2**64 - 5, dtype=torch.uint64),
        torch.tensor([-5], device=device),
        torch.tensor(-5, dtype=torch.int8, device=device),
    ):
        assert torch.equal(rounded(x, seed=seed), expected), seed


def test_nearest_ignores_the_seed_and_the_generator(device):
    x, state = halfway(device, (99,)), torch.get_rng_state()
    assert (torchops.cast(x, torch.bfloat16, seed=3) == 1).all()
    assert (torchops.cast_many([x], torch.bfloat16)[0] == 1).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_random_bits_do_not_depend_on_length_or_threads(device):
    x = halfway(device, (300_001,))
    whole = rounded(x, seed=9)
    for length in (1, 7, 1000, 70_001):
        assert torch.equal(rounded(x[:length], seed=9), whole[:length])
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(rounded(x, seed=9), whole)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("rank", [1, 2, 4])
@given(data=st.data())
def test_same_seed_shape_and_strides_give_the_same_bits(device, rank, data):
    """The device, the alignment and the layout of `out` do not change the random bits."""
    shape = data.draw(views.shapes(rank, rank))
    source, target = data.draw(st.sampled_from([*NARROWINGS, (torch.int64, torch.float32)]))
    scale = data.draw(st.sampled_from([None, None, 0.3]))
    given_as = data.draw(views.layouts(shape))
    values = oracle.cast(torch.randn(shape) * 50, source)
    aligned = views.Layout(shape, given_as.strides).holding(values, "cpu")
    expected = rounded(aligned, target, seed=11, scale=scale)
    x = given_as.holding(values, device)
    out = data.draw(views.layouts(shape, may_expand=False)).empty(target, device)
    oracle.assert_same(rounded(x, target, seed=11, scale=scale), expected)
    oracle.assert_same(rounded(x, target, seed=11, scale=scale, out=out), expected)
    views.assert_guards_intact(out)


@pytest.mark.cuda
@pytest.mark.parametrize("target", oracle.FLOATS, ids=oracle.name)
@pytest.mark.parametrize("source", oracle.DTYPES, ids=oracle.name)
def test_cuda_gives_the_bits_of_the_cpu(source, target):
    x = oracle.samples(source)
    oracle.assert_same(rounded(x.cuda(), target, seed=13), rounded(x, target, seed=13), x)


def test_list_entries_are_uncorrelated(device):
    x = halfway(device)
    for seed in (None, 1):
        results = torchops.cast_many([x] * 5, torch.bfloat16, rounding="stochastic", seed=seed)
        for a, b in itertools.combinations(results, 2):
            assert_uncorrelated(signs(a), signs(b))


def test_overflow_raise_refuses_the_same_values_as_with_nearest(device):
    x = torch.full((999,), 460.0, device=device)
    assert (rounded(x, torch.float8_e4m3fn, overflow="raise").float() == 448).all()
    with pytest.raises(ValueError, match="at index 0"):
        rounded(x + 10, torch.float8_e4m3fn, overflow="raise")
