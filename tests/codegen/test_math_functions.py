"""Tests math functions over a dtype's whole range: subnormals, near overflow, inf and NaN."""

import math
from fractions import Fraction

import numpy
import pytest
import torch
import torch.nn.functional as F
from helpers import oracle

import torchops

UNARY = [
    "exp exp2 expm1 log log2 log10 log1p erf erfc".split(),
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split(),
]
BINARY = ["pow", "atan2", "hypot"]
ULPS = 5
unary = pytest.mark.parametrize("names", UNARY, ids=lambda names: names[0])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=oracle.name)


def arguments(dtype):
    info = torch.finfo(dtype)
    edges = [0, 1, 2, 3, 10.1, 20, 27.3, 80, 700, info.tiny, info.max, math.inf, math.nan]
    for end in (info.max, info.tiny, info.tiny * info.eps):
        edges += [math.log(end), math.log(end) + math.log(2), math.log2(end)]
    edges = torch.tensor(edges, dtype=dtype)
    near = edges[:, None] * (1 + torch.arange(-3, 4) * torch.tensor(info.eps, dtype=dtype))
    any_bits = torch.randint(256, (4096 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    scaled = [torch.randn(2048, dtype=dtype) * size for size in (1, 30, 300, info.tiny)]
    x = torch.cat([near.flatten(), -near.flatten(), any_bits, *scaled])
    return x[torch.randperm(len(x))]


def exact(name, *args):
    """Computes in float64 with the scalar C library, which torch uses for strided operands."""
    return getattr(torch, name)(*(x.double().repeat_interleave(2)[::2] for x in args))


def assert_near(got, wanted, name, *args):
    info, got = torch.finfo(got.dtype), got.cpu()
    rounded = wanted.to(got.dtype)
    ulp = (wanted.abs().clamp(info.tiny, info.max).log2().floor().exp2() * info.eps).double()
    # Within the tolerance, a value next to the largest may be inf.
    error = (got.double().clamp(-info.max, info.max) - wanted.clamp(-info.max, info.max)).abs()
    is_right = (error <= ULPS * ulp) & (got.signbit() == rounded.signbit())
    is_right &= got.isinf() | ~(wanted.abs() > 1.001 * info.max)
    wrong = ~torch.where(wanted.isnan(), got.isnan(), is_right)
    assert not wrong.any(), (name, [x[wrong][:4].tolist() for x in (*args, got, wanted)])


def all_of(names):
    functions = tuple(getattr(torch, name) for name in names)
    return lambda *xs: tuple(function(*xs) for function in functions)


@dtypes
@unary
def test_functions_of_one_value(names, dtype, device):
    x = arguments(dtype)
    for name, got in zip(names, torchops.transform(all_of(names), x.to(device)), strict=True):
        assert_near(got, exact(name, x), name, x)


@dtypes
def test_functions_of_two_values(dtype, device):
    special = torch.tensor([0, 0.5, 1, 2, 3, 2**24, 2**60, math.inf, math.nan], dtype=dtype)
    grid = torch.cartesian_prod(*[torch.cat([special, -special])] * 2)
    x, y = (torch.cat([side, arguments(dtype)]) for side in grid.unbind(1))
    results = torchops.transform(all_of(BINARY), x.to(device), y.to(device))
    for name, got in zip(BINARY, results, strict=True):
        assert_near(got, exact(name, x, y), name, x, y)


@dtypes
@unary
def test_a_result_does_not_depend_on_its_neighbours(names, dtype):
    x, fn = arguments(dtype), all_of(names)
    order = x.argsort()
    results = zip(torchops.transform(fn, x), torchops.transform(fn, x[order]), strict=True)
    for mixed, among_alike in results:
        oracle.assert_same(mixed[order], among_alike)


@dtypes
@pytest.mark.parametrize(("name", "base"), [("log2", 2), ("log10", 10)])
def test_a_power_of_the_base_has_a_whole_logarithm(name, base, dtype):
    info = torch.finfo(dtype)
    powers = range(math.ceil(math.log(info.tiny, base)), int(math.log(info.max / 2, base)))
    x = torch.tensor([float(Fraction(base) ** k) for k in powers], dtype=dtype)
    assert torchops.transform(getattr(torch, name), x).tolist() == list(powers)


@dtypes
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_next_to_a_quarter_turn(name, dtype, device):
    x = (torch.arange(-200_000, 200_000, dtype=torch.float64) * (math.pi / 2)).to(dtype)
    got = torchops.transform(getattr(torch, name), x.to(device))
    assert_near(got, exact(name, x), name, x)
    assert got.abs().max() == 1


@dtypes
def test_results_stay_in_their_range(dtype, device):
    ranges = {"tanh": (-1, 1), "erf": (-1, 1), "erfc": (0, 2), "cosh": (1, math.inf)}
    sizes = torch.cat([torch.linspace(0, 30, 100_000), torch.logspace(-20, 0, 100_000)]).to(dtype)
    results = torchops.transform(all_of(ranges), torch.cat([sizes, -sizes]).to(device))
    for got, (name, (least, most)) in zip(results, ranges.items(), strict=True):
        assert least <= got.min() and got.max() <= most, name


@pytest.mark.stress
@pytest.mark.parametrize("name", "log log2 log10 log1p sin cos".split())
def test_every_float32_on_the_cpu(name):
    for first in range(-(2**31), 2**31, 2**20):
        x = torch.arange(first, first + 2**20).int().view(torch.float32)
        got, wanted = torchops.transform(getattr(torch, name), x), getattr(torch, name)(x.double())
        steps = (got.view(torch.int32) - wanted.float().view(torch.int32)).long().abs()
        assert torch.where(wanted.isnan(), got.isnan(), steps <= 3).all(), hex(first)


@pytest.mark.parametrize("divisor", [6, -0.1, 1 - 2**-24, 2**-40, 3e20, 1e-40, 0, -0.0, math.inf])
def test_dividing_by_a_number_is_a_true_division(divisor, device):
    x = arguments(torch.float32)
    got = torchops.transform(torch.div, x.to(device), float(divisor))
    oracle.assert_same(got, x / torch.full_like(x, divisor), x)


def test_mish_far_from_zero(device):
    x = torch.cat([torch.linspace(-80, 100, 4001), torch.tensor([1e30, math.inf, math.nan])])
    got = torchops.transform(F.mish, x.to(device)).cpu()
    torch.testing.assert_close(got, F.mish(x.double()).float(), rtol=1e-6, atol=0, equal_nan=True)


def test_silu_over_the_whole_range(device):
    """Below -87.3 the sigmoid is subnormal, but its product with x is not."""
    x = torch.cat([torch.linspace(-88.7, 100, 4001), arguments(torch.float32)])
    x = x[~(x < -88.7)]
    got = torchops.transform(F.silu, x.to(device)).cpu()
    wanted = F.silu(x.double()).float()
    torch.testing.assert_close(got, wanted, rtol=1e-6, atol=3e-45, equal_nan=True)


@dtypes
@pytest.mark.parametrize("number", [2.5, -7, 1, math.inf, math.nan])
def test_a_number_on_either_side_of_a_power(number, dtype, device):
    x = arguments(dtype) + 0  # C lets 1 to the power of a signalling NaN be NaN
    same = torch.full_like(x, number)
    pairs = torchops.transform(lambda a, b: (a**b, b**a), x.to(device), same[0].to(device))
    assert_near(pairs[0], exact("pow", x, same), "pow", x, same)
    assert_near(pairs[1], exact("pow", same, x), "pow", same, x)


def test_whole_powers_are_exact():
    base, exponent = torch.cartesian_prod(torch.arange(-11.0, 12), torch.arange(0.0, 7)).unbind(1)
    got = torchops.transform(torch.pow, base.clone(), exponent.clone())
    assert got.tolist() == (base.long() ** exponent.long()).tolist()


@dtypes
def test_fmod_is_exact(dtype, device):
    x, y = arguments(dtype), arguments(dtype)
    x, y = torch.cat([x, x, y * 8, x]), torch.cat([y, x, y, torch.zeros_like(y)])
    with numpy.errstate(invalid="ignore"):
        wanted = torch.from_numpy(numpy.fmod(x.numpy(), y.numpy()))
    oracle.assert_same(torchops.transform(torch.fmod, x.to(device), y.to(device)), wanted, x)


@dtypes
@pytest.mark.parametrize("divisors", ["ordinary", "subnormal", "huge"])
def test_fmod_as_the_quotient_grows(divisors, dtype):
    """The quotients are sorted by size, so that a pack's are alike. Some are nearly whole."""
    info = torch.finfo(dtype)
    unit = {"ordinary": 1, "subnormal": info.tiny / 64, "huge": info.max / 2**57}[divisors]
    y = (torch.rand(56, 512, dtype=dtype) + 1) * unit
    quotient = (torch.rand_like(y) + 1) * torch.arange(-2.0, 54).exp2()[:, None]
    quotient[:, ::2].round_()
    x = y * quotient
    x[:, ::3].neg_()
    y[:, ::5].neg_()
    wanted = torch.from_numpy(numpy.fmod(x.numpy(), y.numpy()))
    oracle.assert_same(torchops.transform(torch.fmod, x, y), wanted, x)


@dtypes
def test_fmod_of_special_values(dtype, device):
    info = torch.finfo(dtype)
    for size in (info.tiny / 4, 1, info.max / 4):
        sizes = torch.tensor([0, size, 1.5 * size, 4 * size, math.inf, math.nan], dtype=dtype)
        x, y = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).T.contiguous()
        with numpy.errstate(invalid="ignore"):
            wanted = torch.from_numpy(numpy.fmod(x.numpy(), y.numpy()))
        oracle.assert_same(torchops.transform(torch.fmod, x.to(device), y.to(device)), wanted, x)


@dtypes
@pytest.mark.parametrize("periodic", [torch.cos, lambda x: x % 0.7], ids=["cos", "remainder"])
def test_a_huge_value_leaves_its_neighbours_alone(periodic, dtype):
    """The C library's functions differ in their last bits from their own vector forms."""

    def fn(x):
        return periodic(x), x.sin(), x.tan(), x.asinh().to(torch.float16), x.erfc() > 1

    x = torch.randn(1000, dtype=dtype)
    is_huge = torch.arange(1000) % 50 == 0
    among_huge = torchops.transform(fn, x.masked_fill(is_huge, 1e30))
    alone = torchops.transform(fn, x), torchops.transform(fn, torch.full_like(x, 1e30))
    for got, ordinary, huge in zip(among_huge, *alone, strict=True):
        oracle.assert_same(got, torch.where(is_huge, huge, ordinary))


@pytest.mark.parametrize("length", [5, 64, 1000])
def test_one_huge_value_in_a_row(length, device):
    def fn(x):
        y = x.sin() + x.cos() * (x % 3)
        return y - y.amax(-1, keepdim=True), y.sum(-1)

    x = torch.randn(length, length)
    x[1::2].diagonal().fill_(1e25)
    wanted = [y.float() for y in fn(x.double())]
    got = [y.cpu() for y in torchops.transform(fn, x.to(device))]
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-4)


def test_fmod_at_every_distance_of_exponents():
    large = (torch.rand(277, 300) + 1) * 2.0**127
    ends = torch.tensor([1, 1 + 2**-23, 2 - 2**-23], dtype=torch.float64)
    small = torch.cat([ends, torch.rand(297) + 1]) * torch.arange(-149.0, 128).exp2()[:, None]
    large, small = large.clamp(max=torch.finfo().max), small.float()
    wanted = torch.from_numpy(numpy.fmod(large.numpy(), small.numpy()))
    oracle.assert_same(torchops.transform(torch.fmod, large, small), wanted, small)


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=oracle.name)
def test_a_comparison_as_a_number(dtype, device):
    x = torch.randn(999)
    got = torchops.transform(lambda a: (a > 0).to(dtype), x.to(device))
    oracle.assert_same(got, torchops.cast(x > 0, dtype))
