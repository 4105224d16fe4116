"""Tests the CPU kernels of the narrower instruction sets. Other tests run only the widest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import oracle
from helpers.paths import TESTS

import torchops
from torchops._extension import native

pytestmark = pytest.mark.slow

SETS = ["portable", "avx2", "avx512"]
narrower_sets = pytest.mark.parametrize("isa", SETS[: SETS.index(native.instruction_set())])


def start(isa, *arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "TORCHOPS_CPU": isa},
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )


def run(isa, *arguments):
    done = start(isa, *arguments)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@narrower_sets
def test_kernels_follow_the_oracle(isa):
    chosen = [
        "ops/test_cast_rules.py::test_pair",
        "ops/test_cast_rules.py::test_pair_raises_exactly_on_overflow",
        "ops/test_cast_scale.py::test_pair",
        "ops/test_cast_views.py::test_view",
        "ops/test_cast_views.py::test_memory_format",
        "ops/test_shuffle_channel.py::test_shape_and_layout",
        "ops/test_shuffle_cat.py::test_shape_and_layout",
        "codegen/test_math_functions.py",
        "ops/test_transform_rows.py::test_special_values",
        "ops/test_transform_axes.py::test_a_maximum_is_found_again_by_any_loop",
    ]
    paths = [TESTS / test for test in chosen]
    report = run(isa, "-m", "pytest", "-q", "-pno:cacheprovider", "-m", "not cuda", *paths)
    assert " passed" in report


def random_bits_of_every_pair():
    return [
        torchops.cast(oracle.samples(source)[:4099], target, rounding="stochastic", seed=1)
        for source in oracle.DTYPES
        for target in oracle.FLOATS
    ]


@narrower_sets
def test_kernels_draw_the_same_random_bits(isa, tmp_path):
    code = (
        "import sys, torch, test_instruction_sets as here;"
        "torch.save(here.random_bits_of_every_pair(), sys.argv[1]);"
        "print(here.native.instruction_set())"
    )
    assert run(isa, "-c", code, tmp_path / "random_bits.pt").strip() == isa
    for got, wanted in zip(
        torch.load(tmp_path / "random_bits.pt"), random_bits_of_every_pair(), strict=True
    ):
        oracle.assert_same(got, wanted)


def test_an_unknown_setting_is_named():
    done = start("sse2", "-c", "import torch, torchops; torchops.cast(torch.ones(1), torch.half)")
    assert "must be 'portable', 'avx2', 'avx512' or unset, got 'sse2'" in done.stderr
