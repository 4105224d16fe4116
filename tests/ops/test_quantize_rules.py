"""Tests what quantize and dequantize give for each value, against the oracle."""

import math

import numpy as np
import pytest
import torch
from helpers import oracle
from helpers import quantize_oracle as rules
from helpers.quantize_oracle import FORMATS, as_bytes, assert_same, draw

from torchops import Quantized, cast, dequantize, quantize

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
every_format = pytest.mark.parametrize("format", FORMATS)
float_formats = pytest.mark.parametrize("format", [name for name in FORMATS if name != "int8"])


def row(values, device, dtype=F32):
    return torch.tensor([values], dtype=dtype, device=device)


def test_fp8(device):
    def data(values, dtype=F32):
        return quantize(row(values, device, dtype), "fp8").data.float()[0].tolist()

    assert data([0, 0]) == [0, 0]
    assert dequantize(quantize(row([0, 0], device), "fp8")).tolist() == [[0, 0]]
    assert data([0, 0.0005, -0.001, 0.004], F16) == [0, 56, -112, 448]
    assert data([-1.3671875, 3.0625], BF16) == [-192, 448]
    assert data([0, 2e-38, 4e-37]) == [0, 1.75, 36]


def test_mxfp8(device):
    q = quantize(
        torch.tensor([448, 600, 458752.03125, 2**-120], device=device)[:, None].expand(4, 32),
        "mxfp8",
    )
    assert as_bytes(q.scale)[:, 0].tolist() == [127, 128, 138, 0]
    assert (as_bytes(q.data)[3] == 0x70).all()
    assert (dequantize(q)[3] == 2**-120).all()
    largest = torch.full((1, 32), 65504, dtype=F16, device=device)
    assert torch.equal(dequantize(quantize(largest, "mxfp8"), F16), largest)


def test_even_scales_go_up_from_seven(device):
    x = torch.tensor([4, 6.5, 6.9999995, 7, 3.5, 0], device=device)[:, None].expand(-1, 32)
    q = quantize(x, "mxfp4", scale_rounding="even")
    assert dequantize(q)[:, 0].tolist() == [4, 6, 6, 8, 4, 0]


def test_mxfp4(device):
    q = quantize(row([1.7499999, 1.75, 2.5, 6], device), "mxfp4")
    assert as_bytes(q.data).tolist() == [[0x43, 0x74]]


@every_format
def test_zeros_survive_a_round_trip(device, format):
    x = torch.zeros(4, 64, device=device)
    assert_same(dequantize(quantize(x, format)), x)


@every_format
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_what_shares_its_scale(device, format, poison):
    x = draw((4, 64)).to(device)
    options = {"block": FORMATS[format][2] or 32} | (
        {"tensor_scale": 0.5} if format == "nvfp4" else {}
    )
    clean = dequantize(quantize(x, format, **options))
    x[2, 35] = poison
    q = quantize(x, format, **options)
    rules.check(q, x, **options)
    clean[2, 32 : 32 + options["block"]] = math.nan
    assert_same(dequantize(q), clean)


@pytest.mark.parametrize(
    ("format", "block"), [("nvfp4", None), ("fp8", "tensor"), ("int8", (-1, -1))]
)
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_a_value_that_is_not_finite_spoils_all_under_a_tensor_wide_scale(
    device, format, block, poison
):
    x = draw((300, 512)).to(device)
    x[299, 3] = poison
    q = quantize(x, format, block=block)
    assert not as_bytes(q.data).any()
    assert dequantize(q).isnan().all()


def near_ties(format):
    """Returns blocks that hold the format's largest value, and each tie with its neighbours."""
    table = FORMATS[format][1]
    ties = torch.tensor((table[1:] + table[:-1]) / 2, dtype=F32)
    values = torch.cat([ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2), ties * 0])
    values = torch.cat([values, -values, torch.zeros(-2 * len(values) % 15)]).view(-1, 15)
    return torch.cat([values, torch.full((len(values), 1), table[-1])], -1).repeat(1, 4)


@every_format
def test_ties_under_every_scale(device, format):
    factors = torch.cat([2.0 ** torch.arange(-150, 112, 3.0), draw((200,)).abs()])
    x = (near_ties(format) * factors[:, None, None]).flatten(0, 1)
    rules.check(quantize(x.to(device), format), x)


