"""Reads and writes the few parts of ONNX's protobuf format that a session needs, without onnx."""

from __future__ import annotations

import mmap
from collections.abc import Iterator

_Buffer = bytes | mmap.mmap
_Range = tuple[int, int]

# Field numbers, from onnx.proto.
_MODEL_IR_VERSION, _MODEL_GRAPH, _MODEL_OPSET, _OPSET_VERSION = 1, 7, 8, 2
_GRAPH_NAME, _GRAPH_INPUT, _GRAPH_OUTPUT = 2, 11, 12
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR, _TYPE_OPTIONAL, _OPTIONAL_ELEMENT = 1, 9, 1
_TENSOR_DTYPE, _TENSOR_SHAPE = 1, 2

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


def empty_model(name: str) -> bytes:
    """A model without operators, whose one input is also its output."""

    def number(field: int, value: int) -> bytes:
        return bytes([field << 3 | _VARINT, value])

    def sized(field: int, body: bytes) -> bytes:
        return bytes([field << 3 | _SIZED, len(body)]) + body

    kind = sized(_VALUE_TYPE, sized(_TYPE_TENSOR, number(_TENSOR_DTYPE, 1)))
    value = sized(_VALUE_NAME, name.encode()) + kind
    graph = sized(_GRAPH_NAME, b"empty") + sized(_GRAPH_INPUT, value) + sized(_GRAPH_OUTPUT, value)
    opset = sized(_MODEL_OPSET, number(_OPSET_VERSION, 21))
    return number(_MODEL_IR_VERSION, 10) + sized(_MODEL_GRAPH, graph) + opset


def names_with_a_shape(model: str | bytes) -> set[str]:
    """Returns the inputs and outputs that declare a shape; none for a model in another format.

    ONNX Runtime reports the shape [] both for a scalar and for a tensor of any rank.
    """
    try:
        if isinstance(model, bytes):
            return _names_with_a_shape(model)
        with open(model, "rb") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _names_with_a_shape(data)
    except (IndexError, ValueError):
        return set()


def _names_with_a_shape(data: _Buffer) -> set[str]:
    shape = (_TYPE_TENSOR, _TENSOR_SHAPE)
    paths = ((_VALUE_TYPE, *shape), (_VALUE_TYPE, _TYPE_OPTIONAL, _OPTIONAL_ELEMENT, *shape))
    return {
        data[start:stop].decode()
        for side in (_GRAPH_INPUT, _GRAPH_OUTPUT)
        for value in _find(data, (0, len(data)), _MODEL_GRAPH, side)
        if any(next(_find(data, value, *path), None) for path in paths)
        for start, stop in _find(data, value, _VALUE_NAME)
    }


def _find(data: _Buffer, message: _Range, field: int, *inner: int) -> Iterator[_Range]:
    """Yields the byte range of each field that a path of field numbers leads to."""
    index, stop = message
    while index < stop:
        key, index = _varint(data, index)
        if key & 7 == _SIZED:
            size, index = _varint(data, index)
            if key >> 3 == field:
                yield from (
                    _find(data, (index, index + size), *inner) if inner else [(index, index + size)]
                )
            index += size
        elif key & 7 == _VARINT:
            _, index = _varint(data, index)
        elif key & 7 in (_FIXED32, _FIXED64):
            index += 4 if key & 7 == _FIXED32 else 8
        else:
            raise ValueError("not protobuf")


def _varint(data: _Buffer, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = data[at + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("not protobuf")
