"""Seeded parameters and training steps for optimizers, and comparisons of their state."""

import io

import pytest
import torch
from torch.testing import assert_close

from torchops.optim import AdamW

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
SHAPES = [(33, 70), (5,), (), (0, 3), (4, 6, 3, 3)]


def parameters(device="cpu", dtype=F32, shapes=SHAPES):
    source = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=source).to(device, dtype).requires_grad_() for s in shapes]


def give_gradients(params, step, skips=False):
    source = torch.Generator().manual_seed(step)
    for at, p in enumerate(params):
        grad = torch.randn(p.shape, generator=source).mul(10.0 ** -(step % 3)).to(p)
        p.grad = None if skips and (at + step) % 3 == 0 else grad


def train(optimizer, steps, skips=False):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(params, step, skips)
        optimizer.step()
    return optimizer


def contents(optimizer):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    return [{"p": p.detach(), **optimizer.state.get(p, {})} for p in params]


def assert_same(a, b):
    assert_close(contents(a), contents(b), rtol=0, atol=0, check_device=False)


def assert_follows(ours, theirs):
    tight = {"rtol": 1e-12, "atol": 1e-13} if contents(ours)[0]["p"].dtype == F64 else {}
    got, wanted = (
        [own | {"step": float(own.get("step", 0))} for own in contents(x)] for x in (ours, theirs)
    )
    assert_close(got, wanted, check_device=False, **tight)


def constant(device, value, gradient, count=1, size=20_000, dtype=BF16):
    params = [torch.full((size,), value, dtype=dtype, device=device) for _ in range(count)]
    for p in params:
        p.requires_grad_().grad = torch.full_like(p, gradient)
    return params


def agreement(a, b):
    return (a == b).float().mean().item()


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def resumed(optimizer, kind=AdamW, **options):
    params = [each["p"].clone().requires_grad_() for each in contents(optimizer)]
    fresh = kind(params, **options)
    fresh.load_state_dict(through_a_file(optimizer.state_dict(), map_location="cpu"))
    return fresh


def descend(p, steps, kind=AdamW):
    """Takes steps of 1e-3, a quarter of bfloat16's spacing below 1, with a new optimizer."""
    optimizer, p.grad = kind([p], lr=1e-3, weight_decay=0), torch.ones_like(p)
    for _ in range(steps):
        optimizer.step()


def assert_all_moved(p):
    """Checks that after 100 steps of `descend` the distances moved are binomially distributed."""
    assert p.max() < 1 and p.float().mean().item() == pytest.approx(0.9, abs=2e-3)
    assert p.float().std().item() == pytest.approx(0.017, abs=2e-3)
