"""Sessions on CUDA. Most of these need onnxruntime-gpu."""

from concurrent.futures import ThreadPoolExecutor

import onnx_models as models
import pytest
import torch
from onnx_models import onnxruntime, session, unary

from torchops._ort import providers
from torchops._ort.runtime import ort_device

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def needs_provider(test):
    missing = CUDA not in onnxruntime.get_available_providers()
    reason = "this ONNX Runtime has no CUDA provider: install onnxruntime-gpu"
    return pytest.mark.cuda(pytest.mark.skipif(missing, reason=reason)(test))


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


def test_provider_gets_the_device_index_and_the_stream():
    chosen = {CUDA: {"use_tf32": 0}, CPU: {}}
    providers.place(chosen, 3, 4096)
    assert chosen == {
        CUDA: {"use_tf32": 0, "device_id": "3", "user_compute_stream": "4096"},
        CPU: {},
    }
    assert ort_device(torch.device("cuda", 3)).device_id() == 3
    for option in ("device_id", "user_compute_stream"):
        with pytest.raises(ValueError, match=option):
            providers.place({CUDA: {option: 1}}, 3, 4096)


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
