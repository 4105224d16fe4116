"""Saves quantised transformers models, and loads those of other writers.

It needs the `checkpoint` extra, which is imported at the first call.
"""

from __future__ import annotations

import os
from typing import Any

import torch

from torchops import _arguments as arguments
from torchops._weights.encoding import DTYPES

__all__ = ["load", "save"]

_Path = str | os.PathLike[str]


def save(model: torch.nn.Module, folder: _Path) -> None:
    """Writes a transformers model in the compressed-tensors format, which transformers loads.

    An earlier checkpoint in the folder stays whole until the new one is. Other files there are
    kept. A model that the format cannot hold exactly is refused before anything is written.
    """
    arguments.check("checkpoint.save", "folder", folder, (str, os.PathLike), "a path")
    from torchops._checkpoint import saving

    saving.save(model, folder)


def load(
    name_or_folder: _Path,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    dequantize: bool = False,
) -> Any:
    """Returns the transformers model of a checkpoint, with its weights still quantised.

    It reads compressed-tensors, DeepSeek's and Qwen's float8, gpt-oss, ModelOpt's NVFP4, AWQ, GPTQ
    and dense safetensors files. It runs no code from the folder, and reads no file outside it.

    Args:
        name_or_folder: a folder, or else a model's name on the Hugging Face Hub.
        dtype: the model's dtype. The default is the checkpoint's.
        device: the model's device. The default is torch's.
        dequantize: whether to return a dense model.
    """
    op = "checkpoint.load"
    arguments.check(op, "name_or_folder", name_or_folder, (str, os.PathLike), "a name or a path")
    arguments.check(op, "dequantize", dequantize, bool, "a bool")
    if dtype is not None and dtype not in DTYPES:
        raise TypeError(
            f"torchops.{op}: dtype must be torch.bfloat16, torch.float16, torch.float32 or None, "
            f"got {dtype!r}"
        )
    device = torch.empty(0, device=device).device
    from torchops._checkpoint import loading

    return loading.load(name_or_folder, dtype, device, dequantize)
