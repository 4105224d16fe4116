"""Writes checkpoints as other tools do: with compressed-tensors, or by their descriptions."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from torchops._bench.workloads import ct_writer

pytest.importorskip("compressed_tensors")


def edit(folder, change=None, **settings):
    """Applies `change` to the tensors of a single file, and sets keys of the config."""
    if change:
        tensors = load_file(folder / "model.safetensors")
        tensors = {name: x.clone() for name, x in tensors.items()}
        change(tensors)
        save_file({k: x.contiguous() for k, x in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def stock_dense(folder):
    """Loads a compressed-tensors checkpoint with transformers alone. A forward decodes it."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not (report["missing_keys"] or report["unexpected_keys"]), report
    with torch.no_grad():
        model(torch.ones(1, 1, dtype=torch.int64))
    return model


def with_compressed_tensors(stock, schemes, folder, ignore=("lm_head",), **options):
    ct_writer.save(
        ct_writer.round_to_nearest(copy.deepcopy(stock), schemes, ignore), folder, **options
    )


def rewritten(stock, folder, encode, **settings):
    """Saves the model with `encode(weight)` for each projection, which gives (tensors, values).

    Returns the dense model with those values.
    """
    stock.save_pretrained(folder)
    stock.save_pretrained(folder / "dense")
    values = {}

    def change(tensors):
        for name in [x for x in tensors if x.endswith("proj.weight")]:
            stored, values[name] = encode(tensors.pop(name).float())
            tensors.update({name.removesuffix("weight") + key: x for key, x in stored.items()})

    edit(folder, change, quantization_config=settings)
    edit(folder / "dense", lambda tensors: tensors.update(values))
    return type(stock).from_pretrained(folder / "dense", dtype=stock.dtype)


def words(codes, bits, order=None):
    """Packs each row's codes into int32, from the lowest bits up."""
    codes = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 32 // bits) % 2**bits
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    packed = np.bitwise_or.reduce(codes[..., order or slice(None)] << shifts, axis=-1)
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def affine(weight, bits, group, is_shuffled=False):
    """Returns random codes, zero points, scales and groups as (inputs, outputs), and the weight."""
    outputs, inputs = weight.shape
    groups = torch.arange(inputs) // group
    groups = groups[torch.randperm(inputs)] if is_shuffled else groups
    count = -(-inputs // group)
    codes, zeros = (torch.randint(2**bits, (rows, outputs)) for rows in (inputs, count))
    scales = ((torch.rand(count, outputs) + 1) / 2 ** (bits + 2)).half()
    return (
        codes,
        zeros,
        scales,
        groups.int(),
        ((codes - zeros[groups]) * scales[groups].float()).t(),
    )
