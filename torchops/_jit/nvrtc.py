"""Compiles CUDA source with the NVRTC that torch ships. It needs neither a toolkit nor a GPU."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path

import torch

from torchops._build import recipe


def options(capability: tuple[int, int]) -> list[str]:
    major, minor = capability
    return ["--std=c++17", f"--gpu-architecture=sm_{major}{minor}", *recipe.CUDA_FLAGS]


def compile_cubin(text: str, capability: tuple[int, int]) -> bytes:
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    flags = [flag.encode() for flag in (*options(capability), f"-I{recipe.SOURCES}")]
    _check(
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
    )
    try:
        if status := nvrtc.nvrtcCompileProgram(
            program, len(flags), (ctypes.c_char_p * len(flags))(*flags)
        ):
            nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
            log = ctypes.create_string_buffer(size.value)
            nvrtc.nvrtcGetProgramLog(program, log)
            _check(status, log.value.decode(errors="replace"))
        _check(nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size)))
        cubin = ctypes.create_string_buffer(size.value)
        _check(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin.raw
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _check(status: int, log: str = "") -> None:
    if status:
        raise RuntimeError(
            f"torchops.transform: {_library().nvrtcGetErrorString(status).decode()}\n{log}"
        )


@functools.cache
def _library() -> ctypes.CDLL:
    name = f"libnvrtc.so.{(torch.version.cuda or '').partition('.')[0]}"
    shipped = next(
        (path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/{name}")), None
    )
    try:
        if shipped:
            for builtins in shipped.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))  # NVRTC asks for it by name alone
        library = ctypes.CDLL(str(shipped or name))
    except OSError as error:
        raise RuntimeError(
            "torchops.transform needs NVRTC, which CUDA builds of torch install; reinstall "
            f"torch ({error})"
        ) from None
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library
