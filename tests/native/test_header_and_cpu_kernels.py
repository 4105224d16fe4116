"""Tests the C++ that needs no torch: the public header, and the kernels under sanitizers."""

import pytest
import torch
from helpers.paths import NATIVE
from helpers.sanitizers import SANITIZE, run

import torchops
from torchops._build import recipe, tools
from torchops._extension import native

pytestmark = pytest.mark.slow


def nvcc():
    toolkit = recipe.find_toolkit()
    if toolkit is None:
        pytest.skip("no CUDA toolkit")
    return [
        toolkit / "bin" / "nvcc",
        "-std=c++17",
        "--extended-lambda",
        "-I",
        torchops.get_include(),
    ]


def test_header_with_a_plain_compiler(tmp_path):
    flags = [*SANITIZE, "-Wall", "-Wextra", "-Werror", "-I", torchops.get_include()]
    run(
        *tools.cxx_compiler("to test"),
        *flags,
        "-x",
        "c++",
        NATIVE / "header.cu",
        "-o",
        tmp_path / "test",
    )
    assert run(tmp_path / "test") == "ok\n"


def test_header_compiles_for_cuda_without_warnings(tmp_path):
    assert run(*nvcc(), "-c", NATIVE / "header.cu", "-o", tmp_path / "test.o") == ""


@pytest.mark.cuda
def test_header_on_cuda(tmp_path):
    target = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
    run(*nvcc(), target, NATIVE / "header.cu", "-o", tmp_path / "test")
    assert run(tmp_path / "test") == "ok\n"


def instruction_sets():
    """Each set takes minutes to compile, so the narrower ones are left to the stress tests."""
    names = ["portable", "avx2", "avx512"]
    *narrower, widest = names[: names.index(native.instruction_set()) + 1]
    return [widest, *(pytest.param(name, marks=pytest.mark.stress) for name in narrower)]


@pytest.mark.parametrize("isa", instruction_sets())
def test_kernels_under_sanitizers(isa, tmp_path):
    cpu = [
        p for part in ("engine", "cast", "shuffle") for p in (recipe.SOURCES / part).rglob("*.cpp")
    ]
    # The other instruction sets are neither compiled nor called, so their symbols may be missing.
    linking = ["-no-pie", "-Wl,--unresolved-symbols=ignore-in-object-files"]
    flags = [*recipe.CPU_FLAGS, *SANITIZE, *linking, "-iquote", recipe.SOURCES]
    run(
        *tools.cxx_compiler("to test"),
        *flags,
        NATIVE / "kernels.cpp",
        *cpu,
        recipe.SOURCES / "isa" / f"{isa}.cpp",
        "-o",
        tmp_path / "test",
    )
    # The fake stack that g++ 13 uses to detect use after return does not align a local to 64 bytes.
    report = run(
        tmp_path / "test", TORCHOPS_CPU=isa, ASAN_OPTIONS="detect_stack_use_after_return=0"
    )
    assert report.startswith(isa)
    for path in (
        "flat",
        "strided",
        "staged input",
        "staged output",
        "boxes",
        "stochastic run",
        "specialised dense",
        "specialised slice",
        "specialised boxes",
        "steps",
        "specialised steps",
        "specialised staged input",
        "specialised staged output",
        "batch of runs",
        "batch of strided spaces",
        "aligned planes",
        "odd planes",
        "rows",
    ):
        assert f"\n{path}: " in report
