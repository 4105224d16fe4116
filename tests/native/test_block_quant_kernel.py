"""Tests the block-quantisation kernel without a GPU: by NVRTC, and sanitized on the host."""

from types import SimpleNamespace

import pytest
import torch
from helpers.sanitizers import listed, run_cases

from torchops._codegen import block_quant, cuda, nvrtc, service

pytestmark = pytest.mark.slow

BF16, F32 = torch.bfloat16, torch.float32
# A case is a format, a dtype, (matrices, rows, columns), a block, and the features that it uses.
CASES = [
    ("fp8", BF16, (2, 136, 264), (128, 128), "spans_u spans_v"),
    ("int8", F32, (1, 200, 130), (32, 256), "spans_u spans_v partial_packs"),
    ("fp8", BF16, (1, 272, 40), (128, 1), "spans_v stochastic"),
    ("fp8_e5m2", torch.float16, (3, 17, 37), (16, 1), "spans_v partial_packs"),
    ("fp8", BF16, (1, 1100, 24), (1100, 1), "spans_v clustered partial_packs narrow"),
    ("fp8", F32, (1, 40, 1024), (1, 1024), "spans_v transposes clustered"),
    ("int8", BF16, (2, 144, 72), (64, 1), "spans_u transposes"),
    ("fp8", BF16, (1, 136, 144), (128, 128), "spans_u spans_v transposes partial_packs misaligned"),
    ("mxfp8", BF16, (1, 136, 200), (1, 32), "spans_v transposes swizzles"),
    ("mxfp4", F32, (2, 21, 70), (1, 32), "spans_v transposes partial_packs stochastic"),
    ("nvfp4", BF16, (1, 136, 144), (1, 16), "spans_v transposes"),
]


def plan(format, dtype, shape, block, features):
    is_stochastic, has_tensor_scale = "stochastic" in features, format == "nvfp4"
    rounding = "stochastic" if is_stochastic else "nearest"
    scheme, programs = service.scheme(format, block, None, "rows", rounding, False, [dtype])
    seeds = (2 + has_tensor_scale,) * is_stochastic
    launch = service.launch(programs.given_largest, (0, 1), seeds)
    flags = {name: name in features for name in block_quant.FLAGS}
    threads_along_u = (
        4 if scheme.format.pairs else 8 if flags["transposes"] or "narrow" in features else 16
    )
    return scheme.format, launch, SimpleNamespace(threads_along_u=threads_along_u, **flags)


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU torch has no NVRTC")
def test_every_case_compiles_with_nvrtc():
    for number, case in enumerate(CASES):
        _, launch, variant = plan(*case)
        gpu = (9, 0) if variant.clustered else [(7, 5), (8, 0), (8, 9), (12, 0)][number % 4]
        assert nvrtc.compile_for(cuda.block_quant_source(launch, variant), gpu)


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU torch has no NVRTC")
@pytest.mark.parametrize(("number", "divisions"), [(0, 1), (2, 8), (10, 3 * 8)])
def test_a_thread_finds_each_blocks_scale_once(number, divisions):
    _, launch, variant = plan(*CASES[number])
    ptx = nvrtc.compile_for(cuda.block_quant_source(launch, variant), (99, 0))
    assert 1 <= ptx.count(b"div.rn.f32") <= divisions  # It must not divide for all 64 elements.


def case(number, described):
    format, launch, variant = plan(*described)
    _, dtype, shape, block, features = described
    described_case = [
        *shape,
        *block,
        int(variant.transposes),
        dtype.itemsize * ("misaligned" in features),
    ]
    roles = listed(f"Role::{x.role.name}" for x in launch.operands[4:])
    sizes = f"{format.scale.itemsize}, {1 + format.pairs}"
    return f"""
namespace case{number} {{
{block_quant.source(block_quant.writer_of(launch), variant)}
void check() {{
  check_blocks<Functor, Traits>({listed(described_case)}, {sizes}, {roles});
}}
}}"""


def test_the_kernel_agrees_with_a_plain_loop_under_sanitizers(tmp_path):
    cases = [case(number, each) for number, each in enumerate(CASES)]
    assert f"{len(cases)} cases" in run_cases(tmp_path, "block_quant.h", cases)
