"""Tests cast from every kind of view, into every kind of `out`."""

import itertools

import pytest
import torch
from helpers import oracle, views
from helpers.views import channels_last, layout
from hypothesis import given, settings
from hypothesis import strategies as st

import torchops
from torchops._bench import gpu

PAIRS = [
    (torch.float32, torch.float16),
    (torch.float16, torch.float32),
    (torch.uint8, torch.bfloat16),
    (torch.float64, torch.float8_e4m3fn),
    (torch.int8, torch.int64),
    (torch.int64, torch.int32),
    (torch.uint8, torch.uint8),
]
some_pairs = pytest.mark.parametrize(("source", "target"), PAIRS, ids=oracle.name)

LAYOUTS = {
    "scalar": layout((), offset=1),
    "one": layout((1, 1, 1)),
    "empty": layout((0,)),
    "empty_batch": channels_last((0, 3, 4, 4)),
    "offset": layout((5003,), offset=1),
    "stepped": layout((1031,), steps={0: 3}),
    "transposed": layout((130, 300), (1, 0)),
    "transposed_whole_tiles": layout((128, 256), (1, 0)),
    "transposed_offset": layout((3, 65, 129), (0, 2, 1), offset=1),
    "three_channels": channels_last((2, 3, 49, 64)),
    "odd_planes": channels_last((3, 116, 7, 7)),
    "volume": channels_last((2, 5, 3, 7, 9)),
    "padded_rows": layout((49, 300), pads={1: 3}),
    "aligned_rows": layout((33, 256), pads={1: 16}),
    "runs_of_whole_packs": layout((3, 50, 96), pads={2: 5, 1: 1}),
    "long_runs_of_whole_packs": layout((3, 2112), pads={1: 1}),
    "short_rows": layout((1031, 3), pads={1: 1}),
    "permuted_with_gaps": layout((7, 33, 49), (2, 0, 1), steps={1: 2}, pads={0: 5}),
    "expanded_rows": layout((49, 130), expanded={0}),
    "expanded_columns": layout((49, 130), expanded={1}),
    "expanded_scalar": layout((7, 300), expanded={0, 1}),
    "windows": views.Layout((100, 64), (1, 1)),
    "ten_dims": layout((2, 3) * 5, (9, 7, 5, 3, 1, 8, 6, 4, 2, 0)),
    "thirteen_dims_with_gaps": layout((2,) * 13, pads=dict.fromkeys(range(13), 1)),
    "odd_transpose": layout((131, 257), (1, 0), offset=3),
    "small_transposes": layout((701, 7, 7), (0, 2, 1)),
    "crop": layout((5, 3, 45, 37), offset=13, pads={3: 11, 2: 96}),
    "short_dims_permuted": layout((5, 6, 7, 9, 11), (3, 0, 4, 2, 1), steps={1: 2}, offset=1),
    "fifteen_dims_reversed": layout((2,) * 15, range(14, -1, -1)),
    "sixty_dims": layout((1, 1, 1, 1, 1, 2) * 10, range(59, -1, -1)),
}


def check_into(x, out_layout, target, **options):
    out = out_layout.empty(target, x.device)
    assert torchops.cast(x, target, out=out, **options) is out
    oracle.assert_same(out, oracle.cast(x, target, **options), x, out_layout)
    views.assert_guards_intact(out)


@some_pairs
@pytest.mark.parametrize("view", LAYOUTS)
def test_view(device, view, source, target):
    x = LAYOUTS[view].drawn(source, device)
    before = views.memory_of(x)
    got = torchops.cast(x, target)
    oracle.assert_same(got, oracle.cast(x, target), x)
    assert got.device == x.device
    assert got.stride() == x.to(target, copy=True).stride()
    check_into(x, layout(x.shape), target)
    check_into(x, layout(x.shape, range(x.dim())[::-1], offset=1), target)
    assert torch.equal(views.memory_of(x), before)


