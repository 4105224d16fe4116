"""Tests transform under autograd, torch.func, torch.compile and torch.export."""

import contextlib
import gc
import io
import random

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import torchops
from torchops import transform
from torchops._trace import tracing


def gated(x, y):
    return F.silu(x) * y


def pair(x, y):
    return x.sin() * y, y.exp(), x > y


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice("xyz")
    a, b, c = (random_expression(rng, rng.randint(max(depth - 2, 0), depth - 1)) for _ in range(3))
    number = round(rng.uniform(0.2, 2), 2)
    return rng.choice(
        [
            f"({a} + {b})",
            f"({a} * {b})",
            f"({number} - {a})",
            f"({a} / (1 + {b} ** 2))",
            f"torch.where({a} > {number}, {b}, {c})",
            f"torch.maximum({a}, {b} * {number})",
            f"torch.atan2({a}, {b}.abs() + 1)",
            f"torch.logaddexp({a}, {b})",
            f"torch.lerp({a}, {b}, {c}.sigmoid())",
            f"{a}.{rng.choice(['tanh', 'sin', 'erf', 'neg', 'asinh'])}()",
            f"F.{rng.choice(['gelu', 'silu', 'softplus', 'elu', 'mish', 'leaky_relu'])}({a})",
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_expressions(seed, device):
    rng = random.Random(seed)
    fn = eval(f"lambda x, y, z: {random_expression(rng, 4)} + x * y * z")
    shapes = [(5, 67), rng.choice([(5, 67), (67,)]), rng.choice([(5, 67), (5, 1), ()])]
    args = leaves(device, *shapes, dtype=torch.float32 if seed % 2 else torch.float64)
    exact = [x.detach().double().requires_grad_() for x in args]
    got, wanted = transform(fn, *args), fn(*exact)
    grad = torch.randn_like(got)
    close = {"check_dtype": False, **({"rtol": 1e-4, "atol": 1e-4} if seed % 2 else {})}
    assert_close(got, wanted, **close)
    assert_close(
        torch.autograd.grad(got, args, grad),
        torch.autograd.grad(wanted, exact, grad.double()),
        **close,
    )


@pytest.mark.parametrize(("fn", "shapes"), [(gated, [(2, 3), (2, 3)]), (pair, [(2, 3), (3,)])])
def test_gradcheck_through_the_operator(fn, shapes, device):
    args = leaves(device, *shapes)
    program = tracing.record(fn, tuple(args), {})[0].program

    def call(*xs):
        return tuple(torch.ops.torchops.transform(list(xs), program)[:2])

    assert torch.autograd.gradcheck(call, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, args, check_fwd_over_rev=True)


@pytest.mark.parametrize("fn", [F.silu, lambda x: F.gelu(x, approximate="tanh")])
def test_silu_and_gelu_have_precise_second_derivatives(fn, device):
    def second_derivative(call, x):
        (slope,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    x = torch.linspace(-12, 12, 10001, device=device, requires_grad=True)
    got = second_derivative(lambda x: transform(fn, x), x)
    assert_close(got, second_derivative(fn, x.double()).float(), rtol=0, atol=2e-6)


def test_clamp_at_nan_and_equal_bounds(device):
    nan = float("nan")
    cases = torch.tensor([[0, 1, 1], [2, 1, 1], [2, nan, 1], [nan, 2, 1], [0, 1, nan]])
    args = [column.to(device).requires_grad_() for column in cases.unbind(1)]
    grads = torch.autograd.grad(transform(torch.clamp, *args).sum(), args)
    assert torch.stack(grads, 1).tolist() == [[0, 1, 0], [0, 0, 1], *[[0, 0, 0]] * 3]


def test_opcheck(device):
    args = leaves(device, (4, 3), (3,))
    program = tracing.record(pair, tuple(args), {})[0].program
    report = torch.library.opcheck(torch.ops.torchops.transform.default, (args, program))
    plain = [x.detach() for x in args]
    outs = [torch.empty_like(y) for y in pair(*plain)]
    report_out = torch.library.opcheck(
        torch.ops.torchops.transform.out, (plain, program), {"out": outs}
    )
    assert {*report.values(), *report_out.values()} == {"SUCCESS"}


def test_backward_saves_only_the_inputs(device):
    args, saved = leaves(device, 9, 9), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        transform(gated, *args)
    assert [x.data_ptr() for x in saved] == [x.data_ptr() for x in args]


def test_no_grad_inside_the_function():
    def fn(x):
        with torch.no_grad():
            factor = x * 2 + torchops.cast(x, torch.float16)
        return x * factor

    (x,) = leaves("cpu", 9)
    with torch.inference_mode():
        transform(fn, x)  # this trace is the one that is used below
    wanted = torch.autograd.grad(fn(x).sum(), x)
    compiled = torch.compile(lambda x: transform(fn, x), backend="aot_eager", fullgraph=True)
    for result in (transform(fn, x), compiled(x)):
        assert_close(torch.autograd.grad(result.sum(), x), wanted)


def test_an_input_changed_before_the_backward_is_an_error():
    x, y = leaves("cpu", 9, 9)
    z = x * 1
    result = transform(gated, z, y)
    z.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_broadcast_half_gradient_is_summed_in_float32(device):
    x = torch.full((4096, 3), 1 + 2**-7, dtype=torch.bfloat16, device=device)
    scale = torch.ones((), dtype=torch.float32, requires_grad=True)  # on the CPU, as a number
    transform(lambda a, s: a * a * s, x, scale).backward(torch.ones_like(x))
    assert_close(scale.grad, torch.tensor(4096 * 3 * (1 + 2**-7) ** 2), rtol=1e-5, atol=0)


def test_backward_sees_the_forward_random_bits(device):
    x, y = leaves(device, (30, 50), (30, 50), dtype=torch.float32)
    got = transform(lambda a, b: torchops.cast(a, torch.bfloat16, rounding="stochastic") * b, x, y)
    got.backward(torch.ones(50, 30, device=device).t())
    assert torch.equal(y.grad * y, got)
    assert torch.equal(x.grad, y)


def test_scaled_float8_has_no_derivative(device):
    def quantised(a):
        return torchops.cast(a, torch.float8_e4m3fn, scale=8.0).float() / 8

    (x,) = leaves(device, 9, dtype=torch.float32)
    with pytest.raises(RuntimeError, match=r"x \+ \(dequantised - x\).detach\(\)"):
        transform(quantised, x).sum().backward()
    transform(lambda a: a + (quantised(a) - a).detach(), x).sum().backward()
    assert x.grad.tolist() == [1] * 9


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: torch.func.grad(lambda x, y: f(x, y).sum(), (0, 1)),
        lambda f: torch.func.jacrev(f, (0, 1)),
        lambda f: torch.func.jacfwd(f, (0, 1)),
        lambda f: torch.func.hessian(lambda x, y: f(x, y).sum()),
        lambda f: torch.func.vmap(f, (1, 0)),
        lambda f: torch.func.vmap(f, (0, None)),
    ],
    ids=["grad", "jacrev", "jacfwd", "hessian", "vmap", "vmap one"],
)
def test_torch_func(wrap, device):
    x, y = (t.detach() for t in leaves(device, (2, 3), (3,)))
    assert_close(wrap(torchops.elementwise(gated))(x, y), wrap(gated)(x, y))


def test_vmap_with_results_of_different_shapes(device):
    x, y = (t.detach() for t in leaves(device, (4, 2, 3), (4, 3)))
    for dims, args in (((0, 0), (x, y)), ((0, None), (x, y[0]))):
        assert_close(
            torch.vmap(torchops.elementwise(pair), dims)(*args), torch.vmap(pair, dims)(*args)
        )


def test_autocast_and_inference_mode(device):
    x, y = torch.randn(2, 50, device=device).bfloat16()
    wanted = transform(lambda a, b: a.exp() * b, x, y)
    with torch.autocast(device), torch.inference_mode():
        assert torch.equal(transform(lambda a, b: a.exp() * b, x, y), wanted)
        compiled = torch.compile(
            lambda: transform(lambda a, b: a.exp() * b, x, y) * 1,
            backend="aot_eager",
            fullgraph=True,
        )
        assert torch.equal(compiled(), wanted)


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.cpu_stress)]
)
def test_compile(backend, device):
    def model(x, y, s):
        a, b, _ = transform(pair, x * 2, y)
        return transform(lambda u, v, t: gated(u, v) * t + x.shape[0], a, b, s)

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for step in range(2, 6):
        args = leaves(device, (step, 7), (7,), dtype=torch.float32)
        got, wanted = compiled(*args, step / 3), model(*args, step / 3)
        assert_close(got, wanted)
        assert_close(torch.autograd.grad(got.sum(), args), torch.autograd.grad(wanted.sum(), args))
    assert counter.frame_count <= 2


