"""Tests transform_many with reductions, views and quantisation: each item gets transform's bits."""

import pytest
import torch
from helpers import axis_functions, oracle
from helpers.sweeps import gpu_and_stress_cases
from helpers.tensor_lists import BF16, F32, assert_all_same, drawn

import torchops
from torchops import Quantized, dequantize, quantize, transform, transform_many
from torchops._arguments import as_tensor
from torchops._bench import gpu
from torchops._extension import native
from torchops._trace import tracing

SHAPES = [(3, 4), (0, 2), (1,), (5000,), (33, 257), (3, 4), (2, 3, 4, 5), (70, 1024), (33, 257)]


def assert_as_transform(fn, *columns):
    wanted = [transform(fn, *item) for item in zip(*columns, strict=True)]
    got = transform_many(fn, *map(list, columns))
    pairs = (
        zip(got, zip(*wanted, strict=True), strict=True) if type(got) is tuple else [(got, wanted)]
    )
    for column, theirs in pairs:
        assert_all_same(column, theirs)


@pytest.mark.parametrize("name", list(axis_functions.CALLS)[::3])
def test_functions_with_axes(device, name):
    (fn, *first), (_, *second) = (axis_functions.make(name, device) for _ in range(2))
    assert_as_transform(fn, *zip(first, second, first, strict=True))


@pytest.mark.parametrize(
    "fn", [lambda x: x.square().sum(), lambda x: x.mean(-1), lambda x: x / x.norm() + x.numel()]
)
def test_a_reduction_over_each_item(device, fn):
    assert_as_transform(fn, drawn(device, (F32,), SHAPES))


def test_items_of_one_shape_differ_in_strides_and_alignment(device):
    memory = torch.randn(4200, device=device).to(BF16)
    xs = [memory[at : at + 4096].view(64, 64) for at in (0, 8, 1, 2, 16)]
    xs += [xs[0].t(), xs[1]._neg_view(), xs[0][:1].expand(64, 64)]
    assert_as_transform(lambda x: (x[:, ::2] * x[:, 1::2], x.softmax(-1)), xs)


def momentum(p, g, data, scale, rate):
    m = 0.9 * dequantize(Quantized(data, scale, "int8", 64)) + g.flatten()
    q = quantize(m, "int8", block=64)
    return (p.flatten() - rate * m).view_as(p), q.data, q.scale


def state_for(params):
    records = [quantize(torch.randn_like(p).flatten(), "int8", block=64) for p in params]
    return [q.data for q in records], [q.scale for q in records]


def test_quantised_state_is_updated_in_place(device):
    shapes = [*SHAPES, (300, 1001), (1100, 1000)]
    params, grads = drawn(device, (F32,), shapes), drawn(device, (F32,), shapes)
    data, scales = state_for(params)
    wanted = [momentum(*item, 0.5) for item in zip(params, grads, data, scales, strict=True)]
    rate = torch.tensor(0.5, device=device)
    transform_many(momentum, params, grads, data, scales, rate, out=(params, data, scales))
    for column, theirs in zip((params, data, scales), zip(*wanted, strict=True), strict=True):
        assert_all_same(column, theirs)


@pytest.mark.parametrize("shape", [(8, 8), (12, 5), (3, 4), (16, 12), (2, 3, 2, 4)])
def test_a_strided_item_may_be_one_block(device, shape):
    params, grads = ([torch.randn(shape, device=device).transpose(0, -1)] for _ in "pg")
    data, scales = state_for(params)
    wanted = momentum(*params, *grads, *data, *scales, 0.5)
    transform_many(momentum, params, grads, data, scales, 0.5, out=(params, data, scales))
    assert_all_same(params + data + scales, wanted)


def test_items_that_look_alike_are_each_checked(device):
    memory = torch.randn(6, 64, device=device)
    xs, outs = list(memory[:3]), list(memory[3:])

    def fn(x):
        return x - x.mean()

    wanted = [transform(fn, x) for x in xs]
    assert_all_same(transform_many(fn, xs, out=[outs[0], xs[1][:], xs[2]]), wanted)
    with pytest.raises(ValueError, match=r"out of item 1 overlaps args\[0\] of item 2"):
        transform_many(fn, xs, out=[outs[0], xs[2], outs[2]])
    with pytest.raises(TypeError, match="in item 2, out must have dtype"):
        transform_many(fn, xs, out=[*outs[:2], outs[2].view(torch.int32)])
    freed = torch.empty(64, device=device)
    freed.untyped_storage().resize_(128)
    with pytest.raises(ValueError, match=r"in item 1, args\[0\] must have data"):
        transform_many(fn, [xs[0].clone(), freed])


