"""Tests the rules of transform: dtypes, shapes, layouts, out= and refusals."""

import itertools
import math

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import torchops
from torchops import transform
from torchops._dtypes import DTYPES


def axpy(x, y):
    return x * 2 + y


def bits(x):
    return x.contiguous().view(torch.uint8)


def test_decorator(device):
    @torchops.elementwise
    def swiglu(gate, up):
        """Doc."""
        return F.silu(gate) * up

    x, y, out = torch.randn(3, 1000, device=device)
    assert_close(swiglu(x, y), F.silu(x) * y)
    assert swiglu(x, y, out=out) is out
    assert_close(out, F.silu(x) * y)
    assert (swiglu.__name__, swiglu.__doc__) == ("swiglu", "Doc.")
    assert_close(transform(lambda a, s: swiglu(a, a) * s, x, 2.0), F.silu(x) * x * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_compute_in_float32_and_round_once(dtype, device):
    x, y = torch.randn(2, 5000, device=device).to(dtype)
    got = transform(lambda a, b: a * b * 0.1 + a / b, x, y)
    assert torch.equal(got, (x.float() * y.float() * 0.1 + x.float() / y.float()).to(dtype))


def test_explicit_casts_round(device):
    x = torch.randn(1000, device=device)
    assert torch.equal(transform(lambda a: a.half().float(), x), x.half().float())
    h = x.half()
    assert torch.equal(transform(lambda a: (a * a).half() * 3, h), (h * h) * 3)
    assert torch.equal(transform(lambda a: (a * a).to(a.dtype).type_as(a) * 3, h), (h * h) * 3)


def test_comparisons_round_both_sides(device):
    x = torch.tensor([0.1, 0.2], dtype=torch.float16, device=device)
    assert transform(lambda a: a == 0.1, x).tolist() == [True, False]
    assert transform(lambda a, s: a * 1.0001 == s, x, 0.2).tolist() == [False, True]


def test_subnormals_survive(device):
    x = torch.tensor([1e-45, -1e-40], device=device)
    assert torch.equal(bits(transform(lambda a: a * 1, x)), bits(x))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_division(dtype, device):
    low = torch.iinfo(dtype).min
    x = torch.tensor([-7, 7, 5, low, low], dtype=dtype, device=device)
    y = torch.tensor([2, -2, 0, -1, 0], dtype=dtype, device=device)
    quotient, rest, by_zero = transform(lambda a, b: (a // b, a % b, a // 0 + a % 0), x, y)
    assert quotient.tolist() == [-4, -4, 0, low, 0]
    assert rest.tolist() == [1, -1, 0, 0, 0]
    assert by_zero.tolist() == [0] * 5


@pytest.mark.parametrize("targets", [DTYPES[:9], DTYPES[9:]], ids=["integers", "floats"])
def test_writes_every_dtype_as_cast_does(targets, device):
    x = torch.cat([torch.randn(300) * 200, torch.tensor([math.inf, 1e30, -3e9, 1e-7])]).to(device)
    for got, dtype in zip(
        transform(lambda a: tuple(a.to(t) for t in targets), x), targets, strict=True
    ):
        assert torch.equal(bits(got), bits(torchops.cast(x, dtype))), dtype


def test_reads_every_dtype(device):
    xs = [torchops.cast(torch.rand(100, device=device) * 100, dtype) for dtype in DTYPES]
    got = transform(lambda *args: sum(a.double() for a in args), *xs)
    assert_close(got, sum(torchops.cast(x, torch.float64) for x in xs))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.uint64], ids=str)
def test_computes_in_dtypes_that_torch_cannot(dtype, device):
    x = torchops.cast(torch.tensor([1, 2, 6], device=device), dtype)
    got = transform(lambda a: torch.where(a > 1, a * 2 + a, a), x)
    assert got.dtype == dtype
    assert torchops.cast(got, torch.int32).tolist() == [1, 6, 18]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float8_e5m2, "scale": 3e4, "overflow": "saturate"},
        {"dtype": torch.uint8, "scale": 255},
        {"dtype": torch.int32, "scale": 1e6 + 0.1},
        {"dtype": torch.bfloat16, "rounding": "stochastic", "seed": 2**64 - 3},
        {"dtype": torch.float8_e4m3fn, "rounding": "stochastic", "seed": 5, "scale": 0.01},
    ],
    ids=lambda options: str(options["dtype"]),
)
def test_cast_inside_equals_cast_outside(options, device):
    x = torch.randn(40, 130, device=device).t()
    got = transform(lambda a: torchops.cast(a, **options), x)
    assert torch.equal(bits(got), bits(torchops.cast(x, **options)))


