"""Finds the machine's GPUs, and the architectures whose code they can run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

Capability = tuple[int, int]

# The kernels take `__grid_constant__` arguments, some of more than 4 KiB, which needs compute
# capability 7.0. CUDA 13 itself compiles only for 7.5 and later.
OLDEST: Capability = (7, 0)


def visible() -> list[Capability]:
    """Returns the GPUs' compute capabilities. It asks NVML, as starting CUDA would break forks."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return sorted(set(map(pynvml.nvmlDeviceGetCudaComputeCapability, handles)))
    except pynvml.NVMLError:  # no driver
        return []


def can_run(gpu: Capability, architectures: str) -> bool:
    """Whether `gpu` runs code built for `architectures`, written as for TORCH_CUDA_ARCH_LIST."""
    for major, minor, exact, ptx in re.findall(r"(\d+)\.(\d)(a?)(\+PTX)?", architectures):
        built = (int(major), int(minor))
        if built == gpu or (not exact and built < gpu and (ptx or built[0] == gpu[0])):
            return True
    return False


def nearest(gpu: Capability, known: Iterable[Capability]) -> Capability | None:
    """The newest architecture that a compiler knows and whose PTX the GPU can run."""
    return max((each for each in known if OLDEST <= each <= gpu), default=None)
