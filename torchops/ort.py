"""ONNX Runtime on torch tensors, without copies. Needs the package onnxruntime."""

from torchops._ort.dtypes import from_onnx_dtype, to_onnx_dtype
from torchops._ort.session import Session
from torchops._ort.values import from_ortvalue, to_ortvalue

__all__ = ["Session", "from_onnx_dtype", "from_ortvalue", "to_onnx_dtype", "to_ortvalue"]
