"""The timers. Each is calibrated on a warm call, and its `sample` returns seconds per call."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from torchops._bench.case import Call, Config

# One sample should last about this many seconds.
_WALL_SAMPLE = 10e-3
_DEVICE_SAMPLE = 1e-3
# The driver's launch queue is finite, and a full one would stall the host.
_MAX_QUEUED_CALLS = 32
_CYCLES_PER_SECOND = 2e9
_ATTEMPTS = 4


def wait(config: Config) -> None:
    if config.cuda:
        torch.cuda.synchronize()


def in_new_process(module: str, *arguments: str) -> list[float]:
    """Runs a module of this torchops, and returns the seconds that it prints last."""
    roots = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC's own cache would otherwise hold the kernels that earlier cases compiled.
        own = {"PYTHONPATH": os.pathsep.join(filter(None, roots)), "CUDA_CACHE_PATH": cache}
        command = [sys.executable, "-m", module, *arguments]
        printed = subprocess.check_output(command, env=os.environ | own)
    return [float(printed.split()[-1])]


class WallTimer:
    """Times back-to-back calls on the host's clock, including the wait for their results."""

    includes_host = True

    def __init__(self, call: Call, config: Config) -> None:
        self._call, self._config, self._count = call, config, 1
        length = _WALL_SAMPLE / (20 if config.quick else 1)
        # One call alone is slower than one of many, so the first estimate is refined.
        for _ in range(2):
            self._count = max(1, round(length / self.sample()))

    def sample(self) -> float:
        call = self._call
        if self._count > 1 or self._config.cuda:
            call()  # This warms up again, as another contender has changed the caches and clocks.
        wait(self._config)
        start = time.perf_counter()
        for _ in range(self._count):
            call()
        wait(self._config)
        return (time.perf_counter() - start) / self._count


class DeviceTimer:
    """Times calls with CUDA events. A spinning kernel holds the GPU back while they are queued.

    If the GPU reaches the first event before the host has queued the last, the sample is taken
    again with a longer spin (`_lead`). `includes_host` is set if no spin was long enough.
    """

    def __init__(self, call: Call, config: Config) -> None:
        self._call = call
        self.includes_host = False
        wait(config)
        start = time.perf_counter()
        call()
        queued = time.perf_counter() - start
        wait(config)
        finished = time.perf_counter() - start
        self._count = min(max(1, round(_DEVICE_SAMPLE / finished)), _MAX_QUEUED_CALLS)
        self._lead = min(queued * (self._count + 2), 5e-3) + 100e-6

    def sample(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(_ATTEMPTS):
            torch.cuda._sleep(int(self._lead * _CYCLES_PER_SECOND))
            self._call()  # This leaves the cache as each timed call leaves it for the next.
            start.record()
            for _ in range(self._count):
                self._call()
            end.record()
            ahead = not start.query()
            end.synchronize()
            if ahead or self.includes_host:
                break
            self._lead *= 2
        else:
            self.includes_host = True
        milliseconds: float = start.elapsed_time(end)
        return milliseconds / 1e3 / self._count
