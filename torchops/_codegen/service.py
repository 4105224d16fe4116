"""What the transform operator asks of Python, once each (see csrc/python/compiler.h)."""

from __future__ import annotations

import functools
from typing import Any

from torchops._codegen import cpu, cuda
from torchops._program import derivative, schedule
from torchops._program.program import parse

Indices = tuple[int, ...]

_MAX_KERNELS = 256


@functools.lru_cache(maxsize=64)
def outline(text: str | bytes) -> schedule.Outline:
    return schedule.outline(parse(text))


def launch(text: str | bytes, outputs: Indices, numbers: Indices) -> schedule.Launch:
    return schedule.launch(parse(text), outputs, numbers)


def backward(text: bytes, given: Indices, wanted: Indices, broadcast: Indices) -> str:
    return derivative.backward(parse(text), given, wanted, broadcast).text()


def forward(text: bytes, given: Indices, wanted: Indices) -> str:
    return derivative.forward(parse(text), given, wanted).text()


def kernel(
    text: bytes, outputs: Indices, numbers: Indices, device: int, variant: Any
) -> cpu.Kernel | cuda.Kernel:
    planned = launch(text, outputs, numbers)
    return load(cpu.source(planned) if device < 0 else cuda.source(planned, variant), device)


@functools.lru_cache(maxsize=_MAX_KERNELS)
def load(text: str, device: int) -> cpu.Kernel | cuda.Kernel:
    """Programs that differ only in their constants have one source, and so share a kernel."""
    return cuda.Kernel(text, device) if device >= 0 else cpu.Kernel(text)
