"""Maps the 17 supported dtypes to and from ONNX's codes and type names."""

from __future__ import annotations

import torch

from torchops import _arguments as arguments
from torchops._dtypes import name_of

_TYPES = (
    (torch.float32, 1, "float"),
    (torch.uint8, 2, "uint8"),
    (torch.int8, 3, "int8"),
    (torch.uint16, 4, "uint16"),
    (torch.int16, 5, "int16"),
    (torch.int32, 6, "int32"),
    (torch.int64, 7, "int64"),
    (torch.bool, 9, "bool"),
    (torch.float16, 10, "float16"),
    (torch.float64, 11, "double"),
    (torch.uint32, 12, "uint32"),
    (torch.uint64, 13, "uint64"),
    (torch.bfloat16, 16, "bfloat16"),
    (torch.float8_e4m3fn, 17, "float8e4m3fn"),
    (torch.float8_e4m3fnuz, 18, "float8e4m3fnuz"),
    (torch.float8_e5m2, 19, "float8e5m2"),
    (torch.float8_e5m2fnuz, 20, "float8e5m2fnuz"),
)
CODES = {dtype: code for dtype, code, _ in _TYPES}
BY_CODE = {code: dtype for dtype, code, _ in _TYPES}
BY_TYPE_NAME = {f"tensor({name})": dtype for dtype, _, name in _TYPES}
SUPPORTED = ", ".join(name_of(dtype) for dtype in CODES)


def to_onnx_dtype(dtype: torch.dtype) -> int:
    """Returns the ``onnx.TensorProto`` code of `dtype`."""
    arguments.check("ort.to_onnx_dtype", "dtype", dtype, torch.dtype, "a torch.dtype")
    if dtype not in CODES:
        raise TypeError(
            f"torchops.ort.to_onnx_dtype: dtype must be one of {SUPPORTED}, got {name_of(dtype)}"
        )
    return CODES[dtype]


def from_onnx_dtype(code: int) -> torch.dtype:
    """Returns the dtype of an ``onnx.TensorProto`` code."""
    code = arguments.integer("ort.from_onnx_dtype", "code", code)
    if code not in BY_CODE:
        known = ", ".join(f"{each} ({name_of(dtype)})" for each, dtype in BY_CODE.items())
        raise TypeError(f"torchops.ort.from_onnx_dtype: code must be one of {known}, got {code}")
    return BY_CODE[code]
