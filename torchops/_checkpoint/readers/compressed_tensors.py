"""Reads the checkpoints of compressed-tensors, as llm-compressor and checkpoint.save write them."""

from __future__ import annotations

import re
from typing import Any

import torch

from torchops._checkpoint import bits
from torchops._checkpoint.files import refused
from torchops._checkpoint.stored import (
    BYTES,
    E4M3,
    INDICES,
    WORDS,
    Stored,
    block_of,
    setting,
    unknown,
)
from torchops._dtypes import FLOATS
from torchops._program.swizzle import ceil_div
from torchops._weights.lazy import Packing, Parts

_ENDINGS = ("packed", "scale", "shape", "zero_point", "g_idx", "global_scale")
PARTS, WEIGHT = tuple(f".weight_{x}" for x in _ENDINGS), ".weight"

_LAYOUTS = ["naive", "int", "float", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8"]
_FORMATS = [*(f"{x}-quantized" for x in _LAYOUTS), "mixed-precision"]
_STRATEGIES = ["tensor", "channel", "group", "tensor_group", "block"]


def check(settings: dict[str, Any]) -> None:
    setting(settings, "transform_config", [{}], {})
    setting(settings.get("sparsity_config") or {}, "format", ["dense"], "dense")
    if groups := _groups(settings):
        setting(settings, "quantization_status", ["compressed", "frozen"], "compressed")
        setting(settings, "format", _FORMATS)
    for group in groups:
        setting(group, "format", _FORMATS, _FORMATS[0])
        _scheme(group["weights"])


def _groups(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups") or {}
    if not isinstance(groups, dict) or not all(isinstance(x, dict) for x in groups.values()):
        raise unknown("config_groups", groups, "groups with their settings")
    return [x for x in groups.values() if x.get("weights")]


def _scheme(weights: dict[str, Any]) -> tuple[str, int, tuple[int, int]]:
    """Returns the elements' type, their bits and the block."""
    kind = setting(weights, "type", ["int", "float"], "int")
    setting(weights, "symmetric", [True, False][: 1 + (kind == "int")], True)
    size = weights.get("group_size")
    strategy = setting(weights, "strategy", _STRATEGIES, "group" if size else "tensor")
    sides = {"tensor": [-1, -1], "channel": -1, "block": weights.get("block_structure")}
    block = block_of("group_size or block_structure", sides.get(strategy, size))
    width = setting(weights, "num_bits", [4, 8], 8)
    if (kind, width) == ("float", 4):
        setting(weights, "group_size", [16, 32])
    return kind, width, block


def _settings_of(settings: dict[str, Any], module: str) -> dict[str, Any]:
    """A target is a module's name, a pattern or a class's name, in that order of precedence."""
    targets = [(x, group) for group in _groups(settings) for x in group.get("targets", ())]
    found = [group for x, group in targets if x == module]
    found += [group for x, group in targets if x[:3] == "re:" and re.match(x[3:], module)]
    found += [group for x, group in targets if x == "Linear"]
    if not found and len(found := _groups(settings)) != 1:
        raise refused(f"{module} is quantised, but no group of config_groups targets it")
    return found[0]["weights"]  # type: ignore[no-any-return]


def read(settings: dict[str, Any], stored: Stored, dtype: torch.dtype) -> tuple[Packing, Parts]:
    weights = _settings_of(settings, stored.stem)
    kind, width, block = _scheme(weights)
    if kind == "int":
        format, parts = _integers(weights, stored, width, block)
    else:
        format, parts = _floats(stored, width, block)
    return Packing(format, block, dtype), parts


def _floats(stored: Stored, width: int, block: tuple[int, int]) -> tuple[str, Parts]:
    if width == 8:
        data = stored.take(".weight", E4M3, None, None).view(torch.uint8)
    else:
        data = stored.take(".weight_packed", BYTES, None, None)
    shape = (len(data), data.shape[1] * 8 // width)
    if width == 4 and block == (1, 16):
        scale = stored.per_block(".weight_scale", E4M3, shape, block)
        divisor = stored.scales(".weight_global_scale", shape, (-1, -1))
        return "nvfp4", Parts(data, scale, 1 / divisor.float())
    dtypes = (*BYTES * (block == (1, 32)), *FLOATS * (width == 8))
    scale = stored.per_block(".weight_scale", dtypes, shape, block)
    return f"mxfp{width}" if scale.dtype == torch.uint8 else "fp8", Parts(data, scale)


def _integers(
    weights: dict[str, Any], stored: Stored, width: int, block: tuple[int, int]
) -> tuple[str, Parts]:
    """Signed codes are packed with an offset, which makes them the codes of our unsigned format."""
    is_packed = ".weight" not in stored.left
    if not is_packed:
        signed = stored.take(".weight", (torch.int8,), None, None)
        data, shape, width = signed.view(torch.uint8) ^ bits.SIGN_BITS[8], list(signed.shape), 8
    else:
        shape = stored.take(".weight_shape", INDICES, 2).tolist()
        words = stored.take(".weight_packed", WORDS, shape[0], ceil_div(shape[1] * width, 32))
        if shape[1] * width % 8:
            raise refused(f"{stored.stem} has an odd number of inputs, and a byte holds two")
        data = bits.as_bytes(words)[:, : shape[1] * width // 8]
    scale = stored.scales(".weight_scale", shape, block)
    if weights.get("actorder") in ("group", "dynamic", True):
        stored.require(".weight_g_idx")
    order = stored.column_order(".weight_g_idx", shape[1], block)
    data = bits.in_order(data, width, order)
    if weights.get("symmetric", True):
        data = data ^ bits.SIGN_BITS[width]
        return f"int{width}", Parts(
            data if width == 4 else data.view(torch.int8), scale, order=order
        )
    if not is_packed or block[0] != 1:
        signed = stored.per_block(".weight_zero_point", (torch.int8,), shape, block)
        zero_point = signed.view(torch.uint8) + 2 ** (width - 1)
    else:
        rows = ceil_div(shape[0] * width, 32)
        words = stored.take(".weight_zero_point", WORDS, rows, scale.shape[1])
        zero_point = bits.unpacked(words.t(), width)[:, : shape[0]].t().contiguous()
    return f"uint{width}", Parts(data, scale, None, zero_point, order)
