"""Tests functions that are too deep or have too many operands, for one kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from torchops import dequantize, quantize, transform
from torchops._codegen import service
from torchops._extension import native
from torchops._trace import tracing


def softmaxes(x, count=16):
    for _ in range(count):
        x = (x * 3).softmax(-1)
    return x


def chunks(x):
    return torch.cat([part.tanh() for part in x.chunk(54, -1)], -1)


def taps(x):
    """Sums 20 slices, so a segment of x's gradient reads up to 20 of the result's gradient."""
    return sum(x[..., at : at + 30].sin() for at in range(1, 21))


def assert_as_eager(fn, *args):
    got, expected = transform(fn, *args), fn(*args)
    assert_close(got, expected)
    grad = torch.randn_like(expected)
    tracked = [x for x in args if x.requires_grad]
    assert_close(*(torch.autograd.grad(y, tracked, grad) for y in (got, expected)))


@pytest.mark.parametrize(("fn", "length"), [(softmaxes, 5), (chunks, 108), (taps, 64)])
def test_values_and_gradients(fn, length, device):
    x = torch.randn(2, 3, length, dtype=torch.float64, device=device, requires_grad=True)
    assert_as_eager(fn, x)


def test_tangents(device):
    x, t = torch.randn(2, 3, 108, dtype=torch.float64, device=device)
    assert_close(
        torch.func.jvp(torchops.elementwise(chunks), (x,), (t,)), torch.func.jvp(chunks, (x,), (t,))
    )


@pytest.mark.cpu_stress
def test_weights_gather_and_cat(device):
    def fn(x, weight, gain, index):
        x = torch.cat((x[..., 3:], weight[:1] * x[..., :3]), -1)
        for _ in range(5):
            x = F.layer_norm(x, (8,), weight) * gain
        return x.gather(-1, index) + x

    floats = (torch.randn(shape).double() for shape in ((6, 8), (8,), ()))
    index = torch.randint(8, (6, 1), device=device)
    assert_as_eager(fn, *(x.to(device).requires_grad_() for x in floats), index)


def test_random_bits_and_quantisation_are_as_in_one_kernel(device):
    def last(x):
        q = quantize(x, "mxfp4", scale_layout="swizzled", rounding="stochastic", seed=3)
        return q.data.view(torch.uint8), q.scale.view(torch.uint8), dequantize(q)

    x = torch.randn(5, 64, device=device)
    got = transform(lambda x: last(softmaxes(x, 5)), x)
    assert_close(got, transform(last, transform(softmaxes, x, 5)), rtol=0, atol=0)


def test_in_place_and_empty(device):
    x = torch.randn(2, 3, 5, dtype=torch.float64, device=device)
    expected = softmaxes(x)
    assert_close(transform(softmaxes, x, out=x), expected)
    assert transform(softmaxes, x[:0]).shape == (0, 3, 5)


def test_work_grows_linearly_with_the_chain():
    def work(count):
        x = torch.ones(2, 5)
        text = tracing.find(lambda x: softmaxes(x, count), (x,), {})[0].program
        backward = service.backward(text, (0,), (0,), native.size_classes([x], text))
        plans = [
            native.plan_transform([x], text, None),
            native.plan_transform([x, x], backward, None),
        ]
        assert all(planned.launch.reductions <= 8 for plan in plans for planned in plan)
        return torch.tensor([sum(len(each.launch.domains) for each in plan) for plan in plans])

    assert (work(64) <= 4.5 * work(16)).all()


def test_explain_shows_the_buffers():
    text = torchops.explain(softmaxes, torch.ones(2, 5))
    assert "launch 8" in text and "buffer 0, written" in text and "launch 9" not in text


def test_views_that_double_at_every_step(device):
    def rolled(x):
        for _ in range(64):
            x = (torch.cat((x[..., 1:], x[..., :1]), -1) + x) / 2
        return x

    x = torch.randn(2, 256, dtype=torch.float64, device=device)
    assert_close(transform(rolled, x), rolled(x))


def test_a_long_chain_of_views(device):
    def turned(x):
        for _ in range(200):
            x = x.T
        return x

    x = torch.randn(3, 5, device=device)
    assert_close(transform(turned, x), x)
