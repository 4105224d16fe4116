"""Quantises and saves a model with compressed-tensors, by its example without calibration data."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.nn.functional as F


def round_to_nearest(model: Any, schemes: Any, ignore: Sequence[str] = ("lm_head",)) -> Any:
    """Gives the model compressed-tensors' own scales, from each block's extremes."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=[*ignore]))
    for layer in model.modules():
        if (scheme := getattr(layer, "quantization_scheme", None)) is None:
            continue
        args, x, factor = scheme.weights, layer.weight.data, None
        sides = {"tensor": x.shape, "channel": (1, x.shape[1]), "block": args.block_structure}
        rows, columns = sides.get(args.strategy, (1, args.group_size))
        padding = (0, -x.shape[1] % columns, 0, -len(x) % rows)
        blocks = F.pad(x, padding) if any(padding) else x
        blocks = blocks.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        if args.strategy == "tensor_group":
            factor = layer.weight_global_scale.data = generate_gparam(x.min(), x.max())
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, factor)
        for p, value in zip((layer.weight_scale, layer.weight_zero_point), found, strict=True):
            p.data = value.reshape(p.shape).to(p.dtype)
        for name, p in layer.named_parameters():
            if name.startswith("input_") and name.endswith("scale"):
                p.data.fill_(1)
    return model


def save(model: Any, folder: Path, **options: Any) -> None:
    from compressed_tensors import ModelCompressor

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **options)
    compressor.update_config(str(folder))
