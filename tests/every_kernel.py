"""Launches every kind of CUDA kernel on small, awkward tensors, and compares with the CPU.

This is the program to run under compute-sanitizer (memcheck, racecheck and initcheck), with
PYTORCH_NO_CUDA_MEMORY_CACHING=1 so that each tensor is an allocation of its own.
"""

import functools
import itertools

import torch

import torchops
from torchops._dtypes import DTYPES
from torchops._float8 import copies

SIZED = (torch.uint8, torch.float16, torch.float32, torch.float64)
LAST = torch.channels_last


def data(dtype, *shape):
    return torchops.cast(torch.rand(shape) * 100, dtype)


def as_bytes(result):
    results = result if isinstance(result, list | tuple) else [result]
    return [x.cpu().contiguous().view(-1).view(torch.uint8) for x in results]


def compare(call, *tensors):
    got, wanted = as_bytes(call(*(x.cuda() for x in tensors))), as_bytes(call(*tensors))
    assert all(torch.equal(a, b) for a, b in zip(got, wanted, strict=True))


def check_pair(source, target):
    compare(lambda x: torchops.cast(x[1:], target), data(source, 1002))


def check_layouts(source, target):
    def into_offset(x):
        return torchops.cast(x, target, out=x.new_empty(x.numel() + 1, dtype=target)[1:])

    def into_gaps(x):
        out = x.new_empty(len(x), x.shape[1] + 1, dtype=target)
        return torchops.cast(x, target, out=out[:, 1:])

    rounding = "stochastic" if target.is_floating_point else "nearest"
    compare(into_offset, data(source, 1003))
    for shape in [(37, 131), (64, 256), (300, 3)]:
        x, scale = data(source, *shape), torch.rand(shape[0], 1)
        compare(lambda x: torchops.cast(x[:, 1:], target, overflow="raise"), x)
        compare(lambda x: torchops.cast(x[:, 1::2], target), x)
        compare(lambda x: into_gaps(x[:, 1::2]), x)
        compare(lambda x, s: torchops.cast(x, target, scale=s), x, scale)
        compare(
            lambda x, s: torchops.cast(x, target, scale=s.half(), rounding=rounding, seed=1),
            x,
            scale,
        )
        for options in ({}, {"scale": 0.5, "rounding": rounding, "seed": 2}, {"scale": 2}):
            dense = {"memory_format": torch.contiguous_format, **options}
            compare(lambda x, dense=dense: torchops.cast(x.t(), target, **dense), x)
    compare(
        lambda x: torchops.cast_many([x[0], x[1:], x[:, ::2], x[:0]], target), data(source, 9, 77)
    )


def check_boxes(source, target):
    def dense(x, **options):
        return torchops.cast(x, target, memory_format=torch.contiguous_format, **options)

    def summed(x):
        out = torch.empty(x.shape, device=x.device)
        return torchops.transform(lambda a, b: a.float() + b.float(), x, x[0], out=out)

    for shape, view in [
        ((131, 257), lambda x: x.t()),
        ((701, 7, 7), lambda x: x.mT),
        ((9, 50, 64), lambda x: x[:, 3:, 13:]),
        ((6, 7, 9, 11, 13), lambda x: x[1:, ..., ::2].permute(3, 0, 4, 2, 1)),
        ((2,) * 15, lambda x: x.permute(*range(14, -1, -1))),
    ]:
        for call in (dense, functools.partial(dense, scale=0.5), summed):
            compare(lambda x, call=call, view=view: call(view(x)), data(source, *shape))


def check_random_bits(source, target):
    x = data(source, 5003)
    compare(lambda x: torchops.cast(x[:4096], target, rounding="stochastic", seed=4), x)


def check_shuffles(dtype, shape, layout):
    x, y = (data(dtype, *shape).contiguous(memory_format=layout) for _ in range(2))
    compare(lambda x: torchops.shuffle_channel(x[1:], 2), x)
    compare(lambda x: torchops.shuffle_channel(x[..., ::2], 2), x)
    compare(lambda x, y: torchops.cat_shuffle([x, y], chunks=2), x, y)
    compare(lambda x: torchops.cat_shuffle(x.chunk(2, 1)), x)
    compare(lambda x, y: torch.ops.torchops._unshuffle_split([x, y], 2), x, y)


