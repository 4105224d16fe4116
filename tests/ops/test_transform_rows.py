"""Tests reductions, slices, cat and random bits in a transform: values, and what is refused."""

import inspect
import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from helpers.row_functions import (
    FUNCTIONS,
    assert_near,
    check,
    cross_entropy,
    listed,
    rotate_half,
    swiglu,
)

import torchops
from torchops import transform
from torchops._arguments import as_tensor
from torchops._codegen import cpu, cuda
from torchops._extension import native
from torchops._trace import tracing

INF, NAN = math.inf, math.nan
# These lengths lie on either side of each change in a device's strategy for a row.
LENGTHS = {
    "cpu": [1, 2, 7, 31, 32, 33, 100, 4097, 70_001],
    "cuda": [
        *(1, 2, 8, 9, 32, 33, 64, 100, 128, 256, 511, 576, 1024, 1025, 4096, 5120, 16384, 16385),
        *(50_257, 65536, 131_072, 131_080, 262_144, 300_000, 600_001),
    ],
}


def softmax(x):
    return x.softmax(-1)


def rms_norm(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def equal(got, wanted):
    wanted = torch.as_tensor(wanted, dtype=got.dtype, device=got.device)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_eager(device, name):
    for shape in [(3, 5, 70), (40,), (2, 1032)]:
        check(
            FUNCTIONS[name],
            torch.randn(shape, device=device),
            torch.randn(shape[-1], device=device),
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("name", ["sums", "softmax", "rms_norm", "rotate"])
def test_dtypes(device, name, dtype):
    x = torch.randn(7, 136, dtype=dtype, device=device)
    check(FUNCTIONS[name], x, torch.randn_like(x[0]))


@pytest.mark.parametrize(
    "name",
    ["log_softmax", "layer_norm", pytest.param("rotate", marks=pytest.mark.cpu_stress), "bias"],
)
def test_every_length(device, name):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    for length in LENGTHS[device][name == "layer_norm" :]:
        x = torch.randn(min(600_000 // length + 2, 700), length, dtype=dtype, device=device)
        check(FUNCTIONS[name], x, torch.randn_like(x[0]))


VIEWS = {
    "offset": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "padded": lambda x: F.pad(x, (1, 2))[..., 1:-2],
    "heads": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "columns": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "negated": lambda x: (-x)._neg_view(),
}


@pytest.mark.parametrize("length", [72, 1203])
def test_a_row_has_the_same_bits_wherever_it_lies(device, length):
    def both(x, w, g):
        x = x.detach().requires_grad_()
        y = transform(FUNCTIONS["layer_norm"], x, w)
        return torch.stack([y, *torch.autograd.grad(y, x, g)])

    x, g = torch.randn(2, 9, 11, length, device=device)
    w = torch.randn(length, device=device, requires_grad=True)
    wanted = both(x, w, g)
    for view in VIEWS.values():
        equal(both(view(x), w, view(g)), wanted)
    equal(both(x[4, 5], w, g[4, 5]), wanted[:, 4, 5])
    equal(both(x[:2, 3:], w, g[:2, 3:]), wanted[:, :2, 3:])
    equal(both(x[4, 5].expand_as(x), w, g[4, 5].expand_as(g))[:, 0, 0], wanted[:, 4, 5])


def test_rms_norm_of_float16_does_not_overflow(device):
    x = torch.tensor([300, -400, 500, 0], dtype=torch.float16, device=device)
    for fn in (rms_norm, lambda x: F.rms_norm(x, (4,), eps=1e-6)):
        equal(transform(fn, x), [0.8486328125, -1.1318359375, 1.4140625, 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rms_norm_has_torchs_default_eps(device, dtype):
    x = torch.full((2, 4), 1e-4, dtype=dtype, device=device)
    torch.testing.assert_close(transform(lambda x: F.rms_norm(x, (4,)), x), F.rms_norm(x, (4,)))


def test_special_values(device):
    def statistics(x):
        return (
            x.amax(-1),
            x.amin(-1),
            x.sum(-1),
            x.logsumexp(-1),
            x.var(-1),
            *x.max(-1),
            x.softmax(-1),
        )

    rows = [
        [1000, 1000, -INF],
        [1, NAN, 2],
        [-3, -2, -5],
        [-INF] * 3,
        [INF, 0, 1],
        [INF, -INF, NAN],
    ]
    x = torch.tensor(rows, device=device)
    results = transform(statistics, x)
    for got, wanted in zip(results, statistics(x), strict=True):
        torch.testing.assert_close(got, wanted, equal_nan=True)
    equal(results[-1][0], [0.5, 0.5, 0])
    equal(results[0][1:3], [NAN, -2])


def test_half_types_accumulate_in_float32(device):
    x = torch.ones(4097, dtype=torch.bfloat16, device=device)
    equal(transform(lambda x: x.sum(-1, dtype=torch.float32), x), 4097)


def test_a_long_sum_keeps_growing(device):
    x = torch.full((1,), 0.1, device=device).expand(2**25)
    assert_near(transform(lambda x: x.sum(-1), x), x[0].double() * 2**25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_variance_of_huge_and_tiny_rows(dtype, device):
    sizes = torch.tensor([1e-37, 1e-30, 1e-15, 1, 1e14, 1e19, 1e30, 5e37], device=device)
    x = ((torch.randn(8, 64, device=device) + 1) * sizes[:, None]).to(dtype).requires_grad_()

    def fn(x):
        return x.var(-1), *torch.std_mean(x, -1)

    wide = x.detach().double().requires_grad_()
    tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 1e-44}
    for got, expected in zip(transform(fn, x), fn(wide), strict=True):
        torch.testing.assert_close(got, expected.to(dtype), **tolerance)
        got, expected = (
            torch.autograd.grad(y.sum(), z, retain_graph=True)[0]
            for y, z in ((got, x), (expected, wide))
        )
        error = (got - expected).abs().amax(-1) / expected.abs().amax(-1)
        assert (error <= 8 * torch.finfo(dtype).eps).all(), error


def test_variance_does_not_cancel(device):
    x = torch.randn(3, 5000, device=device) * 0.05 + 10000
    x[0] = 10000.1
    variance, normed = transform(lambda x: (x.var(-1), F.layer_norm(x, (5000,))), x)
    torch.testing.assert_close(variance.double(), x.double().var(-1), rtol=1e-5, atol=0)
    assert_near(normed, F.layer_norm(x.double(), (5000,)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64])
def test_integers(device, dtype):
    def statistics(x):
        return x.sum(-1), x.sum(-1, dtype=dtype), x.amax(-1), *x.min(-1), x.any(-1), x.all(-1)

    x = torch.randint(-(2**62), 2**62, (5, 77), device=device).to(dtype)
    x[0], x[1, 3] = 0, 0
    for got, wanted in zip(transform(statistics, x), statistics(x), strict=True):
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0, 0), (2, 0, 3)])
def test_empty(device, shape):
    def fn(x, w):
        y = x * w
        return (
            y.sum(-1),
            y.mean(-1),
            y.logsumexp(-1),
            y.softmax(-1),
            (x > 0).all(-1),
            y.norm(dim=-1),
        )

    check(fn, torch.randn(shape, device=device), torch.randn(shape[-1], device=device))


def test_a_0d_tensor_is_a_row(device):
    check(lambda x: (x.sum(-1), x.softmax(0), x.amax(-1, True)), torch.randn((), device=device))


def test_gather(device):
    x = torch.randn(4, 6, 50, device=device)
    target = torch.randint(-1, 50, (4, 6), device=device)
    check(cross_entropy, x, target)
    check(lambda x, i: torch.cat([x.exp(), -x], -1).gather(2, i), x, target[..., None] + 25)


def test_gather_out_of_range(device):
    x = torch.randn(4, 5, device=device, requires_grad=True)
    index = torch.tensor([[-1], [5], [2], [2**40]], device=device)
    y = transform(lambda x, i: x.gather(-1, i), x, index)
    equal(y[:, 0], [NAN, NAN, x[2, 2].item(), NAN])
    y.backward(torch.ones_like(y))
    assert x.grad.nonzero().tolist() == [[2, 2]]


def test_slice_bounds_follow_python(device, traces):
    def fn(x):
        n = x.shape[-1]
        return (
            x[..., n - 5 : 3 * n // 4],
            x[..., -(n % 3) :],
            x[..., -7:-2],
            x[..., (4 - n) // 2 : n + 1],
        )

    for n in range(10):
        x = torch.arange(2.0 * n, device=device).view(2, n)
        for got, wanted in zip(transform(fn, x), fn(x), strict=True):
            equal(got, wanted)
    assert len(traces) == 1


def test_the_number_of_parts_follows_the_length(device):
    for fn in (lambda x: x.chunk(numpy.int64(3), -1), lambda x: torch.split(x, 3, dim=-1)):
        for n in (7, 4, 0, 2, 6):
            x = torch.randn(2, n, device=device)
            for got, wanted in zip(transform(fn, x), fn(x), strict=True):
                equal(got, wanted)


def test_unsqueeze(device):
    def fn(x, a, b, c):
        return x * a.unsqueeze(1) + (b * 2 + 1)[:, None, None] - c[None, :, None], a.sum(-1)[
            ..., None
        ]

    shapes = [(2, 3, 4), (2, 4), (2,), (3,)]
    check(fn, *(torch.randn(shape, device=device) for shape in shapes))


def test_a_branch_on_the_shape_is_never_stale():
    def fn(x):
        return x * x.shape[0] if x.dim() == 2 and x.shape[-1] > 3 else x.squeeze(-1)

    for shape in [(2, 4), (5, 4), (2, 3), (2, 1), (2, 2, 4), (2, 4)]:
        x = torch.randn(shape)
        equal(transform(fn, x), fn(x))


def test_transformers_code_traces_as_written(device, recwarn):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    norm = llama.LlamaRMSNorm(64).to(device)
    x = torch.randn(2, 5, 4, 64, device=device)
    torch.testing.assert_close(transform(llama.LlamaRMSNorm.forward, norm, x), norm(x))
    q, k, (cos, sin) = (
        x.transpose(1, 2),
        x[:, :, :2].transpose(1, 2),
        torch.randn_like(x[:, :, 0].expand(2, 2, 5, 64)),
    )
    rotate = wrapped = llama.apply_rotary_pos_emb
    if isinstance(wrapped, torch.nn.Module):
        rotate = inspect.getclosurevars(wrapped.forward).nonlocals["func"]
    check(rotate, q, k, cos, sin)
    assert transform(rotate, q, k, cos, sin)[0].stride() == q.stride()
    assert not [w for w in recwarn if "traced again" in str(w.message)]
    check(wrapped, q, k, cos, sin)


@pytest.mark.parametrize(
    "layer", [torch.nn.LayerNorm(9), torch.nn.RMSNorm(9), torch.nn.Softmax(-1)]
)
def test_torchs_modules(layer, traces):
    for rows in (2, 3):
        x = torch.randn(rows, 9)
        torch.testing.assert_close(transform(layer, x), layer(x))
    assert len(traces) == 1


def test_one_launch_gives_a_tensor_and_its_statistics():
    text = torchops.explain(lambda x: (x.softmax(-1), x.sum(-1), x[..., :2]), torch.ones(3, 8))
    assert "launch 1" in text and "launch 2" not in text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_few_kernels_serve_every_length(dtype):
    launches = {}
    for length in range(1, 4097):
        trace, inputs = tracing.find(
            softmax, (torch.empty(3, length, dtype=dtype, device="meta"),), {}
        )
        (planned,) = native.plan_transform([as_tensor(x) for x in inputs], trace.program, None)
        variant = planned.variants[0]
        fields = [getattr(variant, name, None) for name in dir(variant) if name[0] != "_"]
        launches[
            id(planned.launch), length < 64 and length, *filter(lambda x: not callable(x), fields)
        ] = planned
    assert len({cuda.source(p.launch, p.variants[0]) for p in launches.values()}) <= 16
    assert len({cpu.source(p.launch, p.on_cpu) for p in launches.values()}) <= 16


IN_PLACE = {
    "softmax": softmax,
    "rotate": lambda x: rotate_half(x) + x,
    "first_element": lambda x: x - x[..., :1],
    "gathered": lambda x: x * x.gather(-1, x.max(-1, True).indices),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(device, name):
    for length in (6, 70, 5000, 40_002, 700_000)[: 5 if device == "cuda" else 4]:
        x = torch.randn(5, length, device=device)
        wanted = transform(IN_PLACE[name], x)
        assert transform(IN_PLACE[name], x, out=x) is x
        equal(x, wanted)


def test_in_place_where_elements_move(device):
    def fn(x, y):
        return x + y, torch.cat([x[..., 1:], x[..., :1]], -1)

    x, other = torch.arange(16.0, device=device).view(2, 8), torch.zeros(1, 2, 8, device=device)
    wanted = fn(x, other + 1)
    transform(fn, x, other + 1, out=(other, x))
    torch.testing.assert_close((other, x), wanted, rtol=0, atol=0)


def test_out_of_a_statistic(device):
    x, out = torch.randn(4, 9, device=device), torch.zeros(4, 2, device=device)
    column = out[:, 1]
    assert transform(lambda x: x.amax(-1), x, out=column) is column
    equal(out, torch.stack([torch.zeros_like(column), x.amax(-1)], 1))


def test_a_wrong_out_for_a_statistic_is_refused():
    with pytest.raises(ValueError, match=r"shape \(3,\), got \(3, 1\)"):
        transform(lambda x: x.sum(-1), torch.ones(3, 4), out=torch.empty(3, 1))


@pytest.mark.parametrize("keepdim", [False, True])
def test_statistics_have_eager_strides(device, keepdim):
    def fn(x):
        centred = x - x.mean(-1, True)
        return x.sum(-1, keepdim), x.amax(-1, keepdim), centred, x.sum(-1, True).abs() * x

    x = torch.randn(2, 3, 4, 6, device=device).transpose(1, 2)
    assert [y.stride()[:3] for y in transform(fn, x)] == [y.stride()[:3] for y in fn(x)]


def test_dropout(device):
    def fn(x, p):
        return F.dropout(x, p).softmax(-1), F.dropout(x, p), F.dropout(x, p, training=False)

    x = torch.ones(200, 500, device=device, requires_grad=True)
    probabilities, y, same = transform(fn, x, 0.25)
    equal(y.unique(), [0, 4 / 3])
    assert abs((y == 0).float().mean() - 0.25) < 0.01
    assert abs(((y == 0) & (probabilities < 1 / 500)).float().mean() - 0.25**2) < 0.01
    equal(torch.autograd.grad(y.sum(), x)[0], y)
    equal(same, x)
    assert not torch.equal(transform(fn, x, 0.25)[1], y)
    torch.manual_seed(0)
    equal(transform(fn, x, 0.25)[1], y)
    assert not transform(fn, x, 1.0)[1].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_rand_like(device, dtype):
    y = transform(torch.rand_like, torch.empty(100_000, dtype=dtype, device=device))
    assert y.dtype == dtype and y.min() >= 0 and y.max() < 1
    assert (y.double().histc(8, 0, 1 - 1e-9) / y.numel() - 1 / 8).abs().max() < 0.01
    assert (y.double() * 2**32 % 1).any() == (dtype == torch.float64)


REFUSED = [
    (lambda x: x.mean(2), "dim must be from -2 to 1, got 2"),
    (lambda x: x.sum((0, -2)), "each dimension once"),
    (lambda x: F.layer_norm(x, (5,)), r"size 5 in dimension -1 .* \(3, 4\)"),
    (lambda x: F.rms_norm(x, (4,), x), "a weight or bias must have it"),
    (lambda x: x - x.mean(-1), "must broadcast together"),
    (lambda x: x[x > 0], "indexing other than"),
    (lambda x: x[..., 4], "stay within it"),
    (lambda x: x.split([1, 2], -1), r"size 3 in dimension -1 .* \(3, 4\)"),
    (lambda x: x[..., :0].amax(-1), "must not be empty in dimension -1"),
    (lambda x: x.view(5, -1), "as many elements as fn reshapes them to"),
    (lambda x: x.view(-1, -1), "as many elements as fn reshapes them to"),
    (lambda x: x.expand(2, 4), "must broadcast together"),
    (lambda x: x.permute(0, 0), "dims must order 2 dimensions"),
    (lambda x: F.group_norm(x, 3), "must divide by 3"),
    (lambda x: x.gather(0, x.long()), "another dimension than the last"),
    (lambda x: x.gather(-1, x.long()), "one index for each row"),
    (lambda x: x[..., :2] + x[..., 1:], "must broadcast together"),
    (lambda x: torch.cat([x, x[None]], -1), "the same number of dimensions"),
    (lambda x: torch.cat([x, x[:2]], -1), "differ only in dimension -1"),
    (lambda x: x[..., :2].add_(1), "in place"),
    (lambda x: x.cumsum(-1), "a reduction that is not supported"),
    (lambda x: F.dropout(x, 2.0), "probability"),
]


@pytest.mark.parametrize(("fn", "message"), REFUSED)
def test_refusals(fn, message):
    with pytest.raises(ValueError, match=message):
        transform(fn, torch.ones(3, 4))


@pytest.mark.parametrize("fn", [softmax, swiglu, lambda x: x.mean(-1), lambda x: x.gather(-1, x)])
def test_integers_are_refused_where_torch_refuses_them(fn):
    with pytest.raises(TypeError, match=r"torchops\.transform"):
        listed(transform(fn, torch.ones(3, 4, dtype=torch.int64)))
