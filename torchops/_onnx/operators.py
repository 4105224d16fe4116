"""The translations, with the operators' own parameters. The exporter gives a dtype as its code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchops._dtypes import is_float8
from torchops._jit.program import CASTS, NUMBERS, Node, parse
from torchops._onnx.bits import reinterpret
from torchops._onnx.boundary import enter, leave
from torchops._onnx.conversion import convert, convert_scaled
from torchops._onnx.primitives import PRIMITIVES
from torchops._onnx.term import Term, number, op, sizes
from torchops._ort.dtypes import BY_CODE

_STOCHASTIC = (
    'torchops.onnx: rounding="stochastic" cannot be exported, as ONNX has no such rounding; '
    'export with rounding="nearest"'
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
    """ONNX has no layouts, so `memory_format` changes nothing."""
    if rounding == "stochastic":
        raise ValueError(_STOCHASTIC)
    if overflow == "raise":
        raise ValueError(_RAISE)
    saturate = overflow == "saturate"
    if scale is None:
        result = convert(enter(x), BY_CODE[dtype], saturate=saturate)
    else:
        result = convert_scaled(enter(x), enter(scale), BY_CODE[dtype], saturate=saturate)
    return leave(result, len(x.shape))


def cast_many(
    tensors: Sequence[Any],
    dtype: int,
    overflow: str = "default",
    rounding: str = "nearest",
    scale: Sequence[Any] | None = None,
    seed: Any = None,
) -> list[Any]:
    scales = list(scale or [None])
    if len(scales) == 1:
        scales *= len(tensors)
    return [cast(x, dtype, overflow, rounding, s) for x, s in zip(tensors, scales, strict=True)]


def convert_halfs(x: Any, dtype: int, overflow: str = "default") -> Any:
    return cast(x, dtype, overflow)


def shuffle_channel(x: Any, groups: int) -> Any:
    return _shuffled([x], groups, 1)[0]


def cat_shuffle(tensors: Sequence[Any], chunks: int | None = None) -> list[Any]:
    return _shuffled(tensors, len(tensors), chunks or 1)


def _shuffled(parts: Sequence[Any], groups: Any, chunks: int) -> list[Any]:
    """Gathers each chunk's channels. For a fixed number of channels, the indices are constants."""
    terms = [enter(part) for part in parts]
    dtype = functools.reduce(torch.promote_types, (term.dtype for term in terms))
    carrier = torch.float32 if is_float8(dtype) else dtype  # Concat and Gather take no float8
    values = [convert(term, dtype).to(carrier).value for term in terms]
    joined = op.Concat(*values, axis=1) if len(values) > 1 else values[0]
    channels = op.Mul(op.Shape(values[0], start=1, end=2), sizes(len(parts)))
    rows = sizes(groups) if isinstance(groups, int) else op.Reshape(groups, sizes(1))
    order = op.Range(0, op.Squeeze(channels), 1)
    order = op.Transpose(op.Reshape(order, op.Concat(rows, sizes(-1), axis=0)), perm=[1, 0])
    order = op.Reshape(order, sizes(chunks, -1))
    return [
        Term(op.Gather(joined, op.Gather(order, chunk), axis=1), carrier).to(dtype).value
        for chunk in range(chunks)
    ]


def transform(inputs: Sequence[Any], program: str) -> list[Any]:
    parsed = parse(program)
    terms: dict[int, Term] = {}
    for index in parsed.needed([output.node for output in parsed.outputs]):
        node = parsed.nodes[index]
        operands = [terms[node.args[at]] for at in node.sources("value")]
        terms[index] = enter(inputs[index]) if node.op == "input" else _operation(node, operands)

    results = []
    for output in parsed.outputs:
        shaping, read = parsed.shaped_by(output), parsed.needed([output.node])
        result = terms[output.node]
        for index in shaping:
            if index not in read and len(inputs[index].shape):
                result = result.moved("Expand", enter(inputs[index]).shape())
        results.append(leave(result, max(len(inputs[i].shape) for i in shaping)))
    return results


def _operation(node: Node, operands: list[Term]) -> Term:
    if node.op in NUMBERS:
        return number(node.value, node.dtype)
    if node.op == "noise" or (node.op in CASTS and len(operands) > 1):
        raise ValueError(_STOCHASTIC)
    if node.op in CASTS:
        return convert(operands[0], node.dtype, saturate=node.op == "saturate")
    if node.op == "bits":
        return reinterpret(operands[0], node.dtype)
    if node.op == "custom":
        return operands[0]
    return PRIMITIVES[node.op](*operands)


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    getattr(torch.ops.torchops, function.__name__).default: function
    for function in (cast, cast_many, convert_halfs, shuffle_channel, cat_shuffle, transform)
}
