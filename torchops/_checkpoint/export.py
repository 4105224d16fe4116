"""Puts quantised matrices into the compressed-tensors format, so that they decode as before."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._checkpoint import bits
from torchops._checkpoint.files import refused
from torchops._ops.given_scales import for_each_row
from torchops._program.formats import FORMATS
from torchops._program.scale_shapes import MATRIX
from torchops._program.schemes import ALL, ROW, spelled
from torchops._weights.lazy import LazyWeight

_LAYOUTS = {"fp8": "float", "mxfp8": "mxfp8", "mxfp4": "mxfp4-pack", "nvfp4": "nvfp4-pack"}
# transformers decodes experts with code of its own. For other schemes it drops or misreads a scale.
_OF_EXPERTS = ("int4", "int8", "mxfp4", "fp8")
_LEAST_SHARED_GROUP = 32


class Scheme(NamedTuple):
    """A format, and a block that compressed-tensors can describe."""

    format: str
    block: tuple[int, int]

    @staticmethod
    def of(name: str, format: str, block: tuple[int, int], *widths: int) -> Scheme:
        """Returns the scheme that holds weights of these widths, by repeating scales if it must."""
        if format == "fp8_e5m2":
            raise refused(f"{name} is fp8_e5m2, which compressed-tensors does not have")
        if format == "fp8" and (block == MATRIX or min(block) > 1):
            return Scheme(format, block)
        if block[1] == ALL or (block[1] >= max(widths) and not FORMATS[format].block):
            return Scheme(format, ROW)
        # The format's groups must divide a row.
        if (length := math.gcd(block[1], *widths)) != block[1] and FORMATS[format].block:
            raise refused(
                f"{name} has rows that are no whole blocks of {block[1]}, as {format} needs"
            )
        return Scheme(format, (1, length))

    def settings(self) -> dict[str, Any]:
        format, (height, length) = FORMATS[self.format], self.block
        weights: dict[str, Any] = {
            "num_bits": 4 if format.pairs else 8,
            "type": "float" if format.data.is_floating_point else "int",
            "symmetric": not format.has_zero_point,
            "dynamic": False,
        }
        if length == ALL:
            weights["strategy"] = "channel" if height == 1 else "tensor"
        elif height == 1:
            strategy = "tensor_group" if format.has_tensor_scale else "group"
            weights |= {"strategy": strategy, "group_size": length}
        else:
            weights |= {"strategy": "block", "block_structure": [height, length]}
        if format.block:
            weights["scale_dtype"] = str(format.scale if format.has_tensor_scale else torch.uint8)
        return {"weights": weights, "format": f"{_LAYOUTS.get(self.format, 'pack')}-quantized"}


def schemes_of(
    layers: Mapping[str, tuple[str, tuple[int, int], int]],
    experts: Mapping[str, tuple[str, tuple[int, int], int] | None],
) -> dict[str, Scheme]:
    """Takes each weight's format, block and width by its name. Dense experts have None."""
    found = {name: Scheme.of(name, *each) for name, each in layers.items()}
    # With `dequantize=True`, transformers applies the first scheme to every layer. So the layers of
    # one format share a group size, unless that would take many more scales.
    for kind in {x[:2] for x in layers.values()}:
        widths = {name: x[2] for name, x in layers.items() if x[:2] == kind}
        if (common := Scheme.of("", *kind, *widths.values())).block[1] >= _LEAST_SHARED_GROUP:
            found |= dict.fromkeys(widths, common)
    if experts and (found or any(experts.values())):
        found |= dict.fromkeys(experts, _scheme_of_experts(experts))
    return found


def _scheme_of_experts(experts: Mapping[str, Any]) -> Scheme:
    first, model = next(iter(experts.items()))
    for name, each in experts.items():
        if each is None or each[:2] != model[:2]:
            raise refused(
                f"{name} is dense or unlike the other experts, and transformers loads a quantised "
                "model only if all its experts have one scheme"
            )
    scheme = Scheme.of(first, *model[:2], *(x[2] for x in experts.values()))
    if scheme.format not in _OF_EXPERTS or (scheme.format == "fp8" and scheme.block[1] != ALL):
        raise refused(
            f"{first} is {scheme.format} with block={spelled(scheme.block)!r}, and transformers "
            "loads experts only in int4, int8, mxfp4, or fp8 by row or tensor"
        )
    return scheme


def config(
    schemes: Mapping[str, Scheme], experts: Collection[str], dense: Collection[str]
) -> dict[str, Any]:
    """Returns the `quantization_config`. `dense` names the modules whose matrices stay dense."""
    targets = defaultdict[Scheme, dict[str, None]](dict)
    for name, scheme in schemes.items():
        # transformers takes the group whose pattern mentions experts for all of them.
        targets[scheme][
            r"re:.*experts\.\d+\..*" if name in experts else name.rpartition(".")[0]
        ] = None
    groups = [
        scheme.settings() | {"targets": list(names) if len(targets) > 1 else ["Linear"]}
        for scheme, names in targets.items()
    ]
    formats = {x["format"] for x in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{at}": x for at, x in enumerate(groups)},
        "ignore": list(dense),
    }


def tensors(name: str, matrix: LazyWeight, scheme: Scheme) -> dict[str, Tensor]:
    """Returns the tensors that the weight `name` is stored as. Float scales get its dtype."""
    format, (data, scale, tensor_scale, zero_point, _) = FORMATS[scheme.format], matrix.parts
    if format.block:
        scale = scale.view(format.scale) if format.has_tensor_scale else scale
    else:
        scale = _for_blocks(float_scale(scale).to(matrix.dtype), matrix, scheme)
    found = {"_scale": scale.reshape(1) if scheme.block == MATRIX else scale}
    if format.data.is_floating_point:
        found["_packed" if format.pairs else ""] = data if format.pairs else data.view(format.data)
    else:
        width = 4 if format.pairs else 8
        data = data if format.has_zero_point else data.view(torch.uint8) ^ bits.SIGN_BITS[width]
        found |= {
            "_packed": bits.as_words(data),
            "_shape": torch.tensor(matrix.shape, device="cpu"),
        }
    if zero_point is not None:
        by_column = bits.packed(_for_blocks(zero_point, matrix, scheme).t(), width)
        found["_zero_point"] = bits.as_words(by_column).t()
    if tensor_scale is not None:
        found["_global_scale"] = 1 / tensor_scale.reshape(1)
    return {name + ending: x for ending, x in found.items()}


def float_scale(scale: Tensor) -> Tensor:
    """A scale that is held as a byte is a power of two."""
    return scale.view(torch.float8_e8m0fnu).float() if scale.dtype == torch.uint8 else scale


def _for_blocks(x: Tensor, matrix: LazyWeight, scheme: Scheme) -> Tensor:
    """Repeats each block's entry for the scheme's blocks that lie in it."""
    block, width = matrix.packing.block, matrix.shape[1]
    if block == scheme.block:
        return x
    x, length = for_each_row(x, matrix.shape, block), scheme.block[1]
    if length == ALL:
        return x
    return x.repeat_interleave(block[1] // length, 1)[:, : width // length]
