"""Tests generated CUDA functors, with the kernel traits of real calls, sanitized on the host."""

import math
import random
import re

import pytest
import torch
from helpers.paths import NATIVE
from helpers.sanitizers import SANITIZE, run

import torchops
from torchops._arguments import as_tensor
from torchops._build import recipe, tools
from torchops._codegen import cuda, nvrtc
from torchops._codegen.source import Writer
from torchops._extension import native
from torchops._trace import tracing

pytestmark = pytest.mark.slow

STRATEGIES = ("flat", "strided", "tiled", "boxed")
ACCESSES = ("dense", "adjacent", "broadcast", "uniform", "scattered", "staged")


def mixed(a, b, k):
    """Uses three widths, a number, random bits and two results. NaN's bits vary by compiler."""
    stochastic = torchops.cast(a * k, torch.bfloat16, rounding="stochastic", seed=3)
    return stochastic, (a > b).to(torch.uint8) + b.to(torch.uint8)


def view(chooser, shape, dtype, may_broadcast):
    order = list(range(len(shape)))
    if chooser.random() < 0.5:
        chooser.shuffle(order)
    shape = [1 if may_broadcast and chooser.random() < 0.3 else size for size in shape]
    strides, step = [0] * len(shape), chooser.choice([1, 1, 1, 2])
    for dim in reversed(order):
        strides[dim], step = step, step * (shape[dim] + (chooser.random() < 0.2))
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def planned_launches():
    """Yields seeded launches that cover every access of every kernel, with and without tails."""
    chooser, seen = random.Random(0), set()
    for _ in range(600):
        shape = [chooser.choice([2, 3, 8, 32, 49, 130]) for _ in range(chooser.randint(1, 3))]
        if math.prod(shape) > 40_000:
            continue
        a, b = view(chooser, shape, torch.int16, False), view(chooser, shape, torch.int32, True)
        outs = [view(chooser, shape, dtype, False) for dtype in (torch.bfloat16, torch.uint8)]
        trace, inputs = tracing.find(mixed, (a, b, 3), {})
        (planned,) = native.plan_transform([as_tensor(x) for x in inputs], trace.program, outs)
        launch = planned.launch
        (variant,) = planned.variants
        kinds = {
            (variant.strategy.name, variant.partial_packs, x.role.name, variant.access(k).name)
            for k, x in enumerate(launch.operands)
        }
        if not kinds <= seen:
            seen |= kinds
            yield launch, planned, variant, kinds


def case(number, launch, planned, variant):
    def listed(values):
        return "{" + ", ".join(map(str, values)) + "}"

    writer = Writer(launch)
    item = "using Item = void;"
    if variant.strategy.name != "boxed":
        item = cuda.item(launch, variant, lambda at: at == len(launch.program.inputs) - 1)
    dtypes = {"output": [y.dtype for y in writer.results], "input": launch.program.inputs}
    operands = [
        listed(
            [
                f"Role::{x.role.name}",
                dtypes[x.role.name][x.number].itemsize if x.role.name in dtypes else 1,
                listed(planned.strides[k]),
            ]
        )
        for k, x in enumerate(launch.operands)
    ]
    return f"""
namespace case{number} {{
{writer.engine_functor(variant.pack_size)}{cuda.traits(launch, variant)}{item}
namespace batched {{
{writer.engine_functor(variant.pack_size, is_batched=True)}
}}
void check() {{
  check_generated<cuda::Strategy::{variant.strategy.name}, Traits, Functor, batched::Functor, Item>(
      {listed(planned.sizes)}, {listed(operands)});
}}
}}"""


def test_each_strategy_compiles_for_the_gpu():
    if torch.version.cuda is None:
        pytest.skip("needs NVRTC")
    by_strategy = {
        variant.strategy: (launch, variant) for launch, _, variant, _ in planned_launches()
    }
    assert nvrtc.compile_for(cuda.source(*by_strategy.pop(native.Strategy.boxed)), (9, 0))
    tuning = (recipe.SOURCES / "engine/cuda/tuning.h").read_text()
    small = int(re.search(r"kSmallBatchBytes = (\d+);", tuning)[1])
    for launch, variant in by_strategy.values():
        source = cuda.batch_source(launch, variant, lambda at: at == 2, small)
        assert nvrtc.compile_for(source, (9, 0))
        parameters = re.findall(rb"\.param .*\[(\d+)\]", nvrtc.compile_for(source, (99, 0)))
        assert 2048 < sum(map(int, parameters)) <= 4096  # An R525 driver allows 4096 bytes.


def test_generated_functors_under_sanitizers(tmp_path):
    launches = list(planned_launches())
    kinds = set().union(*(each[-1] for each in launches))
    assert {strategy for strategy, *_ in kinds} == set(STRATEGIES)
    assert {access for *_, access in kinds} == set(ACCESSES)
    assert {
        ("tiled", partial_packs, "output", "staged") for partial_packs in (False, True)
    } <= kinds

    cases = [case(number, *each[:3]) for number, each in enumerate(launches)]
    calls = "".join(f"case{number}::check(); " for number in range(len(cases)))
    head = '#include "generated.h"\n#define TORCHOPS_FUNCTOR'
    tail = f'int main() {{ {calls}std::printf("%d", current_case); }}'
    (tmp_path / "cases.cpp").write_text("\n".join([head, *cases, tail]))
    flags = [*recipe.CPU_FLAGS, *SANITIZE, "-iquote", recipe.SOURCES, "-iquote", NATIVE]
    run(*tools.cxx_compiler("to test"), *flags, tmp_path / "cases.cpp", "-o", tmp_path / "test")
    assert run(tmp_path / "test") == str(len(cases))