def check_transforms():
    def fn(a, b):
        return torchops.cast(a * b, torch.bfloat16, rounding="stochastic", seed=3), a > b

    def into_last(a, b):
        outs = [
            torch.empty_like(a, dtype=t, memory_format=LAST) for t in (torch.bfloat16, torch.bool)
        ]
        return torchops.transform(fn, a, b, out=outs)

    x = data(torch.float16, 2, 3, 37, 41)
    compare(lambda a: torchops.transform(fn, a.flatten()[1:], a.flatten()[:-1]), x)
    compare(lambda a: torchops.transform(fn, a, a[0, 0, 0]), x)
    compare(lambda a: torchops.transform(fn, a, a.contiguous(memory_format=LAST)), x)
    compare(into_last, x, torch.rand(3, 1, 1))
    compare(lambda a: torchops.reference.transform(torch.neg, a), x)
    compare(torchops.reference.convert_halfs, x)
    compare(lambda a: torchops.reference.shuffle_channel(a, 3), x)
    compare(lambda a: torchops.reference.cast(a, torch.int32), data(torch.int64, 1001))


def check_lists():
    def fn(a, b, k):
        return torchops.cast(a * k + b, torch.bfloat16, rounding="stochastic", seed=3)

    def call(x, y):
        xs = [x, x.flatten()[1:], x[:, 1:], y.t(), y[:30].t(), x[0, 0], *x[:70]]
        others = [y.t(), 2.5, x[0, 1:], x, x[:, :30], x[1, 1], *[y[3, 3]] * 70]
        return torchops.transform_many(fn, xs, others, list(range(len(xs))))

    compare(call, data(torch.float16, 131, 77), data(torch.float32, 77, 131))


def check_lists_with_axes():
    """Covers batches of the row kernel: with groups in place, and with a sum of each item."""

    def run(device):
        weights = [x.to(device, copy=True) for x in first]
        optimizer = torchops.optim.AdamW8bit(weights, max_grad_norm=1.0)
        for _ in range(2):
            for p, x in zip(weights, first, strict=True):
                p.grad = x.to(device)
            optimizer.step()
        rows = torchops.transform_many(lambda x: x.softmax(-1), weights)
        return [optimizer.grad_norm, *weights, *rows]

    first = [torch.rand(shape) for shape in [(67, 63), (3, 70_001), (5,), (64, 128)] * 3]
    torch.testing.assert_close(run("cuda"), run("cpu"), rtol=1e-3, atol=1e-3, check_device=False)


def check_rows():
    """Covers every size of thread group, with cross-row reductions and with writes in place."""

    def norm(x, w, s):
        return torch.nn.functional.layer_norm(x, x.shape[-1:], w).softmax(-1) * x.shape[-1] * s

    def gated(x, w, s):
        return (x + w).tanh() * s

    def run(fn, x, w, s):
        inputs = [each.clone().requires_grad_() for each in (x, w, s)]
        y = torchops.transform(fn, *inputs)
        gradients = torch.autograd.grad(y, inputs, x)
        return [y, *gradients, torchops.transform(fn, x, w, s, out=x)]

    for length in (3, 40, 333, 2048, 3001, 20_000, 70_000, 300_001):
        rows = 3 + 20_000 // length
        inputs = [torch.rand(shape) for shape in ((rows, length), length, ())]
        for fn in (norm, gated):
            got, wanted = (
                run(fn, *(x.to(at, copy=True) for x in inputs)) for at in ("cuda", "cpu")
            )
            torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3, check_device=False)


