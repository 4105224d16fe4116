"""Expresses an operator's FX node as programs. An operator's function here has its parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from torchops import _arguments as arguments
from torchops._program import casts, lists, quantisation, schemes
from torchops._program.parser import parse
from torchops._program.program import Program


class ProgramCall(NamedTuple):
    """A program, and the FX nodes that are its inputs.

    Attributes:
        block: the scheme's block shape, for quantisation. The program is then elementwise, and its
            second input has an entry for each block.
        computes_abs_max: whether that second input is each block's largest magnitude, which the
            lowering computes. It is then not among `inputs`.
        is_numbered_as_input: whether the random bits number the elements by the strides that
            `empty_like` gives the first input.
    """

    program: Program
    inputs: list[fx.Node]
    block: tuple[int, ...] | None = None
    computes_abs_max: bool = False
    is_numbered_as_input: bool = False


def fake(node: fx.Node) -> Tensor:
    return node.meta["val"]  # type: ignore[no-any-return]


def element_count(x: Tensor) -> int:
    """Returns the number of elements, using the hint if that is symbolic."""
    count = x.numel()
    return int(count.node.hint) if isinstance(count, torch.SymInt) else count


def results(node: fx.Node) -> list[Tensor]:
    return tree_leaves(node.meta["val"])


def cast_many(
    tensors: Sequence[fx.Node],
    dtype: torch.dtype,
    overflow: str = "default",
    rounding: str = "nearest",
    scale: Sequence[fx.Node] | None = None,
    seed: fx.Node | None = None,
) -> list[ProgramCall]:
    calls, is_stochastic = [], rounding == "stochastic"
    scales = arguments.broadcast_scales(scale, len(tensors))
    for index, (x, factor) in enumerate(zip(tensors, scales, strict=True)):
        scale_dtype, stream = factor and fake(factor).dtype, index if is_stochastic else None
        program = casts.program(fake(x).dtype, dtype, overflow == "saturate", scale_dtype, stream)
        inputs = [each for each in (x, factor, is_stochastic and seed) if each]
        calls.append(ProgramCall(program, inputs, is_numbered_as_input=is_stochastic))
    return [] if overflow == "raise" else calls


def cast(
    x: fx.Node, dtype: torch.dtype, scale: Any = None, memory_format: Any = None, **options: Any
) -> list[ProgramCall]:
    return cast_many([x], dtype, scale=scale and [scale], **options)


def transform(inputs: list[fx.Node], program: str) -> list[ProgramCall]:
    return [ProgramCall(parse(program), inputs)]


def transform_many(*args: Any) -> list[ProgramCall]:
    return [ProgramCall(lists.with_own_streams(x), x.inputs) for x in lists.from_arguments(*args)]


def quantize(
    x: fx.Node,
    format: str,
    block: Sequence[int] | None = None,
    scale_rounding: str | None = None,
    tensor_scale: fx.Node | None = None,
    scale_layout: str = "rows",
    rounding: str = "nearest",
    seed: Any = None,
) -> list[ProgramCall]:
    dtype = fake(x).dtype
    scheme = schemes.for_quantize(
        dtype, format, block, scale_rounding, bool(tensor_scale), scale_layout, rounding
    )
    if not _is_supported(scheme):
        return []
    program = parse(quantisation.for_quantize(scheme, dtype).given_largest)
    inputs = [x] + [seed] * scheme.is_stochastic
    return [ProgramCall(program, inputs, scheme.block, True, scheme.is_stochastic)]


def dequantize(
    data: fx.Node,
    scale: fx.Node,
    format: str,
    dtype: torch.dtype,
    block: Sequence[int] | None = None,
    tensor_scale: fx.Node | None = None,
    scale_layout: str = "rows",
) -> list[ProgramCall]:
    stored = (fake(data).dtype, fake(scale).dtype)
    scheme = schemes.for_dequantize(dtype, format, block, bool(tensor_scale), scale_layout, *stored)
    program = quantisation.decoding(scheme._replace(block=schemes.TENSOR), dtype, stored)
    return [ProgramCall(program, [data, scale], scheme.block)] * _is_supported(scheme)


def _is_supported(scheme: schemes.Scheme) -> bool:
    format = scheme.format
    return not (format.pairs or format.has_zero_point) and scheme.scale_layout != "swizzled"


# Each function returns an empty list for a call that Inductor cannot compute.
BY_OPERATOR: dict[Any, Callable[..., list[ProgramCall]]] = {
    torch.ops.torchops.convert_halfs.default: cast,
    **{
        getattr(torch.ops.torchops, each.__name__).default: each
        for each in (cast, cast_many, transform, transform_many, quantize, dequantize)
    },
}


def for_node(node: fx.Node) -> list[ProgramCall]:
    return BY_OPERATOR[node.target](*node.args, **node.kwargs)
