"""What to compile, and how. setup.py runs this file by path, so it imports nothing of torchops."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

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
    """One build. `toolkit` is None for the CPU alone, and `reason` says why either way."""

    toolkit: Path | None
    architectures: str | None
    reason: str
    # Taken before the build, so that a source edited meanwhile does not count as built.
    built_from: dict[str, str] = field(default_factory=lambda: identity())

    @property
    def sources(self) -> list[Path]:
        cuda = sorted(SOURCES.rglob("*.cu")) if self.toolkit else []
        replaced = SOURCES / "cpu" / "reference.cpp" if self.toolkit else None
        return cuda + [path for path in sorted(SOURCES.rglob("*.cpp")) if path != replaced]

    @property
    def cxx_flags(self) -> list[str]:
        # at::parallel_for is silently serial without OpenMP.
        return [*CPU_FLAGS, "-g0", "-fopenmp", *(["-DTORCHOPS_CUDA"] if self.toolkit else [])]

    @property
    def nvcc_flags(self) -> list[str]:
        return ["-O3", *CUDA_FLAGS, "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]

    @property
    def link_flags(self) -> list[str]:
        return ["-fopenmp"]

    def summary(self) -> str:
        devices = f"CPU and CUDA ({self.architectures})" if self.toolkit else "CPU only"
        return f"{devices}: {self.reason}"

    def write_record(self, folder: Path) -> None:
        """Says, beside a finished build, what it was built for."""
        record = {**self.built_from, "cuda": self.toolkit is not None, "summary": self.summary()}
        draft = folder / f"{RECORD_NAME}.{os.getpid()}"
        draft.write_text(json.dumps(record))
        draft.replace(folder / RECORD_NAME)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Points cpp_extension at the toolkit, the architectures and this environment's ninja."""
        from torch.utils import cpp_extension

        settings = {"PATH": search_path(), "MAX_JOBS": os.environ.get("MAX_JOBS", str(_cores()))}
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
    return Recipe(toolkit, _architectures(), f"found the CUDA toolkit in {toolkit}")


def find_toolkit(major: str | None = None) -> Path | None:
    """Finds a toolkit by its headers, because the nvcc on PATH may be a wrapper script."""
    nvcc = shutil.which("nvcc")
    candidates = [
        *(Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)),
        *([Path(nvcc).resolve().parent.parent] if nvcc else []),
        *sorted(Path("/usr/local").glob("cuda*")),
        Path("/opt/cuda"),
    ]
    for home in candidates:
        header = home / "include" / "cuda_runtime_api.h"
        if header.is_file() and (home / "bin" / "nvcc").is_file():
            version = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", header.read_text("latin-1"))
            if version and major in (None, str(int(version[1]) // 1000)):
                return home
    return None


def identity() -> dict[str, str]:
    """A build may be loaded only where all of this is unchanged."""
    return {
        "torch": str(torch.__version__),
        "torch_commit": torch.version.git_version or "",
        "python": sys.implementation.cache_tag,
        "sources": sources_digest(),
    }


def sources_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(SOURCES.rglob("*")):
        if path.suffix in (".h", ".cuh", ".cpp", ".cu"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def search_path() -> str:
    """PATH, and this environment's own programs in case it was not activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])


def _architectures() -> str:
    if os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return os.environ["TORCH_CUDA_ARCH_LIST"]
    found = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    if not found:
        return _DEFAULT_ARCHITECTURES
    return ";".join(f"{major}.{minor}" for major, minor in sorted(found)) + "+PTX"


def _cores() -> int:
    return len(os.sched_getaffinity(0))