def test_each_stochastic_cast_draws_its_own_random_bits(device):
    def twice(a):
        return tuple(torchops.cast(a, torch.bfloat16, rounding="stochastic") for _ in range(2))

    x = torch.full((20_000,), 1 + 2**-8, device=device)
    torch.manual_seed(3)
    first, second = transform(twice, x)
    assert 0.48 < (first != second).float().mean() < 0.52
    assert 0.48 < (first != transform(twice, x)[0]).float().mean() < 0.52
    torch.manual_seed(3)
    assert torch.equal(first, transform(twice, x)[0])


def test_promotion_follows_torch():
    dtypes = [torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64]
    tensors = [torch.ones(shape, dtype=t, device="meta") for t in dtypes for shape in [(), (2,)]]
    for x, y in itertools.product(tensors, [*tensors, True, 2, 2.5]):
        for fn in (lambda a, b: a * b, lambda a, b: a / b, lambda a, b: torch.where(a > b, a, b)):
            assert transform(fn, x, y).dtype == fn(x, y).dtype, (x, y)


def test_default_dtype_is_followed():
    x = torch.arange(3, device="meta")
    assert transform(torch.sin, x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert transform(torch.sin, x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@st.composite
def broadcastable(draw, count, sizes):
    """Draws recipes for views of any layout that broadcast together."""
    shape = draw(
        st.lists(st.sampled_from(sizes), max_size=4).filter(lambda s: math.prod(s) < 10**5)
    )
    recipes = []
    for _ in range(count):
        own = [n if draw(st.integers(0, 4)) else 1 for n in shape][
            draw(st.sampled_from([0, 0, 0, 1])) :
        ]
        order = draw(st.permutations(range(len(own))))
        recipes.append((own, order, draw(st.sampled_from([1, 1, 2])), draw(st.integers(0, 3))))
    return recipes


def view(recipe, device, dtype=torch.float32):
    shape, order, step, offset = recipe
    strides = [0] * len(shape)
    for dim in order:
        strides[dim], step = step, step * max(shape[dim], 1)
    return torch.randn(step + offset, device=device).to(dtype).as_strided(shape, strides, offset)


def significant_strides(x):
    return [
        stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()
    ]


@hypothesis.given(broadcastable(2, [0, 1, 2, 3, 8, 49, 130]), st.booleans())
def test_any_views(device, recipes, into_view):
    x, y = view(recipes[0], device, torch.float16), view(recipes[1], device)
    wanted = (x.float() * 2 + y).to(axpy(x, y).dtype)
    out = (
        view((wanted.shape, range(wanted.dim()), 1, 1), device, wanted.dtype) if into_view else None
    )
    assert torch.equal(transform(axpy, x, y, out=out), wanted)


@hypothesis.settings(max_examples=300)
@hypothesis.given(broadcastable(3, [2, 3, 4]))
def test_result_strides_equal_those_of_eager_torch(recipes):
    def fn(a, b, c):
        return (a + b) * c, c.sin() - b * a, torch.where(b > 0, c, a)

    args = [view(recipe, "cpu") for recipe in recipes]
    hypothesis.assume(all(x.dim() for x in args))
    metas = [torch.empty_strided(x.shape, x.stride(), device="meta") for x in args]
    for got, wanted in zip(transform(fn, *metas), fn(*args), strict=True):
        assert (got.shape, significant_strides(got)) == (wanted.shape, significant_strides(wanted))


@pytest.mark.parametrize("size", [(2, 3, 37, 41), (2, 3, 64, 64), (3, 70, 9, 11)])
def test_layout_changes_in_the_same_pass(size, device):
    images = torch.randint(256, size, dtype=torch.uint8, device=device)
    mean, std = torch.rand(2, size[1], 1, 1, device=device) * 100 + 1
    wanted = ((images.float() - mean) / std).half()
    for source, target in itertools.product(
        [torch.contiguous_format, torch.channels_last], repeat=2
    ):
        out = torch.empty_like(wanted, memory_format=target)
        x = images.contiguous(memory_format=source)
        transform(lambda a, m, s: ((a.float() - m) / s).half(), x, mean, std, out=out)
        assert torch.equal(out, wanted)


def test_negated_views(device):
    x, y, out = torch.randn(3, 100, device=device)
    assert torch.equal(transform(axpy, x._neg_view(), y), axpy(-x, y))
    assert torch.equal(transform(axpy, x._neg_view(), y, out=out._neg_view()), axpy(-x, y))


def test_scalar_tensors_serve_any_device(device):
    x = torch.randn(100, device=device)
    for y in (torch.tensor(0.5), torch.tensor(0.5, device=device)):
        assert torch.equal(transform(axpy, x, y), axpy(x, y))
    assert transform(axpy, torch.tensor(1.0), 0.5).item() == 2.5


def test_results_of_different_shapes(device):
    x, y = torch.randn(3, 40, device=device), torch.randn(40, device=device)
    wanted = (y + 1, x * y)
    assert_close(transform(lambda a, b: (b + 1, a * b), x, y), wanted)
    transform(lambda a, b: (b + 1, a * b), x, y, out=(y, x))
    assert_close((y, x), wanted)


def test_inputs_are_read_before_outputs_are_written(device):
    x, y = torch.randn(2, 1001, device=device)
    wanted = (y.clone(), x + y)
    versions = x._version
    assert transform(lambda a, b: (b, a + b), x, y, out=(x, y))[0] is x
    assert_close((x, y), wanted, rtol=0, atol=0)
    assert x._version > versions


def test_result_is_always_new(device):
    x = torch.randn(5, device=device)
    first, second = transform(lambda a: (a, a), x)
    assert len({x.data_ptr(), first.data_ptr(), second.data_ptr()}) == 3
    assert torch.equal(first, x) and torch.equal(second, x)


def test_out_must_have_the_broadcast_shape(device):
    x, y = torch.randn(3, 1, device=device), torch.randn(1, 4, device=device)
    assert torch.equal(transform(axpy, x, y, out=torch.empty(3, 4, device=device)), axpy(x, y))
    before = x.clone()
    with pytest.raises(ValueError, match=r"out must have shape \(3, 4\), got \(3, 1\)"):
        transform(axpy, x, y, out=x)
    assert torch.equal(x, before)


BAD_CALLS = [
    (TypeError, "fn must be callable", lambda x: transform(3, x)),
    (
        TypeError,
        r"args\[1\] must be a tensor, a real number or a setting.*got ndarray",
        lambda x: transform(axpy, x, np.ones(8)),
    ),
    (TypeError, "y must be a tensor, a real.*got complex", lambda x: transform(axpy, x, y=1j)),
    (TypeError, r"args\[1\] must not hold tensors", lambda x: transform(axpy, x, [x])),
    (TypeError, "'Tensor' and 'str'", lambda x: transform(axpy, x, "1")),
    (TypeError, "at least one tensor", lambda x: transform(axpy, 1.0, 2.0)),
    (TypeError, "complex64", lambda x: transform(axpy, x, x.to(torch.complex64))),
    (TypeError, "result of fn must be a tensor", lambda x: transform(lambda a: 1.0, x)),
    (TypeError, "bitwise_and", lambda x: transform(lambda a: a & a, x)),
    (ValueError, "fit in int64", lambda x: transform(axpy, x, 2**63)),
    (ValueError, r"broadcast together.*\(8,\) and \(3,\)", lambda x: transform(axpy, x, x[:3])),
    (ValueError, "device", lambda x: transform(axpy, x, x.to("meta"))),
    (TypeError, "out must have dtype torch.float32", lambda x: transform(axpy, x, x, out=x.half())),
    (TypeError, "out must be a tensor", lambda x: transform(axpy, x, x, out=(x,))),
    (ValueError, "out must hold 2", lambda x: transform(lambda a: (a, a), x, out=(x,))),
    (ValueError, "overlaps", lambda x: transform(axpy, x[1:], 1, out=x[:-1])),
    (ValueError, "overlaps", lambda x: transform(axpy, x, x[:1], out=x)),
    (ValueError, "overlaps", lambda x: transform(lambda a: (a, -a), x, out=(x, x))),
    (ValueError, "overlap itself", lambda x: transform(axpy, x, 1, out=x[:1].clone().expand(8))),
    (RuntimeError, "no_grad", lambda x: transform(axpy, x.clone().requires_grad_(), 1, out=x)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS)
def test_bad_calls_write_nothing(error, message, call, device):
    x = torch.arange(8.0, device=device)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == list(range(8))
    with FakeTensorMode(), pytest.raises(error, match=message):
        call(torch.arange(8.0, device=device))


WEIGHT = torch.ones(8)


def long_chain(x):
    for _ in range(10**9):
        x = x + 1
    return x


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x > 0 else -x, "branches on a tensor's value.*torch.where"),
        (lambda x: x * x.item(), "item.*torch.where"),
        (lambda x: x - x.median(), "median, a reduction.*argument"),
        (lambda x: x / x.prod(), "prod, a reduction"),
        (lambda x: x * WEIGHT, "captured tensor.*pass it as an argument"),
        (lambda x: WEIGHT + x, "captured tensor"),
        (lambda x: WEIGHT, "captured tensor"),
        (lambda x: x @ x, "matmul"),
        (lambda x: x[x > 0], "indexing"),
        (lambda x: x.cumsum(-1), "cumsum"),
        (lambda x: x.add_(1), "in place.*out="),
        (lambda x: x.float().add_(1), "in place"),
        (lambda x: (y := x * 2) + y.detach().mul_(2), "alias"),
        (lambda x: x.to("meta"), "device"),
        (lambda x: torchops.cast(x, torch.int8, overflow="raise"), "overflow='raise'"),
        (long_chain, "more than 500 operations"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises(ValueError, match=message):
        transform(fn, torch.ones(8))


def test_limits_on_inputs_and_results(device):
    xs = torch.randn(33, 70, device=device).unbind()
    assert_close(transform(lambda *args: sum(args), *xs[:32]), sum(xs[:32]))
    with pytest.raises(ValueError, match="more than 32"):
        transform(lambda *args: sum(args), *xs)
    with pytest.raises(ValueError, match="1 to 16"):
        transform(lambda x: (x,) * 17, xs[0])


def test_in_place_calls_on_intermediates(device):
    def fn(x):
        y = x * 2
        y += 1
        y.mul_(x).clamp_(max=3)
        y **= 2
        return F.relu(y - 1, inplace=True)

    x = torch.randn(100, device=device)
    assert_close(transform(fn, x), fn(x))


@pytest.mark.parametrize(
    "fn", [torch.tanh, lambda x, y: (x * 1.5 > y) | y.isnan()], ids=["unary", "binary"]
)
def test_the_reference_kernel_agrees(fn, device):
    args = torch.randn(1 if fn is torch.tanh else 2, 3, 1000, device=device).half().unbind()
    assert_close(torchops.reference.transform(fn, *args), transform(fn, *args))
    assert torchops.reference.transform(fn, *(x[:0] for x in args)).shape == (0, 1000)
    with pytest.raises(ValueError, match="contiguous"):
        torchops.reference.transform(fn, *(x.t() for x in args))