@every_format
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=oracle.name)
def test_any_bits(device, format, dtype):
    """The values come sorted, so that those in a block are alike, and shuffled, so they differ."""
    spacing = 1 if dtype.itemsize == 2 else 65537
    ordered = oracle.from_bits(np.arange(2**16) * spacing, dtype)
    x = torch.cat([ordered, ordered.roll(7), ordered[torch.randperm(2**16)]]).view(-1, 64)
    options = {"tensor_scale": 0.37} if format == "nvfp4" else {}
    q = quantize(x.to(device), format, **options)
    rules.check(q, x, **options)
    back = dequantize(q, dtype)
    assert_same(back, rules.dequantize(q, dtype))
    assert back[x.isfinite().all(-1)].isfinite().all()


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("scale_rounding", ["up", "floor"])
def test_scales_at_each_power_of_two(device, format, scale_rounding):
    powers = 2.0 ** torch.arange(-149, 128, dtype=torch.float64)
    edges = (powers[:, None] * torch.tensor([1, 1.5, 1.75])).float().flatten()
    largest = torch.cat([edges, edges.nextafter(edges * 0), edges.nextafter(edges * 2)])
    x = largest[:, None] * torch.linspace(-1, 1, 64)
    q = quantize(x.to(device), format, scale_rounding=scale_rounding)
    rules.check(q, x, scale_rounding=scale_rounding)
    assert_same(dequantize(q), rules.dequantize(q))


@pytest.mark.parametrize(
    "given", [0.01, 3, np.float32(0.25), torch.tensor([0.3], dtype=BF16)], ids=str
)
def test_a_given_tensor_scale(device, given):
    x = draw((9, 96))
    given = given.to(device) if isinstance(given, torch.Tensor) else given
    q = quantize(x.to(device), "nvfp4", tensor_scale=given)
    rules.check(q, x, tensor_scale=given)
    assert q.tensor_scale.device == q.data.device
    assert_same(dequantize(Quantized(q.data, q.scale, "nvfp4", None, given)), rules.dequantize(q))


@pytest.mark.parametrize("given", [0, -1, math.inf, math.nan, 1e-44])
def test_an_invalid_tensor_scale_spoils_every_block(device, given):
    x = draw((3, 32)).to(device)
    q = quantize(x, "nvfp4", tensor_scale=torch.tensor(float(given), device=device))
    assert not as_bytes(q.data).any()
    assert dequantize(q).isnan().all()


@pytest.mark.parametrize("dtype", [F16, BF16], ids=oracle.name)
def test_a_checkpoint_may_have_narrow_scales(device, dtype):
    q = quantize(draw((200, 130)).to(device), "fp8", block=(128, 128))
    stored = Quantized(q.data, q.scale.to(dtype), "fp8", [128, 128])
    widened = Quantized(q.data, stored.scale.float(), "fp8", (128, 128))
    assert_same(dequantize(stored, torch.float64), rules.dequantize(widened, torch.float64))


@pytest.mark.parametrize(
    ("format", "block"),
    [("fp8", "row"), ("fp8", "tensor"), ("fp8_e5m2", (128, 128)), ("mxfp8", None)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_stochastic_float8_is_a_stochastic_cast(device, format, block, transposed):
    x = draw((272, 320)) * 2 ** torch.randint(-20, 1, (272, 320)).float()
    x = x.mT if transposed else x
    elements = torch.empty_like(x).copy_(torch.from_numpy(rules.scaled(x, format, block)[0]))
    q = quantize(x.to(device), format, block=block, rounding="stochastic", seed=5)
    assert_same(q.data, cast(elements, q.data.dtype, rounding="stochastic", seed=5))
    assert_same(q.scale, quantize(x, format, block=block).scale)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_stochastic_float4_picks_a_neighbour_by_distance(device, format):
    values = torch.tensor(
        [6, 0, -0.1, 0.5, 0.75, 1.2, -1.9, 2, 2.5, 3.25, -4.2, 5, 5.9, -6, 1.5, 1e-3]
    )
    x, table = values.repeat(4096, 4), FORMATS[format][1]
    options = {"rounding": "stochastic", "seed": 1} | (
        {"tensor_scale": 1} if format == "nvfp4" else {}
    )
    q = quantize(x.to(device), format, **options)
    assert_same(q.data, quantize(x, format, **options).data)
    got = dequantize(q).cpu().view(-1, 16)
    for drawn, value in zip(got.mT, values.tolist(), strict=True):
        low, high = table[table <= abs(value)].max(), table[table >= abs(value)].min()
        assert set((drawn * math.copysign(1, value)).tolist()) <= {low, high}
        deviation = math.sqrt((abs(value) - low) * (high - abs(value)) / len(drawn))
        assert abs(drawn.double().mean() - value) <= 4 * deviation + 2**-17


@float_formats
def test_seeds(device, format):
    x = draw((8, 64)).to(device)

    def data(seed=None):
        return as_bytes(quantize(x, format, rounding="stochastic", seed=seed).data).tolist()

    assert data(7) == data(np.int32(7)) == data(torch.tensor([7], dtype=torch.int32, device=device))
    assert data(7) != data(8)
    torch.manual_seed(3)
    first, second = data(), data()
    torch.manual_seed(3)
    assert data() == first != second
