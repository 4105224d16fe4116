"""Tells which layers and calls gain from float8, and on which devices."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from torchops import _torch
from torchops._ops import scaled_mm
from torchops._program.swizzle import ceil_div

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Narrower layers stay as they are: the passes over their activations cost what the products save.
MIN_WIDTH = 512
WIDTH_MULTIPLE = 16  # The float8 products take only such widths.
# On a GPU, a call needs MIN_TOKENS to pay for quantising the weight. Its further launches cost host
# time, which the GPU hides only in a block of enough work. A block's work grows with the tokens
# times the square of the model's width, which is the weight's narrower side.
MIN_TOKENS = 1024
MIN_WORK = 2**35
# A frozen layer has two products to gain from, and its adapters then need passes of their own. So
# it also needs this many multiplications.
MIN_FROZEN_WORK = 2**37


def fewest_tokens(weight: Sequence[int], is_frozen: bool) -> int:
    """Returns the number of tokens from which a GPU multiplies a weight of this shape in float8."""
    if_frozen = ceil_div(MIN_FROZEN_WORK, weight[0] * weight[1]) * is_frozen
    return max(MIN_TOKENS, ceil_div(MIN_WORK, min(weight) ** 2), if_frozen)


def pays(device: torch.device, tokens: Any, weight: Sequence[int], is_frozen: bool) -> bool:
    """Whether a call runs in float8. The CPU gains nothing at any size, and emulates every call."""
    if device.type != "cuda":
        return device.type == "cpu" and bool(tokens > 0)
    is_forced = os.environ.get("TORCHOPS_FLOAT8") == "always"
    fewest = 1 if is_forced else fewest_tokens(weight, is_frozen)
    return bool(tokens >= fewest) and _is_supported(device)


def lacks_tensor_cores(device: torch.device) -> bool:
    return (gpu := scaled_mm.gpu_of(device)) is not None and not gpu.has_float8


def warn_of_gpu(stacklevel: int) -> None:
    warnings.warn(
        "torchops.nn.to_float8 leaves the layers on this GPU as they are: float8 products need "
        "compute capability 8.9 or later",
        stacklevel=stacklevel + 1,
    )


@_torch.constant_under_dynamo
def _is_supported(device: torch.device) -> bool:
    return _check_once(device)


@functools.cache
def _check_once(device: torch.device) -> bool:
    if lacks := lacks_tensor_cores(device):
        warn_of_gpu(stacklevel=1)
    return not lacks