@pytest.mark.parametrize("shape", [(576, 1536), (100, 77), (4, 1000, 3, 3)])
def test_blocks_of_a_flattened_tensor_take_one_split_kernel(shape):
    p = torch.empty(shape, device="meta")
    (data,), (scale,) = state_for([p])
    trace, inputs = tracing.find(momentum, (p, torch.empty_like(p), data, scale, 0.5), {})
    (planned,) = native.plan_transform([*map(as_tensor, inputs)], trace.program, [p, data, scale])
    assert planned.sizes == [p.numel(), 1] and planned.variants[0].split


def trust_ratio(p, g, rate):
    return p - rate * (p.norm() / g.norm()) * g


def test_a_reduction_may_feed_a_write_in_place(device):
    """The transposed copies go through buffers, which take several waves."""
    shapes = [*SHAPES[2:], *[(1200, 1200)] * 4]
    for fn in (trust_ratio, lambda p, g, rate: p.flatten()[None].t().view_as(p) / g.amax()):
        params, grads = drawn(device, (F32,), shapes), drawn(device, (F32,), shapes)
        wanted = [transform(fn, *item, 0.1) for item in zip(params, grads, strict=True)]
        assert_all_same(transform_many(fn, params, grads, 0.1, out=params), wanted)
    params = drawn(device, (F32,), shapes[-4:])
    wanted = [p.t() * 2 for p in params]
    assert_all_same(transform_many(lambda p: p.t() * 2, params, out=params), wanted)


def test_a_number_that_is_overwritten_keeps_its_value_for_later_kernels(device):
    def fn(x, count):
        return x / x.sum() * count, count + 1

    xs, counts = [torch.rand(300, 300, device=device) for _ in "ab"], drawn(device, shapes=[(), ()])
    wanted = [transform(fn, *item) for item in zip(xs, counts, strict=True)]
    transform_many(fn, xs, counts, out=(xs, counts))
    assert_all_same(xs + counts, [y for column in zip(*wanted, strict=True) for y in column])


def test_each_item_draws_its_own_bits_but_counts_the_same_indices(device):
    def fn(x):
        q = quantize(x, "fp8", block=32, rounding="stochastic", seed=1)
        return q.data, x + torch.arange(x.shape[-1], device=x.device)

    x = torch.randn(8, 256, device=device)
    data, sums = transform_many(fn, [x, x, x])
    oracle.assert_same(data[0], transform(fn, x)[0].cpu())
    assert_all_same(sums, [fn(x)[1]] * 3)
    assert 0.2 < (data[1].view(torch.uint8) != data[2].view(torch.uint8)).float().mean() < 0.5


def test_a_bad_item_is_named_before_anything_is_written(device):
    params = drawn(device, (F32,), [(4, 64)] * 3)
    before, (data, scales) = [p.clone() for p in params], state_for(params)
    scales[2] = scales[2][:3]
    with pytest.raises(ValueError, match=r"in item 2, .*scale of shape \(4,\), got \(3,\)"):
        transform_many(momentum, params, before, data, scales, 1.0, out=(params, data, scales))
    assert_all_same(params, before)


def test_under_vmap(device):
    xs = drawn(device, shapes=[(3, 4, 5), (3, 7)])
    got = torch.vmap(lambda *xs: transform_many(lambda x: x / x.amax(), list(xs)))(*xs)
    assert_all_same(got, [torch.stack([y / y.amax() for y in x]) for x in xs])


@pytest.mark.slow
@pytest.mark.parametrize("device", gpu_and_stress_cases())
def test_under_compile(device):
    def step(params, grads, data, scales):
        out = (params, data, scales)
        torchops.transform_many(momentum, params, grads, data, scales, 0.5, out=out)
        return torchops.transform_many(lambda p: p.amax(), params)

    def arguments():
        torch.manual_seed(0)
        params, grads = (drawn(device, shapes=[(4, 64), (3, 50)]) for _ in "ab")
        return params, grads, *state_for(params)

    mine, theirs = arguments(), arguments()
    got, wanted = torch.compile(step, fullgraph=True)(*mine), step(*theirs)
    for a, b in zip((got, *mine), (wanted, *theirs), strict=True):
        assert_all_same(a, b)


@pytest.mark.cuda
def test_many_items_take_few_launches():
    xs = drawn("cuda", (BF16,), [(576, 192), (576,), (300, 576)] * 40)
    assert_as_transform(lambda x: x.float().square().sum(), xs)
    assert gpu.launches(lambda: transform_many(lambda x: x.float().square().sum(), xs)) <= 10


@pytest.mark.cuda
def test_clusters_and_two_passes_in_a_list():
    xs = drawn("cuda", (F32,), [(3, 40_000), (2, 40_000), (5, 140_000), (3, 40_000)])
    assert_as_transform(lambda x: x.softmax(-1), xs)
    assert_as_transform(lambda x: (x.softmax(-1), x.softmax(-1).sum(0)), xs)