def check_axes():
    """Covers transposed blocks with one and two rows for each thread, buffers, and merged words."""

    def fn(x, w):
        y = torch.nn.functional.group_norm(x, 3, w)
        return y, x.softmax(1) * w[:, None, None], x[..., :4:2] * x[..., 1:4:2], x.mean((0, 2))

    def run(x, w):
        inputs = [each.requires_grad_() for each in (x, w)]
        results = torchops.transform(fn, *inputs)
        return [*results, *torch.autograd.grad(results[:2], inputs, [x, x])]

    for channels, width, order in [(21, 46, LAST), (21, 45, None), (300, 46, None)]:
        x, w = torch.rand(2, channels, 47, width).half(), torch.rand(channels).half()
        x = x.contiguous(memory_format=order) if order else x
        got, wanted = (run(x.to(at, copy=True), w.to(at, copy=True)) for at in ("cuda", "cpu"))
        torch.testing.assert_close(got, wanted, rtol=1e-2, atol=1e-2, check_device=False)


def check_gathers():
    """Covers gathered rows that are aligned, odd and streamed, their sums, and the scatter-add."""

    def fn(x, index, w):
        return x[index].softmax(-1), (x[index] * w[..., None]).sum(1), x[index].sum((0, 1))

    def run(x, index, w):
        results = torchops.transform(fn, x.requires_grad_(), index, w)
        return [*results, *torch.autograd.grad(results, x, results)]

    for length in (1, 64, 333, 4096, 300_001):
        inputs = [torch.rand(5, length), torch.randint(-5, 5, (7, 3)), torch.rand(7, 3)]
        got, wanted = (run(*(x.to(at, copy=True) for x in inputs)) for at in ("cuda", "cpu"))
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3, check_device=False)


def check_quantisation():
    """Covers groups that fit in registers or do not, each kind of tile, and the general path."""

    def there_and_back(x, format, options):
        q = torchops.quantize(x, format, **options)
        return [q.data, q.scale.reshape(-1), torchops.dequantize(q)]

    schemes = [
        *(
            ("fp8", {"block": block})
            for block in ("row", "tensor", 48, 128, (128, 128), (128, 1), (-1, 1), (3, 5))
        ),
        ("mxfp4", {"rounding": "stochastic", "seed": 1}),
        ("nvfp4", {"scale_layout": "swizzled"}),
        *((format, {}) for format in ("int4", "uint4", "uint8")),
    ]
    for shape, (format, options) in itertools.product([(144, 1040), (1030, 70)], schemes):
        call = functools.partial(there_and_back, format=format, options=options)
        compare(call, data(torch.bfloat16, *shape))
        compare(call, data(torch.bfloat16, *shape[::-1]).t())


def check_both_layouts():
    """Covers tiles that end early, thread groups of each size, and an output that is buffered."""

    def both(x):
        q = torchops.quantize(x, "fp8")
        return q.data, q.data.t().contiguous()

    for shape in ((48, 72), (80, 1000), (48, 2056), (32, 14336), (33, 520)):
        compare(functools.partial(torchops.transform, both), data(torch.bfloat16, *shape))


def check_weight_copies():
    """Covers the rows that are checked, and those that are quantised again."""
    weight = data(torch.bfloat16, 37, 528).cuda().nan_to_num()
    for _ in range(3):
        found = copies.of_frozen_weight(weight, checks=True)[0]
    wanted = torchops.quantize(weight.cpu(), "fp8", scale_rounding="up").data
    assert torch.equal(found.float().cpu(), wanted.float())


def main():
    torch.manual_seed(0)
    for pair in itertools.product(DTYPES, repeat=2):
        check_pair(*pair)
    for pair in [
        *itertools.product(SIZED, repeat=2),
        (torch.int64, torch.int8),
        (torch.uint64, torch.float16),
    ]:
        check_layouts(*pair)
        check_boxes(*pair)
    for target in (dtype for dtype in DTYPES if dtype.is_floating_point):
        check_random_bits(torch.float32, target)
        check_random_bits(torch.bfloat16, target)
    shapes = [(5, 58, 7, 7), (3, 8, 4, 4), (9, 6, 1, 3)]
    for case in itertools.product(SIZED, shapes, (torch.contiguous_format, LAST)):
        check_shuffles(*case)
    check_transforms()
    check_lists()
    check_lists_with_axes()
    check_rows()
    check_axes()
    check_gathers()
    check_quantisation()
    check_both_layouts()
    check_weight_copies()
    print("every kernel agrees with the CPU")


if __name__ == "__main__":
    main()
