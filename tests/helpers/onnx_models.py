"""Builds small ONNX models. Importing it skips a test module without onnx or onnxruntime."""

import pytest
import torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from torchops.ort import Session, to_onnx_dtype  # noqa: E402

helper = onnx.helper
node = helper.make_node
ON_CUDA = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
        reason="this ONNX Runtime has no CUDA provider: install onnxruntime-gpu",
    ),
]


def value(name, dtype=torch.float32, shape=None):
    return helper.make_tensor_value_info(name, to_onnx_dtype(dtype), shape)


def constant(name, tensor):
    return onnx.numpy_helper.from_array(tensor.numpy(), name)


def model(nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(nodes, "test", inputs, outputs, list(constants))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def quiet():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


def session(proto, *args, **kwargs):
    return Session(proto.SerializeToString(), *args, options=quiet(), **kwargs)


def unary(op="Identity", dtype=torch.float32, shape=None):
    return model([node(op, ["x"], ["y"])], [value("x", dtype, shape)], [value("y", dtype, shape)])


def sum_and_product():
    shape = ["batch", 4]
    return model(
        [node("Add", ["a", "b"], ["sum"]), node("Mul", ["a", "b"], ["product"])],
        [value("a", shape=shape), value("b", shape=shape)],
        [value("sum", shape=shape), value("product", shape=shape)],
    )


def kv_cache():
    """Returns a model that writes `row` into `past` at `position`, which is safe in place."""
    return model(
        [node("ScatterND", ["past", "position", "row"], ["present"])],
        [
            value("past", shape=["length", 4]),
            value("position", torch.int64, [1, 1]),
            value("row", shape=[1, 4]),
        ],
        [value("present", shape=["length", 4])],
    )


def any_bits(dtype, *shape):
    """Returns a tensor of random bit patterns, NaNs included."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    data = torch.randint(256, (torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8)
    return data.view(dtype).view(shape) if data.numel() else torch.empty(shape, dtype=dtype)


def same_bits(a, b):
    def data(x):
        return x.cpu().reshape(-1).view(torch.uint8).tolist() if x.numel() else []

    return (a.dtype, a.shape) == (b.dtype, b.shape) and data(a) == data(b)
