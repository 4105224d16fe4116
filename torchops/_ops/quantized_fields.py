"""Checks the fields of a Quantized, and converts them to the operators' arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops import _arguments as arguments
from torchops._interop import operators
from torchops._program import scale_shapes
from torchops._program.formats import FORMATS
from torchops._program.schemes import ALL, ROW, TENSOR
from torchops._quantized import Block, Quantized
from torchops._trace import tracer_mode

_NAMED_BLOCKS = {"row": ROW, "tensor": TENSOR}
_DEFAULT_BLOCKS = {x.name: (1, x.default_block) for x in FORMATS.values() if x.default_block}
_ALONG_ROWS = [x.name for x in FORMATS.values() if x.needs_row_kernel and not x.block]
# In this range a tensor scale is a normal float32, and its reciprocal does not overflow when
# divided by a block's scale.
_TENSOR_SCALES = (2.0**-121, 2.0**126)


class QuantizedFields(NamedTuple):
    """The fields of a Quantized, with `block` as (rows, columns), or () for the whole tensor."""

    data: Tensor
    scale: Tensor
    format: str
    block: tuple[int, ...] | None
    tensor_scale: Any
    scale_layout: str
    zero_point: Tensor | None = None


def fields(op: str, name: str, q: Quantized) -> QuantizedFields:
    """Returns the fields of `q`, with types checked. Operators check dtypes, shapes and devices."""
    arguments.check(op, name, q, Quantized, "a torchops.Quantized")
    data, scale, format, layout, factor = q.data, q.scale, q.format, q.scale_layout, q.tensor_scale
    if not (type(data) is type(scale) is Tensor and type(format) is type(layout) is str):
        arguments.check_tensor(op, f"{name}.data", data)
        arguments.check_tensor(op, f"{name}.scale", scale)
        arguments.check(op, f"{name}.format", format, str, "a string")
        arguments.check(op, f"{name}.scale_layout", layout, str, "a string")
    sizes = default_block(format) if q.block is None else block(op, f"{name}.block", q.block)[1]
    if q.zero_point is not None:
        arguments.check_tensor(op, f"{name}.zero_point", q.zero_point, "a tensor or None")
    if factor is not None:
        factor = tensor_scale(op, f"{name}.tensor_scale", factor)
    return QuantizedFields(data, scale, format, sizes, factor, layout, q.zero_point)


def default_block(format: Any) -> tuple[int, ...] | None:
    """Returns the block that None stands for, if the format leaves it free and it is no row."""
    return _DEFAULT_BLOCKS.get(format) if isinstance(format, str) else None


def spans_rows(format: Any, sizes: tuple[int, ...] | None) -> bool:
    """Whether a block has several rows, in a format for which the operators do not take that."""
    is_valid = sizes is not None and all(size > 0 or size == ALL for size in sizes)
    return is_valid and sizes[:1] != (1,) and format in _ALONG_ROWS  # type: ignore[index]


def decode(q: QuantizedFields, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    options = {"block": q.block, "tensor_scale": q.tensor_scale, "scale_layout": q.scale_layout}
    if q.zero_point is not None:  # Only a transform takes one.
        options["zero_point"] = q.zero_point
    return call("dequantize", [q.data, q.scale, q.format, dtype], options | {"out": out})  # type: ignore[no-any-return]


def call(name: str, args: list[Any], options: dict[str, Any]) -> Any:
    """Calls the quantize or dequantize operator, also while tracing a transform or on DTensors."""
    if tracer := tracer_mode.current_unless_compiling():
        return tracer.call(getattr(torch.ops.torchops, name), f"torchops::{name}", args, options)
    if arguments.has_dtensor(*args, *options.values()):
        from torchops._interop import dtensor_quantisation

        return getattr(dtensor_quantisation, name)(*args, **options)
    return getattr(operators, name)(*args, **options)


def has_per_matrix_scales(q: QuantizedFields) -> bool:
    """Whether `q` has a tensor scale for each matrix of a stack, rather than a single one."""
    return isinstance(q.tensor_scale, Tensor) and q.tensor_scale.numel() != 1


def needs_no_rearranging(q: QuantizedFields) -> bool:
    """Whether `q` can go to the operator unchanged, to be run or refused there."""
    is_usual = scale_shapes.needs_no_rearranging(q.data, q.scale, q.format, q.block, q.scale_layout)
    is_usual = is_usual and q.zero_point is None and not spans_rows(q.format, q.block)
    return is_usual and not has_per_matrix_scales(q)


def arranged(q: QuantizedFields) -> QuantizedFields:
    """Returns `q` with its scales in the shapes that a program takes."""
    shape, factor, zero_point = decoded_shape(q), q.tensor_scale, q.zero_point
    options = (shape, q.format, q.block, q.scale_layout)
    scale, wrap = unsharded(q.scale)
    scale, sizes, layout = scale_shapes.arranged(scale, *options)
    if has_per_matrix_scales(q):
        factor, wrap_factor = unsharded(factor)
        factor = wrap_factor(scale_shapes.per_matrix_tensor_scale(factor, shape))
    if zero_point is not None:
        zero_point, wrap_zero_point = unsharded(zero_point)
        zero_point = wrap_zero_point(scale_shapes.arranged(zero_point, *options)[0])
    return QuantizedFields(q.data, wrap(scale), q.format, sizes, factor, layout, zero_point)


def decoded_shape(q: QuantizedFields | Quantized) -> list[int]:
    shape = list(q.data.shape)
    if shape and q.format in FORMATS and FORMATS[q.format].pairs:
        shape[-1] *= 2
    return shape


def unsharded(scale: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Returns a scale as a plain tensor, and a function that makes a result a DTensor if it was."""
    if not arguments.has_dtensor(scale):
        return scale, lambda x: x
    from torchops._interop import dtensor_quantisation

    return dtensor_quantisation.gathered(scale)


