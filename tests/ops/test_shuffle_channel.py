"""Tests shuffle_channel and its backward, in every layout and dtype."""

import pytest
import torch
from helpers import oracle, views
from helpers.views import channels_last, layout
from hypothesis import given
from hypothesis import strategies as st

import torchops

WIDTHS = [torch.uint8, torch.int16, torch.int32, torch.int64]


def check(x, groups):
    got = torchops.shuffle_channel(x, groups)
    oracle.assert_same(got, oracle.shuffle(x, groups), note=(x.shape, x.stride(), groups))
    return got


def test_channel_order(device):
    x = torch.arange(6, device=device).view(1, 6)
    assert torchops.shuffle_channel(x, 2).tolist() == [[0, 3, 1, 4, 2, 5]]
    x = torch.randn(2, 12, 3, 3, device=device)
    assert torch.equal(check(x, 3), torch.nn.functional.channel_shuffle(x, 3))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=oracle.name)
def test_every_dtype_keeps_its_bits(device, dtype):
    for arrange in (layout, channels_last):
        x = arrange((3, 12, 5, 7)).drawn(dtype, device)
        assert (oracle.bits(check(x, 3)) == oracle.bits(oracle.shuffle(x, 3))).all()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=oracle.name)
def test_complex_negated_and_conjugated(device, dtype):
    z = torch.randn(3, 12, 5, 7, dtype=dtype, device=device)
    last = z.contiguous(memory_format=torch.channels_last)
    for x in (z, last, z[..., ::2], z.conj(), z.conj().imag, last[:, 4:]):
        expected = x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2)
        assert torch.equal(torchops.shuffle_channel(x, 4), expected)


@pytest.mark.parametrize("dtype", WIDTHS, ids=oracle.name)
@pytest.mark.parametrize("arrange", [layout, channels_last])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((3, 116, 28, 28), 2),
        ((5, 232, 14, 14), 2),
        ((33, 464, 7, 7), 2),
        ((3, 58, 7, 7), 29),
        ((2, 240, 7, 7), 3),
        ((2, 272, 5, 3), 4),
        ((2, 384, 4, 4), 8),
        ((2, 35, 3, 1), 5),
        ((1, 6, 211, 199), 3),
        ((2, 12, 3, 5, 7), 4),
        ((7, 24, 1, 1), 3),
        ((2, 7, 4, 5), 1),
        ((2, 7, 4, 5), 7),
        ((70_001, 4, 1, 2), 2),
        ((1, 70_002, 2, 1), 3),
        ((0, 6, 4, 4), 2),
        ((2, 6, 0, 4), 2),
    ],
    ids=str,
)
def test_shape_and_layout(device, dtype, arrange, shape, groups):
    for offset in (0, 1):
        x = arrange(shape, offset=offset).drawn(dtype, device)
        got = check(x, groups)
        assert views.significant_strides(got) == views.significant_strides(x)
        assert got.numel() == 0 or got.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("dtype", WIDTHS, ids=oracle.name)
def test_small_planes_at_every_alignment(device, dtype):
    for plane in [*range(1, 20), 31, 32, 33, 49, 63, 64, 65, 128, 129]:
        for offset in (0, 1, 2, 7, 12):
            check(layout((3, 10, plane), offset=offset).drawn(dtype, device), 2)


def test_no_channels(device):
    assert check(torch.empty(2, 0, 3, device=device), 2).shape == (2, 0, 3)


def test_many_dimensions(device):
    shape = (2, 6, 2, 3, 2, 2, 3, 2, 2, 2)
    check(layout(shape).drawn(torch.int16, device), 3)
    check(layout(shape, range(9, -1, -1), steps={4: 2}).drawn(torch.int16, device), 3)


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
@given(data=st.data())
def test_random_views(device, rank, data):
    groups, *shape = data.draw(views.shapes(rank + 1, rank + 1))
    shape[1] *= groups
    offset, pad = data.draw(st.integers(0, 9)), data.draw(st.sampled_from([0, 1, 6, 16]))
    usual = [each(shape, offset=offset, pads={1: pad}) for each in (layout, channels_last)]
    given_as = data.draw(st.sampled_from(usual) | views.layouts(shape))
    check(given_as.drawn(data.draw(st.sampled_from(WIDTHS)), device), groups)


@pytest.mark.parametrize("arrange", [layout, channels_last])
def test_backward_is_the_inverse_shuffle(device, arrange):
    x = arrange((2, 12, 3, 5)).drawn(torch.float16, device).requires_grad_()
    grad = arrange(x.shape).drawn(torch.float16, device, seed=1)
    (got,) = torch.autograd.grad(torchops.shuffle_channel(x, 3), x, grad)
    oracle.assert_same(got, oracle.shuffle(grad, 4))
    assert got.stride() == grad.stride()
