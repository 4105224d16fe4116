"""Which calls Inductor fuses. docs/compile.md states the rule, with the figures behind it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.partitioners import get_default_op_list
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_free_unbacked_symbols

from torchops._dtypes import DTYPES, FLOAT4, is_float8
from torchops._interop.inductor import jobs, programs, shuffles
from torchops._interop.inductor.jobs import Job, fake
from torchops._program.program import CASTS, Node, Program

aten = torch.ops.aten

# Elements, up to which the call of an operator costs more than Inductor's kernel can lose.
_SMALL = {"cuda": 2**18, "cpu": 2**12}
# A neighbour counts if what it shares with the call is this part of the call's largest tensor.
_LEAST_SHARE = 1 / 4
_MOST_NODES = 1000

_ALSO_FUSIBLE = (
    *(aten.cat, aten.constant_pad_nd, aten.copy, aten.copy_, aten.embedding, aten.repeat),
    *(aten.select_scatter, aten.slice_scatter, torch.ops.prims.rev),
)

# Inductor has no such operation, or its own is wrong for some values.
_NEVER = {"integer_power", "float_remainder", "pairs", "unpairs", "swizzle", "unswizzle"}
_NOT_ON = {"cuda": {"power", "atan2"}, "cpu": {"expm1", "atanh"}}
# A loop with one of these is not vectorised.
_SCALAR_ON_CPU = {torch.int16, torch.uint16, torch.uint32, torch.uint64}
_OVERFLOWING = {"add", "sub", "mul", "neg", "quotient", "bitwise_left_shift"}


def fuses(node: fx.Node) -> bool:
    if not _can_fuse(node):
        return False
    results = jobs.results(node)
    if node.target is torch.ops.torchops.cast_many.default and len(results) > 1:
        # Each tensor would get a launch, so each must have one already.
        return all(
            _is_fusible(_producer(x)) or any(map(_is_fusible, consumers(node, at)))
            for at, x in enumerate(node.args[0])
        )
    sources = [x for x in node.all_input_nodes if isinstance(fake(x), Tensor)]
    largest = max(map(_size, [*results, *map(fake, sources)]))
    if largest <= _SMALL[results[0].device.type]:
        return True
    least = largest * _LEAST_SHARE
    neighbours = [_producer(x) for x in sources if _size(fake(x)) >= least]
    for at, y in enumerate(results):
        neighbours += consumers(node, at) if _size(y) >= least else ()
    return any(map(_is_fusible, neighbours))


def _size(x: Tensor) -> int:
    count = x.numel()
    return int(count.node.hint) if isinstance(count, torch.SymInt) else count


def _passes_on(node: fx.Node) -> bool:
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return node.target is operator.getitem or (is_operator and node.target.is_view)


def _producer(node: Any) -> Any:
    while _passes_on(node):
        node = node.args[0]
    return node


def consumers(node: fx.Node, result: int | None = None) -> Iterator[fx.Node]:
    """Of all that a node gives, or of one result."""
    for user in node.users:
        if user.target is operator.getitem and result not in (None, user.args[1]):
            continue
        yield from consumers(user) if _passes_on(user) else [user]


@functools.cache
def _fusible_operators() -> set[Any]:
    return {*get_default_op_list().fusible_ops, *_ALSO_FUSIBLE}


def _is_fusible(node: fx.Node) -> bool:
    if node.target in jobs.BY_OPERATOR or node.target in shuffles.BY_OPERATOR:
        return _can_fuse(node)
    return getattr(node.target, "overloadpacket", None) in _fusible_operators()


def _can_fuse(node: fx.Node) -> bool:
    results = jobs.results(node)
    tensors = [x for x in (*results, *map(fake, node.all_input_nodes)) if isinstance(x, Tensor)]
    if not results or not _keeps_bits(results[0].device.type) or has_free_unbacked_symbols(tensors):
        return False
    if any(x.is_neg() or _size(x) == 0 for x in tensors):
        return False
    if node.target in shuffles.BY_OPERATOR:
        dtype, *others = {x.dtype for x in tensors}
        is_scalar = results[0].is_cpu and dtype in _SCALAR_ON_CPU
        return not others and dtype in DTYPES and not is_float8(dtype) and not is_scalar
    found = jobs.of(node)
    return bool(found) and all(_can_do(job, results[0].device.type) for job in found)


def _keeps_bits(device: str) -> bool:
    if device == "cuda":
        upcasts = config.triton.codegen_upcast_to_fp32
        return config.cuda_backend == "triton" and upcasts and not config.use_fast_math
    is_strict = config.cpp.enable_floating_point_contract_flag == "off"
    return (
        device == "cpu"
        and config.cpu_backend == "cpp"
        and is_strict
        and not config.cpp.enable_unsafe_math_opt_flag
    )


def _can_do(job: Job, device: str) -> bool:
    program, examples = job.program, [fake(x) for x in job.inputs]
    needed = program.needed([y.node for y in program.outputs])
    if len(needed) > _MOST_NODES or not _has_whole_blocks(job, examples):
        return False
    varying = (
        set(range(len(program.inputs)))
        if job.measures
        else {at for at, x in enumerate(examples) if _size(x) > 1}
    )
    for at in needed:
        node = program.nodes[at]
        if node.op in ("noise", "column") or not varying.isdisjoint(node.args):
            varying.add(at)
        if node.op in _NEVER | _NOT_ON[device] or not _is_exact(program, node):
            return False
        if device == "cpu" and at in varying and not _suits_cpu(program, node):
            return False
        if node.layouts and node.op not in ("custom", "noise"):
            shape = programs.layout_of(program, examples, node.layouts[0]).shape or (1,)
            block = node.value[0] if node.op in ("block_max", "spread") else 1
            if node.op != "cat" and not guard_or_false((shape[-1] % block == 0) & (shape[-1] != 0)):
                return False
    return True


def _has_whole_blocks(job: Job, examples: list[Tensor]) -> bool:
    sizes = zip(reversed(examples[0].shape), reversed(job.block or ()), strict=False)
    return all(
        extent < 2 or guard_or_false(size <= extent) or guard_or_false(size % extent == 0)
        for size, extent in sizes
    )


def _is_exact(program: Program, node: Node) -> bool:
    dtypes = [node.dtype, *(program.nodes[at].dtype for at in node.args)]
    if node.op == "bits":  # Inductor holds a half in a float32, which changes a NaN's payload
        return not any(dtype.is_floating_point and dtype.itemsize == 2 for dtype in dtypes)
    is_noisy = node.op in CASTS and len(node.args) > 1
    return FLOAT4 not in dtypes and (not is_noisy or dtypes[1].is_floating_point)


def _suits_cpu(program: Program, node: Node) -> bool:
    """An int64 may not overflow in C++, and ATen's vectors convert it exactly only up to 2^51."""
    dtypes = {node.dtype, *(program.nodes[at].dtype for at in node.args)}
    if torch.int64 in dtypes:
        converts = node.op in CASTS and any(dtype.is_floating_point for dtype in dtypes)
        if converts or node.op in _OVERFLOWING:
            return False
    return dtypes.isdisjoint(_SCALAR_ON_CPU)
