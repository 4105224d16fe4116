"""Tests the stored text of a program, and that the code generated from it compiles."""

import itertools
import json
import random
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import torchops
from torchops._codegen import cuda, nvrtc, reference_kernel, service
from torchops._extension import native
from torchops._program.graph import Graph
from torchops._program.parser import parse
from torchops._program.primitives import PRIMITIVES
from torchops._trace import tracing

# Release 0.1 stores a program as this text, and exported models hold it. Never edit it.
VERSION_1 = (
    '{"version":1,"inputs":["float16","float32","int64"],"nodes":[["cast","float32",[0]],'
    '["constant","float32",[],"0x1.8p+1"],["mul","float32",[3,4]],["add","float32",[5,1]],'
    '["literal","float32",[],"0x0.0p+0"],["lt","bool",[6,7]],["where","float32",[8,7,6]],'
    '["noise","uint32",[2],[0,3]],["saturate","float8_e5m2",[9,10]]],'
    '"layouts":[[0,1]],"outputs":[[9,3],[11,3]]}'
)
VERSION_1_OPERATIONS = """
    add sub mul div neg magnitude quotient integer_power maximum minimum where eq ne lt le
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift sign_bit copysign
    floor ceil trunc rint float_remainder power sqrt hypot exp exp2 expm1 log log2 log10 log1p sin
    cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc sigmoid detach
    no_derivative
""".split()


def inputs(device):
    x = torch.tensor([-1, 1, 30000], dtype=torch.float16, device=device)
    return [x, torch.ones(1, device=device), torch.tensor(7)]


def test_version_1_still_runs(device):
    exact, narrow = torch.ops.torchops.transform(inputs(device), VERSION_1)
    assert exact.tolist() == [0, 4, 90001]
    assert narrow.float().tolist() == [0, 4, 57344]
    assert set(VERSION_1_OPERATIONS) <= set(PRIMITIVES)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "[" * 100_000,
        "return x;",
        VERSION_1[:-1],
        *(
            VERSION_1.replace(old, new)
            for old, new in [
                ('"version":1', '"version":2'),
                ('"version":1', '"version":3'),
                ('"mul"', '"v3); system(0"'),
                ('"mul"', '"input"'),
                ('"mul"', '"bitwise_and"'),
                ('"float16"', '"complex64"'),
                ("[3,4]", "[3,5]"),
                ("[3,4]", "[3,-1]"),
                ("[3,4]", "[3,0]"),
                ("[3,4]", "[3]"),
                ("[3,4]", "[3,true]"),
                ('"0x1.8p+1"', '"1; abort()"'),
                ('"0x1.8p+1"', '"0x1p99999"'),
                ('"0x1.8p+1"', "3"),
                ("[0,3]]", "[0,4]]"),
                ("[0,3]]", "[64,3]]"),
                ("[[0,1]]", "[[0,3]]"),
                ("[[0,1]]", "[0]"),
                ("[[9,3],[11,3]]", "[]"),
                ("[[9,3],[11,3]]", "[[12,3]]"),
                ("[[9,3],[11,3]]", json.dumps([[9, 3]] * 200)),
                ('"float8_e5m2"', '"int8"'),
            ]
        ),
    ],
    ids=lambda text: str(len(text)),
)
def test_malformed_programs_are_refused(text):
    with pytest.raises(ValueError, match="program is not valid"):
        torch.ops.torchops.transform(inputs("cpu"), text)


def test_inputs_must_match_the_program():
    x, y, seed = inputs("cpu")
    with pytest.raises(ValueError, match="3 tensors, got 2"):
        torch.ops.torchops.transform([x, y], VERSION_1)
    with pytest.raises(TypeError, match=r"torch\.float16, got torch\.float32"):
        torch.ops.torchops.transform([y, y, seed], VERSION_1)


def test_a_layout_too_small_for_the_result_is_widened():
    x, y, seed = inputs("cpu")
    narrow = VERSION_1.replace("[[9,3],[11,3]]", "[[9,2],[11,1]]")
    assert [r.shape for r in torch.ops.torchops.transform([x, y, seed], narrow)] == [(3,), (3,)]


def test_mutated_programs_are_refused_or_valid():
    rng, outcomes = random.Random(0), set()
    fragments = ["0", "1", "9", "-1", "null", "[]", "{}", '"add"', '"bool"', "1e999", "true"]
    for _ in range(3000):
        at = rng.randrange(len(VERSION_1))
        text = VERSION_1[:at] + rng.choice(fragments) + VERSION_1[at + rng.choice([1, 1, 3, 5]) :]
        try:
            results = torch.ops.torchops.transform([x.to("meta") for x in inputs("cpu")], text)
            outcomes.add(len(results))
        except (ValueError, TypeError) as error:
            assert "torchops.transform" in str(error)
            outcomes.add("refused")
    assert outcomes >= {2, "refused"}


