"""Tests ort.Session on CUDA. Most of these tests need onnxruntime-gpu."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import onnx_models as models
from helpers.onnx_models import onnxruntime, session, unary

from torchops._extension import native
from torchops._ort import providers
from torchops._ort.runtime import ort_device

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def needs_provider(test):
    return models.ON_CUDA[0](models.ON_CUDA[1](test))


@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"providers": [CUDA, CPU]}])
def test_missing_provider_is_an_error(monkeypatch, arguments):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    with pytest.raises(RuntimeError, match=f"no {CUDA}.*install onnxruntime-gpu"):
        session(unary(), **arguments)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_provider_that_does_not_start_is_an_error(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda self: [CPU])
    with pytest.raises(RuntimeError, match=f"could not start {CUDA}"):
        session(unary(), providers=[CUDA, CPU])


def test_cuda_device_needs_a_cuda_provider():
    with pytest.raises(ValueError, match=f"providers must hold {CUDA}"):
        session(unary(), "cuda", providers=[CPU])


def test_onnx_runtimes_cuda_graphs_are_refused():
    with pytest.raises(ValueError, match="enable_cuda_graph"):
        session(unary(), "cuda", providers=[(CUDA, {"enable_cuda_graph": True})])


def test_float32_products_are_as_precise_as_torchs():
    def option(given):
        providers.follow_torchs_precision(chosen := {CUDA: given})
        return str(chosen[CUDA]["use_tf32"])

    assert (option({}), option({"use_tf32": 1})) == ("0", "1")
    torch.set_float32_matmul_precision("high")
    try:
        assert (option({}), option({"use_tf32": 0})) == ("1", "0")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_provider_gets_the_device_index_and_the_stream():
    chosen = {CUDA: {"use_tf32": 0}, CPU: {}}
    providers.set_device(chosen, 3, 4096)
    assert chosen == {
        CUDA: {"use_tf32": 0, "device_id": "3", "user_compute_stream": "4096"},
        CPU: {},
    }
    assert ort_device(torch.device("cuda", 3)).device_id() == 3
    for option in ("device_id", "user_compute_stream"):
        with pytest.raises(ValueError, match=option):
            providers.set_device({CUDA: {option: 1}}, 3, 4096)


@needs_provider
@pytest.mark.parametrize("source", ["cpu", "cuda:0"])
def test_results_are_on_the_sessions_device(source):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    x = torch.randn(5, 8, device=source)[:, :5]
    y = session(unary("Neg"), device)(x=x)["y"]
    assert y.device == device
    assert torch.equal(y.cpu(), -x.cpu())
    assert torch.cuda.current_device() == 0


@needs_provider
def test_device_that_does_not_exist():
    with pytest.raises(ValueError, match="device must be below"):
        session(unary(), f"cuda:{torch.cuda.device_count()}")


@needs_provider
def test_threads_are_ordered_with_their_own_streams():
    run = session(unary("Neg"), "cuda", strict=True)

    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, kept = torch.zeros(1 << 20, device="cuda"), []
            for step in range(1, 6):
                torch.cuda._sleep(5_000_000)
                kept.append((run(x=x.fill_(thread * step))["y"] + 1, 1 - thread * step))
            return all(y.eq(expected).all() for y, expected in kept)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@needs_provider
def test_kv_cache_in_place():
    run = session(models.kv_cache(), "cuda")
    cache, rows = torch.zeros(5, 4, device="cuda"), torch.randn(5, 4, device="cuda")
    for step in range(5):
        feeds = {"past": cache, "position": torch.tensor([[step]]), "row": rows[step : step + 1]}
        run.run(feeds, out={"present": cache})
    assert torch.equal(cache, rows)


@needs_provider
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_is_refused():
    run, x = session(unary(), "cuda"), torch.ones(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="captured"):
        run(x=x)


def transposing(dtype):
    step = models.node("Transpose", ["x"], ["y"], perm=[0, 2, 1, 3])
    return models.model([step], [models.value("x", dtype)], [models.value("y", dtype)])


@needs_provider
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("offset", [1, 3])
def test_misaligned_tensors_are_copied_or_refused(dtype, offset):
    x = torch.arange(240 + offset, dtype=dtype, device="cuda")[offset:].view(2, 3, 5, 8)
    memory = torch.zeros(241 + offset, dtype=dtype, device="cuda")
    out, run = memory[offset:-1].view(2, 5, 3, 8), session(transposing(dtype), "cuda")
    strict = session(transposing(dtype), "cuda", strict=True)
    for feed, written in ((x, None), (x.clone(), {"y": out})):
        with pytest.raises(ValueError, match="is not aligned to"):
            strict.run([feed], out=written)
    assert not memory.any() and torch.equal(run(x)["y"], x.transpose(1, 2))
    assert run.run([x], out={"y": out})["y"] is out and out._version > 0
    assert torch.equal(out, x.transpose(1, 2)) and not memory[:offset].any() and memory[-1] == 0


@needs_provider
def test_a_misaligned_cache_in_place():
    run, cache = session(models.kv_cache(), "cuda"), torch.ones(13, device="cuda")[1:].view(3, 4)
    run.run([cache, torch.tensor([[1]]), torch.zeros(1, 4)], out={"present": cache})
    assert cache[:, 0].tolist() == [1, 0, 1]


@needs_provider
def test_results_are_not_copied_and_outlive_their_session():
    run, x = session(unary("Neg"), "cuda"), torch.ones(1 << 22, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = [run(x.fill_(step))["y"] for step in range(4)]
    assert torch.cuda.max_memory_allocated() == before
    del run
    gc.collect()
    assert [y.unique().tolist() for y in results] == [[0], [-1], [-2], [-3]]


@needs_provider
@pytest.mark.parametrize("size", [4, 1 << 23])
def test_a_dropped_result_is_not_reused_under_a_kernel_that_reads_it(size):
    run, x, side = (
        session(unary("Neg"), "cuda"),
        torch.ones(size, device="cuda"),
        torch.cuda.Stream(),
    )
    y = run(x)["y"]
    with torch.cuda.stream(side):
        torch.cuda._sleep(400_000_000)
        copy = y.clone()
    del y
    addresses = {run(x.fill_(2))["y"].data_ptr() for _ in range(600)}
    side.synchronize()
    assert copy.unique().tolist() == [-1] and len(addresses) <= (3 if size > 4 else 300)


@needs_provider
def test_outputs_that_are_inputs_or_constants_are_safe_to_write():
    graph = models.model(
        [models.node("Identity", ["x"], ["y"]), models.node("Shape", ["x"], ["shape"])],
        [models.value("x")],
        [*map(models.value, "xyc"), models.value("shape", torch.int64)],
        [models.constant("c", torch.full((3,), 7.0))],
    )
    run, x = session(graph, "cuda"), torch.ones(3, device="cuda")
    for _ in range(2):
        results = run(x)
        assert [y.tolist() for y in results.values()] == [[1] * 3, [1] * 3, [7] * 3, [3]]
        for y in results.values():
            assert y.is_cuda
            y.zero_()


def test_freeing_an_adopted_tensor_hands_back_the_owner_of_its_memory():
    owner, retired = torch.arange(6.0), []
    row = native.adopt(owner.data_ptr(), [2, 3], owner.dtype, owner.device, owner, retired)[1]
    assert row.tolist() == [3, 4, 5] and not retired
    del row
    assert len(retired) == 1 and retired[0] is owner
