"""Tests every supported function against eager torch: values, dtypes and gradients."""

import math

import pytest
import torch
from helpers.function_tables import BINARY, INTEGER, UNARY, named
from torch.testing import assert_close

import torchops
from torchops._trace import names
from torchops._trace.functions import FUNCTIONS

SPECIAL = [0.0, -0.0, 1, -1, 0.5, 2, 3, -3, 6, 30, -30, 200, -200, math.inf, -math.inf, math.nan]
# Past these points torch's CPU and CUDA kernels disagree with each other, or overflow early.
FINITE_ONLY = {"gelu", "gelu tanh", "sinh", "cosh", "pow 0.5", "pow -0.5", "lerp", "alpha"}


def batches(table, size=12):
    """Groups the functions into batches that share a kernel, so that fewer are compiled."""
    keys = list(table)
    chunks = [keys[at : at + size] for at in range(0, len(keys), size)]
    return [pytest.param({key: table[key] for key in chunk}, id=chunk[0]) for chunk in chunks]


def fused(functions, *args):
    results = torchops.transform(lambda *xs: tuple(f(*xs) for f in functions.values()), *args)
    return dict(zip(functions, results, strict=True))


def compare(got, wanted, name, **options):
    assert_close(got, wanted, equal_nan=True, msg=lambda text: f"{name}: {text}", **options)


def operands(count, dtype, device, special):
    values = torch.cat([torch.tensor(special), torch.randn(24) * 2, torch.rand(8)]).to(
        device, dtype
    )
    grid = torch.meshgrid(*[values] * count, indexing="ij")
    return [x.flatten().clone() for x in grid]


CASES = [pytest.param(1, *p.values, id=p.id) for p in batches(UNARY)] + [
    pytest.param(2, *p.values, id=p.id) for p in batches(BINARY)
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("count", "functions"), CASES)
def test_values(count, functions, dtype, device):
    args = operands(count, dtype, device, SPECIAL)
    moderate = torch.stack(args).abs().amax(0) < 50
    for name, got in fused(functions, *args).items():
        wanted = functions[name](*args)
        kept = moderate if name in FINITE_ONLY else ...
        compare(got[kept], wanted[kept], name)


@pytest.mark.parametrize(("count", "functions"), CASES)
def test_gradients(count, functions, device):
    special = [*SPECIAL, 0.3, 25, -25, 800, -800]
    args = [x.requires_grad_() for x in operands(count, torch.float64, device, special)]
    wanted = {name: f(*args) for name, f in functions.items()}
    got = fused(functions, *args)
    assert {n: y.requires_grad for n, y in got.items()} == {
        n: y.requires_grad for n, y in wanted.items()
    }
    tracked = [name for name, y in wanted.items() if y.requires_grad]
    seeds = {name: torch.randn_like(wanted[name]) for name in tracked}
    if not tracked:
        return
    # The batch shares one backward kernel, in which each function has an input of its own.
    copies = [x.detach().clone().requires_grad_() for _ in tracked for x in args]
    results = torchops.transform(
        lambda *xs: tuple(
            functions[n](*xs[i * count : (i + 1) * count]) for i, n in enumerate(tracked)
        ),
        *copies,
    )
    grads = torch.autograd.grad(results, copies, list(seeds.values()), materialize_grads=True)
    for i, name in enumerate(tracked):
        expected = torch.autograd.grad(wanted[name], args, seeds[name], materialize_grads=True)
        for mine, theirs in zip(grads[i * count :], expected, strict=False):
            defined = ~theirs.isnan()
            if name.startswith(("relu6", "hardtanh", "hardshrink", "softshrink", "logit eps")):
                defined &= ~args[0].isnan()  # torch's vector loop and its tail disagree
            if name in ("fmax", "fmin", "clamp tensors") and torch.__version__ >= "2.12":
                defined &= (args[0] < args[1] + 0.125) | (args[0] > args[1] + 0.125)
            compare(mine[defined], theirs[defined], name, rtol=1e-6, atol=1e-7)


def test_gradients_where_the_derivative_jumps(device):
    functions = {
        n: UNARY[n] for n in "abs relu relu6 leaky_relu elu hardtanh logsigmoid softsign".split()
    }
    functions |= {"maximum": lambda x: x.maximum(x * 0), "pow 0": UNARY["pow 0"]}
    x = torch.tensor([0.0, 1, -1, 6], device=device, requires_grad=True)
    for name, got in fused(functions, x).items():
        mine = torch.autograd.grad(got.sum(), x, retain_graph=True)
        compare(mine, torch.autograd.grad(functions[name](x).sum(), x), name)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("functions", batches(INTEGER))
def test_integers(functions, dtype, device):
    info = torch.iinfo(dtype)
    small = torch.randint(-20, 20, (30,)).to(dtype)
    values = torch.cat([torch.tensor([info.min + 1, info.max], dtype=dtype), small]).to(device)
    x, y = (t.flatten() for t in torch.meshgrid(values, values, indexing="ij"))
    for name, got in fused(functions, x, y).items():
        compare(got, functions[name](x, y), name)


def test_bools(device):
    functions = named("add mul maximum minimum eq lt bitwise_xor logical_and")
    functions["not"] = lambda x, y: ~x | y
    x, y = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]], dtype=torch.bool, device=device)
    for name, got in fused(functions, x, y).items():
        compare(got, functions[name](x, y), name)


def test_the_tables_cover_every_supported_function(monkeypatch):
    seen, resolve = set(), names.resolve

    def watch(name):
        call = resolve(name)
        seen.add(call and call.entry)
        return call

    monkeypatch.setattr(names, "resolve", watch)
    x, n = torch.ones(1, device="meta"), torch.ones(1, dtype=torch.int32, device="meta")
    for table, args in ((UNARY, [x]), (BINARY, [x, x]), (INTEGER, [n, n])):
        for function in table.values():
            torchops.transform(lambda *xs, unhashed=[function]: unhashed[0](*xs), *args)
    assert set(FUNCTIONS) <= seen