def block(op: str, name: str, given: Any) -> tuple[Block, tuple[int, ...]]:
    """Checks a `block`. Returns it as a Quantized holds it, and as the operators take it."""
    wanted = "'row', 'tensor', a length or (rows, columns)"
    if isinstance(given, str):
        if given not in _NAMED_BLOCKS:
            raise ValueError(f"torchops.{op}: {name} must be {wanted}, got {given!r}")
        return given, _NAMED_BLOCKS[given]
    if not isinstance(given, tuple | list):
        if not isinstance(given, int):
            arguments.check(op, name, arguments.plain_number(given), arguments.INTEGERS, wanted)
        length = _size(op, name, given)
        return length, (1, length)
    if len(given) != 2:
        raise ValueError(f"torchops.{op}: {name} must be {wanted}, got {tuple(given)}")
    sizes = (_size(op, f"{name}[0]", given[0]), _size(op, f"{name}[1]", given[1]))
    return sizes, sizes


def _size(op: str, name: str, size: Any) -> int:
    return size if type(size) is int and -1 <= size < 2**62 else arguments.integer(op, name, size)


def tensor_scale(op: str, name: str, given: Any) -> Any:
    """Checks a scale that is a number or a tensor. Only a number's range can be checked."""
    if isinstance(given, Tensor | torch.fx.Proxy):
        return given
    if is_dynamo_compiling() and not isinstance(given, int | float):
        return given  # Dynamo holds a NumPy number as a tensor.
    given = arguments.plain_number(given)
    arguments.check(op, name, given, arguments.NUMBERS, "a number or a tensor")
    if isinstance(given, arguments.SYMBOLIC):
        return given
    if not _TENSOR_SCALES[0] <= given <= _TENSOR_SCALES[1]:
        raise ValueError(f"torchops.{op}: {name} must lie from 2^-121 to 2^126, got {given}")
    return given if isinstance(given, float) else given * 1.0
