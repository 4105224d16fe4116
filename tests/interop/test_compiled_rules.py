"""Tests that under torch.compile the operators keep the guarantees of their eager calls."""

import math

import numpy as np
import pytest
import torch
import torch._functorch.config
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import torchops
from torchops import cast, cast_many, transform

BF16, F32 = torch.bfloat16, torch.float32

every_backend = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.cpu_stress)]
)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


WRITES = {
    "transform": lambda a, b: transform(torch.add, a, b, out=a),
    "cast": lambda a, b: cast(b, F32, scale=2, out=a),
    "cast_many": lambda a, b: cast_many([b], F32, scale=2, out=[a]),
    "operator": lambda a, b: torch.ops.torchops.cast.out(b + b, F32, out=a),
}


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_clone_after_out_is_a_copy(write, device):
    def step(a, b):
        write(a, b)
        kept = a.clone()
        a.add_(b)
        return kept

    a, b = torch.ones(8, device=device), torch.ones(8, device=device)
    assert torch.compile(step, fullgraph=True)(a, b).tolist() == [2] * 8
    assert a.tolist() == [3] * 8


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda a: transform(torch.neg, a, out=a.half()), "out must have dtype"),
        (lambda a: transform(torch.neg, a[0], out=a), "out must have shape"),
        (lambda a: transform(torch.neg, a[1:], out=a[:-1]), "overlaps"),
        (lambda a: transform(torch.neg, a.clone().requires_grad_(), out=a), "no_grad"),
        (lambda a: cast(a, F32, memory_format=torch.contiguous_format, out=a.clone().t()), "dense"),
    ],
)
def test_a_bad_out_is_refused(write, message):
    a = torch.ones(4, 4)
    with pytest.raises(Exception, match=message):
        torch.compile(write, backend="aot_eager")(a)
    assert (a == 1).all()


@every_backend
@pytest.mark.parametrize("budget", [0.99, 1e-9])
@pytest.mark.parametrize(
    "rounded_times",
    [
        torchops.elementwise(lambda a, b: cast(a, BF16, rounding="stochastic").float() * b),
        lambda a, b: cast(a, BF16, rounding="stochastic").float() * b,
    ],
    ids=["transform", "cast"],
)
def test_recomputing_repeats_the_random_bits(rounded_times, budget, backend, device):
    a = torch.full((4096,), 1 + 2**-8, device=device)
    b = torch.ones(4096, device=device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = torch.compile(rounded_times, backend=backend, fullgraph=True)(a, b)
        y.sum().backward()
    assert len(y.unique()) == 2
    assert torch.equal(b.grad, y)


def test_random_bits_are_refused_where_nothing_can_be_saved():
    compiled = torch.compile(lambda a: cast(a, BF16, rounding="stochastic"), backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=0):
        with pytest.raises(Exception, match="any budget above 0"):
            compiled(torch.ones(9, requires_grad=True))


@every_backend
@pytest.mark.parametrize("fullgraph", [True, False])
def test_numpy_numbers(backend, fullgraph, device):
    def step(x, k, n):
        stochastic = cast(x, BF16, rounding="stochastic", scale=k, seed=n)
        return transform(lambda a, s: a * s, x, k), transform(torch.add, x.int(), n), stochastic

    x = torch.randn(99, device=device)
    compiled = torch.compile(step, backend=backend, fullgraph=fullgraph)
    for k, n in [(np.float32(0.5), np.int64(3)), (np.float32(1.5), np.int64(4))]:
        assert_close(compiled(x, k, n), step(x, k, n), rtol=0, atol=0)


def test_a_graph_break_runs_the_transform_eagerly(device):
    def fn(a):
        b = a * a
        torch._dynamo.graph_break()
        return b * 3 + a

    def model(x):
        return transform(fn, x + 1) * 2

    x = torch.randn(99, device=device).bfloat16().requires_grad_()
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        got, wanted = compiled(x), model(x)
        assert torch.equal(got, wanted)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, wanted)))
    with pytest.raises(ValueError, match="branches on a tensor's value"):
        torch.compile(lambda x: transform(lambda a: a if a > 0 else -a, x), backend="aot_eager")(
            x[0]
        )