@pytest.mark.parametrize(
    "source", [torch.float32, torch.float64, torch.int64, torch.uint64], ids=oracle.name
)
@pytest.mark.parametrize("options", [{}, {"overflow": "saturate"}, {"scale": 0.3}], ids=str)
def test_a_stepped_slice(device, source, options):
    targets = (torch.float8_e5m2, torch.int8, torch.bfloat16, torch.int32, torch.float64)
    for shape in [(1031,), (301, 3), (5, 7, 95), (3, 2, 3, 2, 3, 2)]:
        view = layout(shape, steps={len(shape) - 1: 3}, pads=dict.fromkeys(range(len(shape)), 1))
        x = view.drawn(source, device)
        outs = (layout(shape), layout(shape, offset=1), layout(shape, pads={len(shape) - 1: 1}))
        for target, out in itertools.product(targets, outs):
            check_into(x, out, target, **options)


@some_pairs
@pytest.mark.parametrize("size", [1, 7, 33, 4099])
def test_input_and_out_misaligned_differently(device, source, target, size):
    for x_offset in (0, 1, 2, 3, 4, 7, 8, 15):
        x = layout((size,), offset=x_offset).drawn(source, device)
        for out_offset in (0, 1, 2, 5, 8):
            check_into(x, layout((size,), offset=out_offset), target)


@some_pairs
@pytest.mark.parametrize(
    ("given_as", "wanted"),
    [
        (layout((1_000_003,), offset=1), layout((1_000_003,))),
        (layout((700, 1031), (1, 0)), layout((700, 1031))),
        (layout((70_001, 2, 3), (0, 2, 1)), layout((70_001, 2, 3), pads={1: 1})),
    ],
    ids=["dense", "transposed", "many_planes"],
)
def test_many_blocks(device, source, target, given_as, wanted):
    pool = oracle.samples(source)
    index = torch.randint(len(pool), given_as.shape)
    out = wanted.empty(target, device)
    torchops.cast(given_as.holding(oracle.gather(pool, index), device), target, out=out)
    oracle.assert_same(out, oracle.gather(oracle.cast(pool, target), index))
    views.assert_guards_intact(out)


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 6])
@settings(max_examples=50)
@given(data=st.data())
def test_random_views(device, rank, data):
    shape = data.draw(views.shapes(rank, rank))
    source, target = (data.draw(st.sampled_from(oracle.DTYPES[::-1])) for _ in range(2))
    overflow = data.draw(st.sampled_from(["default", "saturate"]))
    x = data.draw(views.layouts(shape)).drawn(source, device)
    check_into(x, data.draw(views.layouts(shape, may_expand=False)), target, overflow=overflow)
    got = torchops.cast(x, target, overflow=overflow)
    oracle.assert_same(got, oracle.cast(x, target, overflow=overflow), x)
    assert got.stride() == x.to(target, copy=True).stride()


@pytest.mark.parametrize("rank", [2, 3, 4, 5, 6, 9])
@settings(max_examples=25)
@given(data=st.data())
def test_large_permutations(device, rank, data):
    """The tensors are large enough for the GPU's boxed kernel and for several CPU blocks."""
    side = 60_000 ** (1 / rank)
    shape = [data.draw(st.integers(round(side * 0.7), round(side * 1.5))) for _ in range(rank)]
    source, target = data.draw(st.sampled_from(PAIRS))
    x = data.draw(views.layouts(shape, may_expand=False)).drawn(source, device)
    out = layout(shape, offset=data.draw(st.integers(0, 3)))
    check_into(x, out, target)
    check_into(x, out, target, scale=0.5)


@pytest.mark.cuda
def test_twenty_four_dimensions_take_one_launch():
    x = torch.randn((2,) * 24, device="cuda").permute(*range(23, -1, -1))
    out = torch.empty(x.shape, dtype=torch.float16, device="cuda")
    assert gpu.launches(lambda: torchops.cast(x, torch.float16, out=out)) == 1
    assert torch.equal(torchops.cast(x, torch.float16, out=out), x.half())


