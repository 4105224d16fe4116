"""Reads GPTQ checkpoints of 4 and 8 bits. Their matrices are (inputs, outputs)."""

from __future__ import annotations

from typing import Any

import torch

from torchops._checkpoint import bits
from torchops._checkpoint.stored import WORDS, Stored, block_of, setting
from torchops._dtypes import FLOATS
from torchops._program.scale_shapes import scale_shape
from torchops._program.swizzle import ceil_div
from torchops._weights.lazy import Packing, Parts

PARTS, WEIGHT = (".qweight", ".qzeros", ".scales", ".g_idx"), ".weight"


def check(settings: dict[str, Any]) -> tuple[int, tuple[int, int], bool]:
    """Returns the bits, the block, and whether a zero point is stored less 1."""
    setting(settings, "dynamic", [{}], {})
    setting(settings, "is_marlin_format", [False], False)
    versions = ["gptq", "gptq_v2"]
    version = setting(settings, "format", versions, "gptq")
    version = setting(settings, "checkpoint_format", versions, version)
    block = block_of("group_size", settings.get("group_size", 128))
    return setting(settings, "bits", [4, 8]), block, version == "gptq"


def read(settings: dict[str, Any], stored: Stored, dtype: torch.dtype) -> tuple[Packing, Parts]:
    width, block, is_less_one = check(settings)
    words, per_word = stored.take(".qweight", WORDS, None, None), 32 // width
    inputs = len(words) * per_word
    outputs, groups = scale_shape((words.shape[1], inputs), block)
    zeros = stored.take(".qzeros", WORDS, groups, ceil_div(outputs, per_word))
    # A zero point of 0 was stored as -1, so the sum wraps.
    zero_point = (bits.unpacked(zeros, width)[:, :outputs] + is_less_one) & (2**width - 1)
    scale = stored.take(".scales", FLOATS, groups, outputs)
    if settings.get("desc_act") and block[1] > 0:
        stored.require(".g_idx")
    order = stored.column_order(".g_idx", inputs, block)
    data = bits.in_order(bits.as_bytes(words.t()), width, order)
    parts = Parts(data, scale.t().contiguous(), None, zero_point.t().contiguous(), order)
    return Packing(f"uint{width}", block, dtype), parts
