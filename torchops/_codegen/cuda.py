"""Compiles and loads CUDA kernels."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchops._codegen import block_quant, disk, nvrtc, rows
from torchops._codegen.source import CFunction, Writer
from torchops._dtypes import CPP_NAMES
from torchops._extension import native
from torchops._program import kernel_names
from torchops._program.launch import Launch

_STRIDED = "TORCHOPS_GRID_CONSTANT cuda::StridedParamsOf<Functor, Traits> strided"

# Each elementwise strategy has a header, the kernel's parameters after the functor, and its body.
_ENTRIES = {
    native.Strategy.flat: (
        "elementwise.cuh",
        "TORCHOPS_GRID_CONSTANT cuda::FlatParams<K> flat",
        "cuda::run_flat(f, flat, blockIdx.x, threadIdx.x)",
    ),
    native.Strategy.strided: (
        "elementwise.cuh",
        _STRIDED,
        "cuda::run_strided<Traits>(f, strided, blockIdx.x, threadIdx.x)",
    ),
    native.Strategy.tiled: (
        "elementwise.cuh",
        f"{_STRIDED}, TORCHOPS_GRID_CONSTANT cuda::TileParams<K> tile_params",
        "cuda::run_tile<Traits>(f, strided, tile_params, blockIdx.x)",
    ),
    native.Strategy.boxed: (
        "boxes.cuh",
        f"{_STRIDED}, TORCHOPS_GRID_CONSTANT cuda::BoxParams<K> box_params",
        "cuda::run_box<Traits>(f, strided, box_params)",
    ),
}

_BATCH_PARAMS = {
    native.Strategy.flat: "FlatParams<Functor::operands>",
    native.Strategy.strided: "StridedParams<Functor::operands, Traits::rank>",
    native.Strategy.tiled: "TiledEntry<Functor::operands, Traits::rank>",
}

# `unit` replaces ENTRY by the kernel's name.
_BATCH_ENTRY = """
extern "C" TORCHOPS_KERNEL
ENTRY(TORCHOPS_GRID_CONSTANT Functor f, TORCHOPS_GRID_CONSTANT cuda::Batch<Item, kBytes> batch) {
  cuda::run_item<Traits>(f, batch);
}
"""

_ROW_ENTRY = """
extern "C" __global__ void __launch_bounds__(Traits::launch_bound, cuda::min_blocks_per_sm<Traits>)
ENTRY(TORCHOPS_GRID_CONSTANT Functor f,
      TORCHOPS_GRID_CONSTANT cuda::RowParamsOf<Functor, Traits> params) {
  cuda::run_rows<Traits, cuda::ThreadGroup>(f, params);
}
"""

_ROW_BATCH_ENTRY = """
extern "C" __global__ void __launch_bounds__(Traits::launch_bound, cuda::min_blocks_per_sm<Traits>)
ENTRY(TORCHOPS_GRID_CONSTANT Functor f, TORCHOPS_GRID_CONSTANT cuda::Batch<Item, kBytes> batch) {
  cuda::run_row_item<Traits, cuda::ThreadGroup>(f, batch);
}
"""

_BLOCK_QUANT_ENTRY = """
extern "C" __global__ void __launch_bounds__(cuda::kMaxGroupThreads)
ENTRY(TORCHOPS_GRID_CONSTANT Functor f, TORCHOPS_GRID_CONSTANT cuda::BlockQuantParams params) {
  cuda::ThreadTile<Traits, cuda::ThreadGroup>(params).run(f);
}
"""

# Nothing refers to these (device, library) pairs any more. One of their kernels may still be
# queued, so they are unloaded later, in bulk, after the device is synchronised.
_retired: list[tuple[int, ctypes.c_void_p]] = []
_UNLOAD_AT = 64


class Kernel:
    """A loaded CUDA kernel. Its library is queued for unloading when this object is collected."""

    def __init__(self, text: str, device: int) -> None:
        code = binary(text, device)
        _unload_retired()
        library, function = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuLibraryLoadData", ctypes.byref(library), code, None, None, 0, None, None, 0)
        _call("cuLibraryGetKernel", ctypes.byref(function), library, _entry_name(text).encode())
        self.entry = function.value
        weakref.finalize(self, _retired.append, (device, library)).atexit = False


def binary(text: str, device: int) -> bytes:
    capability = torch.cuda.get_device_capability(device)
    description = repr((torch.version.cuda, capability, text))
    return disk.cached(description, lambda: nvrtc.compile_for(text, capability))


def source(launch: Launch, variant: Any) -> str:
    """Returns a launch's CUDA source. `variant` is the C++ planner's choice of kernel traits."""
    if isinstance(variant, native.RowBatchVariant):
        return row_batch_source(launch, variant, variant.batch_bytes)
    if launch.uses_row_kernel:
        writer = Writer(launch)
        return unit(writer, "engine/cuda/row_kernel.cuh", rows.source(writer, variant) + _ROW_ENTRY)
    if isinstance(variant, native.BlockQuantVariant):
        return block_quant_source(launch, variant)
    if isinstance(variant, native.BatchVariant):
        return batch_source(launch, variant, variant.is_indirect, variant.batch_bytes)
    writer, (header, parameters, call) = Writer(launch), _ENTRIES[variant.strategy]
    entry = f"""
