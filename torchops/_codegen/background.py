"""Compiles kernels into the disk cache on other threads, before the calls that will need them."""

from __future__ import annotations

import concurrent.futures
import functools
import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops._codegen import cpu, cuda
from torchops._extension import native

_MAX_THREADS = 12

_in_flight: dict[str, concurrent.futures.Future[Any]] = {}


def start(program: str, inputs: Sequence[Tensor], outs: Sequence[Tensor] | None = None) -> None:
    """Starts to compile the kernels that the program needs for inputs like these."""
    device = max(x.get_device() for x in inputs)
    for planned in native.plan_transform(inputs, program, outs):
        for variant in planned.variants if device >= 0 else [planned.on_cpu]:
            text = (cuda if device >= 0 else cpu).source(planned.launch, variant)
            if text not in _in_flight:
                job = (cuda.binary, text, device) if device >= 0 else (cpu.binary, text)
                _in_flight[text] = future = _threads().submit(*job)  # type: ignore[arg-type]
                future.add_done_callback(lambda _, text=text: _in_flight.pop(text, None))  # type: ignore[misc]


def finish(text: str) -> None:
    """Waits for a source that is being compiled. A failure shows when the caller tries again."""
    if (future := _in_flight.get(text)) and not future.cancel():
        concurrent.futures.wait([future])


@functools.cache
def _threads() -> concurrent.futures.ThreadPoolExecutor:
    count = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
    return concurrent.futures.ThreadPoolExecutor(count, "torchops-compiler")


# A forked child has none of the threads.
os.register_at_fork(after_in_child=_in_flight.clear)
os.register_at_fork(after_in_child=_threads.cache_clear)