def test_compile_keeps_our_rules_and_sees_changes(device):
    class Model(torch.nn.Module):
        def forward(self, x, n):
            return transform(
                lambda a, k: (a.half().float() * self.alpha, k // (k - k), (a * 1e20).int()), x, n
            )

    model, x, n = Model(), torch.randn(50, device=device), torch.arange(50, device=device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for model.alpha in (1.5, 2.5, 3.5):
        assert_close(compiled(x, n), model(x, n), rtol=0, atol=0)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.cpu_stress)]
)
def test_compile_with_out_and_random_bits(backend, device):
    @torchops.elementwise
    def nudge(p, step):
        return torchops.cast(p.float() + step, torch.bfloat16, rounding="stochastic")

    @torch.compile(backend=backend, fullgraph=True)
    def update(p, q):
        nudge(p, 2**-8, out=p)
        return nudge(q, 2**-8), nudge(q, 2**-8)

    p, q = (torch.ones(20_000, dtype=torch.bfloat16, device=device) for _ in range(2))
    first, second = update(p, q)
    assert 0.48 < (p > 1).float().mean() < 0.52
    assert 0.48 < (first != second).float().mean() < 0.52


@pytest.mark.slow
def test_inductor_writes_to_a_view(device):
    def update(x, out):
        transform(gated, x, x, out=out[1])
        return out + 1

    x = torch.randn(3, 4, 6, device=device)
    got, wanted = (torch.zeros(2, 3, 4, 6, device=device) for _ in range(2))
    assert_close(torch.compile(update, fullgraph=True, dynamic=True)(x, got), update(x, wanted))
    assert_close(got, wanted)


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_load(strict, device):
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return transform(lambda a, b, n: gated(a, b) / n + 0.5, x, y, x.shape[0])

    x, y = torch.randn(4, 3, device=device), torch.randn(3, device=device)
    exported = torch.export.export(
        Model(), (x, y), dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None), strict=strict
    )
    torch.export.save(exported, stored := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(stored.getvalue())).run_decompositions()
    assert torch.ops.torchops.transform.default in [node.target for node in loaded.graph.nodes]
    x = torch.randn(9, 3, device=device)
    assert_close(loaded.module()(x, y), gated(x, y) / 9 + 0.5)


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_an_input_that_the_backward_does_not_read_is_not_kept(device, hooks):
    def fn(x, k, y):
        return (x * k).sum(-1, keepdim=True) + y.sin()

    leaf, k, y = torch.randn(3, 7, 5, device=device).unbind()
    x = (leaf.requires_grad_().t().contiguous() * 2).t()
    with hooks():
        result = transform(fn, x, k, y.requires_grad_())
    seen, storage = [], torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    x.register_hook(lambda grad: seen.append(grad.stride()))
    del x
    gc.collect()  # the trace leaves cycles
    assert storage.expired()
    got = torch.autograd.grad(result.sum(), (leaf, y))
    assert_close(got, torch.autograd.grad(fn(leaf * 2, k, y).sum(), (leaf, y)))
    assert seen == [(1, 7)]


def test_an_overwritten_input_is_an_error_also_under_hooks(device):
    def block(x):
        x = x * 2
        x += transform(torch.exp, x)
        return x.sin()

    x = torch.randn(5, device=device, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()

    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda kept: kept):
        y = block(x)
    expected = torch.autograd.grad((x * 2 + (x * 2).exp()).sin().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected, rtol=1e-3, atol=1e-3)
