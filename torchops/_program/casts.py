"""Builds a cast with its options, as part of a program or as a whole program."""

from __future__ import annotations

import torch

from torchops._dtypes import is_float8
from torchops._extension import native
from torchops._program.graph import Graph, Value
from torchops._program.nodes import Node
from torchops._program.program import Program


def scaling_dtype(source: torch.dtype, target: torch.dtype) -> torch.dtype:
    """Returns the dtype in which a scaled cast multiplies."""
    return torch.float64 if native.scales_in_float64(source, target) else torch.float32


def scaled(x: Value, scale: Value, source: torch.dtype, target: torch.dtype) -> Value:
    """Returns x * scale, ready to convert to `target`. `x` need not be rounded to `source` yet."""
    wide = scaling_dtype(source, target)
    product = x.to(wide) * scale.to(wide).apply("no_derivative")
    if is_float8(source) or is_float8(target):
        product = product.apply("no_derivative")
    return product if target.is_floating_point else product.apply("rint")


def converted(
    x: Value, dtype: torch.dtype, saturate: bool, random_bits: Value | None = None
) -> Value:
    """Converts `x` to `dtype`, rounding stochastically if there are `random_bits`."""
    if not saturate and random_bits is None:
        return x.to(dtype)
    operands = tuple(each.index for each in (x, random_bits) if each is not None)
    return x.graph.add(Node("saturate" if saturate else "cast", dtype, operands))


def program(
    source: torch.dtype,
    target: torch.dtype,
    saturate: bool,
    scale: torch.dtype | None,
    stream: int | None = None,
) -> Program:
    """Returns a cast's program. It takes x, the scale if any, and with a `stream` the seed."""
    graph, random_bits = Graph(), None
    x, layout = graph.input(source)
    if scale is not None:
        x = scaled(x, graph.input(scale)[0], source, target)
    if stream is not None:
        seed = graph.input(torch.int64)[0]
        random_bits = graph.add(Node("noise", torch.uint32, (seed.index,), stream, (layout,)))
    return graph.finish([(converted(x, target, saturate, random_bits), layout)])
