"""Casts, quantisation, shuffles and fused functions of elements and rows, at the memory limit."""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _ModuleType

from torchops import _migrations, checkpoint, nn, optim, reference
from torchops._build import recipe as _recipe

# These modules are imported for what they register with torch.
from torchops._interop import fake as _fake  # noqa: F401
from torchops._interop import functional as _functional  # noqa: F401
from torchops._interop import pytree as _records  # noqa: F401
from torchops._interop import vmap as _vmap  # noqa: F401
from torchops._loss.cross_entropy import linear_cross_entropy
from torchops._loss.linear import linear_loss
from torchops._ops.casts import cast, cast_many, convert_halfs
from torchops._ops.explain import explain
from torchops._ops.linear import linear
from torchops._ops.quantisation import dequantize, quantize
from torchops._ops.shuffles import cat_shuffle, shuffle_channel
from torchops._ops.transform import elementwise, transform
from torchops._ops.transform_many import transform_many
from torchops._quantized import Quantized

__version__ = "0.2.0"

__all__ = [
    "Quantized",
    "cast",
    "cast_many",
    "cat_shuffle",
    "checkpoint",
    "convert_halfs",
    "dequantize",
    "elementwise",
    "explain",
    "get_include",
    "linear",
    "linear_cross_entropy",
    "linear_loss",
    "nn",
    "optim",
    "quantize",
    "reference",
    "shuffle_channel",
    "transform",
    "transform_many",
]


# A pickle names a function by its module. Naming the package lets the private modules move.
for _function in (
    cast,
    cast_many,
    cat_shuffle,
    convert_halfs,
    dequantize,
    elementwise,
    linear,
    linear_cross_entropy,
    linear_loss,
    quantize,
    shuffle_channel,
    transform,
    transform_many,
):
    _function.__module__ = __name__
_migrations.register_old_modules(_sys.modules[__name__])


def get_include() -> str:
    """Returns the folder to put on the include path for ``#include <torchops/transform.cuh>``."""
    return str(_recipe.SOURCES / "include")


def __getattr__(name: str) -> _ModuleType:
    """Imports torchops.ort and torchops.onnx on first use, as they need optional packages."""
    if name in ("ort", "onnx"):
        return _importlib.import_module(f"torchops.{name}")
    raise AttributeError(f"module 'torchops' has no attribute {name!r}")
