"""Tests which calls Inductor fuses and which it leaves as calls, in each way to compile."""

import io
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers.fusing import calls_in, compiled, sources
from helpers.sweeps import gpu_and_stress_cases
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config
from torch.testing import assert_close

from torchops import cast, cast_many, quantize, shuffle_channel, transform
from torchops._interop import inductor

pytestmark = pytest.mark.slow

BF16, F32 = torch.bfloat16, torch.float32


def large(device, dtype=F32):
    return torch.randn(1100, 512, device=device, dtype=dtype)


def gate(a, b):
    return F.silu(a) * b


def layer(x, weight):
    wide = cast(x, F32)
    normed = cast(wide * wide.square().mean(-1, keepdim=True).rsqrt(), BF16)
    return transform(gate, shuffle_channel(normed, 4), weight) + x


def with_gradients(fn, *args):
    y = fn(*args)
    return y, *torch.autograd.grad(y, args, torch.ones_like(y))


def assert_near(got, wanted):
    """A neighbour's last bit may change a rounding to bfloat16, and stock operators skip some."""
    for y, expected in zip(got, wanted, strict=True):
        assert_close(y, expected, rtol=0.02, atol=0.02 * expected.abs().max().item())


def layer_inputs(device, rows=1100):
    shapes = ((rows, 512), (512,))
    return [torch.randn(s, device=device, dtype=BF16, requires_grad=True) for s in shapes]


STAYING = {
    "alone": (lambda x: cast(x, BF16), ["cast"]),
    "beside views": (lambda x: transform(torch.neg, x.mT).unsqueeze(0), ["transform"]),
    "beside a product": (lambda x: cast(x @ x[:512], BF16), ["cast"]),
    "with a small neighbour": (lambda x: transform(gate, x, x[0] + 1), ["transform"]),
    "raising": (lambda x: cast(x + 1, BF16, overflow="raise"), ["cast"]),
    "a list": (lambda x: cast_many([x + 1, x], BF16), ["cast_many"]),
    "float4": (lambda x: quantize(x + 1, "mxfp4").data.view(torch.uint8), ["quantize"]),
    "complex": (
        lambda x: shuffle_channel(torch.view_as_complex(x.view(1100, -1, 2)), 2),
        ["shuffle_channel"],
    ),
    "beside each other": (lambda x: shuffle_channel(cast(x, BF16), 2), []),
    "a list with neighbours": (lambda x: cast_many([x + 1, x * 2], BF16), []),
}


@pytest.mark.parametrize("name", STAYING)
def test_what_stays_a_call(name, device):
    (fn, staying), x = STAYING[name], large(device)
    result, calls = compiled(fn, x)
    assert_close(result, fn(x))
    assert calls == staying


def test_a_small_call_alone_is_fused_on_the_cpu(device):
    x = large(device)[:2]
    result, calls = compiled(lambda x: cast(x, BF16), x)
    assert torch.equal(result, x.bfloat16()) and calls == ["cast"] * (device == "cuda")


def test_casts_that_inductor_would_not_vectorise_stay_calls_on_the_cpu(device):
    def fn(x):
        return cast(x + 1, torch.float8_e5m2), cast(x * 2, BF16, rounding="stochastic", seed=1)

    assert compiled(fn, large(device))[1] == ["cast"] * 2 * (device == "cpu")


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_bfloat16_row_reductions_stay_calls_on_the_cpu(dtype, device):
    def fn(x):
        return transform(lambda a: a - a.mean(-1, keepdim=True), x + 1)

    is_kept = device == "cpu" and dtype == BF16
    assert compiled(fn, large(device, dtype))[1] == ["transform"] * is_kept


