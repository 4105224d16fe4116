"""Tests the operators on DTensors. Two gloo processes both run each `on_both_ranks` function."""

import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
from helpers import axis_functions, quantize_oracle, row_functions, two_ranks
from helpers.dtensors import assert_full_tensor, distribute, rank_agreement, stochastic
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import torchops

pytestmark = pytest.mark.slow

F16, BF16 = torch.float16, torch.bfloat16
PLACEMENTS = [Shard(0), Shard(1), Replicate()]
CASES = two_ranks.Cases()
on_both_ranks = CASES.add


def swiglu(x, y):
    return torch.nn.functional.silu(x) * y


def check_random_bits(mesh, draw):
    for rank_seed in (0, dist.get_rank()):
        torch.manual_seed(rank_seed)
        x = torch.full((2, 4096), 1 + 2**-8)
        assert 0.45 < rank_agreement(draw(distribute(x, mesh, Shard(0)))) < 0.55
        assert rank_agreement(draw(distribute(x, mesh, Replicate()))) == 1


@on_both_ranks
def cast_keeps_uneven_shards(mesh):
    for x in (torch.randn(5, 7), torch.randn(1, 3), torch.randn(7, 5).t()):
        for placement in PLACEMENTS:
            sharded = distribute(x, mesh, placement)
            assert_full_tensor(torchops.cast(sharded, F16), x.half(), placement)
            assert_full_tensor(torchops.convert_halfs(sharded.half()), x.half().float(), placement)


@on_both_ranks
def cast_sums_partial_values_first(mesh):
    x = DTensor.from_local(torch.full((4,), 0.75), mesh, [Partial()])
    assert_full_tensor(torchops.cast(x, torch.int8), torch.ones(4, dtype=torch.int8), Replicate())


@on_both_ranks
def cast_with_scales(mesh):
    x = torch.randn(5, 7)
    for placement in PLACEMENTS:
        sharded = distribute(x, mesh, placement)
        for scale in (3, torch.tensor(3.0), distribute(torch.tensor(3.0), mesh, Replicate())):
            assert_full_tensor(torchops.cast(sharded, F16, scale=scale), (x * 3).half(), placement)
        for scale in (torch.rand(5, 1), torch.rand(7)):
            for own in (Shard(0), Replicate()):
                got = torchops.cast(sharded, F16, scale=distribute(scale, mesh, own))
                assert_full_tensor(got, (x * scale).half(), placement)
        got = torchops.cast(sharded, F16, scale=1 / sharded.abs().max())
        assert_full_tensor(got, (x * (1 / x.abs().max())).half(), placement)


@on_both_ranks
def cast_memory_format(mesh):
    x = torch.randn(3, 4, 5, 6)
    got = torchops.cast(distribute(x, mesh, Shard(0)), F16, memory_format=torch.channels_last)
    assert_full_tensor(got, x.half(), Shard(0))
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert got.to_local().is_contiguous(memory_format=torch.channels_last)


@on_both_ranks
def cast_gradients(mesh):
    x = torch.randn(5, 7)
    for placement in PLACEMENTS:
        a, b = (torch.nn.Parameter(distribute(x, mesh, placement)) for _ in range(2))
        torchops.cast(a, torch.float64, scale=3).square().sum().backward()
        assert_full_tensor(a.grad, 18 * x, placement)
        torchops.cast_many([a, b], torch.float64)[1].square().sum().backward()
        assert_full_tensor(b.grad, 2 * x, placement)


@on_both_ranks
def cast_out(mesh):
    x = torch.randn(5, 7)
    for given in PLACEMENTS:
        for wanted in PLACEMENTS:
            out = distribute(torch.zeros(5, 7, dtype=F16), mesh, wanted)
            version = out._version
            assert torchops.cast(distribute(x, mesh, given), F16, out=out) is out
            assert_full_tensor(out, x.half(), wanted)
            assert out._version > version
    parameter = torch.nn.Parameter(distribute(x, mesh, Shard(0)))
    with pytest.raises(RuntimeError, match="out= does not support"):
        torchops.cast(parameter, x.dtype, scale=2, out=parameter)
    with torch.no_grad():
        torchops.cast(parameter, x.dtype, scale=2, out=parameter)
    assert_full_tensor(parameter, 2 * x)


