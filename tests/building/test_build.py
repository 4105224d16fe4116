"""Tests choosing, finding and redoing the build, with mocks. test_install.py really builds."""

import errno
import fcntl
import os
import subprocess
import sys
import sysconfig
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils import cpp_extension

import torchops
from torchops._build import gpus, loader, recipe


def make_toolkit(home, version, headers="include"):
    (home / headers).mkdir(parents=True)
    (home / "bin").mkdir()
    (home / "bin" / "nvcc").write_text(
        "#!/bin/sh\necho compute_75 compute_80 compute_86 compute_90"
    )
    (home / "bin" / "nvcc").chmod(0o755)
    (home / headers / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {version}\n")


def test_cuda_is_built_with_a_toolkit_and_no_gpu(tmp_path, monkeypatch):
    make_toolkit(tmp_path, 99010)
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    monkeypatch.setattr(gpus, "visible", lambda: [])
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


def test_concurrent_imports_under_another_torch_build_once(other_torch, monkeypatch, capsys):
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


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Mocks a CUDA torch and conda's toolkit. Returns the list of GPUs, for a test to fill."""
    found = []
    make_toolkit(tmp_path / "conda", 99010, "targets/x86_64-linux/include")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_75 sm_120", raising=False)
    monkeypatch.setattr(gpus, "visible", lambda: found)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return found


def test_condas_toolkit_is_found(machine, tmp_path):
    plan = recipe.choose()
    assert plan.toolkit == tmp_path / "conda"
    assert f"-I{plan.toolkit}/targets/x86_64-linux/include" in plan.cxx_flags


@pytest.mark.parametrize(
    ("found", "setting", "wanted"),
    [
        ([(8, 6)], "", "8.6+PTX"),
        ([(7, 5), (9, 0)], "native", "7.5;9.0+PTX"),
        ([(8, 6)], "8.0 9.0", "8.0;9.0"),
        ([(7, 5)], "9.0+PTX", "9.0+PTX;7.5+PTX"),
        ([(12, 0)], "9.0a", "9.0a;9.0+PTX"),
        ([(6, 1)], "", "9.0+PTX"),
    ],
)
def test_architectures_cover_the_gpus(found, setting, wanted, machine, monkeypatch):
    machine += found
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    plan = recipe.choose()
    assert plan.architectures == wanted
    assert ("6.1 is too old" in plan.summary()) == (found == [(6, 1)])


def test_a_gpu_that_cannot_run_the_installed_build_gets_a_new_one(machine, tmp_path, monkeypatch):
    def build(name, sources, build_directory, **options):
        Path(build_directory, "_C.so").write_text(os.environ["TORCH_CUDA_ARCH_LIST"])
        return loader._import(Path(build_directory, "_C.so"))

    monkeypatch.setenv("TORCHOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(recipe, "PACKAGE", tmp_path)
    monkeypatch.setattr(cpp_extension, "load", build)
    monkeypatch.setattr(loader, "_import", Path.read_text)
    (tmp_path / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}").write_text("installed")
    recipe.choose().write_record(tmp_path)  # as in an image that was built with no GPU
    for gpu, wanted in [
        ((9, 0), "installed"),
        ((12, 0), "installed"),
        ((8, 0), "8.0+PTX"),
        ((7, 5), "7.5+PTX"),
        ((8, 0), "8.0+PTX"),
    ]:
        machine[:] = [gpu]
        assert loader.load()[0] == wanted
    assert len(list(tmp_path.glob("cache/builds/*"))) == 2


@pytest.mark.cuda
def test_nvml_sees_the_gpus_that_cuda_sees():
    assert torch.cuda.get_device_capability() in gpus.visible()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_cache_without_flock(code, other_torch, monkeypatch):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(cpp_extension, "load", lambda *args, **options: "built")
    if code == errno.ENOSYS:
        with warnings.catch_warnings(action="ignore"):
            assert loader.load()[0] == "built"
    else:
        with pytest.raises(ImportError, match="cannot lock.*TORCHOPS_CACHE_DIR"):
            loader.load()


def test_a_noexec_cache(other_torch, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(ImportError, match="noexec; set TORCHOPS_CACHE_DIR"):
        loader.load()


def test_include_folder_holds_the_header():
    assert Path(torchops.get_include(), "torchops", "transform.cuh").is_file()


@pytest.mark.slow
def test_info_runs_and_import_loads_no_optional_package():
    info = subprocess.check_output([sys.executable, "-m", "torchops", "info"], text=True)
    assert str(torch.__version__) in info and "built for     CPU" in info
    script = "import sys, torchops; torchops.nn, torchops.reference; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"onnx", "onnxruntime", "torchvision", "torch._dynamo"}.intersection(modules)
