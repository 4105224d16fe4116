"""Tests that a 16-bit operand is rounded as in eager torch where a value or a gradient jumps."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from torchops import transform

HALVES = [torch.float16, torch.bfloat16]

JUMPS = {
    "uint8": lambda y: y.to(torch.int16).to(torch.uint8),
    "long": lambda y: y.long(),
    "through float32": lambda y: y.float().double().long(),
    "cast": lambda y: torchops.cast(y, torch.int32),
    "scaled cast": lambda y: torchops.cast(y, torch.int32, scale=100),
    "floor": torch.floor,
    "floor of float32": lambda y: y.float().floor(),
    "ceil": torch.ceil,
    "trunc": torch.trunc,
    "round": torch.round,
    "decimals": lambda y: y.round(decimals=1),
    "frac": torch.frac,
    "remainder": lambda y: y % 3,
    "remainder of a tenth": lambda y: y % 0.1,
    "fmod": lambda y: y.fmod(0.1),
    "floor_divide": lambda y: y // 2,
    "truncating division": lambda y: y.div(2, rounding_mode="trunc"),
    "threshold": lambda y: F.threshold(y, 3, -7),
    "hardshrink": lambda y: F.hardshrink(y, 3.1),
    "equal to float32": lambda y: y == y.float().round(),
    "integer sum": lambda y: y.sum(-1, dtype=torch.int64),
    "index": lambda y: y.max(-1).indices,
}
AT_ZERO = {
    "bool": lambda y: y.bool(),
    "sign": torch.sign,
    "heaviside": lambda y: y.heaviside(torch.full_like(y, 0.5)),
    "count": lambda y: y.norm(0, -1),
    "any": lambda y: y.any(-1),
}
DERIVATIVE_JUMPS = {
    "maximum": lambda y: y.maximum(torch.full_like(y, 3)),
    "clamp": lambda y: y.clamp(-3, 3),
    "relu6": F.relu6,
    "hardsigmoid": F.hardsigmoid,
    "amax": lambda y: y.amax(-1),
    "largest magnitude": lambda y: y.norm(torch.inf, -1),
}


def factors(dtype, device):
    """Returns two tensors whose products lie just either side of integers, with many ties."""
    a = (torch.rand(40, 200) + 1).to(dtype)
    return a.to(device), (torch.randint(-7, 7, a.shape) / a).to(device, dtype)


def together(table, a, b):
    """Applies the functions to a * b, 16 to a call, because each call compiles a kernel."""
    names, results = list(table), {}
    for first in range(0, len(names), 16):
        part = tuple(table[name] for name in names[first : first + 16])
        got = transform(lambda a, b, part: [fn(a * b) for fn in part], a, b, part)
        results |= zip(names[first:], got, strict=False)
    return results


def test_float16_pixels_convert_back_to_the_same_bytes(device):
    x = (torch.arange(256, device=device) / 255).half()
    assert transform(lambda x: (x * 255).to(torch.uint8), x).tolist() == list(range(256))


@pytest.mark.parametrize("dtype", HALVES)
def test_values(dtype, device):
    a, b = factors(dtype, device)
    expected = {name: fn((a * b).cpu()).to(device) for name, fn in JUMPS.items()}
    assert_close(together(JUMPS, a, b), expected, rtol=0, atol=0)


PIXELS = {
    "torchvision": lambda x: x.mul(255).add(0.5).clamp(0, 255).to(torch.uint8),
    "diffusers": lambda x: ((x / 2 + 0.5).clamp(0, 1) * 255).round(),
    "signed": lambda x: ((x + 1) * 127.5).to(torch.int16),
    "in float32": lambda x: ((x * 255).float() + 0.5).floor(),
    "index": lambda x: (x * 0.25 + 5).max(-1).indices,
    "by a 0-d tensor": lambda x: x // torch.tensor(1 / 255),
}


@pytest.mark.parametrize("dtype", HALVES)
def test_operands_that_take_several_steps(dtype, device):
    x = (torch.randperm(256).view(4, 64) / 255).to(dtype)
    expected = {name: fn(x).to(device) for name, fn in PIXELS.items()}
    got = together(PIXELS, x.to(device), torch.ones_like(x, device=device))
    assert_close(got, expected, rtol=0, atol=0)


def test_a_comparison_in_where_still_keeps_sqrt_from_nan(device):
    def fn(a, b):
        y = a * b - 1 + 2**-12
        return torch.where(y > 0, y.sqrt(), 0)

    a = (torch.rand(500, device=device) + 1).bfloat16()
    assert not transform(fn, a, 1 / a).isnan().any()


def test_values_that_underflow(device):
    a = torch.tensor([[1e-4, -1e-4], [1, 1e-4]], dtype=torch.float16, device=device)
    expected = {name: fn(a * a.abs()) for name, fn in AT_ZERO.items()}
    assert_close(together(AT_ZERO, a, a.abs()), expected, rtol=0, atol=0)


def test_the_edge_of_a_domain(device):
    a = (torch.rand(500, device=device) + 1).bfloat16()
    table = {"acos": torch.acos, "power": lambda y: torch.full_like(y, -2) ** y}
    expected = {name: fn(a * (1 / a)) for name, fn in table.items()}
    assert_close(together(table, a, 1 / a), expected, equal_nan=True)


@pytest.mark.parametrize("name", DERIVATIVE_JUMPS)
def test_gradients(name, device):
    a, b = factors(torch.bfloat16, device)
    a.requires_grad_()
    fn = DERIVATIVE_JUMPS[name]
    (got,) = torch.autograd.grad(transform(lambda a, b: fn(a * b), a, b).sum(), a)
    # Versions of torch differ at the bounds of clamp, where ours passes the whole gradient.
    eager = (lambda y: y.where(y.abs() <= 3, 0)) if name == "clamp" else fn
    assert_close(got, torch.autograd.grad(eager(a * b).sum(), a)[0])


def test_a_jump_rounds_nothing_for_the_other_uses_of_its_operand(device):
    a, b = factors(torch.bfloat16, device)

    def fn(a, b):
        y = a * b
        return y.sign(), y.floor(), y.clamp(-9, 9).float()

    assert torch.equal(transform(fn, a, b)[2], a.float() * b.float())
