"""Compiles and loads CPU kernels, with the system's C++ compiler."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

from torchops._build import recipe, tools
from torchops._codegen import disk, rows
from torchops._codegen.source import CFunction, Writer
from torchops._extension import native
from torchops._program.schedule import Launch

# One instruction each, so the compiler's own are best.
_BUILT_IN = ("floor", "ceil", "trunc", "rint", "sqrt")

# g++ would move calls into the branches of `where`, and then not vectorise the loop; and it would
# turn a loop that passes values on into a memcpy of narrow moves, which stall the next load. It
# would also unroll a loop over 8 or 16 lanes before it looks for vectors, and then find none.
_GCC_FLAGS = (
    "-fno-tree-sink",
    "-fno-thread-jumps",
    "-fno-tree-pre",
    "-fno-tree-loop-distribute-patterns",
    "--param=max-completely-peel-times=6",
)

_ENTRY = """
extern "C" __attribute__((visibility("default"))) void kernel(
    const void* functor, char* const* data, i64 packs, cpu::Traffic traffic) {
  cpu::run_packs<Functor>(functor, data, packs, traffic);
}
"""

_ROW_ENTRY = """
extern "C" __attribute__((visibility("default"))) void kernel(
    const void* functor, const cpu::RowRun& run) {
  cpu::run_rows<Functor, Hints>(functor, run);
}
"""


class Kernel:
    """Loaded code, which is unloaded when this object goes."""

    def __init__(self, text: str) -> None:
        compiler = tools.cxx_compiler("to run torchops.transform on the CPU")
        machine = (tools.fingerprint(compiler), platform.machine(), platform.libc_ver())
        description = repr((machine, _flags(), _GCC_FLAGS, text))
        library = _load(disk.cached(description, lambda: _compile(compiler, text)))
        self.entry = ctypes.cast(library.kernel, ctypes.c_void_p).value
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False


def source(launch: Launch, variant: Any = None) -> str:
    writer = Writer(launch)
    if launch.walks_rows:
        return unit(writer, "engine/cpu/row.h", rows.source(writer, variant) + _ROW_ENTRY)
    return unit(writer, "engine/cpu/packs.h", writer.engine_functor(0) + _ENTRY)


def unit(writer: Writer, header: str, body: str) -> str:
    return writer.unit(header, body, "TORCHOPS_INLINE", _declare)


def _declare(function: CFunction) -> str:
    if function.name in _BUILT_IN:
        return f"TORCHOPS_INLINE {function.head} {{ return __builtin_{function.call}; }}"
    vector = ', simd("notinbranch")' if _has_vector_form(function.symbol, function.arity) else ""
    declared = f'__attribute__((const, nothrow{vector})) {{}} __asm__("{function.symbol}");'
    if function.name != "exp":
        return declared.format(function.head)
    # glibc takes a whole pack one by one if a result underflows, as in a masked softmax.
    least = -104 if function.symbol == "expf" else -746
    return (
        declared.format(function.head.replace("c_exp", "whole_exp"))
        + f"\nTORCHOPS_INLINE {function.head} {{ return unless(a < {least}, "
        + f"whole_exp(unless(a < {least}, a))); }}"
    )


@functools.cache
def _vector_library() -> ctypes.CDLL | None:
    """glibc's vector math: exp, log, sin, cos and pow since 2.22, and the rest since 2.35."""
    try:
        return ctypes.CDLL("libmvec.so.1")
    except OSError:
        return None


def _has_vector_form(symbol: str, arity: int) -> bool:
    return any(
        hasattr(_vector_library(), f"_ZGVdN{lanes}{'v' * arity}_{symbol}") for lanes in (4, 8)
    )


def _load(code: bytes) -> ctypes.CDLL:
    """From a file in memory: no folder need allow code to run, and the cache cannot change it."""
    with (
        open(os.memfd_create("torchops"), "wb") as file,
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


def _flags() -> list[str]:
    flags = ["-std=c++17", *recipe.CPU_FLAGS, "-w", "-shared", "-fPIC", "-s"]
    if native.instruction_set() == "avx2":
        flags += ["-DTORCHOPS_AVX2", "-mavx2", "-mf16c", "-mfma"]
    return flags


@functools.cache
def _is_clang(*compiler: str) -> bool:
    return (
        "clang" in subprocess.run([*compiler, "--version"], capture_output=True, text=True).stdout
    )


def _compile(compiler: list[str], text: str) -> bytes:
    command = [*compiler, *_flags(), *([] if _is_clang(*compiler) else _GCC_FLAGS)]
    libraries = ["-lm", *(["-l:libmvec.so.1"] if _vector_library() else [])]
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
            *libraries,
        ]
        done = subprocess.run(full, input=text, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(
                f"torchops.transform: {shlex.join(compiler)} could not compile the kernel; it "
                f"must support C++17:\n{done.stderr}"
            )
        return library.read_bytes()
