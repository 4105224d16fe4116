"""Tests every operator with CUDA streams, graphs and threads, and that none syncs the host."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import oracle

import torchops

pytestmark = pytest.mark.cuda

SHAPE = (4, 24, 14, 14)
SPIN_CYCLES = 20_000_000  # This is long enough for work on another stream to overtake.


def affine(x, y):
    return x * 2 + y


def weighted(x, w):
    return (x - x.amax(-1, keepdim=True)) * w


def weight_gradient(x):
    x = x.round().clamp(-4, 4)  # Sums of small integers are exact.
    w = torch.ones_like(x[0, 0, 0]).requires_grad_()
    return torch.autograd.grad(torchops.transform(weighted, x, w), w, x)


def stochastic(x):
    return torchops.cast(x, torch.bfloat16, rounding="stochastic")


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def halves(x):
    return torch.empty_like(x, dtype=torch.float16)


# Each call takes a float32 tensor of SHAPE, and gives the same bits on every device.
CALLS = {
    "cast": lambda x: torchops.cast(x, torch.float16),
    "cast_out": lambda x: torchops.cast(x, torch.float16, out=halves(x)),
    "cast_strided": lambda x: torchops.cast(x[..., ::3], torch.int8),
    "cast_layout": lambda x: torchops.cast(x, torch.float16, memory_format=torch.channels_last),
    "cast_number_scale": lambda x: torchops.cast(x, torch.float8_e4m3fn, scale=3.0),
    "cast_device_scale": lambda x: torchops.cast(x, torch.float16, scale=x[0, 0, 0, 0]),
    "cast_row_scale": lambda x: torchops.cast(x, torch.float16, scale=x[..., :1]),
    "cast_seed": lambda x: torchops.cast(x, torch.bfloat16, rounding="stochastic", seed=3),
    "cast_device_seed": lambda x: torchops.cast(
        x, torch.bfloat16, rounding="stochastic", seed=x.new_full((), 3, dtype=torch.int64)
    ),
    "cast_many": lambda x: torchops.cast_many([*x.flatten(0, 1), x.mT, x.half()], torch.bfloat16),
    "cast_many_scales": lambda x: torchops.cast_many([x, x], torch.int8, scale=[2, x[0, 0, 0, 0]]),
    "convert_halfs": lambda x: torchops.convert_halfs(x.half()),
    "shuffle_channel": lambda x: torchops.shuffle_channel(x, 3),
    "shuffle_channels_last": lambda x: torchops.shuffle_channel(last(x), 3),
    "shuffle_strided": lambda x: torchops.shuffle_channel(x[..., ::2], 3),
    "cat_shuffle": lambda x: torchops.cat_shuffle(last(x).chunk(2, 1), chunks=2),
    "cat_shuffle_many": lambda x: torchops.cat_shuffle(x.chunk(24, 1)),
    "transform": lambda x: torchops.transform(affine, x, x[0]),
    "transform_number": lambda x: torchops.transform(affine, x, 0.5),
    "transform_out": lambda x: torchops.transform(affine, x, x, out=torch.empty_like(x)),
    "transform_many": lambda x: torchops.transform_many(affine, [x, x.mT, x[0, 0]], x[0, 0, 0, 0]),
    "transform_rows": lambda x: torchops.transform(weighted, x, x[0]),
    "transform_long_row": lambda x: torchops.transform(weighted, x.flatten(), 2),
    "transform_cross_row_reduction": weight_gradient,
    "reference_cast": lambda x: torchops.reference.cast(x.long(), torch.int32),
    "reference_halfs": lambda x: torchops.reference.convert_halfs(x.half()),
    "reference_shuffle": lambda x: torchops.reference.shuffle_channel(x, 3),
}
DRAWS = {
    "cast": stochastic,
    "cast_many": lambda x: torchops.cast_many([x, x], torch.bfloat16, rounding="stochastic")[1],
    "transform": lambda x: torchops.transform(stochastic, x),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def sample():
    return torch.randn(SHAPE) * 20


def assert_same(got, expected):
    got, expected = ([x] if isinstance(x, torch.Tensor) else x for x in (got, expected))
    for a, b in zip(got, expected, strict=True):
        assert a.is_cuda
        oracle.assert_same(a, b)


def captured(call, *args):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(*args)
    return graph, result


@every_call
def test_runs_on_the_current_stream(call):
    values = sample()
    source, x = values.cuda(), torch.zeros(SHAPE, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        call(x)  # loading a kernel or allocating could synchronise the device
        torch.cuda._sleep(SPIN_CYCLES)
        result = call(x.copy_(source))
    torch.cuda.synchronize()
    assert_same(result, call(values))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    "call", [*CALLS.values(), *DRAWS.values()], ids=[*CALLS, *(f"{name}_drawn" for name in DRAWS)]
)
def test_never_waits_for_the_gpu(call):
    x = sample().cuda()
    torch.manual_seed(1)
    expected = call(x)
    torch.manual_seed(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = call(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(result, expected)


@every_call
def test_graph_replays_on_new_values(call):
    x = sample().cuda()
    call(x)
    graph, result = captured(call, x)
    for values in (sample(), sample()):
        x.copy_(values)
        graph.replay()
        assert_same(result, call(values))


@pytest.mark.parametrize("call", DRAWS.values(), ids=DRAWS)
def test_each_replay_draws_new_random_bits(call):
    x = torch.full((1 << 16,), 1 + 2**-8, device="cuda")
    call(x)
    graph, result = captured(call, x)
    replays = []
    for seed in (5, None, 5):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        replays.append(result.clone())
    assert 0.48 < (replays[0] != replays[1]).float().mean() < 0.52
    assert torch.equal(replays[0], replays[2])


def test_graph_reads_a_device_seed_on_replay():
    def call(x, seed):
        return torchops.cast(x, torch.bfloat16, rounding="stochastic", seed=seed)

    values, seed = sample(), torch.zeros((), dtype=torch.int64, device="cuda")
    x = values.cuda()
    graph, result = captured(call, x, seed)
    for step in (1, 2):
        seed.fill_(step)
        graph.replay()
        assert_same(result, call(values, step))


def test_raise_is_refused_during_capture():
    def call(x):
        with pytest.raises(ValueError, match="graph capture"):
            torchops.cast(x, torch.int8, overflow="raise")
        return torchops.cast(x, torch.int8)

    x = sample().cuda()
    graph, result = captured(call, x)
    graph.replay()
    assert_same(result, oracle.cast(x, torch.int8))


def test_first_use_of_a_transform_during_capture():
    def used_nowhere_else(x):
        return torch.where(x.abs() > 7, (-x).floor(), x.ceil()).abs() - x

    x = sample().cuda()
    graph, result = captured(torchops.transform, used_nowhere_else, x)
    graph.replay()
    assert_same(result, used_nowhere_else(x))


def test_forward_and_backward_in_a_graph():
    def gradient(x):
        x = x.detach().requires_grad_()
        y = torchops.shuffle_channel(torchops.cast(x, torch.float64, scale=2), 3)
        y = torchops.transform(affine, *torchops.cat_shuffle([y, y], chunks=2))
        return torch.autograd.grad(y, x, y.detach())

    x, values = sample().cuda(), sample()
    gradient(x)
    graph, result = captured(gradient, x)
    x.copy_(values)
    graph.replay()
    assert_same(result, gradient(values))


def test_threads_with_streams_of_their_own():
    inputs = [sample() for _ in range(8)]
    start = threading.Barrier(len(inputs))

    def work(values):
        start.wait(60)
        with torch.cuda.stream(torch.cuda.Stream()):
            x = values.cuda()
            for _ in range(10):
                results = [call(x) for call in CALLS.values()]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(len(inputs)) as pool:
        for values, results in zip(inputs, list(pool.map(work, inputs)), strict=True):
            for result, call in zip(results, CALLS.values(), strict=True):
                assert_same(result, call(values))


@pytest.mark.parametrize("name", ["cast", "transform_out"])
def test_first_cuda_call_of_a_thread(name):
    values = sample()
    x = values.cuda()
    CALLS[name](x)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(CALLS[name], x).result(), CALLS[name](values))


@pytest.mark.parametrize(
    "too_large",
    [
        lambda x: torchops.cast(x, torch.float64),
        lambda x: torchops.cast_many([x[0, 0, 0], x], torch.float64),
        lambda x: torchops.shuffle_channel(x, 2),
        lambda x: torchops.cat_shuffle([x, x]),
        lambda x: torchops.transform(affine, x, x),
    ],
    ids=["cast", "cast_many", "shuffle_channel", "cat_shuffle", "transform"],
)
def test_works_after_running_out_of_memory(too_large):
    with pytest.raises(torch.OutOfMemoryError):
        too_large(torch.ones((), device="cuda").expand(1024, 1024, 1024, 1024))
    values = sample()
    for call in CALLS.values():
        assert_same(call(values.cuda()), call(values))


@pytest.mark.parametrize(
    "call",
    [
        stochastic,
        lambda x: torchops.cast(x.mT, torch.float16, memory_format=torch.contiguous_format),
        lambda x: torchops.cast(x[..., ::2], torch.float16, scale=x[..., :1], overflow="raise"),
        lambda x: torchops.cast_many([x.mT], torch.float16)[0],
        lambda x: torchops.shuffle_channel(x.mT, 2),
        lambda x: torchops.cat_shuffle(x.chunk(2, 1)),
        lambda x: torchops.transform(affine, x.mT, x[0]),
    ],
)
def test_allocates_only_the_output(call):
    x = torch.randn(4, 16, 128, 128, device="cuda")
    call(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = call(x)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= result.nbytes + 4096


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torchops.cast(x, x.dtype, out=x.cpu()),
        lambda x: torchops.cast(x, x.dtype, scale=x.cpu()),
        lambda x: torchops.cast(x.cpu(), x.dtype, scale=x[0, 0]),
        lambda x: torchops.cast(x.cpu(), torch.half, rounding="stochastic", seed=x.long()[0, 0]),
        lambda x: torchops.cast_many([x, x.cpu()], x.dtype),
        lambda x: torchops.cat_shuffle([x, x.cpu()]),
    ],
)
def test_mixed_devices_are_refused(call):
    with pytest.raises(ValueError, match="device"):
        call(torch.ones(2, 2, device="cuda"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_call
def test_runs_on_the_device_of_the_tensor(call):
    values = sample()
    assert_same(call(values.to("cuda:1")), call(values))
    assert torch.cuda.current_device() == 0
