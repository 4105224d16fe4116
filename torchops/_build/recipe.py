"""Chooses the sources, flags, CUDA toolkit and architectures of a build.

This file is part of `sources_digest`, so any edit to it causes a rebuild.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from . import gpus

RECORD_NAME = "_C.json"
PACKAGE = Path(__file__).resolve().parent.parent
# An installed package carries the sources; a checkout has them beside it.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

# A fused multiply-add rounds differently, and would make results depend on the device. Packs view
# memory under several types. The two math flags let loops vectorise and change no value.
CPU_FLAGS = (
    "-O3",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-fvisibility=hidden",
)
CUDA_FLAGS = ("--fmad=false",)

# With no GPU to ask, build for the one that the kernels are tuned on. Later ones can use its PTX.
_DEFAULT_ARCHITECTURES = "9.0+PTX"


@dataclass(frozen=True)
class Recipe:
    """The settings of one build. `toolkit` is None for the CPU alone, and `reason` says why."""

    toolkit: Path | None
    architectures: str | None
    reason: str
    gpus: tuple[gpus.Capability, ...] = ()  # those that were visible, even if too old to build for
    # The identity is taken before the build, so a source edited meanwhile does not count as built.
    built_from: dict[str, str] = field(default_factory=lambda: identity())

    @property
    def sources(self) -> list[Path]:
        cuda = sorted(SOURCES.rglob("*.cu")) if self.toolkit else []
        replaced = SOURCES / "reference" / "without_cuda.cpp" if self.toolkit else None
        return cuda + [path for path in sorted(SOURCES.rglob("*.cpp")) if path != replaced]

    @property
    def cxx_flags(self) -> list[str]:
        cuda = ["-DTORCHOPS_CUDA", f"-I{find_headers(self.toolkit)}"] if self.toolkit else []
        # Without NDEBUG, the checks in torch's and pybind11's headers slow a small call down.
        return [*CPU_FLAGS, "-g0", "-DNDEBUG", *cuda]

    @property
    def nvcc_flags(self) -> list[str]:
        return ["-O3", *CUDA_FLAGS, "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]

    def summary(self) -> str:
        devices = f"CPU and CUDA ({self.architectures})" if self.toolkit else "CPU only"
        return f"{devices}: {self.reason}"

    def write_record(self, folder: Path) -> None:
        """Records, beside a finished build, what it was built for."""
        record = {
            **self.built_from,
            "cuda": self.toolkit is not None,
            "architectures": self.architectures or "",
            "gpus": self.gpus,
            "summary": self.summary(),
        }
        draft = folder / f"{RECORD_NAME}.{os.getpid()}"
        draft.write_text(json.dumps(record))
        draft.replace(folder / RECORD_NAME)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Points cpp_extension at the toolkit, the architectures and this environment's ninja."""
        from torch.utils import cpp_extension

        settings = {
            "PATH": search_path(),
            "MAX_JOBS": os.environ.get("MAX_JOBS", str(_cores())),
            "TORCH_DONT_CHECK_COMPILER_ABI": "1",  # The check mistakes ccache for a compiler.
        }
        if self.architectures:
            settings["TORCH_CUDA_ARCH_LIST"] = self.architectures
        before, home = {name: os.environ.get(name) for name in settings}, cpp_extension.CUDA_HOME
        os.environ.update(settings)
        if self.toolkit:
            cpp_extension.CUDA_HOME = str(self.toolkit)
        try:
            yield
        finally:
            cpp_extension.CUDA_HOME = home
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def choose() -> Recipe:
    """Builds for CUDA whenever torch and a toolkit allow it, whether or not a GPU is visible."""
    if torch.version.cuda is None:
        return Recipe(None, None, f"torch {torch.__version__} is not a CUDA build")
    major = torch.version.cuda.split(".")[0]
    toolkit = find_toolkit(major)
    if toolkit is None:
        return Recipe(None, None, f"no CUDA {major} toolkit was found; install it or set CUDA_HOME")
    found = gpus.visible()
    architectures = _architectures(toolkit, found)
    reason = f"found the CUDA toolkit in {toolkit}"
    for gpu in found:
        if not gpus.can_run(gpu, architectures):
            reason += "; a GPU of compute capability {}.{} is too old".format(*gpu)
    return Recipe(toolkit, architectures, reason, tuple(found))


def find_toolkit(major: str | None = None) -> Path | None:
    """Finds a toolkit by its headers, because the nvcc on PATH may be a wrapper script."""
    nvcc = shutil.which("nvcc")
    candidates = [
        *(Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)),
        *([Path(nvcc).resolve().parent.parent] if nvcc else []),
        Path(sys.prefix),
        *sorted(Path("/usr/local").glob("cuda*")),
        Path("/opt/cuda"),
    ]
    for home in candidates:
        if (headers := find_headers(home)) and (home / "bin" / "nvcc").is_file():
            text = (headers / "cuda_runtime_api.h").read_text("latin-1")
            version = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", text)
            if version and major in (None, str(int(version[1]) // 1000)):
                return home
    return None


def find_headers(toolkit: Path) -> Path | None:
    """Returns the toolkit's include folder, which conda keeps only under targets/."""
    folders = [toolkit / "include", *sorted(toolkit.glob("targets/*/include"))]
    return next((each for each in folders if (each / "cuda_runtime_api.h").is_file()), None)


def identity() -> dict[str, str]:
    """Returns all that must be unchanged for a build to be loaded."""
    return {
        "torch": str(torch.__version__),
        "torch_commit": torch.version.git_version or "",
        "torch_cuda": torch.version.cuda or "",
        "python": sys.implementation.cache_tag + sys.abiflags,
        "machine": platform.machine(),
        "sources": sources_digest(),
    }


def sources_digest() -> str:
    """Hashes the C++ and CUDA sources, and this file for its flags."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for path in sorted(SOURCES.rglob("*")):
        if path.suffix in (".h", ".cuh", ".cpp", ".cu"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def search_path() -> str:
    """Returns PATH plus this environment's own programs, in case it was not activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])


def _architectures(toolkit: Path, found: list[gpus.Capability]) -> str:
    """Returns TORCH_CUDA_ARCH_LIST, plus any architectures that the visible GPUs need."""
    chosen = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    chosen = [each for each in chosen if each != "native"]
    for gpu in found:
        if not gpus.can_run(gpu, ";".join(chosen)) and (best := gpus.nearest(gpu, _known(toolkit))):
            chosen.append("{}.{}".format(*best) + "+PTX" * (best != gpu or gpu == found[-1]))
    return ";".join(chosen) or _DEFAULT_ARCHITECTURES


def _known(toolkit: Path) -> list[gpus.Capability]:
    """The architectures that nvcc compiles for, up to the newest that torch was built for."""

    def listed(text: str) -> list[gpus.Capability]:
        return [divmod(int(number), 10) for number in re.findall(r"_(\d+)", text)]

    newest = max(listed(torch._C._cuda_getArchFlags() or ""))
    command = [str(toolkit / "bin" / "nvcc"), "--list-gpu-arch"]
    return [each for each in listed(subprocess.check_output(command, text=True)) if each <= newest]


def _cores() -> int:
    return len(os.sched_getaffinity(0))
