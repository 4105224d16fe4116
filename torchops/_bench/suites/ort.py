"""Times `torchops.ort.Session` beside ONNX Runtime's `InferenceSession.run` and `IOBinding`.

The cases run on the GPU only if onnxruntime-gpu is installed.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchops._bench.case import OURS, Call, Case, Config, Workload
from torchops._bench.workloads import ort_models
from torchops._bench.workloads.ort_models import cache_shape
from torchops._ort.runtime import onnxruntime
from torchops.ort import Session, to_onnx_dtype

RUN = "InferenceSession.run"
BINDING = "IOBinding"

_MIB = 2**20
_CACHES, _PAST, _LAYERS, _TOKENS = 64, 15, 8, 32

Feeds = dict[str, Tensor]
# A runner runs the model on its feeds. It also gets the results' shapes, which IOBinding needs.
Runner = Callable[[Feeds, dict[str, Any]], Feeds]


def cases(config: Config) -> Iterator[Case]:
    on_gpu = config.cuda and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    device = config.device if on_gpu else torch.device("cpu")
    size, batch = (256, 32) if on_gpu else (64, 1)
    yield Case("tiny graph", partial(_tiny, config, device))
    yield Case(f"decoder step, {_CACHES} KV tensors", partial(_step, device))
    yield Case(f"decoder loop, {_TOKENS} tokens", partial(_loop, device))
    yield Case(f"convolutions, batch {batch}", partial(_images, device, batch))
    rows = (1 if config.quick else size) * _MIB // 16
    yield Case(f"{size} MiB in and out", partial(_large, device, rows))


def _tiny(config: Config, device: torch.device) -> Workload:
    feeds, calls = {"x": torch.randn(4, 4, device=device)}, 1000 if config.quick else 100_000
    job = partial(_once, feeds, {"y": (4, 4)})
    return _workload(ort_models.relu(), device, job, growth_bytes=partial(_growth, calls))


def _large(device: torch.device, rows: int) -> Workload:
    job = partial(_once, {"x": torch.randn(rows, 4, device=device)}, {"y": (rows, 4)})
    return _workload(ort_models.relu(), device, job, copied_bytes=_copied)


def _images(device: torch.device, batch: int) -> Workload:
    feeds = {"x": torch.randn(batch, 3, 224, 224, device=device)}
    job = partial(_once, feeds, {"features.512": (batch, 512, 7, 7)})
    return _workload(ort_models.convolving(), device, job)


def _step(device: torch.device) -> Workload:
    shapes = {f"present.{at}": cache_shape(_PAST + 1) for at in range(_CACHES)}
    return _workload(
        ort_models.appending(_CACHES), device, partial(_once, _pasts(_CACHES, device), shapes)
    )


def _loop(device: torch.device) -> Workload:
    start, caches = _pasts(2 * _LAYERS, device), range(2 * _LAYERS)
    renamed = {"next": "token"} | {f"present.{at}": f"past.{at}" for at in caches}

    def decode(run: Runner) -> Feeds:
        feeds = start
        for length in range(_PAST + 1, _PAST + 1 + _TOKENS):
            results = run(
                feeds, dict.fromkeys(renamed, cache_shape(length)) | {"next": cache_shape(1)}
            )
            feeds = {renamed[name]: y for name, y in results.items()}
        return feeds

    return _workload(ort_models.attending(_LAYERS), device, decode)


def _pasts(count: int, device: torch.device) -> Feeds:
    lengths = {"token": 1} | {f"past.{at}": _PAST for at in range(count)}
    return {name: torch.randn(cache_shape(n), device=device) for name, n in lengths.items()}


def _once(feeds: Feeds, shapes: dict[str, Any], run: Runner) -> Feeds:
    return run(feeds, shapes)


def _workload(
    model: bytes,
    device: torch.device,
    job: Callable[[Runner], Feeds],
    **metrics: Callable[[Call], float],
) -> Workload:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Idle thread pools spin, and would slow the next contender.
    # The peers keep ONNX Runtime's default of TF32 products, so ours asks for the same work.
    tf32: list[Any] = [("CUDAExecutionProvider", {"use_tf32": 1}), "CPUExecutionProvider"]
    session = Session(
        model, device, options=options, providers=tf32 if device.type == "cuda" else None
    )
    # The peers use the same session, and so the same pages of the same arena.
    plain, names = session._session, list(session.outputs)
    target = (device.type, session._device.index or 0, to_onnx_dtype(torch.float32))

    def run(feeds: Feeds, shapes: object) -> Feeds:
        arrays = plain.run(names, {name: x.numpy() for name, x in feeds.items()})
        return dict(zip(names, map(torch.from_numpy, arrays), strict=True))

    def bind(feeds: Feeds, shapes: dict[str, Any]) -> Feeds:
        """Runs a hand-written IOBinding, which checks nothing and does not wait for its inputs."""
        binding = plain.io_binding()
        for name, x in feeds.items():
            binding.bind_input(name, *target, x.shape, x.data_ptr())
        results = {name: torch.empty(shape, device=device) for name, shape in shapes.items()}
        for name, y in results.items():
            binding.bind_output(name, *target, y.shape, y.data_ptr())
        plain.run_with_iobinding(binding)
        return results

    runners: dict[str, Runner] = {OURS: lambda feeds, shapes: session.run(feeds), BINDING: bind}
    runners |= {RUN: run} if device.type == "cpu" else {}
    calls = {name: partial(job, runner) for name, runner in runners.items()}

    def check() -> None:
        ours, *others = (call() for call in calls.values())
        torch.testing.assert_close([ours] * len(others), others, rtol=0, atol=0)

    found = {name: partial(find, calls[OURS]) for name, find in metrics.items()}
    return Workload(calls, check, clock="wall", record_extra_bytes=False, metrics=found)


def _growth(calls: int, call: Call) -> float:
    """Returns the resident bytes that the process gains in `calls` calls, once it is warm."""

    def resident_after(count: int) -> int:
        for _ in range(count):
            call()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_after(1000)
    return max(0, resident_after(calls) - before)


def _copied(call: Call) -> float:
    """Returns the bytes that torch's operators write in a call. Any copy would be among them."""
    with _Writes() as writes:
        call()
    return float(writes.total)


class _Writes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not func.is_view:
            self.total += result.nbytes
        return result
