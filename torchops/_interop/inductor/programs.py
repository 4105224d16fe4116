"""Lowers one ProgramCall to Inductor's IR: its shapes, quantisation blocks and result loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor.lowering import lowerings, view
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from torchops._interop.inductor import loop_ir, operands
from torchops._interop.inductor.loop_ir import LoopValue, Shape, TensorBox
from torchops._interop.inductor.program_calls import ProgramCall
from torchops._program import decomposition, layouts
from torchops._program.interpreter import interpret
from torchops._program.nodes import Node, Output
from torchops._program.program import Program
from torchops._program.schemes import ALL
from torchops._trace import sizes

Tensors = Sequence[Tensor]


def shapes_of(program: Program, examples: Tensors) -> list[layouts.Shape]:
    """Returns the shapes that views and reductions need. To find strides too would add guards."""
    given = (x.shape for x in examples)
    return [] if program.is_elementwise else program.shapes(given, sizes.computed)


def _positions(program: Program, examples: Tensors, layout: int) -> LoopValue:
    """Numbers a layout's elements. The operator gives its strides, as those of a constant."""
    count = len(program.inputs)
    nodes = (*program.nodes[:count], Node("literal", torch.bool, (), False))
    asking = Program(program.inputs, nodes, program.layouts, (Output(count, layout),))
    with V.fake_mode, torch.no_grad():
        return _numbered(torch.ops.torchops.transform(list(examples), asking.text())[0])


def _shape(x: Tensor) -> Shape:
    return convert_shape_to_inductor(x.shape)


def _numbered(x: Tensor) -> LoopValue:
    return loop_ir.numbered(_shape(x), convert_shape_to_inductor(x.stride()))


def lowered(
    call: ProgramCall, boxes: list[Any], examples: Tensors, results: Tensors, is_last: list[bool]
) -> list[TensorBox]:
    """Returns the call's results as Inductor tensors, given its inputs as `boxes`.

    Args:
        examples: fake inputs with their eager strides, which number the elements for random bits.
        results: fake tensors with the results' shapes and dtypes.
        is_last: for each result, whether it is only stored. The store then does its rounding.
    """
    device, on_gpu = results[0].device, results[0].is_cuda
    program = decomposition.decompose(call.program, operands.has_e4m3(device), flushes=on_gpu)
    boxes = [operands.loadable(box, device) for box in boxes]

    positions = functools.partial(_positions, call.program, examples)
    visitor = loop_ir.LoopVisitor(program, [], device, shapes_of(call.program, examples), positions)
    shapes = [_shape(y) for y in results]
    if call.block is not None:
        elements, blocks = _in_blocks(shapes[0], call.block)
        boxes[0], shapes = view(boxes[0], elements), [elements, blocks]
        if call.computes_abs_max:
            boxes.insert(1, _largest(boxes[0], device))
        boxes[1] = view(boxes[1], blocks)
    if call.is_numbered_as_input:
        with V.fake_mode:
            numbers = _numbered(torch.empty_like(examples[0])).boxed(_shape(examples[0]), device)
        visitor.positions = lambda layout: loop_ir.read(view(numbers, shapes[0]))
    visitor.inputs = list(map(operands.load_operand, boxes, program.inputs))

    roots = [
        program.nodes[y.node].args[0] if last and program.nodes[y.node].op == "round" else y.node
        for y, last in zip(program.outputs, is_last, strict=True)
    ]
    outputs = []
    for x, shape, like in zip(interpret(program, visitor, roots), shapes, results, strict=False):
        box = operands.store_result(x, like.dtype, shape, device)
        # Realized in the blocks' shape, the result can fuse with their reduction.
        if call.computes_abs_max:
            box.realize()
        outputs.append(operands.finished(view(box, _shape(like)), like))
    return outputs


def _in_blocks(shape: Shape, block: tuple[int, ...]) -> tuple[Shape, Shape]:
    """Returns the elements' and the scales' shapes, each dimension split as (blocks, size)."""
    extents = [*[1] * len(shape), *block][len(block) :] if block else [ALL] * len(shape)
    elements, blocks = [], []
    for size, extent in zip(shape, extents, strict=True):
        is_whole = extent == ALL or V.graph.sizevars.guard_or_false(sympy.Le(size, extent))
        count = sympy.S.One if is_whole else FloorDiv(size, extent)
        elements += [count, size if is_whole else sympy.Integer(extent)]
        blocks += [count, sympy.S.One]
    return elements, blocks


def _largest(x: TensorBox, device: torch.device) -> TensorBox:
    """Returns each block's largest magnitude, for `x` in the shape that `_in_blocks` gives."""
    shape = x.get_size()
    magnitudes = (
        operands.load_operand(x, torch.float32).then(torch.float32, ops.abs).boxed(shape, device)
    )
    return lowerings[torch.ops.aten.amax.default](magnitudes, list(range(1, len(shape), 2)), True)
