"""Tests transform_many under torch.compile and torch.export."""

import io

import pytest
import torch
from helpers import fusing
from helpers.tensor_lists import BF16, F32, assert_all_same, drawn, halfway, stochastic
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import torchops
from torchops import transform_many

SHAPES = [(6, 4), (), (5000,), (33, 257)]
BACKENDS = ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.cpu_stress)]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@torchops.elementwise
def blend(m, g, weight):
    return m * (1 - weight) + g * weight


def update(p, m, g, rate, seed):
    m = blend(m.float(), g, 0.25)
    m.mul_(0.5)
    return torchops.cast(p - rate * m * 2, p.dtype, rounding="stochastic", seed=seed), m


def state(device):
    torch.manual_seed(0)
    params = drawn(device, (BF16, F32), SHAPES)
    params[-1] = params[-1].t().contiguous().t()
    return params, drawn(device, shapes=SHAPES), drawn(device, shapes=SHAPES)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_keeps_its_bits_and_does_not_compile_again(device, backend, writes):
    def step(ps, ms, gs, rate, seed):
        return transform_many(update, ps, ms, gs, rate, seed, out=(ps, ms) if writes else None)

    counter = CompileCounterWithBackend(backend)
    fast = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    ours, theirs = state(device), state(device)
    for at in range(2, 7):
        got, wanted = fast(*ours, 0.01 * at, at), step(*theirs, 0.01 * at, at)
        assert type(got) is tuple
        assert_all_same(got[0] + got[1] + ours[0], wanted[0] + wanted[1] + theirs[0])
    assert counter.frame_count <= 2


@pytest.mark.slow
def test_is_one_call_unless_each_item_has_a_neighbour(device):
    xs = drawn(device, shapes=[(9000,), (70, 90)])
    got, calls = fusing.compiled(lambda xs: transform_many(torch.neg, xs), xs)
    assert calls == ["transform_many"]
    assert_all_same(got, [-x for x in xs])
    got, calls = fusing.compiled(lambda xs: transform_many(torch.neg, [x + 1 for x in xs]), xs)
    assert calls == []
    assert_all_same(got, [-(x + 1) for x in xs])


@pytest.mark.slow
def test_fused_items_keep_their_own_random_bits(device, fuse_regardless_of_speed):
    xs = halfway(3, device)
    got, calls = fusing.between_neighbours(lambda xs: transform_many(stochastic, xs, 9), xs)
    assert calls == []
    assert_all_same(got, transform_many(stochastic, xs, 9))


fuse_regardless_of_speed = fusing.fuse_regardless_of_speed


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_random_bits_at_each_call(device, backend):
    fast = torch.compile(lambda xs: transform_many(stochastic, xs), backend=backend, fullgraph=True)
    first, second = fast(halfway(2, device)), fast(halfway(2, device))
    assert not torch.equal(*first) and not torch.equal(first[0], second[0])


def test_lists_of_numbers_and_a_modules_tensors(device):
    layer, xs = torch.nn.PReLU().to(device), drawn(device, shapes=SHAPES)

    @torch.no_grad()
    def call(xs, ks):
        return transform_many(lambda x, k: x * (k + 1) + layer.weight, xs, ks)

    for ks in ([1, 2.5, 3, 4], [5, 0.5, 6, 7]):
        got = torch.compile(call, backend="aot_eager", fullgraph=True)(xs, ks)
        assert_all_same(got, call(xs, ks))


def test_a_side_effect_breaks_the_graph(capsys):
    def fn(x):
        print("item")
        return -x

    xs = drawn("cpu", shapes=SHAPES)
    with pytest.warns(UserWarning, match="traced again"):
        transform_many(fn, xs)
    got = torch.compile(lambda xs: transform_many(fn, xs), backend="aot_eager")(xs)
    assert_all_same(got, [-x for x in xs])
    assert capsys.readouterr().out.count("item") == 2 * len(xs)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda xs: transform_many(torch.neg, xs, out=xs[::-1]), "out of item . overlaps"),
        (lambda xs: transform_many(torch.neg, [xs[0].requires_grad_()]), "no derivative"),
    ],
)
def test_refusals_hold(call, message):
    xs = drawn("cpu", shapes=[(4,), (4,)])
    with pytest.raises(Exception, match=message):
        torch.compile(call, backend="aot_eager", dynamic=False)(xs)


class Scaled(torch.nn.Module):
    def forward(self, x, y):
        return transform_many(lambda a, k: (a * k, a.relu()), [x, y, x[0]], [2, 3, 0.5])


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    x, y = torch.randn(4, 3), torch.randn(5).half()
    sizes = ({0: torch.export.Dim.DYNAMIC}, None)
    exported = torch.export.export(Scaled(), (x, y), dynamic_shapes=sizes, strict=strict)
    assert exported.graph_module.code.count("torchops.transform_many.default") == 1
    torch.export.save(exported, file := io.BytesIO())
    x = torch.randn(7, 3)
    assert_close(torch.export.load(file).module()(x, y), Scaled()(x, y), rtol=0, atol=0)