def test_deterministic_mode_keeps_the_bits_of_a_sum(device):
    def fn(x):
        return transform(lambda a: a.sum(-1), x * 2), transform(lambda a: a.amax(-1), x * 4)

    x = torch.randn(8, 512, device=device)
    assert not compiled(fn, x)[1]
    torch.use_deterministic_algorithms(True)
    try:
        results, calls = compiled(fn, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert calls == ["transform"] and all(map(torch.equal, results, fn(x)))


def test_forward_and_backward_are_fused_and_save_no_float32_copy(device):
    args, saved = layer_inputs(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        got, code = sources(lambda: with_gradients(torch.compile(layer, fullgraph=True), *args))
    assert_near(got, with_gradients(layer, *args))
    assert calls_in(code) == ["transform"] * (device == "cpu")  # for the weight's gradient
    assert sum(x.nbytes for x in saved) < 1.1 * args[0].nbytes


def test_dynamic_shapes_compile_once(device):
    def fn(x):
        y = transform(lambda a: gate(*a.chunk(2, -1)).softmax(-1), x + 1)
        return cast(shuffle_channel(y, 2), BF16), quantize(x * 2, "fp8", block=4).scale

    counter = CompileCounterWithBackend("inductor")
    run = torch.compile(fn, backend=counter, fullgraph=True, dynamic=True)
    first, *others = (torch.randn(shape, device=device) for shape in ((9, 40), (33, 24), (5, 96)))
    assert not calls_in(sources(lambda: run(first))[1])
    for x in others:
        assert_close(run(x), fn(x))
    assert counter.frame_count == 1


WRITES = {
    "cast": lambda x, out: cast(x.half(), F32, scale=3, out=out),
    "in place": lambda x, out: transform(lambda a, b: a * 2 + b, out, x, out=out),
    "both": lambda x, out: transform(lambda a, b: (a + b, a - b), out, x, out=(out, x)),
    "a view": lambda x, out: transform(torch.neg, x[:, 1:], out=out[:, :-1]),
    "rows": lambda x, out: transform(lambda a: a - a.amax(-1, True), x, out=out),
}


@pytest.mark.parametrize("name", WRITES)
def test_out_takes_no_temporary(name, device):
    args = [large(device), large(device)]
    wanted = [x.clone() for x in args]
    WRITES[name](*wanted)
    _, code = sources(lambda: torch.compile(WRITES[name], fullgraph=True)(*args))
    assert_close(args, wanted, rtol=0, atol=0)
    assert not calls_in(code) and f"{device}((1100, 51" not in code


def add_and_norm(x, r):
    return F.layer_norm(x + r, x.shape[-1:]), x + r


def overwritten_after_the_call(x, r):
    total = x + r
    x.copy_(transform(lambda a: a.softmax(-1), total))
    r.copy_(total)


@pytest.mark.parametrize(
    "fn", [lambda x, r: transform(add_and_norm, x, r, out=(x, r)), overwritten_after_the_call]
)
def test_a_reduction_of_tensors_that_are_overwritten(fn, device):
    got = [torch.randn(64, 256, device=device) for _ in "xr"]
    expected = [each.clone() for each in got]
    torch.compile(fn, fullgraph=True)(*got)
    fn(*expected)
    assert_close(got, expected)


def test_a_rows_halves_can_be_swapped_in_place(device):
    def turn(x):
        return transform(lambda a: torch.cat(a.chunk(2, -1)[::-1], -1), x, out=x)

    x = large(device)
    wanted = x.roll(256, -1)
    assert torch.equal(compiled(turn, x)[0], wanted) and torch.equal(x, wanted)


def test_a_loaded_model_is_fused(device):
    class Model(torch.nn.Module):
        forward = staticmethod(layer)

    args, file = [x.detach() for x in layer_inputs(device)], io.BytesIO()
    exported = torch.export.export(Model(), tuple(args)).run_decompositions()
    assert sum("torchops" in str(node.target) for node in exported.graph.nodes) == 4
    torch.export.save(exported, file)
    result, calls = compiled(torch.export.load(file).module(), *args)
    assert_near([result], [layer(*args)])
    assert not calls


def test_compiled_autograd(device):
    args = layer_inputs(device, 8)
    _, *wanted = with_gradients(layer, *args)
    y = layer(*args)
    with torch._dynamo.config.patch(compiled_autograd=True):
        _, code = sources(torch.compile(lambda: y.backward(torch.ones_like(y))))
    assert_near([x.grad for x in args], wanted)
    assert "def call" in code and not calls_in(code)


@pytest.mark.cuda
def test_cuda_graphs():
    def fn(x, weight):
        y = cast(layer(x, weight), F32, scale=1.001)
        return y, cast(y.detach(), BF16, rounding="stochastic")

    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    run, args, draws = torch.compile(fn, mode="reduce-overhead"), layer_inputs("cuda"), []
    wanted = with_gradients(lambda *xs: fn(*xs)[0], *args)
    for _ in range(4):
        y, stochastic = run(*args)
        draws.append(stochastic.clone())
        assert_near([y, *torch.autograd.grad(y, args, torch.ones_like(y))], wanted)
    assert not torch.equal(draws[2], draws[3])
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.cuda
def test_a_seed_is_drawn_on_the_gpu():
    run = torch.compile(lambda x: transform(F.dropout, x + 1), fullgraph=True)
    x = torch.zeros(9, 300, device="cuda")
    first, code = sources(lambda: run(x))
    assert "cpp_fused" not in code and not torch.equal(first, run(x))


def neighboured(x):
    return cast(x + 1, BF16)


def test_inductors_caches_notice_a_change_of_torchops_fuse(monkeypatch, device):
    x = large(device)
    for setting, staying in (("1", []), ("0", ["cast"]), ("1", [])):
        monkeypatch.setenv("TORCHOPS_FUSE", setting)
        result, calls = compiled(neighboured, x)
        assert calls == staying and torch.equal(result, neighboured(x))


@pytest.mark.parametrize("device", gpu_and_stress_cases())
def test_settings_that_would_change_bits_keep_the_call(device):
    loose = {"cpp.enable_floating_point_contract_flag": "fast", "use_fast_math": True}
    assert compiled(neighboured, large(device), options=loose)[1] == ["cast"]


def test_a_later_torch_keeps_the_call(monkeypatch):
    monkeypatch.setattr(inductor, "_CHECKED_BELOW", "2.11")
    assert compiled(neighboured, large("cpu"))[1] == ["cast"]


@config.patch(force_disable_caches=True)
def test_a_change_in_inductors_interface_keeps_the_call(monkeypatch):
    from torch._inductor.virtualized import OpsWrapper

    monkeypatch.setattr(OpsWrapper, "to_dtype_bitcast", lambda self: None)
    x = large("cpu")
    with pytest.warns(UserWarning, match="could not fuse torchops.cast"):
        result = torch.compile(lambda x: neighboured(x).float())(x)
    assert torch.equal(result, neighboured(x).float())


def test_importing_leaves_inductor_alone_and_survives_a_missing_name():
    script = """
import sys, torch, torchops
assert not [name for name in sys.modules if name.startswith(("torch._inductor", "torch._dynamo"))]
import torch._inductor.compile_fx, torch._inductor.lowering
del torch._inductor.lowering.pointwise_cat
print(torch.compile(lambda x: torchops.cast(x + 1, torch.uint8))(torch.tensor([300.0])).item())
"""
    environment = os.environ | {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert done.stdout == "255\n" and "Inductor has changed" in done.stderr, done.stderr