constexpr int K = Functor::operands;
extern "C" TORCHOPS_KERNEL ENTRY(TORCHOPS_GRID_CONSTANT Functor f, {parameters}) {{
  {call};
}}
"""
    body = writer.engine_functor(variant.pack_size) + traits(launch, variant) + entry
    return unit(writer, f"engine/cuda/{header}", body)


def batch_source(
    launch: Launch, variant: Any, is_indirect: Callable[[int], bool], batch_bytes: int
) -> str:
    writer = Writer(launch)
    functor = writer.engine_functor(variant.pack_size, is_batched=True) + traits(launch, variant)
    size = f"\nconstexpr int kBytes = {batch_bytes};"
    body = functor + item(launch, variant, is_indirect) + size + _BATCH_ENTRY
    return unit(writer, "engine/cuda/batches.cuh", body)


def row_batch_source(launch: Launch, variant: Any, batch_bytes: int) -> str:
    writer, size = Writer(launch), f"\nconstexpr int kBytes = {batch_bytes};"
    body = rows.source(writer, variant) + item(launch, variant) + size + _ROW_BATCH_ENTRY
    return unit(writer, "engine/cuda/row_batches.cuh", body)


def item(
    launch: Launch, variant: Any, is_indirect: Callable[[int], bool] = lambda index: False
) -> str:
    """Declares a batch's item type. `is_indirect` tells which inputs' slots hold an address."""
    sizes = [x.itemsize * is_indirect(index) for index, x in enumerate(launch.program.inputs)]
    if launch.arguments:  # An item has its own, and they come after the constants.
        sizes += [0] * (len(launch.program.constants) + launch.arguments)
    is_of_rows = launch.uses_row_kernel
    params = "RowParamsOf<Functor, Traits>" if is_of_rows else _BATCH_PARAMS[variant.strategy]
    return f"\nusing Item = cuda::Item<cuda::{params}, {', '.join(map(str, sizes))}>;"


def block_quant_source(launch: Launch, variant: Any) -> str:
    writer = block_quant.writer_of(launch)
    return unit(
        writer,
        "engine/cuda/block_quant.cuh",
        block_quant.source(writer, variant) + _BLOCK_QUANT_ENTRY,
    )


def traits(launch: Launch, variant: Any) -> str:
    accesses = (f"cuda::Access::{variant.access(k).name}" for k in range(len(launch.operands)))
    return f"""
struct Traits {{  // for the {variant.strategy.name} strategy
  static constexpr int rank = {variant.rank}, max_rank = rank;
  static constexpr bool partial_packs = {str(variant.partial_packs).lower()};
  TORCHOPS_INLINE static constexpr cuda::Access access(int k) {{
    constexpr cuda::Access of[] = {{{", ".join(accesses)}}};
    return of[k];
  }}
}};"""


def unit(writer: Writer, header: str, body: str) -> str:
    body = body.replace("ENTRY(", f"{kernel_names.PREFIX}{writer.launch.name}(")
    return writer.unit(header, "\n".join([*map(_declare, writer.calls), body]), "TORCHOPS_DEVICE")


def _entry_name(text: str) -> str:
    start = text.index(kernel_names.PREFIX)
    return text[start : text.index("(", start)]


def _declare(function: CFunction) -> str:
    """Defines c_<name> as a call of the CUDA math function."""
    cpp_type, names = CPP_NAMES[function.dtype], "ab"[: function.arity]
    head = f"{cpp_type} c_{function.name}({', '.join(f'{cpp_type} {x}' for x in names)})"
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
