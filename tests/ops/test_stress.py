"""Tests sizes past 2^31 and 2^32 elements, and every float32 value. Needs a GPU with 48 GiB."""

import math

import pytest
import torch
from helpers import oracle, quantize_oracle

import torchops

pytestmark = [pytest.mark.stress, pytest.mark.cuda]

F16 = torch.float16
PERIOD = 251  # a prime, so an index that wraps at a power of two reads a different value
CHUNK = 1 << 28
# These shapes have a little over 2^31 and 2^32 elements.
SHAPES = {"2^31": (32_771, 65_539), "2^32": (65_541, 65_539), "2^32_aligned": (65_664, 65_536)}
past_the_limits = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.fixture(autouse=True)
def free_memory():
    if torch.cuda.get_device_properties(0).total_memory < 48 << 30:
        pytest.skip("needs a GPU with 48 GiB")
    yield
    torch.cuda.empty_cache()


def counting(*shape, dtype=torch.uint8, start=0):
    count = math.prod(shape)
    period = ((torch.arange(PERIOD, device="cuda") + start) % PERIOD).to(dtype)
    return period.expand(count // PERIOD + 1, PERIOD).contiguous().view(-1)[:count].view(shape)


def arranged(shape, arrangement):
    rows, columns = shape
    return {
        "dense": lambda: counting(rows, columns),
        "offset": lambda: counting(rows * columns + 1)[1:].view(shape),
        "strided": lambda: counting(rows, columns, 2)[..., 1],
        "padded": lambda: counting(rows, columns + 16)[:, :columns],
        "transposed": lambda: counting(columns, rows).t(),
    }[arrangement]()


every_arrangement = pytest.mark.parametrize(
    "arrangement", ["dense", "offset", "strided", "padded", "transposed"]
)


def assert_equal_in_chunks(got, expected, *sources, dim=None):
    """Compares `got` with `expected(*sources)`, in chunks small enough for torch to compute."""
    dim = max(range(got.dim()), key=got.size) if dim is None else dim
    step = max(1, CHUNK // (got.numel() // got.shape[dim]))
    chunks = zip(*(x.split(step, dim) for x in (got, *sources)), strict=True)
    wrong = [
        i for i, (chunk, *rest) in enumerate(chunks) if not torch.equal(chunk, expected(*rest))
    ]
    assert not wrong, f"chunks of {step} along dimension {dim}"


def blank(shape, dtype=F16):
    return torch.full(shape, -1, dtype=dtype, device="cuda")


@past_the_limits
@every_arrangement
def test_cast(shape, arrangement):
    x = arranged(shape, arrangement)
    assert_equal_in_chunks(torchops.cast(x, F16, out=blank(shape)), torch.Tensor.half, x)


@past_the_limits
@pytest.mark.parametrize("arrangement", ["dense", "transposed"])
def test_scaled_cast(shape, arrangement):
    x = arranged(shape, arrangement)
    for scale in (counting(shape[0], 1, dtype=torch.float32), counting(shape[1], dtype=F16)):
        got = torchops.cast(x, F16, scale=scale, out=blank(shape))
        assert_equal_in_chunks(
            got, lambda x, scale: (x.float() * scale).half(), x, scale.expand(shape)
        )
        del got


@past_the_limits
def test_convert_halfs_and_cast_many(shape):
    x = counting(*shape, dtype=F16, start=1)
    assert_equal_in_chunks(torchops.convert_halfs(x, torch.uint8), torch.Tensor.byte, x)
    assert_equal_in_chunks(torchops.reference.convert_halfs(x, torch.uint8), torch.Tensor.byte, x)
    tensors = [x[0], x, x[:, 1:], x[-1]]
    outs = [blank(each.shape, torch.int16) for each in tensors]
    for got, each in zip(torchops.cast_many(tensors, torch.int16, out=outs), tensors, strict=True):
        assert_equal_in_chunks(got, torch.Tensor.short, each)


def test_reference_cast():
    x = counting(2**31 + 3, dtype=torch.int32)
    assert_equal_in_chunks(torchops.reference.cast(x, torch.int64), torch.Tensor.long, x)


def test_few_elements_far_apart():
    x = counting(2**32 + 2**20).as_strided((3, 4, 130), (2**31 + 1, 1000, 1))
    expected = torch.stack([row.clone() for row in x])
    assert torch.equal(torchops.cast(x, F16), expected.half())
    assert torch.equal(torchops.shuffle_channel(x, 2), expected[:, [0, 2, 1, 3]])
    assert torch.equal(torchops.transform(torch.add, x, x), expected + expected)
    torchops.cast(expected // 2, torch.uint8, out=x)
    assert torch.equal(torch.stack([row.clone() for row in x]), expected // 2)


@pytest.mark.parametrize("position", [2**31 + 1, 2**32 + 5])
def test_raise_names_a_large_index(position):
    x = torch.zeros(2**32 + 9, dtype=torch.uint8, device="cuda")
    x[position] = x[-1] = 200
    with pytest.raises(ValueError, match=f"200 at index {position},"):
        torchops.cast(x, torch.int8, overflow="raise")


@pytest.mark.parametrize("fused", [False, True])
def test_random_bits_do_not_repeat(fused):
    def stochastic(x):
        return torchops.cast(x, torch.float8_e4m3fn, rounding="stochastic", seed=1)

    x = torch.full((2**32 + 2**20,), 1.0625, dtype=F16, device="cuda")
    got = (torchops.transform(stochastic, x) if fused else stochastic(x)).view(torch.uint8)
    for start in (2**31, 2**32):
        chunk = got[start : start + 2**20]
        assert chunk.unique().tolist() == [0x38, 0x39]
        assert 0.49 < (chunk == got[: 2**20]).float().mean() < 0.51


def blend(x, y):
    return x * 3 + y


@past_the_limits
@every_arrangement
def test_transform(shape, arrangement):
    x = arranged(shape, arrangement)
    y = x if arrangement == "dense" else counting(shape[1], start=7)
    got = torchops.transform(blend, x, y, out=torch.zeros(shape, dtype=x.dtype, device="cuda"))
    assert_equal_in_chunks(got, blend, x, y.expand(shape))


@past_the_limits
@every_arrangement
def test_transform_many(shape, arrangement):
    xs = [counting(5), arranged(shape, arrangement), counting(3, 700)]
    outs = [torch.zeros(x.shape, dtype=x.dtype, device="cuda") for x in xs]
    for got, x in zip(torchops.transform_many(blend, xs, xs, out=outs), xs, strict=True):
        assert_equal_in_chunks(got, blend, x, x)


def test_reference_transform():
    x = counting(2**32 + 3)
    assert_equal_in_chunks(torchops.reference.transform(blend, x, x), blend, x, x)


def images(shape, arrangement, start=0):
    n, c, h, w = shape
    if arrangement == "channels_last":
        return counting(n, h, w, c, start=start).permute(0, 3, 1, 2)
    if arrangement == "strided":
        return counting(*shape, 2, start=start)[..., 1]
    return counting(*shape, start=start)


# Each has a little over 2^31 elements.
IMAGES = {
    "many": (377_813, 116, 7, 7),
    "large": (3, 12, 7_724, 7_724),
    "one": (1, 4, 23_171, 23_171),
}
every_image_arrangement = pytest.mark.parametrize(
    "arrangement", ["contiguous", "channels_last", "strided"]
)


@pytest.mark.parametrize("shape", IMAGES.values(), ids=IMAGES)
@pytest.mark.parametrize("factor", [1, 2], ids=["2^31", "2^32"])
@every_image_arrangement
def test_shuffle_channel(shape, factor, arrangement):
    x = images((shape[0], shape[1] * factor, *shape[2:]), arrangement)
    shuffles = [torchops.shuffle_channel]
    if arrangement == "contiguous":
        shuffles.append(torchops.reference.shuffle_channel)
    for shuffle in shuffles:
        got = shuffle(x, 2)
        for group, half in enumerate(x.chunk(2, 1)):
            assert_equal_in_chunks(got[:, group::2], lambda x: x, half)
        got.zero_()  # the next result may be given this memory


@pytest.mark.parametrize("shape", IMAGES.values(), ids=IMAGES)
@pytest.mark.parametrize("chunks", [1, 2])
@every_image_arrangement
def test_cat_shuffle_and_its_inverse(shape, chunks, arrangement):
    parts = [images(shape, arrangement, start) for start in (0, 100)]
    results = torchops.cat_shuffle(parts, chunks=chunks)
    for index, part in enumerate(parts):
        for result, source in zip(results, part.chunk(chunks, 1), strict=True):
            assert_equal_in_chunks(result[:, index::2], lambda x: x, source)
    for got, part in zip(torch.ops.torchops._unshuffle_split(results, 2), parts, strict=True):
        assert_equal_in_chunks(got, lambda x: x, part)


def test_large_tensors_on_the_cpu():
    x = counting(*SHAPES["2^32"])
    on_cpu = x.cpu()
    for call in (
        lambda x: torchops.cast(x, torch.int8, overflow="saturate"),
        lambda x: torchops.cast(x.t(), torch.int8, memory_format=torch.contiguous_format),
        lambda x: torchops.shuffle_channel(x.view(3, 21_847, -1), 7),
        lambda x: torchops.transform(blend, x, x[0]),
    ):
        assert_equal_in_chunks(call(on_cpu).cuda(), lambda x: x, call(x))


@pytest.mark.parametrize(
    "shape", [*SHAPES.values(), (2**31 + 77, 2), (2**25 + 3, 72), (1, 2**32 + 9)], ids=str
)
def test_rows(shape):
    def fn(x):
        return x ^ x.sum(-1, keepdim=True, dtype=torch.uint8)

    x = counting(*shape)
    got = torchops.transform(fn, x)
    if shape[0] > 1:
        return assert_equal_in_chunks(got, fn, x, dim=0)
    total = sum(int(chunk.sum()) for chunk in x[0].split(CHUNK))
    assert_equal_in_chunks(got[0], lambda x: x ^ total % 256, x[0])


@pytest.mark.parametrize("shape", [SHAPES["2^31"], (2**25 + 3, 72)], ids=str)
def test_the_gradient_of_a_bias(shape):
    x = counting(*shape).bitwise_and_(1).to(F16)
    bias = torch.zeros(shape[1], device="cuda", requires_grad=True)
    y = torchops.transform(lambda x, bias: (x + bias).to(F16), x, bias)
    (got,) = torch.autograd.grad(y, bias, x)
    expected = sum(chunk.sum(0, dtype=torch.float64) for chunk in x.split(CHUNK // shape[1]))
    assert torch.equal(got, expected.float())


@pytest.mark.parametrize("dtype", oracle.NARROW_FLOATS, ids=oracle.name)
def test_every_float32_converts_alike_on_cpu_and_cuda(dtype):
    count, word = 1 << 26, oracle.WORDS[dtype.itemsize]
    on_cpu = torch.empty(count, dtype=torch.int32, pin_memory=True)
    from_cpu = torch.empty(count, dtype=word, pin_memory=True)
    for start in range(-(2**31), 2**31, count):
        patterns = (torch.arange(count, device="cuda") + start).int()
        on_cpu.copy_(patterns)
        for overflow in ("default", "saturate"):
            x = patterns.view(torch.float32)
            got = torchops.cast(x, dtype, overflow=overflow)
            torchops.cast(on_cpu.view(x.dtype), dtype, overflow=overflow, out=from_cpu.view(dtype))
            expected = from_cpu.cuda()
            both_nan = x.isnan() & got.float().isnan() & expected.view(dtype).float().isnan()
            wrong = torch.where(x.isnan(), ~both_nan, got.view(word) != expected)
            assert not wrong.any(), (
                overflow,
                [hex(p % 2**32) for p in patterns[wrong][:4].tolist()],
            )


@pytest.mark.parametrize(
    ("format", "block"),
    [("fp8", "row"), ("fp8", "tensor"), ("int8", (128, 128)), ("fp8", (3, 5)), ("mxfp4", None)],
    ids=str,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_quantize(format, block, transposed):
    """Compares over 2^32 elements with parts that each hold whole blocks and the largest value."""
    shape = (65_664, 65_540)
    x = counting(*shape[::-1], dtype=F16).t() if transposed else counting(*shape, dtype=F16)
    q = torchops.quantize(x, format, block=block)
    back = torchops.dequantize(q, F16)
    for first in range(0, len(x), 3840):
        rows = slice(first, first + 3840)
        part = torchops.quantize(x[rows].contiguous(), format, block=block)
        assert torch.equal(q.data[rows].view(torch.uint8), part.data.view(torch.uint8))
        assert torch.equal(back[rows], torchops.dequantize(part, F16))


@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "int8"])
def test_quantize_divides_with_correct_rounding(format):
    """Covers every float32 mantissa of a scale, with elements next to the ties between codes."""
    dtype, table, _ = quantize_oracle.FORMATS[format]
    ties = torch.tensor((table[1:] + table[:-1]) / 2, dtype=torch.float32, device="cuda")
    largest = (torch.arange(2**23, dtype=torch.int32, device="cuda") + (127 << 23)).view(
        torch.float32
    )[:, None]
    scale = largest / torch.tensor(table[-1], dtype=torch.float32, device="cuda")
    for step in (-1, 0, 1):
        near = ((ties * scale).view(torch.int32) + step).view(torch.float32)
        x = torch.cat([near, largest], -1)
        q, wanted = torchops.quantize(x, format), x / scale
        wanted = (wanted.round() if format == "int8" else wanted).to(dtype)
        assert torch.equal(q.scale, scale)
        assert torch.equal(q.data.view(torch.uint8), wanted.view(torch.uint8))
