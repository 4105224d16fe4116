"""Prints a language model's loss after nn.quantize, and after compressed-tensors' own rounding.

The text is the Python language reference that comes with Python. It wants a GPU.
"""

import copy
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchops
from torchops._bench.workloads import ct_writer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each format has its block, and the preset with the changes that give compressed-tensors the same.
# Its groups must divide the model's width of 576.
FORMATS: dict[str, tuple[Any, str, dict[str, Any]]] = {
    "fp8": (None, "FP8_DYNAMIC", {}),
    "int8": (None, "W8A8", {}),
    "uint8": (None, "W8A8", {"symmetric": False}),
    "mxfp8": (None, "MXFP8A16", {}),
    "int4": (64, "W4A16", {"group_size": 64}),
    "uint4": (64, "W4A16_ASYM", {"group_size": 64}),
    "mxfp4": (None, "MXFP4A16", {}),
    "nvfp4": (None, "NVFP4A16", {}),
}


def with_peer(stock: Any, preset: str, changes: dict[str, Any]) -> Any:
    """Returns a dense model with the values that compressed-tensors rounds the weights to."""
    scheme, model = preset_name_to_scheme(preset, ["Linear"]), copy.deepcopy(stock)
    scheme.weights, scheme.input_activations = scheme.weights.model_copy(update=changes), None
    rounded = ct_writer.round_to_nearest(copy.deepcopy(stock), {"group": scheme})
    for name, x in rounded.named_modules():
        if hasattr(x, "weight_scale"):
            parts = (x.weight, x.weight_scale, x.weight_zero_point, scheme.weights)
            factor = getattr(x, "weight_global_scale", None)
            model.get_submodule(name).weight.copy_(fake_quantize(*parts, global_scale=factor))
    return model


@torch.no_grad()
def main(name: str = MODEL, rows: int = 96) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(name)("\n\n".join(paragraphs), verbose=False).input_ids
    batches = torch.tensor(tokens[: rows * 512], device=device).view(rows, -1).split(8)

    def loss(model: Any) -> float:
        return torch.stack([model.float()(x, labels=x).loss for x in batches]).mean().item()

    print(f"bfloat16 {loss(copy.deepcopy(stock)):.3f}")
    for format, (block, *peer) in FORMATS.items():
        ours = torchops.nn.quantize(copy.deepcopy(stock), format, block=block)
        print(
            f"{format:<8} {loss(ours):.3f}; compressed-tensors {loss(with_peer(stock, *peer)):.3f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:2])
