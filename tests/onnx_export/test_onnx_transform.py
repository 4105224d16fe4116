"""Tests the export to ONNX of elementwise transforms, and of every primitive."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers.onnx_export import Exported

import torchops
from torchops._dtypes import DTYPES, is_narrow_float, name_of, wrap
from torchops._onnx import primitives
from torchops._program.nodes import Node, Output
from torchops._program.primitives import PRIMITIVES
from torchops._program.program import Program

COMPUTED = [dtype for dtype in DTYPES if not is_narrow_float(dtype)]
EXACT = {"floor", "ceil", "trunc", "rint", "float_remainder"}


def test_every_primitive_has_a_translation():
    assert primitives.PRIMITIVES.keys() == {name for name, p in PRIMITIVES.items() if p.source}


def test_every_operator_has_a_translation():
    names = {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torchops::")
    }
    public = {name for name in names if "::_" not in name and not name.endswith(".out")}
    table = torchops.onnx.translation_table()
    assert {operator.name() for operator in table} == public
    assert table is not torchops.onnx.translation_table()


def operands(dtype):
    """Returns operands that hold every pair of some special values, and then ordinary values."""
    if dtype == torch.bool:
        special, ordinary = [False, True], torch.rand(2, 8) < 0.5
    elif dtype.is_floating_point:
        info = torch.finfo(dtype)
        special = [0, 0.5, 1, 1.5, 2, 2.5, 3, 8, 1000, 1e-9, 1e9, 27, 89, 710, 1 - info.eps]
        special += [1 + info.eps, info.tiny / 4, info.tiny, info.max, math.inf]
        special = [*special, *(-float(x) for x in special), math.nan]
        ordinary = torch.randn(2, 4000, dtype=dtype) * torch.logspace(-6, 2, 4000, dtype=dtype)
    else:
        info = torch.iinfo(dtype)
        special = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max, info.max // 2 + 1]
        special = [wrap(x, dtype) for x in (*special, info.min, -1, -2, -7)]
        ordinary = torch.randint(-(2**63), 2**63 - 1, (2, 200)).to(dtype)
    pairs = torch.tensor(list(itertools.product(special, repeat=2)), dtype=dtype)
    a, b = torch.cat([pairs.T, ordinary], 1)
    return a.clone(), b.clone(), torch.rand(len(a)) < 0.5


def program_of(names, dtype):
    inputs = (dtype, dtype, torch.bool)
    nodes = [Node("input", each) for each in inputs]
    for name in names:
        args = (2, 0, 1) if PRIMITIVES[name].selects else (0, 1, 1)[: PRIMITIVES[name].arity]
        nodes.append(Node(name, PRIMITIVES[name].result_type([inputs[i] for i in args]), args))
    outputs = tuple(Output(index, 0) for index in range(3, len(nodes)))
    return Program(inputs, tuple(nodes), (), outputs).text()


def check_primitives(names, dtype, ulps):
    programs = [program_of(names[at : at + 10], dtype) for at in range(0, len(names), 10)]

    def run(*inputs):
        return [y for text in programs for y in torch.ops.torchops.transform(list(inputs), text)]

    inputs = operands(dtype)
    Exported(run, *(x[:2] for x in inputs)).check(*inputs, labels=names, ulps=ulps)


def is_exact(name):
    return PRIMITIVES[name].library is None or name in EXACT


@pytest.mark.slow
@pytest.mark.parametrize("dtype", COMPUTED, ids=name_of)
def test_exact_primitives(dtype):
    kind = "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"
    names = [name for name in PRIMITIVES if kind in PRIMITIVES[name].takes and is_exact(name)]
    check_primitives([name for name in names if name != "quantised"], dtype, ulps=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_library_primitives(dtype):
    names = [name for name in PRIMITIVES if not is_exact(name)]
    check_primitives(names, dtype, ulps=8 if dtype == torch.float32 else 4096)


@pytest.mark.slow
def test_tangent_at_its_poles_and_zeros():
    x = torch.arange(-50, 50, dtype=torch.float64) * (math.pi / 2)
    Exported(lambda x: torchops.transform(torch.tan, x), x).check(x, ulps=2**16)


@pytest.mark.slow
def test_logarithms_are_exact_at_powers():
    def logs(x, y):
        return torchops.transform(lambda x, y: (x.log2(), y.log10()), x, y)

    powers = torch.arange(-20, 21, dtype=torch.float64)
    x, y = (
        torch.tensor([base**k for k in powers.tolist()], dtype=powers.dtype) for base in (2, 10)
    )
    assert [result.tolist() for result in Exported(logs, x, y)(x, y)] == [powers.tolist()] * 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=name_of)
def test_activations_with_broadcasting(device, dtype):
    def activations(x, y):
        return x * torch.sigmoid(1.702 * x) * y, F.gelu(x) + y, F.mish(x), F.elu(x).clamp(max=y)

    def fused(x, y):
        return torchops.transform(activations, x, y)

    exported = Exported(fused, torch.ones(2, 3, dtype=dtype), torch.ones(3, dtype=dtype))
    for rows, columns in [(7, 65), (0, 4)]:
        x, y = (torch.randn(size).mul(3).to(device, dtype) for size in [(rows, columns), columns])
        torch.testing.assert_close(exported(x, y), [z.cpu() for z in fused(x, y)])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-12), (torch.float64, 1e-300)])
def test_small_constants_survive_the_optimisers(dtype, tiny):
    factor = 1 + 4 * torch.finfo(dtype).eps

    def nudged(x, small, near_one):
        return x + tiny, x - small, x * factor, x / near_one

    x = torch.tensor([0.0, 1.0, -3.0], dtype=dtype)
    Exported(lambda x: torchops.transform(nudged, x, tiny, factor), x).check(x)


@pytest.mark.slow
def test_casts_numbers_and_shapes():
    def mixed(x, n, length, scalar):
        return (
            torchops.cast(x, torch.int8, scale=40.0),
            torchops.cast(x * 300, torch.float8_e4m3fn),
            torchops.cast(x * 1e5, torch.float16, overflow="saturate").float() + n,
            (x.bfloat16().float() - x) * length,
            n**5 // (n % 3) + (n << 2),
            torch.ones_like(x, dtype=torch.bfloat16),
            scalar + 1,
            x,
        )

    def fused(x, n, scalar):
        return torchops.transform(mixed, x, n, x.shape[1], scalar)

    exported = Exported(fused, torch.ones(2, 3), torch.ones(3).int(), torch.tensor(1.0))
    exported.check(torch.randn(5, 201), torch.arange(-100, 101).int(), torch.tensor(2.5))


@pytest.mark.slow
def test_result_that_takes_only_its_shape_from_a_float8_input():
    x = torch.randn(3, 4).to(torch.float8_e4m3fn)
    Exported(lambda x: torchops.transform(lambda x: (x, torch.ones_like(x)), x), x).check(x[:2])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=name_of)
def test_functions_of_bits(dtype):
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]

    def of_bits(a, b):
        flipped = (a.view(word) ^ 5).view(dtype)
        return *a.frexp(), a.nextafter(b), a.isclose(b), a.view(word), flipped

    a, b, _ = operands(torch.promote_types(dtype, torch.float32))
    a, b = a.nan_to_num(0, math.inf, -math.inf).to(dtype), b.to(dtype)
    Exported(lambda a, b: torchops.transform(of_bits, a, b), a[:2], b[:2]).check(a, b)


@pytest.mark.slow
def test_derivative_only_operations_are_left_out():
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a: a.round())
        backward = staticmethod(lambda ctx, g: g.tanh())

    def fn(a):
        with torch.no_grad():
            b = a * 2
        return Round.apply(a) * b

    x = torch.randn(9)
    Exported(lambda x: torchops.transform(fn, x), x).check(x)
