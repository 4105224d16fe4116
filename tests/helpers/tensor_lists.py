"""Lists of tensors for the tests of transform_many, and a bitwise comparison of two lists."""

import torch

import torchops
from helpers import oracle

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
SHAPES = [(3, 4), (0, 2), (), (1,), (5000,), (33, 257), (2, 3, 4, 5), (1, 1)]


def stochastic(x, seed=None):
    return torchops.cast(x, BF16, rounding="stochastic", seed=seed)


def drawn(device, dtypes=(F32,), shapes=SHAPES):
    return [torch.randn(s).to(device, dtypes[at % len(dtypes)]) for at, s in enumerate(shapes)]


def halfway(count, device, size=4000):
    return [torch.full((size,), 1 + 2**-8, device=device) for _ in range(count)]


def assert_all_same(got, wanted):
    assert type(got) is list
    for mine, theirs in zip(got, wanted, strict=True):
        oracle.assert_same(mine, theirs.cpu())
