"""Tests derivatives of rows and broadcast inputs, and rows under compile, export and vmap."""

import math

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
from helpers.sweeps import cases
from torch.profiler import profile

from torchops import transform
from torchops._trace import tracing


def affine(x, scale, shift):
    return (x * scale + shift).tanh()


def normed(x, scale, shift):
    return (x * scale).softmax(-1) + shift


def everything(x, w, s):
    a, b = (x * w).chunk(2, -1)
    return torch.cat([b.softmax(-1) * s, a - a.var(-1, keepdim=True)], -1), (x + w).amax(-1)


def doubles(*shapes, device="cpu"):
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


BROADCASTS = [
    [(300, 70), (70,), (70,)],
    [(1500, 40), (1500, 1), (40,)],
    [(6, 5, 7, 7), (5, 1, 1), (6, 1, 1, 1)],
    [(4, 3, 33), (4, 1, 33), (3, 33)],
    [(3, 300_000), (), (300_000,)],
    [(20_000, 3), (3,), ()],
    [(9, 1), (1, 40), (1, 1, 1)],
    [(1, 64), (64,), (1,)],
]


@pytest.mark.parametrize("fn", [affine, normed])
@pytest.mark.parametrize("shapes", BROADCASTS, ids=str)
def test_gradients_of_broadcast_inputs(device, fn, shapes):
    check(fn, *(torch.randn(shape, device=device) for shape in shapes))


@pytest.mark.parametrize("length", [4097, 50257, 50304])
def test_a_bias_whose_length_does_not_divide_evenly_among_blocks(length, device):
    x, w, b = (torch.randn(shape, device=device) for shape in ((70, length), length, length))
    check(affine, x.bfloat16(), w.bfloat16(), b.bfloat16())


def test_a_bias_in_channels_last(device):
    x = torch.randn(4, 24, 5, 6, device=device).to(memory_format=torch.channels_last)
    check(affine, x.bfloat16(), *torch.randn(2, 24, 1, 1, device=device))


def test_a_number_on_the_cpu_gets_its_gradient(device):
    check(affine, torch.randn(50, 60, device=device), torch.tensor(0.5), torch.tensor(0.1))


def test_no_gradient_is_written_at_full_size(device):
    x = torch.randn(2048, 512, device=device)
    w, b = (torch.randn(512, device=device, requires_grad=True) for _ in "wb")
    y, g = transform(affine, x, w, b), torch.randn_like(x)
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as seen:
        torch.autograd.grad(y, (w, b), g)
    names = {event.name for event in seen.events()}
    assert "torchops::transform" in names and "aten::sum" not in names


