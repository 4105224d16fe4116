"""Tests that casts exported to ONNX give the same bits as the operators."""

import itertools
import math

import pytest
import torch
from helpers import onnx_models as models
from helpers.onnx_export import Exported
from helpers.sweeps import sample

import torchops
from torchops._dtypes import DTYPES, is_narrow_float, name_of, wrap

NARROW = [dtype for dtype in DTYPES if is_narrow_float(dtype)]
OVERFLOWS = ["default", "saturate"]


def every_value(dtype):
    codes = torch.arange(256**dtype.itemsize)
    return codes.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def hard_values(dtype):
    """Returns all values of a small dtype, or each dtype's limits, ties and their neighbours."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.itemsize <= 2:
        return every_value(dtype)
    if not dtype.is_floating_point:
        ties = [tie << shift for tie in (1, 17, 257, 259, 2049, 2**24 + 1) for shift in range(64)]
        near = [sign * tie + step for tie in ties for sign in (1, -1) for step in (-1, 0, 1)]
        chosen = torch.tensor([wrap(x, dtype) for x in [*near, 65519, 65520]], dtype=dtype)
    else:
        limits = [2.0**bits - less for bits in range(65) for less in (0, 0.5, 1)]
        points = [
            torch.tensor([*limits, math.inf, math.nan, 2.0**128 - 2.0**103], dtype=torch.float64)
        ]
        for narrow in NARROW:
            grid = every_value(narrow).double().abs()
            grid = grid[grid.isfinite()].unique()
            grid = torch.cat([grid, 2 * grid[-1:] - grid[-2:-1]])
            points += [grid, (grid[1:] + grid[:-1]) / 2]
        x = torch.cat(points).to(dtype)
        x = torch.cat([x, x.nextafter(x * 0), x.nextafter(x + math.inf)])
        chosen = torch.cat([x, -x])
    return torch.cat([chosen, models.any_bits(dtype, 2000)])


@pytest.mark.parametrize("source", sample(DTYPES, list(DTYPES)[::3]), ids=name_of)
def test_every_pair(source):
    cases = list(itertools.product(DTYPES, OVERFLOWS))
    x = hard_values(source)
    exported = Exported(lambda x: [torchops.cast(x, to, overflow=o) for to, o in cases], x[:2])
    exported.check(x, labels=cases)


@pytest.mark.parametrize(
    "source",
    [torch.bool, torch.int8, torch.int32, torch.uint64, torch.float8_e4m3fn, torch.float32],
    ids=name_of,
)
def test_scale(source):
    targets = [torch.uint8, torch.int64, torch.bfloat16, torch.float8_e5m2, torch.float32]
    cases = list(zip(targets * 2, itertools.cycle(OVERFLOWS), strict=False))
    x = hard_values(source)
    scale = torch.randn(len(x), dtype=torch.float64).mul(4).exp()
    scale[::3] = 0.5

    def scaled(x, scale):
        return [torchops.cast(x, to, overflow=o, scale=scale) for to, o in cases]

    Exported(scaled, x[:2], scale[:2]).check(x, scale, labels=cases)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_number_as_scale(dtype):
    """ONNX graph optimisers would drop a factor close to 1 as if it were 1."""
    scales = [0.1, 3, 1 + 1e-6, 1 + 1e-12, 1e-300]
    exported = Exported(
        lambda x: [torchops.cast(x, dtype, scale=s) for s in scales], torch.ones(2, dtype=dtype)
    )
    exported.check(torch.randn(100, dtype=dtype), labels=scales)


def test_scale_for_each_row(device):
    def quantise(x):
        return torchops.cast(x, torch.int8, scale=127 / x.abs().amax(1, keepdim=True))

    exported = Exported(quantise, torch.randn(3, 8))
    x = torch.randn(5, 33).clamp(-2, 2)
    x[:, 0] = 2.0 ** torch.arange(1, 6)  # so that each scale is exact, however it is divided
    exported.check(x.to(device))


def test_consecutive_casts_are_not_merged():
    chains = [
        (torch.float32, torch.float16),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16, torch.float32),
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.float32, torch.float8_e5m2, torch.float32),
        (torch.float32, torch.float64),
        (torch.int64, torch.float32, torch.bfloat16),
        (torch.int64, torch.int8, torch.int64),
        (torch.int32, torch.uint32, torch.float64),
        (torch.int32, torch.bool, torch.int32),
    ]

    def through(x, chain):
        return through(torchops.cast(x, chain[0]), chain[1:]) if chain else x

    x = hard_values(torch.float64)
    # Each chain gets its own input, so that no two share a Cast.
    exported = Exported(
        lambda *xs: [through(x, chain) for x, chain in zip(xs, chains, strict=True)],
        *(x[:2].clone() for _ in chains),
    )
    exported.check(*[x] * len(chains), labels=chains)


@pytest.mark.parametrize("optimize", [True, False])
def test_shapes_and_layouts(optimize):
    def casts(image, scalar):
        return [
            torchops.cast(image, torch.int8, memory_format=torch.channels_last),
            torchops.cast(image, image.dtype),
            torchops.cast(image, torch.float8_e4m3fn, scale=scalar),
            torchops.cast(scalar, torch.float8_e5m2),
            torchops.cast(scalar, torch.int64, scale=2.5),
        ]

    exported = Exported(casts, torch.ones(2, 3, 4, 5), torch.tensor(1.0), optimize=optimize)
    for shape in [(1, 7, 2, 2), (0, 3, 4, 5)]:
        exported.check(torch.randn(shape) * 300, torch.tensor(3.0))


def test_constant_input():
    """The exporter folds a cast of a constant, and must give the operator's bits too."""
    weight = torch.tensor([65519.999999, 1 + 2**-11 + 2**-30, 3e9, math.nan], dtype=torch.float64)
    targets = [torch.float16, torch.int32, torch.float8_e4m3fn]
    exported = Exported(
        lambda x: [-x, *(torchops.cast(weight, to) for to in targets)], torch.ones(2)
    )
    exported.check(torch.ones(3))


