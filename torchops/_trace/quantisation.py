"""Records quantize and dequantize inside a traced function. Each has its operator's parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._program import quantisation, schemes
from torchops._program.graph import Value
from torchops._program.schemes import Scheme
from torchops._trace import names, noise, number, views
from torchops._trace.recording import Outcome, Recording, Symbol

_OUTSIDE = "return the value, and do that outside"


def quantize(
    trace: Recording,
    x: Tensor,
    format: str,
    block: Any = None,
    scale_rounding: str | None = None,
    tensor_scale: Any = None,
    scale_layout: str = "rows",
    rounding: str = "nearest",
    seed: Any = None,
) -> list[Outcome]:
    is_given = tensor_scale is not None
    scheme = schemes.for_quantize(
        x.dtype, format, _pinned(block), scale_rounding, is_given, scale_layout, rounding
    )
    if not scheme.is_along_rows:
        raise names.refused("calls quantize with a scale for more than one row", _OUTSIDE)
    if scheme.format.has_tensor_scale and not is_given:
        raise names.refused(
            "calls quantize for 'nvfp4' without a tensor_scale, which takes another pass", _OUTSIDE
        )
    source = _rows(trace, "quantize", x, scheme)
    factor, bits = _tensor_scale(trace, "quantize", tensor_scale), None
    if scheme.is_stochastic:
        if seed is not None:
            _check_single(trace, "quantize", "seed", seed, is_float=False)
        bits = noise.bits(trace, arguments.plain_number(seed), source.layout)
    value = _entering(source.value.to(x.dtype).to(torch.float32))
    data, scale = quantisation.encoded(scheme, value, source.layout, factor, bits)
    scale_rank = 1 if scale_layout == "swizzled" else source.rank
    results = [
        Outcome(data[0], scheme.format.data, source.rank, data[1], differentiable=False),
        Outcome(scale[0], scheme.format.scale, scale_rank, scale[1], differentiable=False),
    ]
    if factor is not None:
        layout = (
            trace.symbol(tensor_scale)
            if isinstance(tensor_scale, Tensor)
            else trace.scalar(0.0, None)
        )
        results.append(Outcome(factor, torch.float32, 0, layout.layout, differentiable=False))
    return results


def dequantize(
    trace: Recording,
    data: Tensor,
    scale: Tensor,
    format: str,
    dtype: torch.dtype,
    block: Any = None,
    tensor_scale: Any = None,
    scale_layout: str = "rows",
) -> Outcome:
    scheme = schemes.for_dequantize(
        dtype,
        format,
        _pinned(block),
        tensor_scale is not None,
        scale_layout,
        data.dtype,
        scale.dtype,
    )
    if scheme.block and not scheme.is_along_rows:
        raise names.refused("calls dequantize with blocks of several rows", _OUTSIDE)
    x, factor = _rows(trace, "dequantize", data, scheme), trace.symbol(scale)
    rank = 1 if scale_layout == "swizzled" else x.rank if scheme.block else 0
    if factor.rank != rank or factor.dropped:
        raise names.refused(
            f"gives dequantize a scale of {factor.rank} dimensions", f"it must have {rank}"
        )
    value, layout = quantisation.decoded(
        scheme,
        (x.value.to(x.dtype), x.layout),
        (factor.value.to(factor.dtype), factor.layout),
        _tensor_scale(trace, "dequantize", tensor_scale),
        dtype,
        _entering,
    )
    return Outcome(value, dtype, x.rank, layout, differentiable=False)


def _pinned(block: Any) -> list[int] | None:
    return None if block is None else [int(number.pinned(size)) for size in block]


def _rows(trace: Recording, name: str, tensor: Tensor, scheme: Scheme) -> Symbol:
    x, layout = views.row_of(trace, name, tensor, -1), scheme.scale_layout
    least = 2 if layout != "rows" else scheme.format.pairs
    if x.rank < least or (layout == "swizzled" and x.rank > 2):
        wanted = "2" if layout == "swizzled" else f"at least {least:d}"
        raise names.refused(
            f"calls {name} on a tensor of {x.rank} dimensions",
            f"{scheme.format.name!r} with scale_layout={layout!r} takes {wanted}",
        )
    return x


def _tensor_scale(trace: Recording, name: str, given: Any) -> Value | None:
    if given is None:
        return None
    _check_single(trace, name, "tensor_scale", given, is_float=True)
    return _entering(
        trace.rounded(given, given.dtype if isinstance(given, Tensor) else torch.float32).to(
            torch.float32
        )
    )


def _check_single(trace: Recording, op: str, name: str, given: Any, *, is_float: bool) -> None:
    if not isinstance(given, Tensor):
        kinds = arguments.NUMBERS if is_float else arguments.INTEGERS
        arguments.check(op, name, arguments.plain_number(given), kinds, "a number or a tensor")
    elif given.dtype.is_floating_point != is_float:
        wanted = "a float" if is_float else "an integer"
        raise TypeError(f"torchops.{op}: {name} must be {wanted}, got {given.dtype}")
    elif trace.symbol(given).rank or trace.symbol(given).dropped:
        raise names.refused(f"gives {op} a {name} with dimensions", "pass a 0-d one")


def _entering(x: Value) -> Value:
    """Marks an operand, so that a call is refused where autograd would record it."""
    if not torch.is_grad_enabled():
        x = x.steered(None, None if torch.is_inference_mode_enabled() else x)
    return x.apply("quantised")