@on_both_ranks
def cast_errors(mesh):
    x = torch.randn(4, 6)
    sharded = distribute(x, mesh, Shard(0))
    partial = DTensor.from_local(x, mesh, [Partial()])
    for call, error, message in [
        (lambda: torchops.cast(sharded, x.dtype, out=x), TypeError, "out must be a DTensor"),
        (lambda: torchops.cast(sharded, F16, scale=x), TypeError, "scale must be a DTensor"),
        (lambda: torchops.cast(x, F16, scale=sharded), TypeError, "x must be a DTensor"),
        (lambda: torchops.cast(x, x.dtype, out=sharded), TypeError, "x must be a DTensor"),
        (lambda: torchops.cast(sharded, x.dtype, out=partial), ValueError, "placements"),
        (lambda: torchops.cast(sharded, x.dtype, out=sharded[:, 1:]), ValueError, r"\(4, 6\)"),
        (lambda: torchops.cast_many([sharded, x], F16), TypeError, r"tensors\[1\] must be"),
        (lambda: torchops.cast_many([x], F16, scale=sharded), TypeError, r"tensors\[0\] must be"),
        (lambda: torchops.cast_many([x], x.dtype, out=[sharded]), TypeError, "must be a DTensor"),
    ]:
        with pytest.raises(error, match=message):
            call()


@on_both_ranks
def cast_raises_on_every_rank(mesh):
    x = torch.zeros(4, 6)
    x[3, 1] = 300
    sharded, out = (
        distribute(x, mesh, Shard(0)),
        distribute(torch.ones_like(x).char(), mesh, Shard(0)),
    )
    with pytest.raises(ValueError, match=r"300 at index \(3, 1\)"):
        torchops.cast(sharded, torch.int8, overflow="raise", out=out)
    with pytest.raises(ValueError, match=r"300 at index \(3, 1\)"):
        torchops.cast_many([sharded], torch.int8, overflow="raise", out=[out])
    assert_full_tensor(out, torch.ones_like(x).char())
    assert_full_tensor(torchops.cast(sharded, torch.int32, overflow="raise"), x.int())


@on_both_ranks
def cast_random_bits(mesh):
    check_random_bits(mesh, stochastic)
    check_random_bits(mesh, lambda x: stochastic(x, seed=5))
    check_random_bits(mesh, lambda x: stochastic(x, seed=torch.tensor([5], dtype=torch.int32)))


@on_both_ranks
def cast_on_a_mesh_of_two_dimensions(mesh):
    x = torch.full((2, 4096), 1 + 2**-8)
    torch.manual_seed(dist.get_rank())
    for shape, is_sharded in (((1, 2), True), ((2, 1), False)):
        got = stochastic(distribute(x, init_device_mesh("cpu", shape), Replicate(), Shard(0)))
        assert (rank_agreement(got) < 0.55) if is_sharded else (rank_agreement(got) == 1)


@on_both_ranks
def cast_compiled(mesh):
    def call(x):
        return torchops.cast(x, torch.float64, scale=3), torchops.cast_many([x.detach()], F16)[0]

    x = torch.randn(4, 6)
    sharded = distribute(x, mesh, Shard(0)).requires_grad_()
    wide, narrow = torch.compile(call, backend="aot_eager", fullgraph=True)(sharded)
    assert_full_tensor(narrow, x.half(), Shard(0))
    wide.square().sum().backward()
    assert_full_tensor(sharded.grad, 18 * x, Shard(0))
    out = distribute(torch.zeros(4, 6, dtype=F16), mesh, Shard(0))
    write = torch.compile(torchops.cast, backend="aot_eager", fullgraph=True)
    write(sharded.detach(), F16, out=out)
    assert_full_tensor(out, x.half())
    check_random_bits(mesh, torch.compile(stochastic, backend="aot_eager", fullgraph=True))


