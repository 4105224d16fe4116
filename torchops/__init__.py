"""Casts, channel shuffles and fused elementwise functions for PyTorch, at the memory limit."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from torchops import _compiling, _registrations, nn, reference  # noqa: F401
from torchops._build import recipe as _recipe
from torchops._casts import cast, cast_many, convert_halfs
from torchops._shuffles import cat_shuffle, shuffle_channel
from torchops._transform import elementwise, transform

__version__ = "0.1.0"

__all__ = [
    "cast",
    "cast_many",
    "cat_shuffle",
    "convert_halfs",
    "elementwise",
    "get_include",
    "nn",
    "reference",
    "shuffle_channel",
    "transform",
]


def get_include() -> str:
    """The folder to put on the include path for ``#include <torchops/transform.cuh>``."""
    return str(_recipe.SOURCES / "include")


def __getattr__(name: str) -> _ModuleType:
    """torchops.ort and torchops.onnx need optional packages, so they are imported on first use."""
    if name in ("ort", "onnx"):
        return _importlib.import_module(f"torchops.{name}")
    raise AttributeError(f"module 'torchops' has no attribute {name!r}")