def test_transform_many():
    def scaled(*tensors):
        return torchops.transform_many(lambda x, k: x * k + 1, tensors, [2, 3])

    exported = Exported(scaled, torch.ones(2, 3), torch.ones(4, dtype=torch.int64))
    exported.check(torch.randn(5, 7), torch.arange(-200, 200))


def test_cast_many():
    def casts(*tensors):
        return [
            *torchops.cast_many(tensors, torch.float16, overflow="saturate"),
            *torchops.cast_many(tensors, torch.int8, scale=0.001),
            *torchops.cast_many(tensors, torch.int16, scale=[0.3, tensors[1]]),
            *torchops.cast_many(tensors[:1], torch.bfloat16),
        ]

    exported = Exported(casts, torch.ones(2, 3), torch.ones(4, dtype=torch.int64))
    exported.check(torch.randn(5, 7) * 1e5, torch.arange(-200, 200))


def test_convert_halfs():
    def casts(x):
        return [
            torchops.convert_halfs(x),
            torchops.convert_halfs(x, torch.uint8),
            torchops.convert_halfs(x, torch.float64, overflow="saturate"),
        ]

    Exported(casts, torch.ones(2).half()).check(every_value(torch.float16))


def test_plain_cast_is_one_node():
    assert Exported(lambda x: torchops.cast(x, torch.float16), torch.ones(2)).operators == ["Cast"]


@pytest.mark.parametrize("opset", [18, 19, 23])
def test_opsets(opset):
    targets = [torch.bfloat16, torch.uint64, *([torch.float8_e5m2] if opset > 18 else [])]
    x = hard_values(torch.float32)
    exported = Exported(
        lambda x: [torchops.cast(x, to) for to in targets], x[:2], opset_version=opset
    )
    assert {entry.domain: entry.version for entry in exported.proto.opset_import}[""] == opset
    exported.check(x)


def stochastic(x, **options):
    return torchops.cast(x, torch.bfloat16, rounding="stochastic", **options)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (stochastic, 'rounding="stochastic"'),
        (lambda x: stochastic(x, seed=1), 'rounding="stochastic"'),
        (lambda x: torchops.transform(stochastic, x), 'rounding="stochastic"'),
        (lambda x: torchops.cast_many([x], torch.half, rounding="stochastic"), 'rounding="stoch'),
        (lambda x: torchops.cast(x, torch.int8, overflow="raise"), 'overflow="raise"'),
        (lambda x: torchops.cast_many([x], torch.int8, overflow="raise"), 'overflow="raise"'),
        (lambda x: torchops.convert_halfs(x.half(), overflow="raise"), 'overflow="raise"'),
    ],
)
def test_what_onnx_cannot_express(fn, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{message}.* cannot be exported"):
        Exported(fn, torch.ones(2))


def test_float8_needs_opset_19():
    with pytest.raises(torch.onnx.OnnxExporterError, match="float8 needs opset_version=19"):
        Exported(lambda x: torchops.cast(x, torch.float8_e5m2), torch.ones(2), opset_version=18)


def test_out_forms():
    def write(x):
        half, whole = x.new_empty(x.shape, dtype=torch.float16), torch.empty_like(x)
        torchops.cast(x, torch.float16, out=half)
        torchops.convert_halfs(half, out=whole)
        torchops.transform(lambda a, b: a - b, whole, x, out=whole)
        return torchops.cast_many([whole], torch.float16, out=[half])[0]

    x = torch.randn(9)
    assert torch.equal(Exported(write, x)(x)[0], write(x))


def test_operator_that_writes_is_not_dropped():
    def write(x):
        out = torch.zeros_like(x, dtype=torch.float16)
        torch.ops.torchops.cast.out(x, torch.float16, out=out)
        return out

    Exported(write, torch.ones(2)).check(torch.randn(5))