@on_both_ranks
def cast_many_of_mixed_placements(mesh):
    tensors = [torch.randn(5, 7), torch.randn(1, 3).double(), torch.randn(4)]
    sharded = [distribute(x, mesh, p) for x, p in zip(tensors, PLACEMENTS, strict=True)]
    outs = [torch.zeros_like(x, dtype=F16) for x in sharded]
    results = torchops.cast_many(sharded, F16, scale=[1, 2, 4])
    torchops.cast_many(sharded, F16, scale=2, out=outs)
    for index, (x, placement) in enumerate(zip(tensors, PLACEMENTS, strict=True)):
        assert_full_tensor(results[index], (x * 2**index).half(), placement)
        assert_full_tensor(outs[index], (x * 2).half(), placement)


@on_both_ranks
def cast_many_random_bits(mesh):
    others = [distribute(torch.ones(4, 4), mesh, placement) for placement in PLACEMENTS]
    for seed in (None, 5):
        options = {"rounding": "stochastic", "seed": seed}
        check_random_bits(
            mesh, lambda x, o=options: torchops.cast_many([*others, x], BF16, **o)[-1]
        )


@on_both_ranks
def transform_broadcasts_and_differentiates(mesh):
    x = torch.randn(5, 7, requires_grad=True)
    for y in (torch.randn(5, 7), torch.randn(7), torch.randn(5, 1)):
        expected = swiglu(x, y.requires_grad_())
        grads = torch.autograd.grad(expected.square().sum(), (x, y))
        for first in PLACEMENTS:
            for second in (Shard(0), Replicate()):
                inputs = [
                    distribute(t, mesh, p).requires_grad_() for t, p in ((x, first), (y, second))
                ]
                got = torchops.transform(swiglu, *inputs)
                assert_full_tensor(got, expected)
                got.square().sum().backward()
                for each, grad in zip(inputs, grads, strict=True):
                    assert_full_tensor(each.grad, grad)


@on_both_ranks
def transform_with_numbers_and_partial_values(mesh):
    x, weight = torch.randn(5, 7), torch.tensor(2.0, requires_grad=True)
    partial = DTensor.from_local(x, mesh, [Partial()])
    assert_full_tensor(torchops.transform(swiglu, partial, 0.5), swiglu(2 * x, 0.5), Replicate())
    torchops.transform(swiglu, distribute(x, mesh, Shard(0)), weight).sum().backward()
    torch.testing.assert_close(weight.grad, swiglu(x, 1).sum())
    with pytest.raises(TypeError, match=r"args\[1\] must be a DTensor"):
        torchops.transform(swiglu, partial, x)


@on_both_ranks
def transform_results_of_different_shapes(mesh):
    x, y = torch.randn(5, 7), torch.randn(7)
    inputs = distribute(x, mesh, Shard(0)), distribute(y, mesh, Shard(0))
    small, large = torchops.transform(lambda x, y: (y + 1, x * y), *inputs)
    assert_full_tensor(small, y + 1)
    assert_full_tensor(large, x * y)


@on_both_ranks
def transform_in_place(mesh):
    def step(p, m, grad, rate):
        return p - rate * (m + grad), m + grad

    whole = torch.randn(3, 5, 7).unbind()
    p, m = (distribute(x, mesh, Shard(0)) for x in whole[:2])
    version = p._version
    torchops.transform(step, p, m, distribute(whole[2], mesh, Replicate()), 0.1, out=(p, m))
    for got, expected in zip((p, m), step(*whole, 0.1), strict=True):
        assert_full_tensor(got, expected, Shard(0))
    assert p._version > version


@on_both_ranks
def transform_of_rows(mesh):
    def fn(x, w):
        return torch.cat(x.chunk(2, -1)[::-1], -1).softmax(-1) * w, x.sum(-1)

    x, w = torch.randn(5, 7, requires_grad=True), torch.randn(7, requires_grad=True)
    expected = fn(x, w)
    grads = torch.autograd.grad(sum(y.square().sum() for y in expected), (x, w))
    for first in PLACEMENTS:
        for second in (Shard(0), Replicate()):
            inputs = [distribute(t, mesh, p).requires_grad_() for t, p in ((x, first), (w, second))]
            got = torchops.transform(fn, *inputs)
            for y, whole in zip(got, expected, strict=True):
                assert_full_tensor(y, whole, first if first == Shard(0) else Replicate())
            sum(y.full_tensor().square().sum() for y in got).backward()
            for each, grad in zip(inputs, grads, strict=True):
                assert_full_tensor(each.grad, grad)


