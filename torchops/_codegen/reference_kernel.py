"""Writes the source that runs a program in transform.cuh's plain loop, for torchops.reference."""

from __future__ import annotations

import functools

from torchops._codegen import cpu, cuda, service
from torchops._codegen.source import Writer
from torchops._dtypes import CPP_NAMES


@functools.lru_cache(maxsize=64)
def source(text: str, on_cuda: bool) -> str:
    writer = Writer(service.launch(text, (0,), ()), in_packs=False)
    dtypes = writer.program.inputs
    pointers = [f"const {CPP_NAMES[dtype]}* x{index}" for index, dtype in enumerate(dtypes)]
    inputs = ", ".join([*pointers, "const void*"][:2])  # The caller always passes two.
    parameters = f"i64 count, {CPP_NAMES[writer.results[0].dtype]}* out, {inputs}"
    operands = ", ".join(["out", "x0", "x1"][: 1 + len(dtypes)])
    if on_cuda:
        entry = f"__global__ void ENTRY(Functor f, {parameters})"
        entry += f" {{ transform_element(count, f, {operands}); }}"
    else:
        entry = (
            f'__attribute__((visibility("default"))) void kernel(const Functor* f, {parameters}) '
            f"{{ plain_transform(Cpu{{}}, count, *f, {operands}); }}"
        )
    body = f'{writer.scalar_functor()}\nextern "C" {entry}'
    return (cuda.unit if on_cuda else cpu.unit)(writer, "transform.cuh", body)
