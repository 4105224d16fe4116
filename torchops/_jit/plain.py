"""Runs a function through the plain loop of transform.cuh, for torchops.reference."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from torchops._dtypes import CPP_NAMES
from torchops._extension import native
from torchops._jit import cpu, cuda, service, source, tracing
from torchops._jit.program import parse


def run(fn: Callable[..., Tensor], args: tuple[Tensor, ...]) -> Tensor:
    trace, _ = tracing.find(fn, args, {})
    program = parse(trace.program)
    if trace.returns_tuple or trace.inputs is not None or program.positions:
        raise ValueError(
            "torchops.reference.transform: fn must return one tensor, and neither make tensors "
            "nor round stochastically"
        )
    first, dtype = args[0], program.nodes[program.outputs[0].node].dtype
    kernel = service.load(plain_source(trace.program, first.is_cuda), first.get_device())
    slots = [0] * len(args) + [source.bits_of(program.nodes[index]) for index in program.constants]
    result: Tensor = native.reference_transform(kernel.entry, slots, args, dtype)
    return result


@functools.lru_cache(maxsize=64)
def plain_source(text: str, on_cuda: bool) -> str:
    program = parse(text)
    result = CPP_NAMES[program.nodes[program.outputs[0].node].dtype]
    inputs = "".join(f", const {CPP_NAMES[dtype]}* x{i}" for i, dtype in enumerate(program.inputs))
    inputs += ", const void*" * (2 - len(program.inputs))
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