@on_both_ranks
def transform_of_axes(mesh):
    for name in axis_functions.CALLS:
        fn, *args = axis_functions.make(name, "cpu")
        expected = row_functions.listed(fn(args[0].requires_grad_(), *args[1:]))
        (grad,) = torch.autograd.grad(sum(y.square().sum() for y in expected), args[0])
        for placement in (Shard(0), Shard(1), Shard(args[0].dim() - 1)):
            x = distribute(args[0].detach(), mesh, placement).requires_grad_()
            others = [distribute(t, mesh, Replicate()) for t in args[1:]]
            got = [
                y.full_tensor() for y in row_functions.listed(torchops.transform(fn, x, *others))
            ]
            torch.testing.assert_close(got, expected, msg=name)
            sum(y.square().sum() for y in got).backward()
            torch.testing.assert_close(x.grad.full_tensor(), grad, msg=name)


@on_both_ranks
def transform_keeps_the_shards_of_an_axis_that_it_leaves_alone(mesh):
    for name in ("interleaved gate", "channels", "group norm", "pixel shuffle"):
        fn, x, *others = axis_functions.make(name, "cpu")
        others = [distribute(t, mesh, Replicate()) for t in others]
        got = torchops.transform(fn, distribute(x, mesh, Shard(0)), *others)
        assert got.placements == (Shard(0),), name


@on_both_ranks
def transform_gathers_from_a_whole_table_at_sharded_indices(mesh):
    fn, x, index = axis_functions.make("gathered rows", "cpu")
    (grad,) = torch.autograd.grad(fn(x.requires_grad_(), index).sum(), x)
    for placement in (Replicate(), Shard(0)):
        table = distribute(x.detach(), mesh, placement).requires_grad_()
        y = torchops.transform(fn, table, distribute(index, mesh, Shard(0)))
        assert_full_tensor(y, fn(x, index), Shard(0))
        y.full_tensor().sum().backward()
        torch.testing.assert_close(table.grad.full_tensor(), grad)


@on_both_ranks
def transform_of_rows_in_place(mesh):
    whole = torch.randn(5, 7)
    x = distribute(whole, mesh, Shard(0))
    torchops.transform(lambda x: x.softmax(-1), x, out=x)
    assert_full_tensor(x, whole.softmax(-1), Shard(0))
    x = distribute(whole, mesh, Shard(1))
    with pytest.raises(ValueError, match="out must have placements"):
        torchops.transform(lambda x: x.softmax(-1), x, out=x)
    assert_full_tensor(x, whole)


@on_both_ranks
def transform_random_bits(mesh):
    check_random_bits(mesh, lambda x: torchops.transform(stochastic, x))
    check_random_bits(
        mesh, lambda x: torchops.transform(lambda x, seed: stochastic(x, seed=seed), x, 5)
    )


def assert_full_bits(got, expected):
    local = got.to_local().view(torch.uint8 if got.element_size() == 1 else got.dtype)
    parts = DTensor.from_local(
        local, got.device_mesh, got.placements, shape=got.shape, stride=got.stride()
    )
    quantize_oracle.assert_same(parts.full_tensor().view(got.dtype), expected)


@on_both_ranks
def quantize_gives_the_result_of_the_whole(mesh):
    for shape in [(64, 128), (35, 70), (1, 96)]:
        x = quantize_oracle.draw(shape)
        for format, options in [
            *(("fp8", {"block": block}) for block in ("row", "tensor", 32, (16, 16), (-1, 1))),
            ("int8", {"block": 32, "scale_layout": "columns"}),
            ("mxfp4", {}),
            ("mxfp8", {"scale_layout": "swizzled"}),
            ("mxfp8", {"rounding": "stochastic", "seed": 2}),
            ("nvfp4", {}),
            ("nvfp4", {"tensor_scale": 0.5}),
            ("int4", {"block": "tensor"}),
            ("uint4", {"block": (4, 32)}),
        ]:
            wanted = torchops.quantize(x, format, **options)
            for placement in PLACEMENTS:
                q = torchops.quantize(distribute(x, mesh, placement), format, **options)
                assert_full_bits(q.data, wanted.data)
                assert_full_bits(q.scale, wanted.scale)
                assert_full_bits(torchops.dequantize(q), torchops.dequantize(wanted))
                out = distribute(x, mesh, Shard(0))
                assert_full_bits(torchops.dequantize(q, out=out), torchops.dequantize(wanted))


