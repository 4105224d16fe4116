"""Builds an extension on <torchops/transform.cuh>, and calls it."""

from pathlib import Path

import torch
from torch.utils import cpp_extension

import torchops

HERE = Path(__file__).parent


def build(with_cuda: bool) -> None:
    cpp_extension.load(
        "torchops_example",
        [str(HERE / name) for name in ["saxpy.cpp", *(["saxpy_cuda.cu"] if with_cuda else [])]],
        extra_include_paths=[torchops.get_include()],
        extra_cflags=["-O3", *(["-DWITH_CUDA"] if with_cuda else [])],
        is_python_module=False,
    )


if __name__ == "__main__":
    build(with_cuda=torch.cuda.is_available())
    x = torch.arange(5.0, device="cuda" if torch.cuda.is_available() else "cpu")
    y = torch.ones_like(x)
    torch.ops.example.saxpy_(2.0, x, y)
    print(y)
