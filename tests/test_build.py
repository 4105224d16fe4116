"""Choosing, finding and remaking the build. test_install.py does it for real."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

import torchops
from torchops._build import loader, recipe


def make_toolkit(home, version):
    (home / "include").mkdir(parents=True)
    (home / "bin").mkdir()
    (home / "bin" / "nvcc").touch()
    (home / "include" / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {version}\n")


def test_cuda_is_built_with_a_toolkit_and_no_gpu(tmp_path, monkeypatch):
    make_toolkit(tmp_path, 99010)
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    plan = recipe.choose()
    assert (plan.toolkit, plan.architectures) == (tmp_path, "9.0+PTX")
    assert {"cuda_cast.cu", "convert_halfs.cu", "shuffle_channel.cu"} <= {
        p.name for p in plan.sources
    }

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.6")
    with recipe.choose().applied():
        flags = cpp_extension._get_cuda_arch_flags(plan.nvcc_flags)
    assert [flag.rpartition("=")[2] for flag in flags] == ["sm_75", "sm_86"]


@pytest.mark.parametrize(
    ("cuda", "reason"), [(None, "not a CUDA build"), ("99.0", "no CUDA 99 toolkit")]
)
def test_cpu_build_says_why(cuda, reason, tmp_path, monkeypatch):
    make_toolkit(tmp_path, 98000)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    plan = recipe.choose()
    assert plan.summary().startswith("CPU only") and reason in plan.summary()
    assert {path.suffix for path in plan.sources} == {".cpp"}


@pytest.fixture
def other_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(loader, "_import", lambda library: library)


def test_another_torch_builds_once_for_all_who_wait(other_torch, monkeypatch, capsys):
    builds = []

    def build(name, sources, build_directory, **options):
        builds.append(Path(build_directory, "_C.so"))
        time.sleep(0.2)
        builds[-1].touch()
        return builds[-1]

    monkeypatch.setattr(cpp_extension, "load", build)
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda _: loader.load(), range(4)))
    assert len(builds) == 1
    assert {(library, record["torch"]) for library, record in loaded} == {(builds[0], "2.99.0")}
    assert "building once" in capsys.readouterr().err


def test_another_torch_without_a_compiler(other_torch, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(ImportError, match=r"torch 2\.99\.0.*apt-get install g\+\+"):
        loader.load()


def test_include_folder_holds_the_header():
    assert Path(torchops.get_include(), "torchops", "transform.cuh").is_file()


@pytest.mark.slow
def test_info_and_a_light_import():
    info = subprocess.check_output([sys.executable, "-m", "torchops", "info"], text=True)
    assert str(torch.__version__) in info and "built for     CPU" in info
    script = "import sys, torchops; torchops.nn, torchops.reference; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"onnx", "onnxruntime", "torchvision", "torch._dynamo"}.intersection(modules)