def test_negated_input_and_out(device):
    z = torch.randn(300, dtype=torch.complex64, device=device)
    x = z.conj().imag
    assert x.is_neg()
    expected = oracle.cast(-z.imag, torch.float16)
    oracle.assert_same(torchops.cast(x, torch.float16), expected)
    out = torch.empty(300, dtype=torch.float16, device=device)
    for target in (out, torch._neg_view(out)):
        oracle.assert_same(torchops.cast(x, torch.float16, out=target), expected)


def test_same_dtype_gives_a_new_tensor(device):
    x = torch.ones(5, device=device)
    torchops.cast(x, x.dtype).zero_()
    assert x.tolist() == [1] * 5


@some_pairs
@pytest.mark.parametrize(
    "shape", [(2, 3, 49, 64), (3, 116, 7, 7), (2, 64, 16, 16), (2, 1, 5, 5), (2, 4, 3, 9, 11)]
)
def test_memory_format(device, source, target, shape):
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    for given_as in (layout(shape), channels_last(shape), layout(shape, steps={2: 2})):
        x = given_as.drawn(source, device)
        expected = oracle.cast(x, target)
        for memory_format in (torch.contiguous_format, last, torch.preserve_format):
            got = torchops.cast(x, target, memory_format=memory_format)
            oracle.assert_same(got, expected, x, (given_as, memory_format))
            assert got.stride() == x.to(target, memory_format=memory_format, copy=True).stride()


@pytest.mark.parametrize("view", ["offset", "transposed", "permuted_with_gaps", "scalar"])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.int32),
        (torch.float16, torch.bfloat16),
        (torch.int8, torch.float8_e5m2),
        (torch.int64, torch.float64),
    ],
    ids=oracle.name,
)
def test_out_may_be_the_input(device, view, source, target):
    x = LAYOUTS[view].drawn(source, device)
    expected = oracle.cast(x, target)
    oracle.assert_same(torchops.cast(x, target, out=x.view(target)), expected)
    views.assert_guards_intact(x)


@pytest.mark.parametrize(
    "split",
    [
        lambda m: (m[:32], m[32:]),
        lambda m: (m[:, :32], m[:, 32:]),
        lambda m: (m[:, ::2], m[:, 1::2]),
        lambda m: (m[::2], m[1::2]),
        lambda m: (m[:32, 32:], m[32:, :32].t()),
        lambda m: (m[:, ::2], m.view(torch.float16)[:, 3::4]),
    ],
    ids=["halves", "columns", "interleaved", "interleaved_rows", "corners", "between_elements"],
)
def test_views_that_share_no_byte_are_allowed(device, split):
    x, out = split(torch.randn(64, 64, device=device))
    before = x.clone()
    torchops.cast(x, out.dtype, scale=2, out=out)
    oracle.assert_same(out, oracle.cast(before, out.dtype, scale=2))
    oracle.assert_same(x, before)


@pytest.mark.parametrize(
    "split",
    [
        lambda m: (m[:-1], m[1:]),
        lambda m: (m[:, 1:], m[:, :-1]),
        lambda m: (m, m.t()),
        lambda m: (m[:, :32], m[:, ::2]),
        lambda m: (m[0].expand(64, 64), m),
        lambda m: (m, m.view(torch.float16)[:, :64]),
        lambda m: (m, m.view(torch.float16)[:, ::2]),
        lambda m: (m[:, ::2], m.view(torch.float16)[:, 1::4]),
        lambda m: (torch._neg_view(m)[:-1], m[1:]),
        lambda m: (m[:2], m[2].expand(2, 64)),
        lambda m: (m[:4, :4], m.as_strided((4, 4), (2, 1), 1000)),
    ],
)
def test_overlap_is_refused(device, split):
    memory = torch.randn(64, 64, device=device)
    before = memory.clone()
    x, out = split(memory)
    with pytest.raises(ValueError, match="out.* overlap"):
        torchops.cast(x, out.dtype, out=out)
    assert torch.equal(memory, before)


