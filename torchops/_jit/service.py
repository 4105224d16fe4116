"""What the transform operator asks of Python, once for each program (see csrc/ops/program.h)."""

from __future__ import annotations

import functools
from typing import Any

from torchops._jit import cpu, cuda, derivative, source
from torchops._jit.program import Program, parse

_MAX_KERNELS = 256


def describe(text: bytes) -> dict[str, Any]:
    program = parse(text)
    count = len(program.inputs)
    outputs = []
    for output in program.outputs:
        nodes = program.needed([output.node])
        noises = [program.nodes[index] for index in nodes if program.nodes[index].op == "noise"]
        outputs.append(
            {
                "dtype": program.nodes[output.node].dtype,
                "layout": output.layout,
                "reads": [index for index in nodes if index < count],
                "gradient_reaches": [
                    i for i in program.needed([output.node], "gradient") if i < count
                ],
                "tangent_from": [i for i in program.needed([output.node], "tangent") if i < count],
                "positions": [program.positions.index(node.value[1]) for node in noises],
            }
        )
    return {
        "inputs": program.inputs,
        "layouts": program.layouts,
        "positions": program.positions,
        "constants": [source.bits_of(program.nodes[index]) for index in program.constants],
        "cost": 1
        + len(program.needed([node for node, _ in program.outputs])) // 8
        + 2 * len(source.library_calls(program)),
        "outputs": outputs,
    }


def differentiate(text: str, request: str) -> str:
    """`request` is "backward" or "forward", then that function's `wanted` and `given`."""
    mode, wanted, given = request.split()
    derive = derivative.backward if mode == "backward" else derivative.forward
    return derive(parse(text), wanted, given).text()


def kernel(text: str, device: int, *variant: Any) -> cpu.Kernel | cuda.Kernel:
    return load(engine_source(parse(text), source.Variant(*variant), on_cuda=device >= 0), device)


def engine_source(program: Program, variant: source.Variant, *, on_cuda: bool) -> str:
    functor = source.engine_functor(program, variant)
    if on_cuda:
        return cuda.unit(program, "engine.cuh", functor + cuda.engine_entry(variant))
    return cpu.unit(program, "cpu/engine.h", functor + cpu.ENGINE_ENTRY)


@functools.lru_cache(maxsize=_MAX_KERNELS)
def load(text: str, device: int) -> cpu.Kernel | cuda.Kernel:
    """Programs that differ only in their constants have one source, and so share a kernel."""
    return cuda.Kernel(text, device) if device >= 0 else cpu.Kernel(text)
