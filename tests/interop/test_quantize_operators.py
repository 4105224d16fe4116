"""Tests quantize and dequantize as torch operators: compile, export, torch.func and saving."""

import copy
import dataclasses
import io
import pickle

import numpy as np
import pytest
import torch
from helpers import quantize_oracle as rules
from helpers.operators import OperatorCalls, compiled, fresh_compiler  # noqa: F401
from helpers.quantize_oracle import draw
from helpers.sweeps import gpu_and_stress_cases
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves, tree_map

import torchops
from torchops import Quantized, dequantize, quantize, transform

BF16 = torch.bfloat16
SCHEMES = {
    "row": ("fp8", {}),
    "tensor": ("int8", {"block": "tensor"}),
    "columns": ("int8", {"block": 32, "scale_layout": "columns"}),
    "squares": ("fp8_e5m2", {"block": (16, 16)}),
    "mxfp8": ("mxfp8", {"scale_rounding": "floor"}),
    "swizzled": ("mxfp4", {"scale_layout": "swizzled"}),
    "stochastic": ("mxfp4", {"rounding": "stochastic", "seed": 3}),
    "nvfp4": ("nvfp4", {}),
    "given": ("nvfp4", {"tensor_scale": 0.25}),
}
FUSABLE = ["row", "columns", "mxfp8", "swizzled", "stochastic", "given"]


def there_and_back(name):
    format, options = SCHEMES[name]

    def call(x):
        q = quantize(x, format, **options)
        return q, dequantize(q, BF16)

    return call


def fused(name):
    format, options = SCHEMES[name]

    def fn(x):
        q = quantize(x * 3, format, **options)
        return q.data, q.scale, dequantize(q)

    return lambda x: transform(fn, x)


CALLS = {name: there_and_back(name) for name in SCHEMES}
CALLS |= {f"fused {name}": fused(name) for name in FUSABLE}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def x(device):
    return draw((20, 96), BF16).to(device)


def assert_same(got, wanted):
    for a, b in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        rules.assert_same(a, b)


@pytest.mark.parametrize("name", SCHEMES)
def test_opcheck(x, name):
    with OperatorCalls() as seen:
        dequantize(CALLS[name](x)[0], out=torch.empty_like(x, dtype=torch.float32))
    assert len(seen.calls) == 3
    # opcheck's comparisons are not implemented for float8 and float4.
    tests = {} if SCHEMES[name][0] == "int8" else {"test_utils": ["test_faketensor"]}
    for op, args, kwargs in seen.calls:
        assert set(torch.library.opcheck(op, args, kwargs, **tests).values()) == {"SUCCESS"}


@every_call
def test_compile(device, call):
    optimised = compiled(call)
    for shape in [(20, 96), (130, 258)]:
        x = draw(shape, BF16).to(device)
        assert_same(optimised(x), call(x))


@pytest.mark.slow
@pytest.mark.parametrize("device", gpu_and_stress_cases())
def test_inductor(x):
    def calls(x):
        return [call(x * 2) for call in CALLS.values()]

    assert_same(compiled(calls, "inductor")(x), calls(x))


def test_compiled_dequantize_takes_a_quantized_and_out(x):
    q, out = quantize(x, "nvfp4"), torch.empty(96, 20, device=x.device).mT
    compiled(lambda q, out: dequantize(q, out=out))(q, out)
    assert_same(out, dequantize(q))


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def exported(call, example, **options):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Calling(call), (example,), **options), file)
    file.seek(0)
    return torch.export.load(file).module()


@every_call
@pytest.mark.parametrize("strict", [False, True])
def test_export(x, call, strict):
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    model = torch.export.export(Calling(call), (x,), dynamic_shapes=dynamic, strict=strict)
    assert any("torchops" in str(node.target) for node in model.graph.nodes)
    longer = x.repeat(7, 1)
    assert_same(model.module()(longer), call(longer))


@pytest.mark.parametrize("name", ["squares", "tensor", "row"])
def test_a_saved_export_returns_and_takes_a_quantized(x, name):
    q, back = exported(CALLS[name], x)(x)
    assert type(q) is Quantized and q.block == SCHEMES[name][1].get("block", "row")
    assert_same((q, back), CALLS[name](x))
    assert_same(exported(dequantize, q)(q), dequantize(q))


@every_call
def test_autocast_inference_mode_and_meta(x, call):
    wanted = call(x)
    with torch.autocast(x.device.type, torch.float16), torch.inference_mode():
        assert_same(call(x), wanted)
    for got, real in zip(tree_leaves(call(x.to("meta"))), tree_leaves(wanted), strict=True):
        assert (got.shape, got.stride(), got.dtype) == (real.shape, real.stride(), real.dtype)


