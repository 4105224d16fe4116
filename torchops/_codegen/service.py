"""The callbacks through which the C++ operators get plans, derivatives and kernels.

The operators cache the answers. csrc/python/compiler.h and schemes.h make the calls.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchops._codegen import cpu, cuda, stage_runner
from torchops._program import (
    derivative,
    kernel_names,
    quantisation,
    row_planner,
    schedule,
    schemes,
    stages,
)
from torchops._program.parser import parse

Indices = tuple[int, ...]

_MAX_KERNELS = 256


@functools.lru_cache(maxsize=64)
def signature(text: str | bytes) -> schedule.Signature:
    return schedule.signature(parse(text))


def launch(
    text: str | bytes, request: tuple[Any, ...], lengths: Sequence[int] = ()
) -> schedule.Launch:
    """Plans one kernel. `lengths` holds each layout's length in this call."""
    program = parse(text)
    if program.has_rows or program.cross_row_reductions:
        planned = row_planner.launch(program, schedule.Request(*request), lengths)
    else:
        planned = schedule.launch(program, schedule.Request(*request))
    return dataclasses.replace(planned, name=kernel_names.of_program(text))


def run_in_stages(
    text: bytes, lengths: Sequence[int], inputs: list[torch.Tensor], outs: list[torch.Tensor]
) -> None:
    stage_runner.run(_stages(text, tuple(lengths)), inputs, outs)


@functools.lru_cache(maxsize=64)
def _stages(text: bytes, lengths: Indices) -> stages.Plan:
    plan = stages.plan(parse(text), lengths)
    for stage in (*plan.stored.values(), *plan.outputs):
        if isinstance(stage, stages.Stage):
            kernel_names.register_derived(stage.text, text, "stage")
    return plan


def backward(
    text: bytes, given: Indices, wanted: Indices, broadcast: Indices, unit_layouts: Sequence[int]
) -> str:
    program = derivative.backward(parse(text), given, wanted, broadcast, unit_layouts)
    return kernel_names.register_derived(program.text(), text, "backward")


def read_by_backward(text: bytes, tracked: Indices) -> set[int]:
    return derivative.read_by_backward(parse(text), tracked)


def jvp(text: bytes, given: Indices, wanted: Indices) -> str:
    program = derivative.jvp(parse(text), given, wanted)
    return kernel_names.register_derived(program.text(), text, "jvp")


def scheme(
    format: str,
    block: Sequence[int] | None,
    scale_rounding: str | None,
    scale_layout: str,
    rounding: str,
    has_tensor_scale: bool,
    dtypes: Sequence[torch.dtype],
) -> tuple[schemes.Scheme, quantisation.Programs]:
    """Checks the options of quantize or dequantize, and returns their scheme and programs.

    `dtypes` holds the dtype of x; or, for dequantize, those of the result, the data and the scale.
    """
    dtype, *stored = dtypes
    if stored:
        checked = schemes.for_dequantize(
            dtype, format, block, has_tensor_scale, scale_layout, *stored
        )
        op, programs = "dequantize", quantisation.for_dequantize(checked, dtype, stored)
    else:
        checked = schemes.for_quantize(
            dtype, format, block, scale_rounding, has_tensor_scale, scale_layout, rounding
        )
        op, programs = "quantize", quantisation.for_quantize(checked, dtype)
    suffixes = {programs.largest: "amax", programs.scale: "scale"}
    for text in filter(None, programs):
        kernel_names.register(text, f"{op} {format} {suffixes.get(text, '')}")
    return checked, programs


def kernel(planned: schedule.Launch, device: int, variant: Any) -> cpu.Kernel | cuda.Kernel:
    """Returns the loaded kernel for a launch and a variant. A negative `device` is the CPU."""
    return load((cpu if device < 0 else cuda).source(planned, variant), device)


@functools.lru_cache(maxsize=_MAX_KERNELS)
def load(text: str, device: int) -> cpu.Kernel | cuda.Kernel:
    """Compiles and loads a source. Programs that differ only in constants share a kernel here."""
    return cuda.Kernel(text, device) if device >= 0 else cpu.Kernel(text)
