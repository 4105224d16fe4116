"""Tests how generated kernels are compiled, cached on disk, loaded and unloaded."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torchops
from torchops._codegen import cuda, disk, nvrtc, service


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "folder", lambda: tmp_path / "kernels")
    return tmp_path / "kernels"


def never():
    raise AssertionError("compiled again")


def test_entry_is_reused(folder):
    assert disk.cached("a", lambda: b"code") == b"code"
    assert disk.cached("a", never) == b"code"
    assert disk.cached("b", lambda: b"other") == b"other"


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"!"])
def test_damaged_entry_is_replaced(folder, damage):
    disk.cached("a", lambda: b"code")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk.cached("a", lambda: b"again") == b"again"
    assert disk.cached("a", never) == b"again"


def test_concurrent_writers(folder, monkeypatch):
    monkeypatch.setenv("TORCHOPS_CACHE_MB", "0.25")

    def use(n):
        code = bytes([n % 5]) * 100_000
        return disk.cached(str(n % 5), lambda: code) == code

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(use, range(300)))


def test_size_is_bounded_and_the_oldest_go(folder, monkeypatch):
    monkeypatch.setenv("TORCHOPS_CACHE_MB", "1")
    for n in range(8):
        disk.cached(str(n), lambda: bytes(300_000))
        for entry in folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 2**20
    assert len(disk.cached("7", never)) == 300_000
    assert disk.cached("0", lambda: b"gone") == b"gone"


def test_cache_that_cannot_be_written(folder, device):
    folder.write_text("a file, where a folder should be")
    x = torch.ones(3, device=device)
    assert torchops.transform(lambda a: a.cosh() * 0 + a.neg(), x).tolist() == [-1] * 3


def test_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"no-such-compiler.*apt-get install g\+\+"):
        torchops.transform(lambda a: a.acosh().asinh().tan(), torch.ones(3))


@pytest.mark.slow
def test_second_process_does_not_compile(tmp_path, device):
    script = f"""
import pathlib, sys, torch, torchops
from torchops._codegen import cpu, disk, nvrtc
disk.folder = lambda: pathlib.Path({str(tmp_path)!r})
if sys.argv[1] == "second":
    cpu._compile = nvrtc.compile_for = None
print(torchops.transform(lambda x: x.exp() * 2, torch.zeros(1, device={device!r})).item())
"""
    for run in ("first", "second"):
        assert subprocess.check_output([sys.executable, "-c", script, run], text=True) == "2.0\n"


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["clang++", "ccache clang++"])
def test_kernels_built_by_clang(compiler, tmp_path):
    if not all(map(shutil.which, compiler.split())):
        assert not os.environ.get("CI"), "CI must have clang and ccache"
        pytest.skip(f"no {compiler}")
    script = f"""
import os, torch, torchops
os.environ["TORCHOPS_CACHE_DIR"] = os.environ["CCACHE_DIR"] = {str(tmp_path)!r}
os.environ["CXX"] = {compiler!r}
fn = lambda a, b: ((a.float() * b).exp(), (a.float() + b).half(), b.int(), b.double().long().int())
for offset in (0, 1, 3):
    a, b = torch.rand(100_003).half()[offset:], torch.rand(100_003)[offset:]
    outs = [y.new_empty(len(y) + offset)[offset:] for y in fn(a, b)]
    torch.testing.assert_close(torchops.transform(fn, a, b, out=outs), fn(a, b))
rows = torch.randn(5, 99)
torch.testing.assert_close(torchops.transform(lambda x: x.softmax(-1), rows), rows.softmax(-1))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert any(b"clang version" in entry.read_bytes() for entry in tmp_path.glob("kernels/*"))


def test_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    service.load.cache_clear()
    assert torchops.transform(lambda x: x * 3 + 0.125, torch.ones(2)).tolist() == [3.125] * 2


def test_a_kernel_is_not_run_from_a_folder():
    """A temporary folder may be mounted noexec."""
    torchops.transform(lambda a: a.tan().erfc() - a, torch.ones(3))
    mapped = Path("/proc/self/maps").read_text()
    assert "memfd:torchops" in mapped and "kernel.so" not in mapped


@pytest.mark.cuda
def test_a_gpu_newer_than_nvrtc_gets_ptx(folder, monkeypatch):
    monkeypatch.setattr(nvrtc, "_architectures", lambda: [(7, 5)])
    x = torch.rand(99, device="cuda").bfloat16()
    assert torch.equal(torchops.transform(lambda a: (a.neg() - a).abs(), x), x * 2)
    if torch.cuda.get_device_capability() > (7, 5):
        assert b".target sm_75" in next(folder.iterdir()).read_bytes()


@pytest.mark.cuda
def test_generated_kernels_in_a_new_thread():
    x = torch.ones(99, device="cuda")
    for run in (torchops.reference.transform, torchops.transform):
        run(torch.neg, x)  # the allocator now has a block, so the thread calls no CUDA function
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(run, torch.neg, x).result(), -x)


@pytest.mark.cuda
def test_unused_cuda_kernels_are_unloaded(monkeypatch):
    monkeypatch.setattr(cuda, "_UNLOAD_AT", 1)
    x = torch.ones(3, device="cuda")
    text = 'extern "C" __global__ void torchops_empty() {}'
    cuda.Kernel(text, x.get_device())
    assert cuda._retired
    kept = cuda.Kernel(text, x.get_device())
    assert kept.entry and not cuda._retired
    assert torchops.transform(torch.neg, x).tolist() == [-1] * 3
