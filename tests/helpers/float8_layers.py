"""Small models for nn.to_float8, and the comparison of their results."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

import torchops

WIDTH = 64


class Block(nn.Module):
    """Has a norm, a gated MLP and a residual sum."""

    def __init__(self, bias=False):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.gate, self.up = nn.Linear(WIDTH, 96, bias), nn.Linear(WIDTH, 96, bias)
        self.down = nn.Linear(96, WIDTH, bias)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def converted(model, fuses=False):
    model = torchops.nn.to_float8(copy.deepcopy(model))
    return torchops.nn.fuse(model) if fuses else model


def outcome(model, x, grad=None, call=None):
    """Returns the result, and the gradients of the input and of the parameters, in float64."""
    first = next(model.parameters())
    x = x.detach().to(first.dtype).requires_grad_()
    model.zero_grad()
    y = (model if call is None else call)(x)
    y.backward(gradient_like(y) if grad is None else grad.to(y.dtype))
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert all(p.grad is None or p.grad.dtype == p.dtype for p in model.parameters())
    return {name: y.detach().double() for name, y in {"y": y, "dx": x.grad, **grads}.items()}


def gradient_like(y):
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(y)


def exact(model, *args):
    return outcome(copy.deepcopy(model).double(), *args)


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def assert_near(found, wanted, limit):
    assert found.keys() == wanted.keys()
    errors = {name: error(found[name], wanted[name]) for name in wanted}
    assert all(x < limit for x in errors.values()), errors


assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