@every_backend
def test_a_changing_seed_past_int64(backend, device):
    def stochastic(x, seed):
        inside = transform(lambda a, s: cast(a, BF16, rounding="stochastic", seed=s), x, seed)
        return inside, cast(x, BF16, rounding="stochastic", seed=seed)

    x, counter = torch.randn(999, device=device), CompileCounterWithBackend(backend)
    compiled = torch.compile(stochastic, backend=counter, fullgraph=True)
    for seed in (5, 6, *range(2**63, 2**63 + 9), 2**64 - 1, 7):
        assert_close(compiled(x, seed), stochastic(x, seed), rtol=0, atol=0)
    assert counter.frame_count <= 4


@pytest.mark.parametrize(
    ("fn", "dtype", "good", "bad", "message"),
    [
        (torch.add, F32, [2, 3, 4], 2**63, "fit in int64"),
        (lambda a, k: a.masked_fill(a > 1, k), torch.int8, [2, 3, 4], 300, "overflow"),
        (lambda a, k: a**k, torch.int8, [5, 6, 7], -2, "negative"),
        (lambda a, k: a.masked_fill(a > 1, k), torch.float16, [2.5, 3.5, 4.5], 1e9, "overflow"),
    ],
)
def test_a_changing_number_is_still_checked(fn, dtype, good, bad, message):
    x = torch.arange(4).to(dtype)
    compiled = torch.compile(lambda k: transform(fn, x, k), backend="aot_eager")
    for k in good:
        assert_close(compiled(k), fn(x, k))
    with pytest.raises(Exception, match=message):
        compiled(bad)


@every_backend
@pytest.mark.parametrize(
    "check",
    [
        lambda x: cast(x, torch.int8, overflow="raise"),
        lambda x: cast(x, torch.float8_e5m2, scale=1e3, overflow="raise"),
        lambda x: cast_many([x, x], torch.int8, overflow="raise"),
        lambda x: torchops.convert_halfs(x.half(), torch.int8, overflow="raise"),
        lambda x: cast(x, torch.int8, overflow="raise", out=torch.empty_like(x, dtype=torch.int8)),
    ],
)
def test_raise_with_an_unused_result(check, backend, device):
    compiled = torch.compile(lambda x: (check(x), x * 2)[1], backend=backend, fullgraph=True)
    x = torch.ones(8, device=device, requires_grad=True)
    compiled(x).sum().backward()
    assert x.grad.tolist() == [2] * 8
    with pytest.raises(ValueError, match="does not fit"):
        compiled((x.detach() * 300).requires_grad_())


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.act_fn = nn.Parameter(torch.randn(99).bfloat16()), nn.GELU()

    @torchops.elementwise
    def forward(self, x, *, shift=None, dtype=None):
        y = self.act_fn(x) * (1 + self.weight)
        y = transform(torch.sin, y)
        return (y if shift is None else y + shift).to(dtype or x.dtype)


@every_backend
def test_a_method_with_parameters_and_keywords(backend, device):
    norm, x = Norm().to(device), torch.randn(5, 99, device=device).bfloat16()
    compiled = torch.compile(norm, backend=backend, fullgraph=True)
    for kwargs in ({}, {"shift": x, "dtype": F32}):
        got, wanted = compiled(x, **kwargs), norm(x, **kwargs)
        assert_close(got, wanted)
        assert backend == "inductor" or torch.equal(got, wanted)  # Inductor's erf and sin differ.
        assert_close(*(torch.autograd.grad(y.sum(), norm.weight) for y in (got, wanted)))


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_parameters_and_sizes(strict):
    class Model(Norm):
        def forward(self, x):
            return transform(lambda a: a * self.weight + (x.shape[0] * 2 + 1), x)

    model, sizes = Model(), ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(
        model, (torch.randn(5, 99),), dynamic_shapes=sizes, strict=strict
    )
    x = torch.randn(7, 99)
    assert torch.equal(exported.module()(x), model(x))
    assert "torchops.transform" in exported.graph_module.code


@every_backend
@pytest.mark.parametrize("dynamic", [None, True])
def test_math_of_a_changing_number(backend, dynamic):
    def step(x, k):
        return transform(
            lambda a, k, n: a / math.sqrt(k) * math.floor(k) + math.sqrt(n), x, k, len(x)
        )

    compiled = torch.compile(step, backend=backend, dynamic=dynamic)
    for size in (2, 3, 4):
        x = torch.randn(size)
        assert_close(compiled(x, size + 0.5), step(x, size + 0.5))
