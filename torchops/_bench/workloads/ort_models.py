"""The ONNX models that the ort suite runs."""

from __future__ import annotations

from typing import Any

import numpy
import onnx
from onnx.helper import make_node

HEADS, WIDTH = 4, 16

Shapes = dict[str, list[Any]]


def relu() -> bytes:
    return _model([make_node("Relu", ["x"], ["y"])], {"x": ["rows", 4]}, {"y": ["rows", 4]})


def cache_shape(length: int | str) -> list[Any]:
    return [1, HEADS, length, WIDTH]


def appending(caches: int) -> bytes:
    """Appends a token to each cache and computes nothing, so that only the overhead is timed."""
    nodes = [
        make_node("Concat", [f"past.{at}", "token"], [f"present.{at}"], axis=2)
        for at in range(caches)
    ]
    return _model(nodes, *_with_caches(caches, {}))


def attending(layers: int) -> bytes:
    """Returns a decoder whose layers each append to their KV caches, and attend to them."""
    nodes, weights = [], {}
    for at in range(layers):
        x, y = f"hidden.{at}" if at else "token", f"hidden.{at + 1}" if at + 1 < layers else "next"
        for cache in (2 * at, 2 * at + 1):
            weights[f"weight.{cache}"] = (WIDTH, WIDTH)
            nodes += [
                make_node("MatMul", [x, f"weight.{cache}"], [f"new.{cache}"]),
                make_node(
                    "Concat", [f"past.{cache}", f"new.{cache}"], [f"present.{cache}"], axis=2
                ),
            ]
        nodes += [
            make_node("Transpose", [f"present.{2 * at}"], [f"keys.{at}"], perm=[0, 1, 3, 2]),
            make_node("MatMul", [x, f"keys.{at}"], [f"scores.{at}"]),
            make_node("Softmax", [f"scores.{at}"], [f"shares.{at}"]),
            make_node("MatMul", [f"shares.{at}", f"present.{2 * at + 1}"], [y]),
        ]
    return _model(nodes, *_with_caches(2 * layers, {"next": cache_shape(1)}), weights)


def convolving() -> bytes:
    """Returns a model of five strided convolutions, from an image to its features."""
    nodes, weights, x, before = [], {}, "x", 3
    for after in (32, 64, 128, 256, 512):
        weights[f"weight.{after}"] = (after, before, 3, 3)
        nodes += [
            make_node(
                "Conv", [x, f"weight.{after}"], [f"sum.{after}"], strides=[2, 2], pads=[1] * 4
            ),
            make_node("Relu", [f"sum.{after}"], [x := f"features.{after}"]),
        ]
        before = after
    return _model(nodes, {"x": ["batch", 3, 224, 224]}, {x: ["batch", before, 7, 7]}, weights)


def _with_caches(count: int, outputs: Shapes) -> tuple[Shapes, Shapes]:
    pasts = {f"past.{at}": cache_shape("past") for at in range(count)}
    presents = {f"present.{at}": cache_shape("total") for at in range(count)}
    return {"token": cache_shape(1), **pasts}, outputs | presents


def _model(nodes: list[Any], inputs: Shapes, outputs: Shapes, weights: Any = None) -> bytes:
    helper, draw = onnx.helper, numpy.random.default_rng(0).standard_normal
    sides = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x) for name, x in side.items()]
        for side in (inputs, outputs)
    )
    constants = [
        onnx.numpy_helper.from_array(draw(shape, numpy.float32) / 4, name)
        for name, shape in (weights or {}).items()
    ]
    graph = helper.make_graph(nodes, "benchmark", next(sides), next(sides), constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return bytes(model.SerializeToString())
