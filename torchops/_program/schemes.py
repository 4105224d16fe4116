"""Checks the options of quantize and dequantize against their format."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torchops._dtypes import E8M0, FLOATS
from torchops._program.formats import FORMATS, Format, ScaleRounding

ALL = -1  # As a side of a block, this means the whole dimension.
ROW, TENSOR = (1, ALL), ()

_HALVES_AND_SINGLE = (torch.float16, torch.bfloat16, torch.float32)
_ZERO_POINTS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Scheme(NamedTuple):
    """A format with the options of one call."""

    format: Format
    block: tuple[int, ...]  # This is (rows, columns), or TENSOR.
    scale_layout: str
    scale_rounding: ScaleRounding = None
    is_stochastic: bool = False

    @property
    def is_along_rows(self) -> bool:
        return self.block[:1] == (1,)


def for_quantize(
    dtype: torch.dtype,
    name: str,
    block: Sequence[int] | None,
    scale_rounding: str | None,
    has_tensor_scale: bool,
    scale_layout: str,
    rounding: str,
) -> Scheme:
    """Checks the arguments of quantize, and returns their scheme."""
    check = _Checker("quantize", "", name)
    check.dtype("x", dtype, _HALVES_AND_SINGLE)
    scheme, format = check.scheme(block, has_tensor_scale, scale_layout), check.format
    if scale_rounding is not None:
        check.choice("scale_rounding", scale_rounding, format.scale_roundings)
    roundings = ("nearest", "stochastic")[: 1 + format.data.is_floating_point]
    check.choice("rounding", rounding, roundings)
    chosen = scale_rounding or format.scale_roundings[0]
    return scheme._replace(
        format=format.of_input(dtype),
        scale_rounding=dtype if chosen == "dtype" else chosen,
        is_stochastic=rounding == "stochastic",
    )


def check_given_scale(format: Format, scale_rounding: str | None, dtype: torch.dtype) -> None:
    """Checks the further rules for a call of quantize that passes a `scale`."""
    check = _Checker("quantize", "", format.name)
    if format.block or format.has_zero_point:
        others = _one_of(
            repr(x.name) for x in FORMATS.values() if not (x.block or x.has_zero_point)
        )
        raise ValueError(
            f"torchops.quantize: scale must be None for {format.name!r}; one goes with {others}"
        )
    if scale_rounding is not None:
        raise check.error("scale_rounding", "None when scale is given", scale_rounding)
    check.dtype("scale", dtype, (*FLOATS, E8M0))


def for_dequantize(
    dtype: torch.dtype,
    name: str,
    block: Sequence[int] | None,
    has_tensor_scale: bool,
    scale_layout: str,
    data: torch.dtype,
    scale: torch.dtype,
    zero_point: torch.dtype | None = None,
) -> Scheme:
    """Checks the arguments of dequantize, and returns their scheme."""
    check = _Checker("dequantize", "q.", name)
    format = check.format
    _Checker("dequantize", "", name).dtype("dtype", dtype, FLOATS)
    # Other writers store narrow floats as their bytes. For int8, uint8 could also mean an offset.
    as_bytes = [torch.uint8, torch.int8][: format.data.is_floating_point + format.pairs]
    check.dtype("data", data, [format.data, *as_bytes * (format.data != torch.uint8)])
    check.dtype("scale", scale, [*FLOATS * (not format.block), format.byte_scale, torch.uint8])
    if format.has_tensor_scale and not has_tensor_scale:
        raise check.error("tensor_scale", f"given for {name!r} (1.0 if there is none)", None)
    if format.has_zero_point != (zero_point is not None):
        wanted = "a tensor" if format.has_zero_point else "None"
        raise check.error("zero_point", f"{wanted} for {name!r}", zero_point)
    if zero_point is not None:
        check.dtype("zero_point", zero_point, _ZERO_POINTS)
    return check.scheme(block, has_tensor_scale, scale_layout)


class _Checker:
    def __init__(self, op: str, prefix: str, name: str) -> None:
        self._head = f"torchops.{op}: {prefix}"
        if name not in FORMATS:
            raise self.error("format", _one_of(map(repr, FORMATS)), name)
        self.format = FORMATS[name]

    def error(self, argument: str, wanted: str, given: object) -> ValueError:
        return ValueError(f"{self._head}{argument} must be {wanted}, got {given!r}")

    def choice(self, argument: str, given: object, allowed: Sequence[object]) -> None:
        if given not in allowed:
            wanted = _one_of(map(repr, allowed))
            raise self.error(argument, f"{wanted} for {self.format.name!r}", given)

    def dtype(self, argument: str, given: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
        if given not in allowed:
            wanted = _one_of(map(str, allowed))
            raise TypeError(f"{self._head}{argument} must be {wanted}, got {given}")

    def scheme(self, given: Sequence[int] | None, has_tensor_scale: bool, layout: str) -> Scheme:
        format = self.format
        block = (1, format.block or format.default_block or ALL) if given is None else tuple(given)
        if format.block:
            self.choice("block", spelled(block), [format.block])
        elif len(block) not in (0, 2) or any(size < 1 and size != ALL for size in block):
            wanted = "'row', 'tensor', a length, or (rows, columns), each positive or -1"
            raise self.error("block", wanted, spelled(block))
        elif format.needs_row_kernel and block[:1] != (1,):
            raise self.error("block", f"along the row for {format.name!r} here", spelled(block))
        elif format.pairs and block[1] != ALL and block[1] % 2:
            raise self.error("block", f"of even length for {format.name!r}", spelled(block))
        if has_tensor_scale and not format.has_tensor_scale:
            others = _one_of(repr(x.name) for x in FORMATS.values() if x.has_tensor_scale)
            raise ValueError(
                f"{self._head}tensor_scale must be None for {format.name!r}; only {others} has one"
            )
        layouts = ("rows", "columns", "swizzled")[: 2 + bool(format.block)]
        self.choice("scale_layout", layout, layouts)
        if block == TENSOR and layout != "rows":
            raise self.error("scale_layout", "'rows' for block='tensor'", layout)
        return Scheme(format, tuple(min(size, 2**61) for size in block), layout)


def spelled(block: tuple[int, ...]) -> str | int | tuple[int, ...]:
    """Returns a block as a user writes it, such as "row" or 32."""
    if block in (ROW, TENSOR):
        return "row" if block else "tensor"
    return block[1] if len(block) == 2 and block[0] == 1 else block


def _one_of(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