@on_both_ranks
def scales_that_were_made_elsewhere(mesh):
    def sharded(x, placement):
        as_bytes = x.view(torch.uint8) if x.element_size() == 1 else x
        return distribute(as_bytes, mesh, placement if x.dim() > placement.dim else Replicate())

    x = quantize_oracle.draw((4, 6, 64))
    experts = torch.vmap(lambda x: torchops.quantize(x, "nvfp4"))(x)
    swizzled = torch.vmap(lambda x: torchops.quantize(x, "mxfp4", scale_layout="swizzled"))(x)
    rows, by_expert = torchops.quantize(x, "fp8"), experts.tensor_scale
    for placement in (Shard(0), Shard(1), Shard(2)):
        for q in (experts, swizzled, dataclasses.replace(rows, scale=rows.scale.squeeze(-1))):
            tensors = {k: sharded(t, placement) for k, t in vars(q).items() if torch.is_tensor(t)}
            got = torchops.dequantize(dataclasses.replace(q, **tensors))
            assert_full_bits(got, torchops.dequantize(q))
        for format, scale in itertools.product(("fp8", "int8"), (0.25, by_expert)):
            given = sharded(scale, placement) if torch.is_tensor(scale) else scale
            q = torchops.quantize(distribute(x, mesh, placement), format, scale=given)
            wanted = torchops.quantize(x, format, scale=scale)
            assert_full_bits(torchops.dequantize(q), torchops.dequantize(wanted))


@on_both_ranks
def linear_of_sharded_operands(mesh):
    x, weight = quantize_oracle.draw((6, 64)), quantize_oracle.draw((8, 64), seed=1)
    wanted = torchops.linear(
        *(torchops.quantize(t, "fp8") for t in (x, weight)), dtype=torch.float32
    )
    sharded = (distribute(x, mesh, Replicate()), distribute(weight, mesh, Shard(0)))
    got = torchops.linear(*(torchops.quantize(t, "fp8") for t in sharded), dtype=torch.float32)
    assert got.placements == (Shard(1),)
    torch.testing.assert_close(got.full_tensor(), wanted)


@on_both_ranks
def quantize_keeps_shards_of_whole_blocks(mesh):
    x = quantize_oracle.draw((64, 128))
    for format, block, placement, kept in [
        ("fp8", "row", Shard(0), True),
        ("fp8", "row", Shard(1), False),
        ("fp8", (32, 32), Shard(0), True),
        ("fp8", (64, 32), Shard(0), False),
        ("mxfp4", None, Shard(1), True),
    ]:
        q = torchops.quantize(distribute(x, mesh, placement), format, block=block)
        for result in (q.data, q.scale, torchops.dequantize(q)):
            assert result.placements == (placement if kept else Replicate(),)
    with pytest.raises(RuntimeError, match="no derivative"):
        torchops.quantize(distribute(x, mesh, Shard(0)).requires_grad_(), "fp8")


@on_both_ranks
def quantize_compiled_and_in_a_transform(mesh):
    def fn(x):
        q = torchops.quantize(x * 2, "mxfp8")
        return q.data, torchops.dequantize(q)

    x = quantize_oracle.draw((6, 128))
    for call in (torch.compile(fn, backend="aot_eager", fullgraph=True), torchops.elementwise(fn)):
        for placement in PLACEMENTS:
            for got, wanted in zip(call(distribute(x, mesh, placement)), fn(x), strict=True):
                assert_full_bits(got, wanted)


test_on_both_ranks = two_ranks.as_tests(CASES)


if __name__ == "__main__":
    two_ranks.run_rank(CASES)
