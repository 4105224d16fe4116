"""Compiles and loads CUDA kernels."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchops._codegen import blocks, disk, nvrtc, rows
from torchops._codegen.source import CFunction, Writer
from torchops._dtypes import CPP_NAMES
from torchops._extension import native
from torchops._program.schedule import Launch

_NEST = "TORCHOPS_ARGUMENT cuda::NestOf<Functor, Hints> nest"

# For each walk: its header, its kernel's parameters after the functor, and the kernel's step.
_ENTRIES = {
    native.Walk.flat: (
        "walks.cuh",
        "TORCHOPS_ARGUMENT cuda::Flat<K> flat",
        "cuda::flat_step(f, flat, blockIdx.x, threadIdx.x)",
    ),
    native.Walk.strided: (
        "walks.cuh",
        _NEST,
        "cuda::strided_step<Hints>(f, nest, blockIdx.x, threadIdx.x)",
    ),
    native.Walk.tiled: (
        "walks.cuh",
        f"{_NEST}, TORCHOPS_ARGUMENT cuda::Tiling<K> tiling",
        "cuda::run_tile<Hints>(f, nest, tiling, blockIdx.x)",
    ),
    native.Walk.boxed: (
        "boxes.cuh",
        f"{_NEST}, TORCHOPS_ARGUMENT cuda::Boxing<K> boxing",
        "cuda::run_box<Hints>(f, nest, boxing)",
    ),
}

_GEOMETRIES = {
    native.Walk.flat: "Flat<Functor::operands>",
    native.Walk.strided: "Nest<Functor::operands, Hints::rank>",
    native.Walk.tiled: "Tiles<Functor::operands, Hints::rank>",
}

_BATCH_ENTRY = """
extern "C" TORCHOPS_KERNEL
kernel(TORCHOPS_ARGUMENT Functor f, TORCHOPS_ARGUMENT cuda::Batch<Item, kBytes> batch) {
  cuda::run_item<Hints>(f, batch);
}
"""

_ROW_ENTRY = """
extern "C" __global__ void __launch_bounds__(Hints::most_threads, cuda::fills_registers<Hints>)
kernel(TORCHOPS_ARGUMENT Functor f, TORCHOPS_ARGUMENT cuda::RowsOf<Functor, Hints> rows) {
  cuda::row_step<Hints, cuda::Team>(f, rows);
}
"""

_BLOCK_ENTRY = """
extern "C" __global__ void __launch_bounds__(cuda::kMostTeamThreads)
kernel(TORCHOPS_ARGUMENT Functor f, TORCHOPS_ARGUMENT cuda::Blocks blocks) {
  cuda::Square<Hints, cuda::Team>(blocks).run(f);
}
"""

# Libraries that nothing refers to any more, each with its device. A kernel of theirs may still be
# queued, so they are unloaded later, in bulk, after a wait for the device.
_retired: list[tuple[int, ctypes.c_void_p]] = []
_UNLOAD_AT = 64


class Kernel:
    """Loaded code, which is retired when this object goes."""

    def __init__(self, text: str, device: int) -> None:
        capability = torch.cuda.get_device_capability(device)
        description = repr((torch.version.cuda, capability, text))
        code = disk.cached(description, lambda: nvrtc.compile_for(text, capability))
        _unload_retired()
        library, function = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuLibraryLoadData", ctypes.byref(library), code, None, None, 0, None, None, 0)
        _call("cuLibraryGetKernel", ctypes.byref(function), library, b"kernel")
        self.entry = function.value
        weakref.finalize(self, _retired.append, (device, library)).atexit = False


def source(launch: Launch, variant: Any) -> str:
    """`variant` is what the planner knows of the loop (csrc/engine/cuda/plan.h)."""
    if launch.walks_rows:
        writer = Writer(launch)
        return unit(writer, "engine/cuda/rows.cuh", rows.source(writer, variant) + _ROW_ENTRY)
    if isinstance(variant, native.BlockVariant):
        return block_source(launch, variant)
    if isinstance(variant, native.BatchVariant):
        return batch_source(launch, variant, variant.fetches, variant.batch_bytes)
    writer, (header, parameters, step) = Writer(launch), _ENTRIES[variant.walk]
    entry = f"""
constexpr int K = Functor::operands;
extern "C" TORCHOPS_KERNEL kernel(TORCHOPS_ARGUMENT Functor f, {parameters}) {{
  {step};
}}
"""
    body = writer.engine_functor(variant.lanes) + hints(launch, variant) + entry
    return unit(writer, f"engine/cuda/{header}", body)


def batch_source(
    launch: Launch, variant: Any, fetches: Callable[[int], bool], batch_bytes: int
) -> str:
    writer = Writer(launch)
    functor = writer.engine_functor(variant.lanes, is_batched=True) + hints(launch, variant)
    size = f"\nconstexpr int kBytes = {batch_bytes};"
    body = functor + item(launch, variant, fetches) + size + _BATCH_ENTRY
    return unit(writer, "engine/cuda/batches.cuh", body)


def item(launch: Launch, variant: Any, fetches: Callable[[int], bool]) -> str:
    """The entry of a batch. `fetches` tells the inputs that are 0-d tensors on the GPU."""
    sizes = (str(x.itemsize * fetches(at)) for at, x in enumerate(launch.program.inputs))
    return f"\nusing Item = cuda::Item<cuda::{_GEOMETRIES[variant.walk]}, {', '.join(sizes)}>;"


def block_source(launch: Launch, variant: Any) -> str:
    writer = blocks.writer_of(launch)
    return unit(writer, "engine/cuda/blocks.cuh", blocks.source(writer, variant) + _BLOCK_ENTRY)


def hints(launch: Launch, variant: Any) -> str:
    accesses = (f"cuda::Access::{variant.access(k).name}" for k in range(len(launch.operands)))
    return f"""
struct Hints {{  // for the {variant.walk.name} walk
  static constexpr int rank = {variant.rank}, max_rank = rank;
  static constexpr bool ragged = {str(variant.ragged).lower()};
  TORCHOPS_INLINE static constexpr cuda::Access access(int k) {{
    constexpr cuda::Access of[] = {{{", ".join(accesses)}}};
    return of[k];
  }}
}};"""


def unit(writer: Writer, header: str, body: str) -> str:
    return writer.unit(header, "\n".join([*map(_declare, writer.calls), body]), "TORCHOPS_DEVICE")


def _declare(function: CFunction) -> str:
    kind, names = CPP_NAMES[function.dtype], "ab"[: function.arity]
    head = f"{kind} c_{function.name}({', '.join(f'{kind} {x}' for x in names)})"
    symbol = function.name + ("f" if function.dtype == torch.float32 else "")
    return f"TORCHOPS_DEVICE {head} {{ return ::{symbol}({', '.join(names)}); }}"


def _call(function: str, *args: Any) -> None:
    """Calls the CUDA driver."""
    if status := getattr(_driver(), function)(*args):
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(
            f"torchops.transform: {function} failed: {(message.value or b'').decode()} ({status})"
        )


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _unload_retired() -> None:
    if len(_retired) < _UNLOAD_AT or torch.cuda.is_current_stream_capturing():
        return
    while _retired:
        device, library = _retired.pop()
        torch.cuda.synchronize(device)
        _call("cuLibraryUnload", library)