def test_mutated_programs_with_axes_are_refused_or_stay_inside_their_tensors():
    def fn(x):
        return torch.stack([x[:, 1::2].T, x[:, ::2].T.softmax(0)], -1).flatten(1).amax(0)

    x, rng, outcomes = torch.ones(3, 8, device="meta"), random.Random(0), set()
    text = tracing.find(fn, (x,), {})[0].program
    digits = [at for at, char in enumerate(text) if char.isdigit()]
    for _ in range(1500):
        at = rng.choice(digits)
        mutated = text[:at] + rng.choice("01234") + text[at + 1 :]
        try:
            (out,) = torch.ops.torchops.transform([x], mutated)
            launches = native.plan_transform([x], mutated, [out])
        except (ValueError, TypeError) as error:
            assert "torchops.transform" in str(error)
            outcomes.add("refused")
            continue
        outcomes.add("planned")
        for planned in launches:
            for operand, strides in zip(planned.launch.operands, planned.strides, strict=True):
                if operand.number == 0 and not planned.launch.uses_row_kernel:
                    reach = sum(
                        (n - 1) * step for n, step in zip(planned.sizes, strides, strict=True)
                    )
                    assert reach < x.nbytes
    assert outcomes == {"planned", "refused"}


needs_nvrtc = pytest.mark.skipif(torch.version.cuda is None, reason="a CPU torch has no NVRTC")


def cuda_source(text, strategy="flat", accesses="adjacent", *, numbers=(), partial_packs=False):
    """Returns the kernel for all outputs. The last of `accesses` serves the remaining operands."""
    kinds = [getattr(native.Access, name) for name in accesses.split()]
    variant = SimpleNamespace(
        strategy=getattr(native.Strategy, strategy),
        rank=3,
        pack_size=4,
        partial_packs=partial_packs,
    )
    variant.access = lambda k: kinds[min(k, len(kinds) - 1)]
    return cuda.source(service.launch(text, range(len(parse(text).outputs)), numbers), variant)


@needs_nvrtc
@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)], ids=str)
@pytest.mark.parametrize(
    ("strategy", "accesses"),
    [
        ("flat", "adjacent"),
        ("strided", "adjacent dense scattered broadcast uniform"),
        ("tiled", "staged adjacent staged broadcast scattered"),
    ],
)
def test_cuda_source_compiles(strategy, accesses, capability):
    source = cuda_source(
        VERSION_1, strategy, accesses, numbers=[2], partial_packs=strategy == "strided"
    )
    assert nvrtc.compile_for(source, capability).startswith(b"\x7fELF")


@needs_nvrtc
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int8, torch.uint64, torch.bool], ids=str
)
def test_every_primitive_compiles_for_cuda(dtype):
    graph = Graph()
    (x, layout), (condition, _) = graph.input(dtype), graph.input(torch.bool)
    outputs = []
    for name, primitive in PRIMITIVES.items():
        operands = [condition] * primitive.selects + [x] * (primitive.arity - primitive.selects)
        if primitive.result_type([operand.dtype for operand in operands]):
            outputs.append((operands[0].apply(name, *operands[1:]), layout))
    source = cuda_source(graph.finish(outputs).text())
    assert nvrtc.compile_for(source, (9, 0)).startswith(b"\x7fELF")


@needs_nvrtc
@pytest.mark.parametrize(("strategy", "first"), [("strided", "dense"), ("tiled", "staged")])
def test_every_kind_of_operand_compiles_for_cuda(strategy, first):
    text = tracing.record(torch.mul, (torch.ones(1), torch.ones(1)), {})[0].program
    kinds = (first, "adjacent", "uniform", "broadcast", "scattered")
    for kind, partial_packs in itertools.product(kinds, (False, True)):
        source = cuda_source(text, strategy, f"{first} {first} {kind}", partial_packs=partial_packs)
        assert nvrtc.compile_for(source, (9, 0)).startswith(b"\x7fELF")


@needs_nvrtc
def test_the_reference_kernel_compiles_for_cuda():
    program = tracing.record(torch.atan2, (torch.ones(1), torch.ones(1).half()), {})[0].program
    assert nvrtc.compile_for(reference_kernel.source(program, True), (9, 0)).startswith(b"\x7fELF")


@needs_nvrtc
def test_gpus_that_nvrtc_does_not_know():
    source = cuda_source(VERSION_1)
    assert b".target sm_" in nvrtc.compile_for(source, (99, 0))
    with pytest.raises(RuntimeError, match=r"compute capability 7\.\d or later.*got 6\.1"):
        nvrtc.compile_for(source, (6, 1))


def test_text_round_trips():
    x = torch.randn(5)
    text = tracing.record(lambda a: torch.nn.functional.gelu(a * 0.1), (x,), {})[0].program
    assert parse(text).text() == text
    assert_close(torch.ops.torchops.transform([x], text)[0], torch.nn.functional.gelu(x * 0.1))
    assert torchops.transform(lambda a: a * float("nan"), x).isnan().all()
