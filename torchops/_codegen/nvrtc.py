"""Compiles CUDA source with the NVRTC that torch ships. It needs neither a toolkit nor a GPU.

This file and cuda.py call NVIDIA's libraries through ctypes. torch 2.11 does not import
cuda-bindings, and that import takes about 0.1 s: half of a first call, and five times a cached one.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path

import torch

from torchops._build import gpus, recipe


def compile_for(text: str, gpu: gpus.Capability) -> bytes:
    """Returns a cubin; or for a GPU that is newer than NVRTC, PTX for the driver to compile."""
    best = gpus.nearest(gpu, _architectures())
    if best is None:
        raise RuntimeError(
            "torchops.transform needs a GPU of compute capability {}.{} or later with this torch, "
            "got {}.{}".format(*max(gpus.OLDEST, min(_architectures())), *gpu)
        )
    kind, target = ("CUBIN", "sm") if best == gpu else ("PTX", "compute")
    # NVRTC takes a lambda in a template for host code, unless the default is the device.
    options = ["--std=c++17", "-default-device", f"-arch={target}_{best[0]}{best[1]}"]
    options += recipe.CUDA_FLAGS
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    flags = [flag.encode() for flag in (*options, f"-I{recipe.SOURCES}")]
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
        _check(getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size)))
        code = ctypes.create_string_buffer(size.value)
        _check(getattr(nvrtc, f"nvrtcGet{kind}")(program, code))
        return code.raw
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _architectures() -> list[gpus.Capability]:
    count = ctypes.c_int()
    _check(_library().nvrtcGetNumSupportedArchs(ctypes.byref(count)))
    numbers = (ctypes.c_int * count.value)()
    _check(_library().nvrtcGetSupportedArchs(numbers))
    return [divmod(number, 10) for number in numbers]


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
                ctypes.CDLL(str(builtins))  # NVRTC opens this by name alone, so it is preloaded.
        library = ctypes.CDLL(str(shipped or name))
    except OSError as error:
        raise RuntimeError(
            "torchops.transform needs NVRTC, which CUDA builds of torch install; reinstall "
            f"torch ({error})"
        ) from None
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library
