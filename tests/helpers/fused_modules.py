"""Compares a fused module with its stock self, and reads what nn.explain says of it."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from torchops.nn import explain, fuse


def count(model, text, section="changed"):
    """Adds up the lines of one section of `explain` that hold `text`."""
    lines = explain(model).split("left alone")[section != "changed"].splitlines()[1:]
    return sum(int(line.split()[0]) for line in lines if text in line)


def pair(make, device="cpu", dtype=torch.float32):
    """Returns a fused module and a stock one, with the same weights."""
    torch.manual_seed(0)
    stock = make().to(device, dtype)
    return fuse(copy.deepcopy(stock)), stock


def random_input(model, shape=(3, 5, 8)):
    like = next(model.parameters(), torch.empty(0))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return x.to(like.device, like.dtype).requires_grad_()


def outcome(model, shape=(3, 5, 8), run=None):
    """Returns a call's results with their strides, and all gradients."""
    x = random_input(model, shape)
    results = tree_leaves(run(model, x) if run else model(x * 1))
    tensors = [y for y in results if isinstance(y, torch.Tensor)]
    loss = sum(
        (y * torch.linspace(1, 2, y.numel()).view(y.shape).to(y.device)).sum() for y in tensors
    )
    trained = [x, *(p for p in model.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(loss, trained, allow_unused=True) if loss.requires_grad else ()
    layouts = [
        (y.requires_grad, *(n * (m > 1) for n, m in zip(y.stride(), y.shape, strict=True)))
        for y in tensors
    ]
    return results, layouts, grads


def assert_same(fused, stock, shape=(3, 5, 8), run=None):
    """Calls both twice, since the first call traces."""
    for _ in range(2):
        assert_close(outcome(fused, shape, run), outcome(stock, shape, run), rtol=2e-4, atol=1e-4)
