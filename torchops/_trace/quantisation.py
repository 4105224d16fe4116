"""Records quantize and dequantize inside a traced function.

Each has its operator's parameters, quantize also a given scale, and both a zero point.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._program import quantisation, scale_shapes, schemes
from torchops._program.graph import Value
from torchops._program.quantisation import ValueWithLayout
from torchops._program.schemes import ROW, TENSOR, Scheme
from torchops._trace import names, proxy_number, random_ops, sizes, views
from torchops._trace.trace_state import OpResult, ProxyTensor, TraceState

_OUTSIDE = "return the value, and do that outside"


def quantize(
    state: TraceState,
    x: Tensor,
    format: str,
    block: Any = None,
    scale_rounding: str | None = None,
    tensor_scale: Any = None,
    scale_layout: str = "rows",
    rounding: str = "nearest",
    seed: Any = None,
    scale: Any = None,
    zero_point: Any = None,
) -> list[OpResult]:
    is_given = tensor_scale is not None
    options = (_specialized_block(block), scale_rounding, is_given, scale_layout, rounding)
    scheme = schemes.for_quantize(x.dtype, format, *options)
    if scale is not None and block is None:
        scheme = scheme._replace(block=ROW)
    if scale is not None and zero_point is None:
        dtype = scale.dtype if isinstance(scale, Tensor) else torch.float32
        schemes.check_given_scale(scheme.format, scale_rounding, dtype)
    # Under a given scale, float8 marks a NaN in its element, so rows need nothing of each other.
    is_elementwise = scale is not None and scheme.format.data.is_floating_point
    if not (scheme.is_along_rows or (is_elementwise and not scheme.block)):
        problem = f"calls quantize for {format!r} with a scale for more than one row"
        raise names.refused(problem, _OUTSIDE)
    if scheme.format.has_tensor_scale and not is_given:
        raise names.refused(
            "calls quantize for 'nvfp4' without a tensor_scale, which takes another pass", _OUTSIDE
        )
    source = _rows(state, "quantize", x, scheme)
    factor, bits = _tensor_scale(state, "quantize", tensor_scale), None
    if scheme.is_stochastic:
        if seed is not None:
            _check_single(state, "quantize", "seed", seed, is_float=False)
        bits = random_ops.bits(state, arguments.plain_number(seed), source.layout)
    value = _mark_quantised(source.value.to(x.dtype).to(torch.float32))
    if scale is None:
        data, *scales = quantisation.encoded(scheme, value, source.layout, factor, bits)
    else:
        given = _given_scale(state, scale, source.rank if scheme.block else 0)
        offset = None if zero_point is None else _scale(state, "quantize", zero_point, source.rank)
        elements = (value, source.layout)
        data, *scales = quantisation.encoded_with(
            scheme, elements, given, block is None, bits, offset
        )
    scale_rank = 1 if scale_layout == "swizzled" else source.rank if scheme.block else 0
    results = [
        OpResult(data[0], scheme.format.data, source.rank, data[1], differentiable=False),
        *(OpResult(y, y.dtype, scale_rank, layout, differentiable=False) for y, layout in scales),
    ]
    if factor is not None:
        is_tensor = isinstance(tensor_scale, Tensor)
        layout = state.proxy(tensor_scale) if is_tensor else state.scalar(0.0, None)
        results.append(OpResult(factor, torch.float32, 0, layout.layout, differentiable=False))
    return results


def dequantize(
    state: TraceState,
    data: Tensor,
    scale: Tensor,
    format: str,
    dtype: torch.dtype,
    block: Any = None,
    tensor_scale: Any = None,
    scale_layout: str = "rows",
    zero_point: Tensor | None = None,
) -> OpResult:
    options = (_specialized_block(block), tensor_scale is not None, scale_layout)
    stored = (x.dtype for x in (data, scale, zero_point) if x is not None)
    scheme = schemes.for_dequantize(dtype, format, *options, *stored)
    if scheme.block and not scheme.is_along_rows:
        raise names.refused("calls dequantize with blocks of several rows", _OUTSIDE)
    x, is_shared = state.proxy(data), False
    if scale_layout == "swizzled" and x.rank >= 2:
        factor = _swizzled_scale(state, scale, x, scheme)
        scheme = scheme if x.rank == 2 else scheme._replace(scale_layout="rows")
    elif not scheme.format.needs_row_kernel and not block and state.proxy(scale).rank == 0:
        factor, scheme = _scale(state, "dequantize", scale, 0), scheme._replace(block=TENSOR)
    else:
        factor = _scale(state, "dequantize", scale, x.rank)
        if not scheme.block:
            _check_of_matrices(state, "scale", factor[1])
        if not scheme.format.block and not block:
            scheme, is_shared = scheme._replace(block=ROW), True
    _rows(state, "dequantize", data, scheme)
    outer_scale: tuple[Value, int | None] | None = None
    if isinstance(tensor_scale, Tensor) and state.proxy(tensor_scale).rank:
        _check_dtype("dequantize", "tensor_scale", tensor_scale, is_float=True)
        value, layout = _scale(state, "dequantize", tensor_scale, x.rank)
        _check_of_matrices(state, "tensor_scale", layout)
        outer_scale = (_mark_quantised(value.to(torch.float32)), layout)
    elif single := _tensor_scale(state, "dequantize", tensor_scale):
        outer_scale = (single, None)
    operands = ((x.value.to(x.dtype), x.layout), factor, outer_scale)
    offset = None if zero_point is None else _scale(state, "dequantize", zero_point, x.rank)
    value, layout = quantisation.decoded(
        scheme, *operands, dtype, is_shared, _mark_quantised, offset
    )
    return OpResult(value, dtype, x.rank, layout, differentiable=False)


def _scale(state: TraceState, op: str, tensor: Tensor, rank: int) -> ValueWithLayout:
    """Returns a scale's value and layout, with dimensions of size 1 appended up to `rank`."""
    x = state.proxy(tensor)
    if x.rank > rank:
        raise names.refused(f"gives {op} a scale of {x.rank} dimensions", f"it must have {rank}")
    if 0 < x.rank < rank:
        padded = views.reshaped(state, x, [*sizes.shape(state, x.layout), *[1] * (rank - x.rank)])
        return padded.value.to(x.dtype), padded.layout
    return x.value.to(x.dtype), x.layout


