"""Runs a function through the plain loop of transform.cuh, for torchops.reference."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._dtypes import CPP_NAMES
from torchops._jit import cpu, cuda, service, source, tracing
from torchops._jit.program import parse

_THREADS = 256


def run(fn: Callable[..., Tensor], args: tuple[Tensor, ...]) -> Tensor:
    trace = tracing.find(fn, args) or tracing.record(fn, args)
    program = parse(trace.program)
    if trace.returns_tuple or trace.sources is not None or program.positions:
        raise ValueError(
            "torchops.reference.transform: fn must return one tensor, and neither make tensors "
            "nor round stochastically"
        )
    first = args[0]
    out = torch.empty_like(first, dtype=program.nodes[program.outputs[0].node].dtype)
    if out.numel() == 0:
        return out
    kernel: Any = service.load(plain_source(trace.program, first.is_cuda), first.get_device())
    slots = [0] * len(args) + [source.bits_of(program.nodes[index]) for index in program.constants]
    functor = (ctypes.c_uint64 * len(slots))(*slots)
    values = [ctypes.c_int64(out.numel()), *(ctypes.c_void_p(x.data_ptr()) for x in (out, *args))]
    if not first.is_cuda:
        kernel.function(functor, *values)
        return out
    pointers = (ctypes.c_void_p * (1 + len(values)))(*map(ctypes.addressof, (functor, *values)))
    with torch.cuda.device(first.device):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        grid = (-(-out.numel() // _THREADS), 1, 1, _THREADS, 1, 1)
        cuda.call("cuLaunchKernel", ctypes.c_void_p(kernel.entry), *grid, 0, stream, pointers, None)
    return out


@functools.lru_cache(maxsize=64)
def plain_source(text: str, on_cuda: bool) -> str:
    program = parse(text)
    result = CPP_NAMES[program.nodes[program.outputs[0].node].dtype]
    inputs = "".join(f", const {CPP_NAMES[dtype]}* x{i}" for i, dtype in enumerate(program.inputs))
    parameters = f"i64 count, {result}* out{inputs}"
    operands = "".join(f", x{i}" for i in range(len(program.inputs)))
    if on_cuda:
        entry = (
            f"__global__ void kernel(Functor f, {parameters}) "
            f"{{ plain_step(count, f, out{operands}); }}"
        )
    else:
        entry = (
            f'__attribute__((visibility("default"))) void kernel(const Functor* f, {parameters}) '
            f"{{ plain_transform(Cpu{{}}, count, *f, out{operands}); }}"
        )
    body = f'{source.scalar_functor(program)}\nextern "C" {entry}'
    return (cuda.unit if on_cuda else cpu.unit)(program, "transform.cuh", body)
