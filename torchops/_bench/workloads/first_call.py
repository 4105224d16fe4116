"""Times a kernel's first call, taking each sample in a fresh process with empty caches.

The processes start together, because importing torch takes far longer than what is timed. Each
warms up the device, and then waits for its turn.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import torchops
from torchops._bench import data, timing
from torchops._bench.case import COMPILE, OURS, Call, Config, Unavailable, Workload, compiled
from torchops._bench.workloads import layers
from torchops._bench.workloads.gated_activation import CUDA_PEERS, gated_activation

_SAMPLES = 3
_ELEMENTS = 2**16
_PEER_CACHES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "CUDA_CACHE_PATH",
)
# Libraries may print too, so the replies are marked.
_MARK = "first-call: "


def workload(config: Config, *, cached: bool, on_rows: bool = False) -> Workload:
    """Returns a workload whose contenders each report the times of their own processes.

    With `cached`, our processes share one kernel cache, which an untimed process fills. With
    `on_rows`, the function is an RMSNorm instead of the gated activation.
    """
    peers = [] if cached else [*(CUDA_PEERS if config.cuda and not on_rows else ()), COMPILE]
    names = [OURS] * ((1 if config.quick else _SAMPLES) + cached)
    names += [name for name in peers if name not in config.skip]
    with contextlib.ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="torchops-bench-")))
        groups: dict[str, list[_Process]] = {}
        started = []
        for index, name in enumerate(names):
            kernels = root / ("shared" if cached else str(index)) / "torchops"
            started.append(_Process(name, config.device, root / str(index), kernels, on_rows))
            groups.setdefault(name, []).append(started[-1])
            cleanup.callback(started[-1].reap)
        for process in started:
            # All are dismissed before any is reaped, so that they shut down in parallel.
            cleanup.callback(process.dismiss)
        for process in started:
            process.receive()
        if cached:
            groups[OURS].pop().seconds()
        return Workload(
            {name: partial(_samples, group) for name, group in groups.items()},
            check=lambda: None,  # Each process checks its own result.
            clock="own",
            record_extra_bytes=False,
            close=cleanup.pop_all().close,
        )


def _samples(group: list[_Process]) -> list[float]:
    return [process.seconds() for process in group]


class _Process:
    """A child process that runs `_serve`, and times one first call when it is sent a line."""

    def __init__(
        self, name: str, device: torch.device, folder: Path, kernels: Path, on_rows: bool
    ) -> None:
        environment = dict(os.environ)
        for variable in _PEER_CACHES:
            (folder / variable).mkdir(parents=True)
            environment[variable] = str(folder / variable)
        roots = [str(Path(torchops.__file__).parent.parent), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, roots))
        self._log, self._reply = folder / "log", {"unavailable": "it has not started"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, name, str(device), str(kernels), str(on_rows)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                text=True,
            )

    def receive(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(_MARK):
                self._reply = json.loads(line.removeprefix(_MARK))
                return
        self._reply = {"failed": self._log.read_text()[-300:]}

    def seconds(self) -> float:
        assert self._process.stdin
        if "ready" in self._reply:
            print(file=self._process.stdin, flush=True)
            self.receive()
        if "unavailable" in self._reply:
            raise Unavailable(self._reply["unavailable"])
        if "failed" in self._reply:
            raise RuntimeError(f"the process ended with: {self._reply['failed']}")
        return float(self._reply["seconds"])

    def dismiss(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def reap(self) -> None:
        with self._process:
            pass


def _serve(name: str, device: str, kernels: str, on_rows: str) -> None:
    def reply(**message: object) -> None:
        print(f"\n{_MARK}{json.dumps(message)}", flush=True)

    # The cache is changed only after the import, since the extension may live in the usual one.
    os.environ["TORCHOPS_CACHE_DIR"] = kernels
    config = Config(torch.device(device))
    if config.device.index is not None:
        torch.cuda.set_device(config.device)
    x, y = (data.random(_ELEMENTS, torch.float16, config.device, between=(-3, 3)) for _ in "xy")
    fn: Callable[..., torch.Tensor] = gated_activation
    if on_rows == "True":
        fn, x, y = layers.rms_norm, x.view(-1, 4096), y[:4096]
    expected = fn(x.float(), y.float()).half()
    call: Call
    try:
        if name == OURS:
            call = partial(torchops.transform, fn, x, y)
        else:
            call = compiled(fn, x, y).make() if name == COMPILE else CUDA_PEERS[name](x, y)
    except ImportError as error:
        return reply(unavailable=str(error))
    timing.wait(config)
    reply(ready=True)
    if sys.stdin.readline():
        start = time.perf_counter()
        result = call()
        timing.wait(config)
        elapsed = time.perf_counter() - start
        if name == OURS:
            torch.testing.assert_close(result, expected)
        reply(seconds=elapsed)
        sys.stdin.read()  # Shutting down at once would disturb the next process's turn.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
