"""Every function of the table against eager torch: values, dtypes and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from torchops._trace import names
from torchops._trace.functions import FUNCTIONS


def named(*groups):
    return {name: getattr(torch, name) for group in groups for name in group.split()}


UNARY = {
    **named(
        "floor ceil trunc round frac sign abs neg positive square reciprocal sqrt rsqrt clone",
        "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh",
        "atanh erf erfc sigmoid logit sinc deg2rad rad2deg nan_to_num zeros_like ones_like detach",
        "isnan isinf isfinite isposinf isneginf signbit logical_not relu selu",
    ),
    **{
        name: getattr(F, name)
        for name in "relu6 leaky_relu rrelu elu celu gelu silu mish softplus softsign logsigmoid "
        "hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink".split()
    },
    "ndtr": torch.special.ndtr,
    "frexp": lambda x: torch.frexp(x).mantissa,
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "elu alpha": lambda x: F.elu(x, 0.3),
    "celu alpha": lambda x: F.celu(x, alpha=2.5),
    "softplus beta": lambda x: F.softplus(x, beta=2, threshold=5),
    "threshold": lambda x: F.threshold(x, 0.5, -7),
    "prelu": lambda x: F.prelu(x, torch.tensor(0.25, dtype=x.dtype, device=x.device)),
    "hardtanh bounds": lambda x: F.hardtanh(x, -2, 0.5),
    "logit eps": lambda x: torch.logit(x, 0.125),
    "round decimals": lambda x: torch.round(x, decimals=1) + x.round(decimals=-1),
    "clamp": lambda x: x.clamp(-0.75, 2.5),
    "clamp_min": lambda x: x.clamp_min(0.25),
    "clamp_max": lambda x: x.clamp_max(0.25),
    "full_like": lambda x: torch.full_like(x, 3),
    "masked_fill": lambda x: x.masked_fill(x > 1, -2.0),
    "nan_to_num values": lambda x: x.nan_to_num(1.0, posinf=2.0),
    "reflected": lambda x: (1 - x) + 2 / x + 2**x,
    **{f"pow {p}": lambda x, p=p: x**p for p in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7)},
}
BINARY = {
    **named(
        "add sub rsub mul div remainder fmod pow maximum minimum atan2 hypot copysign",
        "logaddexp logaddexp2 xlogy eq ne lt le gt ge logical_and logical_or logical_xor",
    ),
    "xlog1py": torch.special.xlog1py,
    "float_power": torch.float_power,
    "ldexp": lambda x, y: torch.ldexp(x, y.detach().clamp(-9, 9).round()),
    "floor_divide": lambda x, y: x.detach() // y.detach(),
    "heaviside": lambda x, y: torch.heaviside(x.detach(), y.detach()),
    "div floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "div trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "alpha": lambda x, y: torch.add(x, y, alpha=3) * x.sub(y, alpha=0.5),
    "where": lambda x, y: torch.where(x > y, x, 2 * y),
    "where method": lambda x, y: x.where(y > 0, 1.5),
    "clamp tensors": lambda x, y: x.clamp(min=y + 0.125),
    "max": torch.max,
    "nextafter": lambda x, y: torch.nextafter(x.detach(), y.detach()),
    "isclose": lambda x, y: torch.isclose(x, y, rtol=0.1),
    "fmax": lambda x, y: torch.fmax(x, y + 0.125),
    "fmin": lambda x, y: torch.fmin(x, y + 0.125),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25) + x.lerp(y, 0.75),
    "addcmul": lambda x, y: torch.addcmul(x, y, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=2),
}
INTEGER = {
    **named(
        "add sub mul maximum minimum eq lt ge bitwise_and bitwise_or bitwise_xor div logical_xor"
    ),
    "floor_divide": lambda x, y: x // (y | 2),
    "remainder": lambda x, y: x % (y | 2),
    "fmod": lambda x, y: x.fmod(y | 2),
    "trunc": lambda x, y: x.div(y | 2, rounding_mode="trunc"),
    "pow": lambda x, y: x ** (y & 7) + x**2,
    "shifts": lambda x, y: (x << (y & 7)) ^ (x >> (y & 7)),
    "unary": lambda x, y: ~x + abs(y) * x.sign() - (-x).floor(),
    "clamp": lambda x, y: x.clamp(3, 100).relu(),
    "softsign": lambda x, y: F.softsign(x),
    "numbers": lambda x, y: (x * 3 + 100) * (y > 5) + 0.5,
}

SPECIAL = [0.0, -0.0, 1, -1, 0.5, 2, 3, -3, 6, 30, -30, 200, -200, math.inf, -math.inf, math.nan]
# Past these points torch's CPU and CUDA kernels disagree with each other, or overflow early.
FINITE_ONLY = {"gelu", "gelu tanh", "sinh", "cosh", "pow 0.5", "pow -0.5", "lerp", "alpha"}


def batches(table, size=12):
    """Several functions in each kernel, to save compiling."""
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
    # One backward kernel for the batch, in which each function has an input of its own.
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


def test_gradients_at_kinks(device):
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


def test_every_entry_is_tested_here(monkeypatch):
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
