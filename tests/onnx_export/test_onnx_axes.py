"""Tests the export to ONNX of transforms with reductions and views."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import axis_functions, random_axes
from helpers.onnx_export import Exported
from helpers.row_functions import FUNCTIONS, cross_entropy, listed
from helpers.sweeps import sample

from torchops import transform


def assert_same(exported, *args, atol=1e-4):
    torch.testing.assert_close(
        exported(*args), listed(exported.fn(*args)), equal_nan=True, rtol=1e-5, atol=atol
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_function(dynamic):
    def model(x, w, target):
        results = [y for fn in FUNCTIONS.values() for y in listed(transform(fn, x, w))]
        return (*results, transform(cross_entropy, x, target))

    def inputs(rows, length):
        return (
            torch.randn(rows, length),
            torch.randn(length),
            torch.randint(-1, length + 2, (rows,)),
        )

    exported = Exported(model, *inputs(3, 12), dynamic=dynamic)
    assert_same(exported, *(inputs(7, 21) if dynamic else inputs(3, 12)))


@pytest.mark.parametrize("name", sample(axis_functions.CALLS, list(axis_functions.CALLS)[::2]))
def test_axes_with_another_batch(name):
    fn, *args = axis_functions.make(name, "cpu", torch.float32)
    # torch cannot export a view by the dynamic size of a weight, with or without a transform.
    exported = Exported(lambda *xs: transform(fn, *xs), *args, dynamic=name != "each head")
    assert_same(exported, *args)
    is_batch = [x.shape[:1] == args[0].shape[:1] for x in args]
    if name not in ("reshapes", "each head"):
        assert_same(
            exported, *(torch.cat([x] * (1 + 2 * k)) for x, k in zip(args, is_batch, strict=True))
        )


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(k, marks=pytest.mark.stress) for k in range(2, 100))]
)
def test_random_axes(seed):
    fn, *args = random_axes.random_call(seed, "cpu")
    args = [x.detach().float() for x in args]
    assert_same(Exported(lambda *xs: transform(fn, *xs), *args, dynamic=False), *args, atol=1e-3)


def test_special_values_and_empty_rows():
    def fn(x):
        return (
            x.sum(-1),
            x.logsumexp(-1),
            x.softmax(-1),
            (x > 0).any(-1),
            torch.cat([x, x.sum(-1, True)], -1).amax(-1),
        )

    x = torch.tensor(
        [[1000, 1000, -math.inf], [1, math.nan, 2], [math.nan, -2, -5], [-math.inf] * 3]
    )
    exported = Exported(lambda x: transform(fn, x), x)
    for given in (x, torch.ones(3, 0), torch.ones(0, 3)):
        assert_same(exported, given)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.bool])
def test_integers_are_exact(dtype):
    def fn(x):
        return (
            x.sum(-1),
            x.sum(-1, dtype=x.dtype),
            x.amax(-1),
            *x.min(-1),
            torch.cat([x[..., 2:], x], -1),
        )

    x = torch.randint(-(2**63), 2**63 - 1, (5, 40))
    x[0] = x[0, 0] + torch.randperm(40)
    Exported(lambda x: transform(fn, x), x.to(dtype)).check(x.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_sliced_and_concatenated(dtype):
    x = torch.randn(3, 8).to(dtype)
    Exported(lambda x: transform(lambda x: torch.cat(x.chunk(2, -1)[::-1], -1), x), x).check(x)


def test_random_bits_are_refused():
    with pytest.raises(Exception, match="dropout"):
        Exported(lambda x: transform(F.dropout, x), torch.ones(3, 4))
