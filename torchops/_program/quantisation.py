"""Builds quantize and dequantize, as parts of a program or as whole programs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torchops._dtypes import FLOAT4
from torchops._program import axes, casts, formats
from torchops._program.graph import Graph, Value
from torchops._program.program import Program
from torchops._program.schemes import ALL, TENSOR, Scheme

ValueWithLayout = tuple[Value, int]


def encoded(
    scheme: Scheme, x: Value, layout: int, tensor_scale: Value | None, random_bits: Value | None
) -> list[ValueWithLayout]:
    """Quantises a float32 value along its rows. Returns the data, the scale and any zero point."""
    graph, format, length = x.graph, scheme.format, _length(scheme)
    layout = graph.layout_op("even", layout) if format.pairs else layout
    matrix, zero_points = scale_matrix(graph, layout, length), []
    if isinstance(format, formats.UInt8):
        below, above = (block_maxima(each, length, layout, matrix) for each in (-x, x))
        scale, zero_point = format.affine_parameters(below, above, scheme.scale_rounding)
        spread = (_spread(each, length, layout) for each in (scale, zero_point))
        data = format.encode(x, next(spread), None, next(spread))
        zero_points.append(zero_point.to(torch.uint8))
    else:
        largest = block_maxima(format.statistic(x), length, layout, matrix)
        scale, factor = format.parameters(largest, scheme.scale_rounding, tensor_scale)
        data = format.encode(x, _spread(factor, length, layout), random_bits)

    stored, scale_layout = _packed(format, data, layout), matrix
    if scheme.scale_layout != "rows":
        scale_layout = graph.layout_op(scheme.scale_layout, matrix)
    if scheme.scale_layout == "swizzled":
        scale = axes.apply("swizzle", scale, None, matrix, scale_layout)
    return [stored, *((each, scale_layout) for each in (scale, *zero_points))]


def _packed(format: formats.Format, data: Value, layout: int) -> ValueWithLayout:
    graph = data.graph
    row_major = graph.row_major(layout)
    if not format.pairs:
        return data, row_major
    halved = graph.layout_op("floordiv", layout, graph.size(2))
    pairs = graph.row_major(graph.resized(layout, -1, halved))
    return axes.apply("pairs", data, None, layout, pairs, dtype=FLOAT4).bits(format.data), pairs


def encoded_with(
    scheme: Scheme,
    elements: ValueWithLayout,
    scale: ValueWithLayout,
    is_shared: bool,
    random_bits: Value | None,
    zero_point: ValueWithLayout | None = None,
) -> list[ValueWithLayout]:
    """Quantises under a given scale, and returns the data and the scale to keep.

    With `is_shared`, rows may share a scale by broadcasting. A single scale for the whole tensor is
    valid only for a format that has NaN, since integers mark a non-finite block in its scale. A
    zero point has the scale's shape.
    """
    (x, layout), (factor, matrix) = elements, scale
    graph, format, length = x.graph, scheme.format, _length(scheme)
    layout = graph.layout_op("even", layout) if format.pairs else layout
    factor = format.decode_scale(factor)
    kept = factor = ((factor > 0) & (factor < math.inf)).where(factor, math.nan)
    if scheme.block:
        given, matrix = matrix, scale_matrix(graph, layout, length)
        layout = _with_scales(graph, layout, given, matrix, is_shared)
    if not format.data.is_floating_point:
        kept = (block_maxima(format.statistic(x), length, layout, matrix) < math.inf).where(
            factor, math.nan
        )
    offsets = []
    if zero_point:
        layout = _with_scales(graph, layout, zero_point[1], matrix, is_shared)
        offsets.append(_spread(zero_point[0].to(torch.float32), length, layout))
    data = format.encode_saturating(x, _spread(factor, length, layout), random_bits, *offsets)
    matrix = graph.layout_op("columns", matrix) if scheme.scale_layout == "columns" else matrix
    return [_packed(format, data, layout), (kept, matrix)]


def decoded(
    scheme: Scheme,
    data: ValueWithLayout,
    scale: ValueWithLayout,
    tensor_scale: tuple[Value, int | None] | None,
    dtype: torch.dtype,
    is_shared: bool = False,
    entering: Callable[[Value], Value] = lambda x: x,
    zero_point: ValueWithLayout | None = None,
) -> ValueWithLayout:
    """Dequantises data that has blocks along its rows, or a single scale.

    Args:
        tensor_scale: has a layout if it may differ from row to row.
        is_shared: whether rows may share a scale, by broadcasting.
        entering: is applied to the decoded scale and the decoded elements, both in float32.
    """
    (x, layout), (factor, given) = data, scale
    graph, format, length = x.graph, scheme.format, _length(scheme)
    if format.pairs:
        layout = graph.resized(layout, -1, graph.layout_op("mul", layout, graph.size(2)))
        x = axes.apply("unpairs", x.bits(FLOAT4), None, layout, dtype=torch.uint32)
    if scheme.block:
        wanted = matrix = scale_matrix(graph, layout, length)
        if scheme.scale_layout == "swizzled":
            wanted = graph.layout_op("swizzled", matrix)
            factor = axes.apply("unswizzle", factor, None, matrix)
        layout = _with_scales(graph, layout, given, wanted, is_shared)
        if zero_point:
            layout = _with_scales(graph, layout, zero_point[1], wanted, is_shared)
    factor = entering(format.decode_scale(factor))
    if tensor_scale:
        whole, given_whole = tensor_scale
        factor = factor * formats.finite_or_nan(whole)
        if given_whole is not None:
            per_row = scale_matrix(graph, layout, ALL)
            layout = _with_scales(graph, layout, given_whole, per_row, True)
    element = entering(format.decode_element(x))
    if zero_point:
        element = element - _spread(zero_point[0].to(torch.float32), length, layout)
    product = element * _spread(factor, length, layout)
    result = _rounded(product, dtype)
    if format.data == torch.float8_e5m2:  # Only this format has an inf, which must not saturate.
        is_finite = element.magnitude() < math.inf
        result = is_finite.where(result.to(torch.float32), product).to(dtype)
    return result, graph.row_major(layout)


def _with_scales(graph: Graph, layout: int, given: int, wanted: int, may_broadcast: bool) -> int:
    """Returns `layout`, with a check that the `given` scales have the `wanted` shape."""
    given = graph.layout([wanted, given]) if may_broadcast else given
    return graph.layout_op("scales", layout, given, wanted)


def block_maxima(x: Value, length: int, layout: int, matrix: int) -> Value:
    """Returns the maximum of each block: a view in blocks, and a reduction of each."""
    graph = x.graph
    if length == ALL:
        return axes.apply("reduce", x, "max", layout, matrix)
    column = graph.layout_op("reshape", matrix, matrix, graph.size(1), numbers=(1,))
    blocks = graph.resized(column, -1, graph.size(length))
    x = axes.apply("reduce", axes.apply("blocks", x, length, layout, blocks), "max", blocks, column)
    return axes.apply("reshape", x, None, column, matrix)


def _length(scheme: Scheme) -> int:
    return scheme.block[1] if scheme.block else ALL


def scale_matrix(graph: Graph, layout: int, length: int) -> int:
    """Returns the row-major layout with one entry for each block of `length` elements."""
    count = graph.size(1)
    if length != ALL:
        padded = graph.layout_op("add", layout, graph.size(length - 1))
        count = graph.layout_op("floordiv", padded, graph.size(length))
    return graph.row_major(graph.resized(layout, -1, count))


def _spread(x: Value, length: int, layout: int) -> Value:
    """Broadcasts each block's value to the block's elements."""
    return x if length == ALL else axes.apply("spread", x, length, layout)


def _rounded(x: Value, dtype: torch.dtype) -> Value:
    return casts.converted(x, dtype if dtype.itemsize < 8 else x.dtype, True).to(dtype)


class Programs(NamedTuple):
    """The program texts that the operators choose from (csrc/ops/quantize.cpp).

    Each takes x or the data; then what its name says that it is given; then the tensor scale and
    the seed, where there are any. `largest`, `scale` and `given_scale` are the general path.

    Attributes:
        along_rows: does everything, for blocks along the row.
        given_largest: gives the data and the scale, from each element's block's largest magnitude.
        largest: reduces x's magnitudes to the shape of its second input.
        scale: turns the largest magnitudes into the scales, or into the tensor scale.
        given_scale: gives the data from each element's scale; or for dequantize, the result.
    """

    along_rows: str = ""
    given_largest: str = ""
    largest: str = ""
    scale: str = ""
    given_scale: str = ""


def for_quantize(scheme: Scheme, dtype: torch.dtype) -> Programs:
    format = scheme.format

    def text(given: str | None) -> str:
        graph = Graph()
        x, layout = graph.input(dtype)
        factor = graph.input(torch.float32)[0] if given else None
        tensor_scale = graph.input(torch.float32)[0] if format.has_tensor_scale else None
        seed = graph.input(torch.int64)[0] if scheme.is_stochastic else None
        bits = seed and axes.apply("noise", seed, 0, layout, dtype=torch.uint32)
        x, scales = x.to(torch.float32), []
        if factor is None:
            return graph.finish(encoded(scheme, x, layout, tensor_scale, bits)).text()
        if given == "largest":
            scale, factor = format.parameters(factor, scheme.scale_rounding, tensor_scale)
            scales.append((scale, layout))
        return graph.finish([(format.encode(x, factor, bits), layout), *scales]).text()

    graph = Graph()
    (x, layout), result = graph.input(dtype), graph.input(torch.float32)[1]
    statistic = axes.apply("reduce", format.statistic(x.to(torch.float32)), "max", layout, result)
    largest = graph.finish([(statistic, result)]).text()
    graph = Graph()
    magnitudes, layout = graph.input(torch.float32)
    scale = graph.finish([(format.float32_scale(magnitudes, scheme.scale_rounding), layout)]).text()
    given_largest = "" if format.has_zero_point else text("largest")
    given_scale = "" if format.needs_row_kernel else text("scale")
    return Programs(text(None), given_largest, largest, scale, given_scale)


def decoding(scheme: Scheme, dtype: torch.dtype, stored: Sequence[torch.dtype]) -> Program:
    """Returns the program of dequantize, for these dtypes of data, scale and any zero point."""
    graph = Graph()
    data, scale, *zero_points = map(graph.input, stored)
    tensor_scale = (graph.input(torch.float32)[0], None) if scheme.format.has_tensor_scale else None
    zero_point = zero_points[0] if zero_points else None
    return graph.finish([decoded(scheme, data, scale, tensor_scale, dtype, zero_point=zero_point)])


def for_dequantize(scheme: Scheme, dtype: torch.dtype, stored: Sequence[torch.dtype]) -> Programs:
    if scheme.format.needs_row_kernel:
        return Programs(along_rows=decoding(scheme, dtype, stored).text())
    return Programs(given_scale=decoding(scheme._replace(block=TENSOR), dtype, stored).text())
