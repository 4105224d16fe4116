"""torchops.explain, which describes the program and the kernels of a transform as text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops import _torch
from torchops._codegen import cpu, cuda
from torchops._dtypes import name_of
from torchops._extension import native
from torchops._interop import traces
from torchops._ops.transform import Out, checked
from torchops._program.launch import Launch, Operand, Role
from torchops._program.parser import parse
from torchops._program.program import Program
from torchops._trace import tracer_mode, tracing


def explain(fn: Callable[..., Any], /, *args: Any, out: Out = None, **kwargs: Any) -> str:
    """Describes what ``transform(fn, *args, **kwargs)`` would run: program, launches and source.

    `fn` is traced, but nothing is compiled or written. The text is for people, and may change.
    """
    if tracer_mode.current() or _torch.are_transforms_active():
        raise ValueError("torchops.explain: call it outside torch.func and any transform's fn")
    for x in _torch.tree_leaves((args, kwargs, out)):
        if isinstance(x, Tensor) and _torch.has_own_dispatch(x):
            raise TypeError(f"torchops.explain: tensors must be ordinary, got a {type(x).__name__}")
    with torch.random.fork_rng(devices=[]):  # Finding the inputs may draw a seed.
        trace, operands = tracing.find(fn, *checked(fn, args, kwargs))
    inputs = [arguments.as_tensor(x) for x in operands]
    plan = native.plan_transform(inputs, trace.program, traces.out_list(trace, out))
    names = {id(x): f"args[{index}]" for index, x in enumerate(args)}
    names |= {id(x): name for name, x in kwargs.items()}
    on_cuda = any(x.is_cuda for x in inputs)
    program = parse(trace.program)
    sections = [["program", *_program(program, operands, names)]]
    for count, planned in enumerate(plan, 1):
        # An iteration space that is too large for one grid launches the same kernel several times.
        variants = planned.variants if on_cuda else [planned.on_cpu]
        source_of = (cuda if on_cuda else cpu).source
        for source, variant in {source_of(planned.launch, x): x for x in variants}.items():
            sections.append(
                [f"launch {count}", *_launch(program, planned, variant if on_cuda else None)]
            )
            sections.append([f"source of launch {count}", *source.splitlines()])
    if len(sections) == 1:
        sections.append(["no launch: the results are empty"])
    return "\n\n".join("\n  ".join(section) for section in sections) + "\n"


def _program(program: Program, inputs: Sequence[Any], names: dict[int, str]) -> Iterator[str]:
    """Yields a line for each node of the program, and one for its results."""
    for index, node in enumerate(program.nodes):
        details = [f"v{arg}" for arg in node.args]
        if node.op == "input":
            x = inputs[index]
            details += [names[id(x)]] if id(x) in names else []
            details.append(f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"now {x}")
        elif node.value is not None:
            details.append(repr(node.value))
        details += [f"layouts {node.layouts}"] if node.layouts else []
        yield f"v{index}: {name_of(node.dtype)} = {node.op}({', '.join(details)})"
    yield "return " + ", ".join(f"v{output.node}" for output in program.outputs)


def _launch(program: Program, planned: Any, variant: Any) -> Iterator[str]:
    """Yields the lines that describe one launch. `variant` is None on the CPU."""
    launch: Launch = planned.launch
    kernel = "CPU"
    if variant:
        name = "rows" if launch.uses_row_kernel else variant.strategy.name
        kernel = f"CUDA, {name} kernel, packs of {variant.pack_size}"
    loops = f"; loops of {planned.lengths}" if launch.uses_row_kernel else ""
    yield f"{kernel}; iteration space {planned.sizes}, innermost first{loops}"
    for k, operand in enumerate(launch.operands):
        access = f", {variant.access(k).name}" if variant else ""
        yield f"{_operand(program, operand)}: strides {planned.strides[k]} in bytes{access}"
    for domain in sorted(set(launch.domains.values())):
        values = (
            f"v{index}" for index, value_domain in launch.domains.items() if value_domain == domain
        )
        yield f"{domain.name.lower()} values of the source: {' '.join(values)}"


def _operand(program: Program, x: Operand) -> str:
    """Names an operand. A plan numbers the inputs, the outputs and its buffers in one sequence."""
    if program.is_elementwise:
        return f"{x.role.name} {x.number}"
    inputs, outputs = len(program.inputs), len(program.outputs)
    if x.role == Role.position or x.number < inputs:
        return f"input {x.number}" if x.role == Role.input else "position"
    is_output = x.number < inputs + outputs
    name = f"output {x.number - inputs}" if is_output else f"buffer {x.number - inputs - outputs}"
    how = f"the {x.reduction[0]} across rows" if x.reduction else "written"
    return (
        name
        if is_output and how == "written" and x.role == Role.output
        else f"{name}, {how if x.role == Role.output else 'read'}"
    )