def _given_scale(state: TraceState, scale: Any, rank: int) -> ValueWithLayout:
    tensor = scale if isinstance(scale, Tensor) else state.scalar(scale, torch.float32).tensor
    value, layout = _scale(state, "quantize", tensor, rank)
    return value if value.dtype.itemsize == 1 else _mark_quantised(value.to(torch.float32)), layout


def _check_of_matrices(state: TraceState, name: str, layout: int) -> None:
    """Refuses a scale whose last two dimensions are not both 1."""
    if any(size != 1 for size in sizes.shape(state, layout)[-2:]):
        problem = f"gives dequantize a {name} that differs within a matrix"
        raise names.refused(problem, "it must have one element, or one for each matrix")


def _swizzled_scale(
    state: TraceState, scale: Tensor, data: ProxyTensor, scheme: Scheme
) -> ValueWithLayout:
    """Returns swizzled scales as a flat input. The tape rearranges those of other shapes."""
    x, tape = state.proxy(scale), state.tape
    if (x.rank, data.rank) == (1, 2):
        return x.value.to(x.dtype), x.layout
    if x.layout < 0 or state.input(state.tape_indices[x.layout], x.dtype)[0].index != x.value.index:
        raise names.refused("computes with swizzled scales before dequantize", _OUTSIDE)
    shape = list(sizes.shape(state, data.layout))
    shape[-1] *= 1 + scheme.format.pairs
    sources = [state.tape_indices[x.layout], *map(tape.index_of, (scheme.format.block, *shape))]
    # While tracing, only the rank of the rearranged scales is read.
    rearranged = torch.empty((1,) * (1 if data.rank == 2 else data.rank), device="meta")
    tape_index = tape.defer(scale_shapes.from_swizzled, sources, rearranged)
    return state.input(tape_index, x.dtype)


def _specialized_block(block: Any) -> list[int] | None:
    """Returns a block shape as ints, and specializes the trace on them."""
    return None if block is None else [int(proxy_number.specialize(size)) for size in block]


def _rows(state: TraceState, name: str, tensor: Tensor, scheme: Scheme) -> ProxyTensor:
    """Returns the tensor's proxy, after checking that its rank suits the scheme."""
    x, layout = state.proxy(tensor), scheme.scale_layout
    least = 2 if layout != "rows" else scheme.format.pairs
    if x.rank < least or (layout == "swizzled" and x.rank > 2):
        wanted = "2" if layout == "swizzled" else f"at least {least:d}"
        raise names.refused(
            f"calls {name} on a tensor of {x.rank} dimensions",
            f"{scheme.format.name!r} with scale_layout={layout!r} takes {wanted}",
        )
    return x


def _tensor_scale(state: TraceState, name: str, given: Any) -> Value | None:
    if given is None:
        return None
    _check_single(state, name, "tensor_scale", given, is_float=True)
    dtype = given.dtype if isinstance(given, Tensor) else torch.float32
    return _mark_quantised(state.rounded(given, dtype).to(torch.float32))


def _check_single(state: TraceState, op: str, name: str, given: Any, *, is_float: bool) -> None:
    """Checks that `given` is a number or a 0-d tensor of the right kind."""
    if not isinstance(given, Tensor):
        kinds = arguments.NUMBERS if is_float else arguments.INTEGERS
        arguments.check(op, name, arguments.plain_number(given), kinds, "a number or a tensor")
        return
    _check_dtype(op, name, given, is_float=is_float)
    if state.proxy(given).rank:
        raise names.refused(f"gives {op} a {name} with dimensions", "pass a 0-d one")


def _check_dtype(op: str, name: str, given: Tensor, *, is_float: bool) -> None:
    if given.dtype.is_floating_point != is_float:
        wanted = "a float" if is_float else "an integer"
        raise TypeError(f"torchops.{op}: {name} must be {wanted}, got {given.dtype}")


def _mark_quantised(x: Value) -> Value:
    """Marks an operand as quantised, so that a call is refused where autograd would record it."""
    if not torch.is_grad_enabled():
        x = x.with_derivatives(None, None if torch.is_inference_mode_enabled() else x)
    return x.apply("quantised")
