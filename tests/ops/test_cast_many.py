"""Tests cast_many: mixed dtypes and layouts, scales, random bits, `out` and gradients."""

import random

import pytest
import torch
from helpers import oracle, views
from helpers.views import channels_last, layout

import torchops

LAYOUTS = [
    layout(()),
    layout((0,)),
    layout((3, 0, 2)),
    layout((1,)),
    layout((768,)),
    layout((1031,), offset=1),
    layout((64, 64)),
    layout((49, 33), (1, 0)),
    layout((33, 17), pads={1: 3}),
    layout((5, 40), expanded={0}),
    channels_last((4, 8, 3, 3)),
]


def assortment(count, dtypes, device):
    chooser = random.Random(count)
    layouts = [chooser.choice(LAYOUTS) for _ in range(count)]
    layouts[count // 2] = layout((150_001,))
    return [each.drawn(chooser.choice(dtypes), device, seed) for seed, each in enumerate(layouts)]


def assert_all_cast(results, tensors, dtype, scales=None, **options):
    assert isinstance(results, list)
    for index, (got, x) in enumerate(zip(results, tensors, strict=True)):
        scale = scales[index] if scales else None
        oracle.assert_same(got, oracle.cast(x, dtype, scale=scale, **options), x, f"[{index}]")


@pytest.mark.parametrize("target", oracle.DTYPES, ids=oracle.name)
@pytest.mark.parametrize("overflow", ["default", "saturate"])
def test_every_source_dtype_at_once(device, target, overflow):
    tensors = [oracle.samples(dtype)[:2500].to(device) for dtype in oracle.DTYPES for _ in range(2)]
    results = torchops.cast_many(tensors, target, overflow=overflow)
    assert_all_cast(results, tensors, target, overflow=overflow)


@pytest.mark.parametrize("count", [1, 2, 300, 1100])
@pytest.mark.parametrize("dtypes", [[torch.float32], oracle.DTYPES], ids=["alike", "mixed"])
def test_any_shapes_and_layouts(device, count, dtypes):
    tensors = assortment(count, dtypes, device)
    results = torchops.cast_many(tensors, torch.bfloat16)
    assert_all_cast(results, tensors, torch.bfloat16)
    for got, x in zip(results, tensors, strict=True):
        assert got.stride() == x.to(torch.bfloat16, copy=True).stride()
    outs = [
        layout(x.shape, offset=i % 3).empty(torch.bfloat16, device) for i, x in enumerate(tensors)
    ]
    returned = torchops.cast_many(tuple(tensors), torch.bfloat16, out=tuple(outs))
    for got, out, expected in zip(returned, outs, results, strict=True):
        assert got is out and out._version == 1
        oracle.assert_same(out, expected)
        views.assert_guards_intact(out)


def test_nothing_to_convert(device):
    assert torchops.cast_many([], torch.float16) == []
    assert torchops.cast_many([], torch.float16, rounding="stochastic", out=[]) == []
    results = torchops.cast_many([torch.empty(0, 3, device=device)] * 2, torch.float16)
    assert [(x.shape, x.dtype) for x in results] == [((0, 3), torch.float16)] * 2


@pytest.mark.parametrize(
    "target", [torch.float8_e4m3fn, torch.int8, torch.float64], ids=oracle.name
)
def test_scales(device, target):
    tensors = assortment(120, [torch.float32, torch.bfloat16, torch.int32], device)
    for scale in (0.3, torch.tensor(0.3), torch.tensor(0.3, device=device)):
        results = torchops.cast_many(tensors, target, scale=scale)
        assert_all_cast(results, tensors, target, [scale] * len(tensors))
    kinds = [
        lambda x: random.Random(x.numel()).random(),
        lambda x: 3,
        lambda x: torch.rand(()),
        lambda x: torch.rand((), device=device),
        lambda x: torch.rand((), device=device).half(),
        lambda x: torch.rand(x.shape[-1:], device=device),
    ]
    scales = [kinds[index % len(kinds)](x) for index, x in enumerate(tensors)]
    assert_all_cast(torchops.cast_many(tensors, target, scale=scales), tensors, target, scales)


@pytest.mark.parametrize("scale", [None, 0.3])
def test_random_bits_depend_only_on_the_seed_and_the_list_index(device, scale):
    dtypes = [torch.float32, torch.float64, torch.float16]
    options = {"rounding": "stochastic", "scale": scale}
    expected = torchops.cast_many(assortment(300, dtypes, "cpu"), torch.bfloat16, seed=5, **options)
    tensors = assortment(300, dtypes, device)
    outs = [layout(x.shape, offset=1).empty(torch.bfloat16, device) for x in tensors]
    torchops.cast_many(tensors, torch.bfloat16, seed=5, out=outs, **options)
    seed = torch.tensor(5, device=device)
    results = torchops.cast_many(tensors[:200], torch.bfloat16, seed=seed, **options)
    for got, wanted in zip(outs + results, expected + expected[:200], strict=True):
        oracle.assert_same(got, wanted)


def test_raise_names_the_tensor_and_writes_nothing(device):
    tensors = [torch.ones(4, 5, device=device) for _ in range(50)]
    tensors[31][2, 3] = tensors[40][0, 0] = 200
    outs = [layout(x.shape).empty(torch.int8, device) for x in tensors]
    with pytest.raises(ValueError, match=r"tensors\[31\] has the value 200 at index \(2, 3\)"):
        torchops.cast_many(tensors, torch.int8, overflow="raise", out=outs)
    for out in outs:
        views.assert_untouched(out)


def test_outs_may_be_slices_of_one_buffer(device):
    sizes = [1, 7, 300, 0, 4099, 33]
    flat = torch.randn(sum(sizes), device=device)
    bucket = layout(flat.shape).empty(torch.float16, device)
    torchops.cast_many(flat.split(sizes), torch.float16, out=bucket.split(sizes))
    oracle.assert_same(bucket, oracle.cast(flat, torch.float16))
    views.assert_guards_intact(bucket)


def test_an_out_may_be_only_its_own_input(device):
    a, b, c = torch.ones(3, 100, device=device).unbind()
    torchops.cast_many([a, b], torch.float32, scale=[2, 3], out=[a, b])
    for tensors, outs in (([a, b], [b, a]), ([a, b], [c, c]), ([a, a], [a, c])):
        with pytest.raises(ValueError, match="overlaps"):
            torchops.cast_many(tensors, torch.float32, scale=5, out=outs)
    assert (a == 2).all() and (b == 3).all() and (c == 1).all()


def test_only_inputs_that_require_grad_get_gradients(device):
    dtypes = [
        torch.float16,
        torch.float64,
        torch.float16,
        torch.float32,
        torch.int32,
        torch.float32,
    ]
    tensors = [torch.ones(3, dtype=dtype, device=device) for dtype in dtypes]
    for x in tensors[:4]:
        x.requires_grad_()
    results = torchops.cast_many(tensors, torch.float32, scale=[1, 2, 3, 4, 5, 6])
    assert [x.requires_grad for x in results] == [True] * 4 + [False] * 2
    sum(x.sum() for x in results[:3]).backward()
    for index, x in enumerate(tensors[:3]):
        oracle.assert_same(x.grad, torch.full_like(x, index + 1))
    assert tensors[3].grad is None


INTERLEAVED = {
    "columns": lambda m: m.unbind(1),
    "steps": lambda m: [m.view(-1)[i::60] for i in range(60)],
    "two periods": lambda m: (
        [m[:, i] for i in range(20)] + [m[i % 2 :: 2, 20 + i // 2] for i in range(40)]
    ),
    "tiles": lambda m: [tile for band in m.split(15) for tile in band.split(2, 1)],
    "grid": lambda m: [m[i::7, j::9] for i in range(7) for j in range(9)],
    "wrapping": lambda m: m.view(-1)[29:-31].view(59, 60).split(3, 1),
}


@pytest.mark.parametrize("split", INTERLEAVED.values(), ids=INTERLEAVED)
def test_many_interleaved_outs(split):
    """One more `out` is refused exactly when it shares an element with an interleaved one."""
    chooser, offsets = random.Random(0), torch.arange(3600).view(60, 60)
    outcomes = set()
    for _ in range(40):
        memory, skipped = torch.zeros(60, 60), chooser.randrange(20)
        outs, taken = (list(split(m)) for m in (memory, offsets))
        hole = taken.pop(skipped).flatten()
        del outs[skipped]
        first = chooser.choice(hole.tolist())
        step = chooser.choice([1, 7, 60, 120, 420])
        extra = slice(first, first + step * chooser.randint(1, 3), step)
        outs.append(memory.view(-1)[extra])
        shares = bool(
            torch.isin(offsets.view(-1)[extra], torch.cat([x.flatten() for x in taken])).any()
        )
        sources = [torch.ones(out.shape) for out in outs]
        outcomes.add(shares)
        if shares:
            with pytest.raises(ValueError, match="overlaps"):
                torchops.cast_many(sources, torch.float32, out=outs)
        else:
            torchops.cast_many(sources, torch.float32, out=outs)
        assert memory.sum() == (0 if shares else sum(out.numel() for out in outs))
    assert outcomes == {False, True}


def test_gradients_of_a_long_list(device):
    tensors = [torch.ones(2, device=device, requires_grad=at % 3 > 0) for at in range(1500)]
    results = torchops.cast_many(tensors, torch.float64, scale=list(range(1500)))
    torch.stack(results).sum().backward()
    grads = [x.grad[0].item() for x in tensors if x.requires_grad]
    assert grads == [at for at in range(1500) if at % 3]


def test_an_overlap_names_both_tensors_in_their_lists():
    empty, a, b, c = torch.ones(0), *torch.ones(3, 4).unbind()
    seed = c.view(torch.int64)[0]

    def refused(pattern, out, **options):
        with pytest.raises(ValueError, match=pattern):
            torchops.cast_many([empty, a, b], torch.float32, out=[empty, *out], **options)

    refused(r"out\[1\] overlaps tensors\[2\]", [b, c])
    refused(r"out\[2\] overlaps scale\[1\]", [a, c], scale=[1, c, 2])
    refused(r"out\[2\] overlaps scale in", [a, c], scale=c[:1])
    refused(r"out\[2\] overlaps seed in", [a, c], rounding="stochastic", seed=seed)
    torchops.cast_many([a, b], torch.float32, scale=[2, c.mul_(3)], out=[a, c])
    assert a.tolist() == [2] * 4 and c.tolist() == [3] * 4
