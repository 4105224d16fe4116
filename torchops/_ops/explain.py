"""explain."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchops import _arguments as arguments
from torchops._codegen import cpu, cuda, service
from torchops._dtypes import name_of
from torchops._extension import native
from torchops._ops.transform import checked
from torchops._program.program import Program, parse
from torchops._program.schedule import Launch
from torchops._trace import tracing


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """What ``transform(fn, *args, **kwargs)`` would run: its program, launches and source.

    Nothing is compiled or run. The text is for people, and its form may change.
    """
    with torch.random.fork_rng(devices=[]):  # finding the inputs may draw a seed
        trace, given = tracing.find(fn, *checked(fn, args, kwargs))
    inputs = [arguments.as_tensor(x) for x in given]
    outlines = [x if x.is_cpu and x.dim() == 0 else arguments.outline(x) for x in inputs]
    on_cuda = any(x.is_cuda for x in inputs)
    sections = [["program", *_program(parse(trace.program), inputs)]]
    for count, planned in enumerate(native.plan_transform(outlines, trace.program, []), 1):
        launch = service.launch(trace.program, planned.outputs, planned.numbers)
        # A loop that is too large for one grid starts the same kernel several times.
        variants = {cuda.hints(launch, variant): variant for variant in planned.variants}
        for variant in variants.values() if on_cuda else [None]:
            source = cuda.source(launch, variant) if variant else cpu.source(launch)
            sections.append([f"launch {count}", *_launch(launch, planned, variant)])
            sections.append([f"source of launch {count}", *source.splitlines()])
    if len(sections) == 1:
        sections.append(["no launch: the results are empty"])
    return "\n\n".join("\n  ".join(section) for section in sections) + "\n"


def _program(program: Program, inputs: list[torch.Tensor]) -> Iterator[str]:
    for at, node in enumerate(program.nodes):
        details = [f"v{arg}" for arg in node.args]
        if node.op == "input":
            details.append(f"shape {tuple(inputs[at].shape)}")
        elif node.value is not None:
            details.append(repr(node.value))
        yield f"v{at}: {name_of(node.dtype)} = {node.op}({', '.join(details)})"
    yield "return " + ", ".join(f"v{output.node}" for output in program.outputs)


def _launch(launch: Launch, planned: Any, variant: Any) -> Iterator[str]:
    walk = f"CUDA, {variant.walk.name} walk, packs of {variant.lanes}" if variant else "CPU"
    yield f"{walk}; loop {planned.sizes}, innermost first"
    for k, operand in enumerate(launch.operands):
        access = f", {variant.access(k).name}" if variant else ""
        yield f"{operand.role.name} {operand.number}: strides {planned.strides(k)} in bytes{access}"
    for domain in sorted(set(launch.domains.values())):
        values = (f"v{at}" for at, own in launch.domains.items() if own == domain)
        yield f"{domain.name.lower()} values: {' '.join(values)}"
