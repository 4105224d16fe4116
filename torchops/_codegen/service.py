"""The callbacks through which the C++ operators get plans, derivatives and kernels.

The operators cache the answers. csrc/python/compiler.h and schemes.h make the calls.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchops._codegen import background, cpu, cuda
from torchops._program import derivative, kernel_names, quantisation, schemes
from torchops._program.launch import Launch, elementwise
from torchops._program.parser import parse
from torchops._program.plan import planner
from torchops._program.signature import Signature, signature_of

Indices = tuple[int, ...]

_MAX_KERNELS = 256


@functools.lru_cache(maxsize=64)
def signature(text: str | bytes) -> Signature:
    found = signature_of(parse(text))
    if found.with_kept_values:
        kernel_names.register_derived(found.with_kept_values, text)
    return found


def launch(text: str | bytes, outputs: Indices, scalar_inputs: Indices) -> Launch:
    """Plans one kernel of an elementwise program."""
    planned = elementwise(parse(text), outputs, scalar_inputs)
    return dataclasses.replace(planned, name=kernel_names.of_program(text))


def plan(text: str | bytes, facts: Sequence[int]) -> planner.Plan:
    """Plans the kernels of a program with axes."""
    made, name = planner.plan(parse(text), facts), kernel_names.of_program(text)
    kernels = [x._replace(launch=dataclasses.replace(x.launch, name=name)) for x in made.kernels]
    return made._replace(kernels=kernels)


def backward(
    text: str | bytes, given: Indices, wanted: Indices, size_classes: Sequence[int]
) -> str:
    program = derivative.backward(parse(text), given, wanted, size_classes)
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


def kernel(planned: Launch, device: int, variant: Any) -> cpu.Kernel | cuda.Kernel:
    """Returns the loaded kernel for a launch and a variant. A negative `device` is the CPU."""
    return load((cpu if device < 0 else cuda).source(planned, variant), device)


@functools.lru_cache(maxsize=_MAX_KERNELS)
def load(text: str, device: int) -> cpu.Kernel | cuda.Kernel:
    """Compiles and loads a source. Programs that differ only in constants share a kernel here."""
    background.finish(text)
    return cuda.Kernel(text, device) if device >= 0 else cpu.Kernel(text)
