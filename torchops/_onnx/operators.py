"""The ONNX translation of each operator, with its schema's parameters. Dtypes come as codes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchops import _arguments as arguments
from torchops._dtypes import STORAGE_ONLY, is_float8
from torchops._onnx.axes import AxisTranslator
from torchops._onnx.bits import reinterpret
from torchops._onnx.boundary import enter, leave
from torchops._onnx.conversion import convert
from torchops._onnx.onnx_value import OnnxValue, number, op, sizes
from torchops._onnx.primitives import PRIMITIVES
from torchops._ort.dtypes import BY_CODE
from torchops._program import casts, lists
from torchops._program.interpreter import interpret
from torchops._program.nodes import WITHOUT_DERIVATIVE, Node
from torchops._program.parser import parse
from torchops._program.program import Program

_STOCHASTIC = (
    'torchops.onnx: rounding="stochastic" cannot be exported, as ONNX has no such rounding; '
    'export with rounding="nearest"'
)
_RANDOM = (
    'torchops.onnx: dropout, rand_like and rounding="stochastic" cannot be exported, as ONNX has '
    'no such random bits; export in eval mode, and with rounding="nearest"'
)
_QUANTISED = (
    "torchops.onnx: linear, quantize and dequantize cannot be exported, as ONNX's own operators "
    "have other rules; export the model before quantising it"
)
_RAISE = (
    'torchops.onnx: overflow="raise" cannot be exported, as an ONNX model cannot raise; '
    'export with overflow="saturate" or "default"'
)


def cast(
    x: Any,
    dtype: int,
    overflow: str = "default",
    rounding: str = "nearest",
    scale: Any = None,
    seed: Any = None,
    memory_format: str | None = None,
) -> Any:
    """Translates `cast`. ONNX has no strides, so `memory_format` changes nothing."""
    if rounding == "stochastic":
        raise ValueError(_STOCHASTIC)
    if overflow == "raise":
        raise ValueError(_RAISE)
    inputs = [x] if scale is None else [x, scale]
    source, *factor = (BY_CODE[int(each.dtype)] for each in inputs)
    program = casts.program(
        source, BY_CODE[dtype], overflow == "saturate", next(iter(factor), None)
    )
    return _exported(program, inputs)[0]


def cast_many(
    tensors: Sequence[Any],
    dtype: int,
    overflow: str = "default",
    rounding: str = "nearest",
    scale: Sequence[Any] | None = None,
    seed: Any = None,
) -> list[Any]:
    scales = arguments.broadcast_scales(scale, len(tensors))
    return [cast(x, dtype, overflow, rounding, s) for x, s in zip(tensors, scales, strict=True)]


def convert_halfs(x: Any, dtype: int, overflow: str = "default") -> Any:
    return cast(x, dtype, overflow)


def shuffle_channel(x: Any, groups: int) -> Any:
    return _shuffled([x], groups, 1)[0]


def cat_shuffle(tensors: Sequence[Any], chunks: int | None = None) -> list[Any]:
    return _shuffled(tensors, len(tensors), chunks or 1)


def _shuffled(parts: Sequence[Any], groups: Any, chunks: int) -> list[Any]:
    """Gathers each chunk's channels. For a fixed number of channels, the indices are constants."""
    operands = [enter(part) for part in parts]
    dtype = functools.reduce(torch.promote_types, (operand.dtype for operand in operands))
    wide_dtype = torch.float32 if is_float8(dtype) else dtype  # Concat and Gather take no float8
    values = [convert(operand, dtype).to(wide_dtype).value for operand in operands]
    joined = op.Concat(*values, axis=1) if len(values) > 1 else values[0]
    channels = op.Mul(op.Shape(values[0], start=1, end=2), sizes(len(parts)))
    rows = sizes(groups) if isinstance(groups, int) else op.Reshape(groups, sizes(1))
    order = op.Range(0, op.Squeeze(channels), 1)
    order = op.Transpose(op.Reshape(order, op.Concat(rows, sizes(-1), axis=0)), perm=[1, 0])
    order = op.Reshape(order, sizes(chunks, -1))
    return [
        OnnxValue(op.Gather(joined, op.Gather(order, chunk), axis=1), wide_dtype).to(dtype).value
        for chunk in range(chunks)
    ]


def transform(inputs: Sequence[Any], program: str) -> list[Any]:
    return _exported(parse(program), inputs)