@every_call
def test_vmap(x, call):
    batch = torch.stack([x, x * 100, x.flip(0)], 1)
    results = torch.vmap(call, 1)(batch)
    for at in range(3):
        assert_same(tree_map(lambda y, at=at: y[at], results), call(batch[:, at]))


def test_vmap_reports_the_shapes_of_an_example(x):
    with pytest.raises(ValueError, match=r"at least 2 dimensions .* \(96,\)"):
        torch.vmap(lambda row: quantize(row, "fp8", block=(2, 2)))(x)


@pytest.mark.parametrize("name", ["row", "nvfp4"])
def test_symbolic_trace(x, name):
    assert_same(torch.fx.symbolic_trace(Calling(CALLS[name]))(x), CALLS[name](x))


def test_quantize_and_dequantize_are_refused_where_autograd_would_record_them(x):
    x = x.float().requires_grad_()
    with torch.no_grad():
        q = quantize(x, "int8")
    learned = dataclasses.replace(q, scale=q.scale.clone().requires_grad_())
    for call in [
        lambda: quantize(x, "int8"),
        lambda: quantize(x.detach(), "nvfp4", tensor_scale=x[0, 0]),
        lambda: dequantize(learned),
        lambda: dequantize(learned, out=torch.empty_like(x)),
        lambda: torch.func.grad(lambda x: quantize(x, "fp8").scale.sum())(x),
        lambda: torch.func.jacfwd(lambda x: quantize(x, "fp8").scale)(x.detach()),
    ]:
        ways_out = r"x\.detach\(\).*no_grad.*x \+ \(dequantize\(quantize\(x\.detach\(\)"
        with pytest.raises(RuntimeError, match=ways_out):
            call()


def test_straight_through_gradients(x):
    def loss(x):
        return (x + (dequantize(quantize(x.detach(), "mxfp4")) - x).detach()).square().sum()

    x = x.float()
    torch.testing.assert_close(torch.func.grad(loss)(x), 2 * dequantize(quantize(x, "mxfp4")))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_quantized_can_be_saved(x, name):
    q, file = CALLS[name](x)[0], io.BytesIO()
    torch.save({"weight": q}, file)
    file.seek(0)
    for again in (torch.load(file, weights_only=True)["weight"], copy.copy(q)):
        assert_same(dequantize(again), dequantize(q))
    assert b"torchops._" not in pickle.dumps(Quantized)
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.format = "int8"


def test_a_quantized_with_numpy_numbers_can_be_saved(x):
    q, file = quantize(x, "nvfp4", tensor_scale=0.25), io.BytesIO()
    torch.save(dataclasses.replace(q, block=(1, np.int64(16)), tensor_scale=np.float32(0.25)), file)
    file.seek(0)
    assert_same(dequantize(torch.load(file, weights_only=True)), dequantize(q))


def test_transform_refuses_a_quantized_and_asks_for_its_tensors(x):
    with pytest.raises(TypeError, match="got a Quantized of them; pass each"):
        transform(dequantize, quantize(x, "fp8"))


def test_a_compiled_tensor_scale_may_change_and_is_checked(x):
    def call(x, g):
        return dequantize(quantize(x, "nvfp4", tensor_scale=g))

    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(call, backend=counter)
    for g in (0.5, 0.3, 0.2, 0.1, 0.7):
        assert_same(run(x, g), call(x, g))
    assert counter.frame_count <= 2
    for g in (0.0, -1.0):
        with pytest.raises(ValueError, match="must lie from"):
            run(x, g)


def test_float4_within_a_transform_can_be_saved_in_an_export(x):
    call = torchops.elementwise(lambda a: dequantize(quantize(a, "mxfp4")))
    assert_same(exported(call, x)(x), call(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["row", "fused row"])
def test_onnx_refuses_by_name(name):
    pytest.importorskip("onnxscript")
    model = Calling(lambda x: CALLS[name](x)[-1]).eval()
    with pytest.raises(Exception, match="quantize and dequantize cannot be exported"):
        torch.onnx.export(
            model, (draw((4, 32)),), custom_translation_table=torchops.onnx.translation_table()
        )


@pytest.mark.cuda
@every_call
def test_in_a_cuda_graph_on_another_stream(call):
    x = draw((300, 512), BF16).cuda()
    call(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(x)
    x.copy_(x.flip(0) * 3)
    graph.replay()
    assert_same(results, call(x.cpu()))
