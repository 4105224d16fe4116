"""Compiles and loads CPU kernels, with the system's C++ compiler."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import platform
import shlex
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch

from torchops._build import recipe, tools
from torchops._codegen import disk, rows
from torchops._codegen.source import CFunction, Writer
from torchops._extension import native
from torchops._program.launch import Launch

_FLAGS = ("-std=c++17", *recipe.CPU_FLAGS, "-w", "-pipe", "-shared", "-fPIC", "-s")

# A source's first line names its instruction set. The features are those in csrc/numeric/isa/.
_CHOICE = "#define TORCHOPS_ISA "
_AVX2 = ("-mavx2", "-mf16c", "-mfma")
_FEATURES = {
    "portable": (),
    "avx2": _AVX2,
    "avx512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
}

# g++ would move calls into the branches of `where`, and then not vectorise the loop; and it would
# turn a loop that passes values on into a memcpy of narrow moves, which stall the next load. It
# would also unroll a loop over 8 or 16 elements before it looks for vectors, and then find none.
_GCC_FLAGS = (
    "-fno-tree-sink",
    "-fno-thread-jumps",
    "-fno-tree-pre",
    "-fno-tree-loop-distribute-patterns",
    "--param=max-completely-peel-times=6",
)

# These functions have a fast_<name> that covers most arguments, and flags the rest for c_<name>.
_FAST = {
    CFunction("sin", torch.float32, 1),
    CFunction("cos", torch.float32, 1),
    CFunction("fmod", torch.float32, 2),
    CFunction("fmod", torch.float64, 2),
}

_ENTRY = """
extern "C" __attribute__((visibility("default"))) void kernel(
    const void* functor, char* const* data, i64 packs, cpu::MemoryPolicy policy) {
  cpu::run_packs<Functor>(functor, data, packs, policy);
}
"""

_ROW_ENTRY = """
extern "C" __attribute__((visibility("default"))) void kernel(
    const void* functor, const cpu::RowRun& run) {
  cpu::run_rows<Functor, Traits>(functor, run);
}
"""
_MFD_CLOEXEC = 1


class Kernel:
    """A loaded shared library, which is unloaded when this object is collected."""

    def __init__(self, text: str) -> None:
        library = _load(binary(text))
        self.entry = ctypes.cast(library.kernel, ctypes.c_void_p).value
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False


def binary(text: str) -> bytes:
    compiler = tools.cxx_compiler("to run torchops.transform on the CPU")
    machine = (tools.fingerprint(compiler), platform.machine(), platform.libc_ver())
    description = repr((machine, _FLAGS, _GCC_FLAGS, text))
    return disk.cached(description, lambda: _compile(compiler, text))


def source(launch: Launch, variant: Any = None) -> str:
    writer = Writer(launch, fast=_FAST)
    if not launch.uses_row_kernel:
        return unit(writer, "engine/cpu/packs.h", writer.engine_functor(0) + _ENTRY)
    body = rows.source(writer, variant) + _ROW_ENTRY
    # AVX-512 pays only if a pack of every type fills whole registers, or is converted as a pack.
    is_narrow = variant.pack_size < 16 or any(x.dtype == torch.bool for x in launch.operands)
    return unit(writer, "engine/cpu/row_kernel.h", body, is_narrow=is_narrow)


def unit(writer: Writer, header: str, body: str, *, is_narrow: bool = False) -> str:
    """Returns a whole source file. `is_narrow` asks for AVX2 even where there is AVX-512."""
    isa = native.instruction_set()
    lines = [
        _CHOICE + ("avx2" if is_narrow and isa == "avx512" else isa),
        *(["#define TORCHOPS_CPU_HAS_AVX512"] if writer.calls and isa == "avx512" else []),
        *(['#include "numeric/cpu_math.h"'] if writer.calls else []),
        writer.unit(header, body, "TORCHOPS_INLINE"),
    ]
    return "\n".join(lines)


def _load(code: bytes) -> ctypes.CDLL:
    """Loads a shared library from an in-memory file.

    So no folder has to allow execution, and a later write to the disk cache cannot change the code.
    """
    # conda's Python is built against an old glibc, and so has no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"torchops", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "torchops.transform: memfd_create failed")
    with (
        open(descriptor, "wb") as file,
        tempfile.TemporaryDirectory(prefix="torchops-") as folder,
    ):
        file.write(code)
        file.flush()
        # The loader tells libraries apart by name, and a descriptor's number is used again.
        name = Path(folder, "kernel.so")
        name.symlink_to(f"/proc/self/fd/{file.fileno()}")
        try:
            return ctypes.CDLL(str(name))
        except OSError as error:
            raise RuntimeError(
                "torchops.transform: the CPU kernel could not be loaded; that needs /proc, and "
                f"vm.memfd_noexec below 2 ({error})"
            ) from None


@functools.cache
def _is_clang(*compiler: str) -> bool:
    return (
        "clang" in subprocess.run([*compiler, "--version"], capture_output=True, text=True).stdout
    )


def _compile(compiler: list[str], text: str) -> bytes:
    features = _FEATURES[text.partition("\n")[0].removeprefix(_CHOICE)]
    command = [*compiler, *_FLAGS, *features, *([] if _is_clang(*compiler) else _GCC_FLAGS)]
    with tempfile.TemporaryDirectory(prefix="torchops-") as folder:
        library = Path(folder, "kernel.so")
        full = [
            *command,
            "-iquote",
            str(recipe.SOURCES),
            "-o",
            str(library),
            "-x",
            "c++",
            "-",
            "-lm",
        ]
        done = subprocess.run(full, input=text, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(
                f"torchops.transform: {shlex.join(compiler)} could not compile the kernel; it "
                f"must support C++17:\n{done.stderr}"
            )
        return library.read_bytes()
