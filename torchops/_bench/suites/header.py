"""Times torchops::transform from C++, beside cub::DeviceTransform and thrust::transform."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import torchops
from torchops._bench import data
from torchops._bench.case import OURS, Case, Config, Unavailable, Workload
from torchops._build import recipe
from torchops._dtypes import name_of

_CUB = "CUB"
# These two tuples follow the enums in header.cu. A problem is a dtype and a number of inputs.
_LIBRARIES = (OURS, _CUB, "thrust")
_PROBLEMS = ((torch.float32, 1), (torch.float32, 2), (torch.float64, 2), (torch.uint8, 1))


def cases(config: Config) -> Iterator[Case]:
    if not config.cuda:
        raise Unavailable("it needs a GPU")
    for problem, (dtype, arity) in enumerate(_PROBLEMS):
        name = f"{'unary' if arity == 1 else 'binary'} {name_of(dtype)}"
        yield Case(name, partial(_workload, config, problem))


@functools.cache
def build(architecture: str) -> Callable[..., bytes | None]:
    """Compiles header.cu for an architecture such as "sm_90", and returns its entry point."""
    toolkit = recipe.find_toolkit((torch.version.cuda or "").split(".")[0] or None)
    if toolkit is None:
        raise Unavailable("no CUDA toolkit was found; install it or set CUDA_HOME")
    headers = recipe.find_headers(toolkit)
    if not (headers and any(headers.glob("**/cub/device/device_transform.cuh"))):
        raise Unavailable(f"the toolkit in {toolkit} is too old to have cub::DeviceTransform")
    with tempfile.TemporaryDirectory(prefix="torchops-bench-") as folder:
        library = Path(folder, "header.so")
        command = [
            *(str(toolkit / "bin" / "nvcc"), "-O3", "-std=c++17", f"-arch={architecture}"),
            # Hidden symbols keep this copy of the engine apart from the extension's.
            *("-shared", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-I{torchops.get_include()}"),
            *(str(Path(__file__).with_suffix(".cu")), "-o", str(library)),
        ]
        built = subprocess.run(command, capture_output=True, text=True, check=False)
        if built.returncode:
            raise RuntimeError(f"nvcc failed: {built.stderr}")
        entry = ctypes.CDLL(str(library)).run
    pointer = ctypes.c_void_p
    entry.argtypes = [ctypes.c_int, ctypes.c_int, pointer, ctypes.c_int64, *[pointer] * 3]
    entry.restype = ctypes.c_char_p
    return entry


def _workload(config: Config, problem: int) -> Workload:
    entry = build("sm_{}{}".format(*torch.cuda.get_device_capability(config.device)))
    dtype, arity = _PROBLEMS[problem]
    count = config.elements * 4 // dtype.itemsize
    x, y, out = (data.random(count, dtype, config.device) for _ in range(3))

    def run(library: int) -> torch.Tensor:
        stream = torch.cuda.current_stream().cuda_stream
        pointers = (out.data_ptr(), x.data_ptr(), y.data_ptr())
        if reason := entry(library, problem, stream, count, *pointers):
            raise RuntimeError(reason.decode())
        return out

    contenders = {name: partial(run, library) for library, name in enumerate(_LIBRARIES)}
    return Workload(
        contenders,
        check=lambda: data.assert_same(contenders[OURS](), 2 * x + (1 if arity == 1 else y)),
        traffic=(arity + 1) * x.nbytes,
        record_extra_bytes=False,
    )
