"""Tells what Inductor cannot compute exactly, or would compute more slowly than the operator."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import guard_or_false

from torchops._dtypes import FLOAT4
from torchops._interop.inductor import operands, programs
from torchops._interop.inductor.program_calls import ProgramCall, element_count, fake
from torchops._program import decomposition
from torchops._program.layouts import Shape
from torchops._program.nodes import CASTS, Node
from torchops._program.program import Program

_MAX_NODES = 1000

# Inductor lacks these operations, or its own are wrong for some values.
_NEVER = {"integer_power", "float_remainder", "divide_by_root", "take", "scatter"}
_NEVER |= {"pairs", "unpairs", "swizzle", "unswizzle"}
_NOT_ON = {"cuda": {"power", "atan2"}, "cpu": {"expm1", "sinh", "cosh", "asinh", "acosh", "atanh"}}
_OVERFLOWING = {"add", "sub", "mul", "neg", "quotient", "bitwise_left_shift"}

# Inductor does not vectorise a CPU loop that has one of these dtypes.
SCALAR_ON_CPU = {torch.int16, torch.uint16, torch.uint32, torch.uint64}


def settings_are_exact(device: str) -> bool:
    """Whether Inductor's config keeps results exact: the default backend, and no fast math."""
    if device == "cuda":
        upcasts = config.triton.codegen_upcast_to_fp32
        return config.cuda_backend == "triton" and upcasts and not config.use_fast_math
    contracts = config.cpp.enable_floating_point_contract_flag != "off"
    is_loose = contracts or config.cpp.enable_unsafe_math_opt_flag
    return device == "cpu" and config.cpu_backend == "cpp" and not is_loose


def is_exact(call: ProgramCall, device: str) -> bool:
    program, examples = call.program, [fake(x) for x in call.inputs]
    nodes = [program.nodes[index] for index in program.computed]
    if len(nodes) > _MAX_NODES or not _has_whole_blocks(call, examples[0]):
        return False
    if torch.are_deterministic_algorithms_enabled() and any(map(_depends_on_order, nodes)):
        return False
    if device == "cpu" and any(_loses_int64(program, x) for x in _varying(program, call)):
        return False
    shapes = programs.shapes_of(program, examples)
    return all(_has_operation(program, x, device) and _has_whole_rows(shapes, x) for x in nodes)


def reduces(call: ProgramCall) -> bool:
    return any(x.op == "reduce" and x.layouts[0] != x.layouts[1] for x in call.program.nodes)


def is_slower(call: ProgramCall, device: str) -> bool:
    """Whether a large call is slower fused, even with a neighbour to fuse with."""
    if device == "cuda" or call.program.kept:  # Inductor would compute a kept value at each use.
        return bool(call.program.kept)
    # Inductor sums across rows in a pass of its own, and converts halves again for each sum.
    has_halves = any(dtype in operands.HALVES for dtype in call.program.inputs)
    if call.program.is_backward or (has_halves and reduces(call)):
        return True
    # Inductor takes a vector apart to get at its bits, as for float8.
    rewritten = decomposition.decompose(call.program, has_e4m3=False, flushes=False)
    nodes = [*_varying(call.program, call), *_varying(rewritten, call)]
    return any(node.dtype in SCALAR_ON_CPU or node.op == "bits" for node in nodes)


def _varying(program: Program, call: ProgramCall) -> Iterator[Node]:
    """Yields the nodes that are not computed from scalars alone."""
    reached = {index for index, x in enumerate(call.inputs) if element_count(fake(x)) > 1}
    for index in program.computed:
        node = program.nodes[index]
        if index in reached or node.op in ("noise", "index") or not reached.isdisjoint(node.args):
            reached.add(index)
            yield node


def _dtypes(program: Program, node: Node) -> list[torch.dtype]:
    return [node.dtype, *(program.nodes[index].dtype for index in node.args)]


def _depends_on_order(node: Node) -> bool:
    """Whether a node is a float sum, which Inductor orders by shape, stride and GPU timing."""
    return (node.op, node.value) == ("reduce", "sum") and node.dtype.is_floating_point


def _loses_int64(program: Program, node: Node) -> bool:
    """Whether Inductor's C++ may get an int64 node wrong.

    Signed overflow is undefined in C++, and ATen's vectors convert int64 exactly only up to 2^51.
    """
    dtypes = _dtypes(program, node)
    converts = node.op in CASTS and any(dtype.is_floating_point for dtype in dtypes)
    return torch.int64 in dtypes and (converts or node.op in _OVERFLOWING)


def _has_operation(program: Program, node: Node, device: str) -> bool:
    dtypes = _dtypes(program, node)
    if node.op in _NEVER | _NOT_ON[device] or FLOAT4 in dtypes:
        return False
    if node.op == "bits":  # Inductor holds a half in a float32, which changes a NaN's payload.
        return not any(dtype.is_floating_point and dtype.itemsize == 2 for dtype in dtypes)
    if node.op == "noise" or (node.op in CASTS and len(node.args) > 1):
        return node.op == "noise" or dtypes[1].is_floating_point
    return device == "cuda" or {torch.uint32, torch.uint64}.isdisjoint(dtypes)


def _has_whole_rows(shapes: list[Shape], node: Node) -> bool:
    """Whether a node's operand is known to be non-empty, and to hold a whole number of blocks."""
    if not (shapes and node.layouts) or node.op in ("cat", "custom", "noise", "length"):
        return True
    shape = shapes[node.layouts[0]] or (1,)
    block = node.value if node.op in ("blocks", "spread") else 1
    return all(guard_or_false(n != 0) for n in shape) and guard_or_false(shape[-1] % block == 0)


def _has_whole_blocks(call: ProgramCall, x: Tensor) -> bool:
    sizes = zip(reversed(x.shape), reversed(call.block or ()), strict=False)
    return all(
        extent < 2 or guard_or_false(size <= extent) or guard_or_false(size % extent == 0)
        for size, extent in sizes
    )
