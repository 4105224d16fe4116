"""Tests the simple kernels of torchops.reference, against the oracle and the tuned kernels."""

import pytest
import torch
from helpers import oracle
from helpers.views import layout

import torchops
from torchops import reference


@pytest.mark.parametrize(
    ("source", "target"), [(torch.int64, torch.int32), (torch.int32, torch.int64)], ids=oracle.name
)
@pytest.mark.parametrize("shape", [(), (0,), (255,), (257,), (3, 4099)], ids=str)
def test_cast(device, source, target, shape):
    x = layout(shape, offset=1).drawn(source, device)
    oracle.assert_same(reference.cast(x, target), oracle.cast(x, target), x)


def test_cast_reaches_the_last_element_past_2_to_the_24(device):
    x = torch.arange(2**24 + 1, dtype=torch.int32, device=device)
    assert reference.cast(x, torch.int64)[-2:].tolist() == [2**24 - 1, 2**24]


@pytest.mark.parametrize("target", oracle.DTYPES, ids=oracle.name)
def test_convert_halfs(device, target):
    x = oracle.samples(torch.float16).to(device)
    oracle.assert_same(reference.convert_halfs(x, target), oracle.cast(x, target), x)
    assert reference.convert_halfs(x[:0], target).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32, torch.complex128])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 12, 5, 7), 3), ((3, 8), 4), ((0, 4, 2, 2), 2), ((9, 116, 47, 47), 2)],
    ids=str,
)
def test_shuffle_channel(device, dtype, shape, groups):
    x = torch.randint(200, shape).to(dtype).to(device)
    got = reference.shuffle_channel(x, groups)
    assert torch.equal(got.view(torch.uint8), torchops.shuffle_channel(x, groups).view(torch.uint8))


def test_no_autograd(device):
    x = torch.ones(2, 4, dtype=torch.float16, device=device, requires_grad=True)
    assert not reference.convert_halfs(x).requires_grad
    assert not reference.shuffle_channel(x, 2).requires_grad


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: reference.cast(x, torch.int32), TypeError, "int64 and torch.int32"),
        (lambda x: reference.cast([1], torch.int32), TypeError, "x must be a tensor"),
        (lambda x: reference.cast(x.long().t(), torch.int32), ValueError, "contiguous"),
        (lambda x: reference.convert_halfs(x), TypeError, "float16"),
        (lambda x: reference.convert_halfs(x.half(), torch.complex64), TypeError, "complex64"),
        (lambda x: reference.convert_halfs(x.half().to("meta")), ValueError, "data"),
        (lambda x: reference.shuffle_channel(x, 0), ValueError, "groups"),
        (lambda x: reference.shuffle_channel(x.t(), 2), ValueError, "contiguous"),
    ],
)
def test_errors(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 4, device=device))
