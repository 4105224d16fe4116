"""Tests torchops.linear with a tensor for its input."""

import pytest
import torch
import torch.nn.functional as F
from helpers.sweeps import cases
from torch.testing import assert_close

from torchops import dequantize, linear, quantize

FORMATS = ["fp8", "fp8_e5m2", "int8", "int4", "uint4", "uint8", "mxfp8", "mxfp4", "nvfp4"]


def operands(device, format="int4", dtype=torch.float32):
    x, bias = (torch.randn(s, device=device, dtype=dtype) for s in ((2, 5, 200), (24,)))
    weight = quantize(torch.randn(24, 200, device=device), format)
    return x.requires_grad_(), weight, bias.requires_grad_()


def outcome(fn, x, weight, bias):
    y = fn(x, weight, bias)
    return y, torch.autograd.grad(y, (x, bias), y.detach().cos())


def dense(x, weight, bias):
    return F.linear(x, dequantize(weight, x.dtype), bias)


@pytest.mark.parametrize("format, device", cases(FORMATS, ["int4", "uint4"]))
def test_values_and_gradients_keep_only_the_record(format, device):
    args, saved = operands(device, format), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = outcome(linear, *args)
    assert_close(found, outcome(dense, *args))
    assert all(any(x is part for part in vars(args[1]).values()) for x in saved) and saved


def test_shapes_and_dtypes(device):
    x, weight, bias = operands(device)
    for view in (x[0, 0], x[:0], x.transpose(0, 1), x[:1].expand(3, -1, -1)):
        assert_close(outcome(linear, view, weight, bias), outcome(dense, view, weight, bias))
    linear(x, weight).relu_().sum().backward()
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        assert_close(linear(x, weight, bias), dense(x.double(), weight, bias.double()).float())
    half = x.bfloat16()
    assert linear(half, weight, bias).dtype == torch.bfloat16
    assert_close(linear(half, weight, dtype=torch.float32), dense(half.float(), weight, None))


def test_higher_derivatives_transforms_and_compile(device):
    x, weight, bias = operands(device, dtype=torch.float64)

    def fn(x, bias):
        return linear(x, weight, bias).sin()

    options = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(fn, (x[0, :1], bias), **options)
    assert torch.autograd.gradgradcheck(fn, (x[0, :1], bias), fast_mode=True)
    assert_close(torch.vmap(fn, (0, None))(x, bias), fn(x, bias))
    torch.compiler.reset()
    compiled = torch.compile(linear, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(outcome(compiled, x, weight, bias), outcome(dense, x, weight, bias))
    fields = (weight.data, weight.scale, "int4", [1, 128], None, "rows", None, False)
    torch.library.opcheck(torch.ops.torchops.weight_only_linear, (x, bias, *fields))


def test_two_records_with_zero_points(device):
    x, weight, bias = operands(device, "uint4")
    q = quantize(x.detach(), "uint8")
    assert_close(linear(q, weight, bias, dtype=x.dtype), dense(dequantize(q), weight, bias))


def test_errors():
    x, weight, bias = operands("cpu")
    with pytest.raises(ValueError, match=r"input must have shape \(..., 200\)"):
        linear(x[..., 1:], weight)
    with pytest.raises(TypeError, match="input must be torch.float16.*got torch.int64"):
        linear(x.long(), weight)
    with pytest.raises(ValueError, match=r"bias must have shape \(24,\)"):
        linear(x, weight, bias[1:])
    with pytest.raises(ValueError, match="weight must be on device meta"):
        linear(x.to("meta"), weight)
