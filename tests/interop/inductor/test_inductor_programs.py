"""Tests that transforms, quantisation and shuffles keep their eager results when fused."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import axis_functions, oracle, quantize_oracle, random_axes, row_functions, views
from helpers.function_tables import INTEGER
from helpers.fusing import (
    between_neighbours,
    calls_in,
    compiled,
    fuse_regardless_of_speed,  # noqa: F401
    sources,
)
from helpers.random_rows import random_call
from helpers.sweeps import cases
from torch.testing import assert_close

import torchops
from torchops import cast, cat_shuffle, dequantize, quantize, shuffle_channel, transform
from torchops._program.graph import Graph
from torchops._program.primitives import PRIMITIVES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fuse_regardless_of_speed")]

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
EXACT_CALLS = {"floor", "ceil", "trunc", "rint", "sqrt", "rsqrt", "float_remainder"}
NOT_FUSED = {
    "cpu": {"float_remainder", "integer_power", "expm1", "sinh", "cosh", "asinh", "acosh", "atanh"},
    "cuda": {"float_remainder", "integer_power", "power", "atan2"},
}


def primitives_for(dtype):
    """Yields a program of two inputs for each primitive that generates code for `dtype`."""
    for name, primitive in PRIMITIVES.items():
        graph = Graph()
        (a, layout), (b, _) = graph.input(dtype), graph.input(dtype)
        operands = [a < b, a, b] if primitive.selects else [a, b][: primitive.arity]
        if primitive.source and primitive.result_type([x.dtype for x in operands]):
            yield name, graph.finish([(operands[0].apply(name, *operands[1:]), layout)]).text()


@pytest.mark.parametrize(
    ("dtype", "device"),
    cases([F32, F64, torch.bool, *oracle.INTEGERS], quick=[F32, torch.int32]),
    ids=oracle.name,
)
def test_every_primitive(dtype, device):
    special = [0.0, -0.0, 1, -1, 0.5, 2.5, 89, 1e-40, -1e-40, math.inf, -math.inf, math.nan]
    if dtype.is_floating_point:
        few = torch.cat([torch.tensor(special), torch.randn(20), torch.randn(9) * 1e-4]).to(dtype)
    else:
        few = cast(torch.tensor([*range(-3, 10), 15, 16, 31, 32, 63, 64, -(2**31), -128]), dtype)
        few = oracle.from_bits(
            [*oracle.bits(few), 2 ** (8 * dtype.itemsize - 1) * dtype.is_signed], dtype
        )
    grid = torch.cartesian_prod(*[torch.arange(len(few))] * 2).T
    a, b = (
        oracle.from_bits(
            [*oracle.bits(oracle.gather(few, at)), *oracle.bits(oracle.draw(dtype, (2000,), k))],
            dtype,
        ).to(device)
        for k, at in enumerate(grid)
    )
    programs = dict(primitives_for(dtype))

    def run(a, b):
        return {
            name: torch.ops.torchops.transform([a, b], text)[0] for name, text in programs.items()
        }

    results, calls = between_neighbours(run, a, b)
    for name, wanted in run(a, b).items():
        if PRIMITIVES[name].library and name not in EXACT_CALLS:
            # Small results must be precise too, except erf's: torch's is off by 5e-7 near zero.
            atol = 1e-6 if name == "erf" else 1e-37
            assert_close(
                results[name],
                wanted,
                rtol=1.3e-6,
                atol=atol,
                equal_nan=True,
                msg=lambda text, name=name: f"{name}: {text}",
            )
        else:
            oracle.assert_same(results[name], wanted, a, name)
    if device == "cuda" or dtype not in (torch.int64, torch.uint32, torch.uint64):
        assert len(calls) == len(NOT_FUSED[device] & programs.keys())


@pytest.mark.parametrize(("dtype", "device"), cases([torch.int8, torch.int64], []), ids=oracle.name)
def test_integer_functions(dtype, device):
    def run(x, y):
        return [transform(fn, x, y) for fn in INTEGER.values()]

    x, y = oracle.draw(dtype, (999,)).to(device), torch.randint(-9, 9, (999,)).to(device, dtype)
    assert_close(between_neighbours(run, x, y)[0], run(x, y))


def test_arithmetic_keeps_its_bits(device):
    def run(a, b, c, k):
        return (
            transform(lambda a, b, c, k: (a * b + c) / (1 - k) - 0.1, a, b, c, k),
            transform(torch.add, a * b, c),
            transform(torch.mul, a, b) + c,
            transform(lambda a, b: a * b * 3, a.bfloat16(), b.bfloat16()).float(),
            transform(lambda a: torch.where(a > 0, -0.0, a) * 1e-40, a),
        )

    args = (*torch.randn(3, 9000, device=device), 0.999)
    results, calls = between_neighbours(run, *args)
    for y, wanted in zip(results, run(*args), strict=True):
        oracle.assert_same(y, wanted)
    assert not calls


def values_and_gradients(fn, *args):
    results = row_functions.listed(fn(*args))
    differentiable = [y for y in results if y.requires_grad]
    incoming = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in differentiable]
    wanted = [x for x in args if x.requires_grad]
    return [
        *results,
        *(
            torch.autograd.grad(differentiable, wanted, incoming, materialize_grads=True)
            if differentiable
            else ()
        ),
    ]


@pytest.mark.parametrize(
    ("name", "device"), cases(row_functions.FUNCTIONS, quick=["layer_norm", "slices"])
)
def test_rows(name, device):
    fn = row_functions.FUNCTIONS[name]
    x, w = torch.randn(3, 7, 46, device=device), torch.randn(46, device=device)
    run = torch.compile(lambda x, w: transform(fn, x, w), fullgraph=True)
    got, code = sources(lambda: values_and_gradients(run, *map(row_functions.tracked, (x, w))))
    wanted = values_and_gradients(fn, *(row_functions.tracked(y, F64) for y in (x, w)))
    for y, expected in zip(got, wanted, strict=True):
        row_functions.assert_near(y, expected, terms=46)
    assert name in ("norms", "truth", "slices") or not calls_in(code)


def check_compiled(fn, *args):
    run = torch.compile(lambda *xs: transform(fn, *xs), fullgraph=True)
    got, _ = sources(lambda: values_and_gradients(run, *map(row_functions.tracked, args)))
    wanted = values_and_gradients(fn, *map(row_functions.tracked, args))
    assert_close(got, wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("shape", [(10,), (1, 1, 10), (3, 1, 10)], ids=str)
def test_a_gradient_with_more_rows_than_its_value(shape, device):
    def fn(x, w):
        return x * row_functions.rotate_half(w.softmax(-1)) + x.mean(-1, keepdim=True) * w

    check_compiled(fn, *(torch.randn(s, dtype=F64, device=device) for s in ((3, 4, 10), shape)))


@pytest.mark.parametrize(("seed", "device"), cases(range(24), quick=[1]))
def test_random_rows(seed, device):
    check_compiled(*random_call(seed, device))


@pytest.mark.parametrize(("name", "device"), cases(axis_functions.CALLS, quick=["statistics"]))
def test_axes(name, device):
    check_compiled(*axis_functions.make(name, device))


@pytest.mark.parametrize(
    "seed", [1, 2, 3, *(pytest.param(k, marks=pytest.mark.stress) for k in range(4, 60))]
)
def test_random_axes(seed, device):
    check_compiled(*random_axes.random_call(seed, device))


@pytest.mark.parametrize("name", ["each head", "group norm", "pixel shuffle"])
def test_dynamic_sizes_compile_once(name):
    fn, x, *others = axis_functions.make(name, "cpu")
    run = torch.compile(lambda *xs: transform(fn, *xs), fullgraph=True, dynamic=True)
    run(torch.cat([x] * 7), *others)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(run(torch.cat([x] * 11), *others), fn(torch.cat([x] * 11), *others))


def test_fused_blocks_compile_once_for_short_and_long_rows():
    def fn(x):
        return dequantize(quantize(x, "int8", block=32))

    run = torch.compile(lambda x: transform(fn, x), fullgraph=True, dynamic=True)
    run(torch.randn(5, 96))
    with torch.compiler.set_stance("fail_on_recompile"):
        oracle.assert_same(run(x := torch.randn(5, 2048)), fn(x))


def test_an_index_out_of_range_reads_nothing(device):
    logits = torch.randn(5, 33, device=device, requires_grad=True)
    target = torch.tensor([0, 32, 33, 2**40, -100], device=device)

    def run(logits, target):
        return transform(row_functions.cross_entropy, logits, target)

    got, code = sources(lambda: values_and_gradients(torch.compile(run), logits, target))
    assert_close(got, values_and_gradients(run, logits, target), equal_nan=True)
    assert device == "cpu" or not calls_in(code)


def test_random_bits_are_the_same_forward_and_backward(device):
    def run(x):
        return transform(lambda a: F.dropout(a, 0.5), x.exp()) * 2

    x = torch.zeros(64, 300, device=device).mT.requires_grad_()
    y = torch.compile(run, fullgraph=True)(x)
    assert set(y.unique().tolist()) == {0, 4}
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_random_bits_follow_the_eager_layout(device):
    def run(x, y):
        return transform(
            lambda a, b: [
                cast(v, BF16, rounding="stochastic", seed=3) for v in (a, (a * b)[..., 2:])
            ],
            x.abs(),
            y,
        )

    x, y = torch.randn(5, 9, 40, device=device).permute(1, 2, 0), torch.randn(5, device=device)
    assert_close(compiled(run, x, y)[0], run(x, y), rtol=0, atol=0)


SCHEMES = {
    "row": ("fp8", {}),
    "tensor": ("int8", {"block": "tensor"}),
    "1x32": ("fp8_e5m2", {"block": 32, "scale_layout": "columns"}),
    "16x32": ("fp8", {"block": (16, 32)}),
    "column": ("int8", {"block": (-1, 1)}),
    "mxfp8": ("mxfp8", {}),
    "floor": ("mxfp8", {"scale_rounding": "floor"}),
    "stochastic": ("fp8", {"block": 32, "rounding": "stochastic", "seed": 1}),
    "short": ("fp8", {"block": 64}),
    "swizzled": ("mxfp8", {"scale_layout": "swizzled"}),
    "nvfp4": ("nvfp4", {}),
}


def hard_values(device):
    x = quantize_oracle.draw((48, 96))
    x[1], x[2], x[3, :32], x[4, 40] = 0, x[2] * 1e-38, 2**-120, 3e38
    spoiled = x.clone()
    spoiled[20, 5], spoiled[40, 70] = math.nan, -math.inf
    return x.to(device), spoiled.to(device, BF16).mT.contiguous().mT


@pytest.mark.parametrize(("name", "device"), cases(SCHEMES, quick=["16x32", "short"]))
def test_quantisation(name, device):
    format, options = SCHEMES[name]

    def run(*tensors):
        records = [quantize(x, format, **options) for x in tensors]
        return [y for q in records for y in (q.data, q.scale, dequantize(q, torch.float16))]

    tensors = hard_values(device)
    results, calls = between_neighbours(run, *tensors)
    for y, wanted in zip(results, run(*tensors), strict=True):
        quantize_oracle.assert_same(y, wanted)
    stays = name in ("short", "swizzled", "nvfp4")
    assert bool(calls) == stays


@pytest.mark.parametrize(
    ("name", "device"), cases(["row", "1x32", "mxfp8", "stochastic"], ["1x32"])
)
def test_quantisation_in_a_transform(name, device):
    format, options = SCHEMES[name]

    @torchops.elementwise
    def run(x):
        q = quantize(x * 1.7, format, **options)
        return q.data, q.scale, dequantize(q)

    x = hard_values(device)[1]
    results, calls = compiled(run, x)
    for y, wanted in zip(results, run(x), strict=True):
        quantize_oracle.assert_same(y, wanted)
        assert y.stride() == wanted.stride()
    assert not calls


@pytest.mark.parametrize("dtype", [F32, torch.uint8], ids=oracle.name)
def test_a_shuffle_of_parts_of_one_tensor(dtype, device):
    def run(x):
        a, b = x.chunk(2, 1)
        return cat_shuffle([a, b * 2]), cat_shuffle([x, x]), *cat_shuffle([a * b, a + b], chunks=2)

    x = torch.randint(9, (2, 12, 5, 7), device=device, dtype=dtype)
    results, calls = compiled(run, x)
    assert all(map(torch.equal, results, run(x))) and not calls


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_shuffles(memory_format, device):
    def run(a, b):
        a, b = a.relu(), b * 2
        return shuffle_channel(a, 3), cat_shuffle([a, b]) * 2, *cat_shuffle([b, a, b], chunks=2)

    parts = torch.randint(-9, 9, (2, 2, 12, 5, 7), device=device).float()
    a, b = (x.contiguous(memory_format=memory_format).requires_grad_() for x in parts)
    got, code = sources(lambda: values_and_gradients(torch.compile(run, fullgraph=True), a, b))
    wanted = values_and_gradients(run, a, b)
    assert_close(got, wanted)
    assert list(map(views.significant_strides, got[:4])) == list(
        map(views.significant_strides, wanted[:4])
    )
    assert not calls_in(code)