def test_the_backward_is_deterministic_and_overwrites_nothing(device):
    x, g = torch.randn(2, 700, 520, device=device)
    inputs = [x.requires_grad_(), torch.randn(520, device=device, requires_grad=True)]
    before = [each.clone() for each in (*inputs, g)]
    y = transform(FUNCTIONS["layer_norm"], *inputs)
    first, second = (torch.autograd.grad(y, inputs, g, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close([*inputs, g], before, rtol=0, atol=0)


def test_sums_do_not_depend_on_the_threads():
    x, w = torch.randn(3000, 200), torch.randn(200, requires_grad=True)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found += torch.autograd.grad(transform(FUNCTIONS["rms_norm"], x, w), w, x)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


def test_ties():
    x = torch.tensor([[1.0, 3, 3, 0]], requires_grad=True)
    for fn, wanted in [
        (lambda x: x.amax(-1), [0, 0.5, 0.5, 0]),
        (lambda x: x.max(-1)[0], [0, 1, 0, 0]),
    ]:
        assert torch.autograd.grad(transform(fn, x).sum(), x)[0].tolist() == [wanted]


def test_norms_at_zero():
    check(lambda x: (x.norm(dim=-1), x.std(-1), x.norm(1.5, -1)), torch.zeros(2, 5))


@pytest.mark.parametrize("fn, device", cases([everything, affine], [affine]))
def test_derivatives_of_two_orders(device, fn):
    inputs = doubles((2, 6), (6,), (2, 1), device=device)

    def call(*args):
        return transform(fn, *args)

    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True)


def test_torch_func(device):
    def ours(*args):
        return transform(everything, *args)

    x, w, s = (each.detach() for each in doubles((3, 2, 6), (3, 6), (3,), device=device))
    for way, args in [
        (lambda f: torch.vmap(f), (x, w, s)),
        (lambda f: torch.vmap(f, (None, 0, None)), (x[0], w, s[0])),
        (lambda f: torch.vmap(f, (1, None, None)), (x.mT[..., 0].T, w[0], s[0])),
        (lambda f: torch.func.jacrev(f, (0, 1, 2)), (x[0], w[0], s[0])),
        (lambda f: torch.func.jacfwd(f, (0, 1, 2)), (x[0], w[0], s[0])),
        (
            lambda f: torch.vmap(
                torch.func.grad(lambda *a: f(*a)[0].sin().sum(), (1, 2)), (0, None, None)
            ),
            (x, w[0], s[0]),
        ),
    ]:
        torch.testing.assert_close(way(ours)(*args), way(everything)(*args))


def test_vmap_over_0d_examples():
    x = torch.randn(5)
    assert torch.vmap(lambda x: transform(lambda x: x.softmax(-1), x))(x).tolist() == [1] * 5


def test_opcheck(device):
    inputs = doubles((2, 6), (6,), (2, 1), device=device)
    trace, _ = tracing.find(everything, tuple(inputs), {})
    torch.library.opcheck(torch.ops.torchops.transform.default, (inputs, trace.program))


def layer(x, w, cos, target):
    h = F.rms_norm(x, x.shape[-1:], w) / x.size(-1)
    h = h * cos.unsqueeze(0) + rotate_half(h)
    return swiglu(h), cross_entropy(h, target)


class Layer(torch.nn.Module):
    def forward(self, *args):
        return transform(layer, *args)


def layer_inputs(batch, length, device):
    floats = doubles((batch, 3, length), (length,), (3, length), device=device)
    return (*floats, torch.randint(length, (batch, 3), device=device))


def assert_same_with_gradients(run, inputs):
    results = [listed(fn(*inputs)) for fn in (run, layer)]
    gradients = [torch.autograd.grad(sum(y.sin().sum() for y in ys), inputs[:3]) for ys in results]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.cpu_stress), True])
def test_compile(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=dynamic)
    assert_same_with_gradients(compiled, layer_inputs(2, 12, device))
    with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
        assert_same_with_gradients(compiled, layer_inputs(5, 20, device))


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    auto = torch.export.Dim.AUTO
    shapes = (({0: auto, 2: auto}, {0: auto}, {1: auto}, {0: auto}),)
    inputs = layer_inputs(2, 12, device)
    exported = torch.export.export(Layer(), inputs, dynamic_shapes=shapes, strict=strict)
    assert_same_with_gradients(exported.module(), layer_inputs(5, 20, device))


class Softmax(torch.autograd.Function):
    """A softmax whose backward is twice the true one, which shows that this backward ran."""

    @staticmethod
    def forward(ctx, x, scale):
        y = (x * scale).softmax(-1)
        ctx.save_for_backward(x, scale, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, scale, y = ctx.saved_tensors
        inner = 2 * y * (grad - (grad * y).sum(-1, keepdim=True))
        return inner * scale, inner * x


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sum(-1)

    @staticmethod
    def backward(ctx, grad):
        return grad.unsqueeze(-1).clamp(-0.5, 0.5) + torch.zeros_like(ctx.saved_tensors[0])


def test_strict_export_of_functions_of_a_length():
    def fn(x):
        return x[..., : min(5, x.shape[-1])] / math.sqrt(x.shape[-1]) * float(x.size(0))

    class Model(torch.nn.Module):
        def forward(self, x):
            return transform(fn, x)

    sizes = (dict.fromkeys((0, 1), torch.export.Dim.AUTO),)
    exported = torch.export.export(Model(), (torch.ones(3, 6),), dynamic_shapes=sizes, strict=True)
    x = torch.randn(4, 10)
    torch.testing.assert_close(exported.module()(x), fn(x))


@pytest.mark.parametrize("shape", [(9,), (4, 1), ()])
def test_a_custom_backward_may_use_row_operations(device, shape):
    def fn(x, scale):
        y = Softmax.apply(x, scale)
        return y * Total.apply(y * x).unsqueeze(-1)

    check(fn, *doubles((4, 9), shape, device=device))


def test_autocast_and_inference_mode(device):
    x = torch.randn(3, 40, dtype=torch.bfloat16, device=device)
    with torch.autocast(device), torch.inference_mode():
        y = transform(lambda x: x.softmax(-1).sum(-1), x)
    assert y.dtype == torch.bfloat16
    assert_near(y, torch.ones(3, dtype=torch.float64, device=device))
