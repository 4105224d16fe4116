"""Tests cat_shuffle and its backward, in every layout and dtype."""

import pytest
import torch
from helpers import oracle, views
from helpers.views import channels_last, layout
from hypothesis import given
from hypothesis import strategies as st

import torchops

WIDTHS = [torch.float8_e5m2, torch.float16, torch.float32, torch.float64]


def check(parts, chunks):
    """Checks the forward against the oracle, and that the backward undoes the forward."""
    parts = [part.detach().requires_grad_(part.is_floating_point()) for part in parts]
    got = torchops.cat_shuffle(parts, chunks=chunks)
    assert isinstance(got, torch.Tensor if chunks is None else tuple)
    results = [got] if chunks is None else got
    for result, expected in zip(results, oracle.cat_shuffle(parts, chunks or 1), strict=True):
        oracle.assert_same(result, expected, note="forward")
        assert result.untyped_storage().nbytes() == result.nbytes
    if parts[0].requires_grad:
        grads = torch.autograd.grad(results, parts, [result.detach() for result in results])
        for grad, part in zip(grads, parts, strict=True):
            oracle.assert_same(grad, part, note="backward")
    return results


@pytest.mark.parametrize("dtype", WIDTHS, ids=oracle.name)
@pytest.mark.parametrize("arrange", [layout, channels_last])
@pytest.mark.parametrize(
    ("shape", "count", "chunks"),
    [
        ((3, 58, 28, 28), 2, None),
        ((3, 58, 14, 14), 2, 2),
        ((17, 232, 7, 7), 2, 2),
        ((2, 24, 8, 8), 2, 1),
        ((2, 7, 3, 5), 2, 2),
        ((2, 8, 3, 5), 3, 2),
        ((2, 8, 4, 4), 4, 4),
        ((2, 6, 3, 5), 1, 3),
        ((2, 3, 3, 5), 2, 6),
        ((2, 1, 3, 5), 5, None),
        ((2, 4, 3, 5), 16, 16),
        ((2, 3, 3, 5), 17, 3),
        ((2, 20, 3, 5), 2, 20),
        ((2, 18, 2, 3), 19, 18),
        ((2, 4, 3, 5, 2), 2, 2),
        ((1, 3, 150, 131), 2, 3),
        ((0, 4, 3, 5), 2, 2),
    ],
    ids=str,
)
def test_shape_and_layout(device, dtype, arrange, shape, count, chunks):
    for result in check([arrange(shape).drawn(dtype, device, i) for i in range(count)], chunks):
        wanted = arrange(result.shape).empty(dtype, "meta")
        assert views.significant_strides(result) == views.significant_strides(wanted)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=oracle.name)
def test_every_dtype(device, dtype):
    check([layout((3, 4, 9)).drawn(dtype, device, seed) for seed in range(3)], 2)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=oracle.name)
def test_complex_and_conjugated(device, dtype):
    a, b = (torch.randn(2, 3, 5, dtype=dtype, device=device) for _ in range(2))
    expected = torch.stack([a, b.conj()], 2).flatten(1, 2)
    assert torch.equal(torchops.cat_shuffle([a, b.conj()]), expected)


@pytest.mark.parametrize("dtype", WIDTHS, ids=oracle.name)
@pytest.mark.parametrize("half", [24, 58, 61, 232])
@pytest.mark.parametrize("chunks", [None, 2])
def test_half_of_a_larger_tensor(device, dtype, half, chunks):
    formats = {layout: torch.contiguous_format, channels_last: torch.channels_last}
    for arrange, memory_format in formats.items():
        other = arrange((3, half, 7, 7)).drawn(dtype, device, seed=1)
        for kept in arrange((3, 2 * half, 7, 7)).drawn(dtype, device).chunk(2, 1):
            for result in check([kept, other], chunks):
                assert result.is_contiguous(memory_format=memory_format)


def test_mixed_layouts_give_a_contiguous_result(device):
    parts = [each((2, 6, 5, 7)).drawn(torch.float16, device) for each in (channels_last, layout)]
    assert check(parts, None)[0].is_contiguous()


@pytest.mark.parametrize("rank", [2, 3, 4])
@given(data=st.data())
def test_random_views(device, rank, data):
    shape = data.draw(views.shapes(rank, rank, limit=12_000))
    count, dtype = data.draw(st.integers(1, 5)), data.draw(st.sampled_from(WIDTHS))
    chunks = data.draw(st.sampled_from([k for k in range(1, 21) if count * shape[1] % k == 0]))
    pads = st.fixed_dictionaries({1: st.sampled_from([0, 1, 6, 16])})
    usual = [
        st.builds(each, st.just(shape), offset=st.integers(0, 9), pads=pads)
        for each in (layout, channels_last)
    ]
    layouts = data.draw(st.sampled_from([*usual, views.layouts(shape)]))
    check([data.draw(layouts).drawn(dtype, device, seed) for seed in range(count)], chunks)


def test_backward_with_an_unused_chunk_and_a_repeated_part(device):
    a = torch.randn(2, 4, 3, device=device, requires_grad=True)
    b = torch.randn(2, 4, 3, device=device)
    torchops.cat_shuffle([a, b, a], chunks=2)[1].sum().backward()
    assert (a.grad[:, :2] == 0).all() and (a.grad[:, 2:] == 2).all()


def test_the_operator_always_returns_a_list(device):
    x = torch.randn(2, 4, device=device)
    (got,) = torch.ops.torchops.cat_shuffle([x, x])
    assert torch.equal(got, x.repeat_interleave(2, 1))


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float16, torch.bool),
        (torch.int8, torch.uint8),
        (torch.float32, torch.complex64),
    ],
    ids=str,
)
def test_dtypes_are_promoted_as_by_cat(device, dtypes):
    parts = [(torch.rand(2, 4, 3, device=device) * 9).to(dtype) for dtype in dtypes]
    tracked = [x.requires_grad_() for x in parts if x.is_floating_point()]
    wanted = torchops.shuffle_channel(torch.cat(parts, 1), len(parts))
    got = torchops.cat_shuffle(parts)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(torchops.cat_shuffle(parts), wanted)
    if tracked:
        grads = (torch.autograd.grad(y.abs().square().sum(), tracked) for y in (got, wanted))
        torch.testing.assert_close(*grads)


def test_dtypes_that_cannot_be_promoted():
    x = torch.ones(2, 4)
    with pytest.raises(TypeError, match=r"tensors\[1\].*promote with torch.float32.*float8_e5m2"):
        torchops.cat_shuffle([x, x.to(torch.float8_e5m2)])


@pytest.mark.parametrize("shape", [(0, 4, 3, 5), (2, 4, 0, 5), (0, 4, 3, 5, 2)], ids=str)
def test_an_empty_batch_keeps_its_layout(device, shape):
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    for memory_format in (last, torch.contiguous_format):
        x = torch.empty(shape, device=device, memory_format=memory_format)
        assert torchops.shuffle_channel(x, 2).stride() == x.stride()
        assert torchops.cat_shuffle(x.chunk(2, 1)).stride() == x.stride()