@settings(max_examples=200)
@given(data=st.data())
def test_overlap_is_detected_exactly(data):
    shape = data.draw(st.lists(st.integers(2, 4), min_size=1, max_size=3))
    strides = st.lists(st.integers(0, 14), min_size=len(shape), max_size=len(shape))
    memory = torch.arange(200)
    x, out = (
        memory.as_strided(shape, data.draw(strides), data.draw(st.integers(0, 30)))
        for _ in range(2)
    )
    read, written = x.flatten().tolist(), out.flatten().tolist()
    if len(set(written)) == len(written) and (read == written or not set(read) & set(written)):
        assert torchops.cast(x, x.dtype, out=out).flatten().tolist() == read
    else:
        with pytest.raises(ValueError, match="overlap"):
            torchops.cast(x, x.dtype, out=out)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, out: torchops.cast(x, out.dtype, out=out),
        lambda x, out: torchops.cast(x, out.dtype, out=out[:]),
        lambda x, out: torchops.cast_many([x], out.dtype, out=[out]),
        lambda x, out: torchops.convert_halfs(x, out=out),
        lambda x, out: torch.ops.torchops.cast.out(x, out.dtype, out=out),
    ],
)
def test_out_bumps_the_version(device, write):
    x, out = torch.ones(4, dtype=torch.float16, device=device), torch.zeros(4, device=device)
    loss = (torch.ones_like(out).requires_grad_() * out).sum()
    write(x, out)
    assert (x._version, out._version) == (0, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_any_byte_of_a_bool_becomes_1(device):
    x = (torch.arange(64 * 66, device=device) % 5).to(torch.uint8).view(64, 66).view(torch.bool)
    for view in (x, x[:, ::2], x[:, 1:], x.t()):
        dense = torchops.cast(view, torch.bool, memory_format=torch.contiguous_format)
        for got in (dense, *torchops.cast_many([view, view], torch.bool)):
            assert torch.equal(got.view(torch.uint8), view.view(torch.uint8).clamp(max=1))


@pytest.mark.parametrize("pad", [0, 7])
@pytest.mark.parametrize("length", [15, 27, 33, 59, 65, 120, 224, 299, 2050])
def test_ragged_runs_are_scaled_once_in_place(device, length, pad):
    values = torch.randn(9, length)
    x = views.layout(values.shape, pads={1: pad}).holding(values, device)
    assert torch.equal(torchops.cast(x, torch.float32, scale=2.0).cpu(), values * 2)
    torchops.cast(x, torch.float32, scale=2.0, out=x)
    assert torch.equal(x.cpu(), values * 2)
    views.assert_guards_intact(x)


@pytest.mark.parametrize("transposed", ["input", "out"])
@pytest.mark.parametrize("shape", [(50, 13, 24), (3, 11, 20, 16), (5, 32, 32)])
def test_many_small_planes(device, shape, transposed):
    *outer, rows, columns = range(len(shape))
    layouts = [views.layout(shape, (*outer, columns, rows), pads={rows: 1}), views.layout(shape)]
    given, wanted = layouts if transposed == "input" else layouts[::-1]
    values, scale = torch.randn(shape), torch.rand(*shape[:-2], 1, 1)
    out = wanted.empty(torch.float16, device)
    x = given.holding(values, device)
    torchops.cast(x, torch.float16, out=out)
    assert torch.equal(out.cpu(), values.half())
    torchops.cast(x, torch.float16, scale=scale.to(device), out=out)
    assert torch.equal(out.cpu(), (values * scale).half())
    stochastic = {"rounding": "stochastic", "seed": 1}
    torchops.cast(x, torch.float16, out=out, **stochastic)
    assert torch.equal(out, torchops.cast(x, torch.float16, **stochastic))
    views.assert_guards_intact(out)