def transform_many(
    inputs: Sequence[Any],
    programs: str,
    counts: Sequence[int],
    lengths: Sequence[int],
    places: Sequence[int],
) -> list[Any]:
    items = lists.from_arguments(inputs, programs, counts, lengths, places)
    return [y for item in items for y in transform(item.inputs, item.program)]


def quantize(
    x: Any,
    format: str,
    block: Sequence[int] | None = None,
    scale_rounding: str | None = None,
    tensor_scale: Any = None,
    scale_layout: str = "rows",
    rounding: str = "nearest",
    seed: Any = None,
) -> list[Any]:
    raise ValueError(_QUANTISED)


def linear(
    bias: Any,
    input_data: Any,
    input_scale: Any,
    input_format: str,
    input_block: Sequence[int] | None,
    input_tensor_scale: Any,
    input_scale_layout: str,
    weight_data: Any,
    weight_scale: Any,
    weight_format: str,
    weight_block: Sequence[int] | None,
    weight_tensor_scale: Any,
    weight_scale_layout: str,
    dtype: int,
) -> Any:
    raise ValueError(_QUANTISED)


def weight_only_linear(
    input: Any,
    bias: Any,
    weight_data: Any,
    weight_scale: Any,
    weight_format: str,
    weight_block: Sequence[int] | None,
    weight_tensor_scale: Any,
    weight_scale_layout: str,
    weight_zero_point: Any,
    is_transposed: bool,
) -> Any:
    raise ValueError(_QUANTISED)


def dequantize(
    data: Any,
    scale: Any,
    format: str,
    dtype: int,
    block: Sequence[int] | None = None,
    tensor_scale: Any = None,
    scale_layout: str = "rows",
) -> Any:
    raise ValueError(_QUANTISED)


def _exported(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """Records a program in the ONNX graph, and returns its results in their full shapes."""
    if any(node.op in WITHOUT_DERIVATIVE or node.dtype in STORAGE_ONLY for node in program.nodes):
        raise ValueError(_QUANTISED)
    axes, ranks = AxisTranslator(program, inputs), program.ranks([len(x.shape) for x in inputs])
    values = interpret(
        program, _OnnxVisitor(inputs, axes), [output.node for output in program.outputs]
    )
    results = []
    for output, result in zip(program.outputs, values, strict=True):
        if not program.is_elementwise:
            results.append(leave(axes.expanded(result, output.layout), ranks[output.layout]))
            continue
        shaping, read = program.broadcast_inputs(output), program.needed([output.node])
        for index in shaping:
            if index not in read and len(inputs[index].shape):
                result = result.reshaped("Expand", enter(inputs[index]).shape())
        results.append(leave(result, max(ranks[index] for index in shaping)))
    return results


@dataclass
class _OnnxVisitor:
    """The interpreter's backend that records each node as ONNX operators."""

    inputs: Sequence[Any]
    axes: AxisTranslator

    def input(self, index: int) -> OnnxValue:
        return enter(self.inputs[index])

    def number(self, index: int, node: Node) -> OnnxValue:
        return number(node.value, node.dtype)

    def random_bits(self, index: int, seed: OnnxValue, stream: int, layout: int) -> OnnxValue:
        raise ValueError(_RANDOM)

    def cast(
        self,
        index: int,
        x: OnnxValue,
        dtype: torch.dtype,
        saturate: bool,
        random_bits: OnnxValue | None,
    ) -> OnnxValue:
        if random_bits is not None:
            raise ValueError(_STOCHASTIC)
        return convert(x, dtype, saturate=saturate)

    def bits(self, index: int, x: OnnxValue, dtype: torch.dtype) -> OnnxValue:
        return reinterpret(x, dtype)

    def primitive(self, index: int, op: str, operands: list[OnnxValue]) -> OnnxValue:
        return PRIMITIVES[op](*operands)

    def other(self, index: int, node: Node, operands: list[OnnxValue]) -> OnnxValue:
        return self.axes.apply(node, operands)


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    getattr(torch.ops.torchops, function.__name__).default: function
    for function in (
        cast,
        cast_many,
        convert_halfs,
        shuffle_channel,
        cat_shuffle,
        transform,
        transform_many,
        quantize,
        dequantize,
        linear,
        weight_only_linear,
    )
}
