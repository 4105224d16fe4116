"""Quantises a language model's weights to a safetensors file in each format, and reads it back.

It needs transformers and safetensors, and downloads HuggingFaceTB/SmolLM2-135M-Instruct. That model
is 576 wide, so blocks of 128 end in a short one.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The opening of Darwin's On the Origin of Species (1859).
TEXT = (
    "When on board H.M.S. Beagle, as naturalist, I was much struck with certain facts in the "
    "distribution of the inhabitants of South America, and in the geological relations of the "
    "present to the past inhabitants of that continent. These facts seemed to me to throw some "
    "light on the origin of species, that mystery of mysteries, as it has been called by one of "
    "our greatest philosophers. On my return home, it occurred to me, in 1837, that something "
    "might perhaps be made out on this question by patiently accumulating and reflecting on all "
    "sorts of facts which could possibly have any bearing on it."
)
SCHEMES = [
    ("fp8", (128, 128)),
    ("fp8_e5m2", "row"),
    ("int8", "row"),
    ("mxfp8", None),
    ("mxfp4", None),
    ("nvfp4", None),
]
FIELDS = ("data", "scale", "tensor_scale")


def save(weights: dict[str, Tensor], path: Path, format: str, block: Any) -> None:
    tensors = {}
    for name, weight in weights.items():
        q = torchops.quantize(weight, format, block=block)
        tensors |= {
            f"{name}.{field}": x for field in FIELDS if (x := getattr(q, field)) is not None
        }
    save_file(tensors, path, {"format": format, "block": json.dumps(block)})


def load(weights: dict[str, Tensor], path: Path) -> None:
    with safe_open(path, "pt") as file:
        format, block = file.metadata()["format"], json.loads(file.metadata()["block"])
        stored = set(file.keys())
        for name, weight in weights.items():
            keys = {field: key for field in FIELDS if (key := f"{name}.{field}") in stored}
            tensors = {field: file.get_tensor(key).to(weight.device) for field, key in keys.items()}
            q = torchops.Quantized(**tensors, format=format, block=block)
            torchops.dequantize(q, weight.dtype, out=weight)


@torch.no_grad()
def main() -> dict[str, float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids.to(device)
    layers = model.model.named_modules()
    weights = {name: layer.weight for name, layer in layers if isinstance(layer, nn.Linear)}
    originals = {name: weight.bfloat16() for name, weight in weights.items()}  # as it was published

    losses = {"bfloat16": model(tokens, labels=tokens).loss.item()}
    size = sum(weight.nbytes for weight in originals.values())
    print(f"{'bfloat16':<10}{size / 1e6:6.1f} MB, loss {losses['bfloat16']:.3f}")
    with tempfile.TemporaryDirectory() as folder:
        for format, block in SCHEMES:
            path = Path(folder, f"{format}.safetensors")
            save(originals, path, format, block)
            load(weights, path)
            losses[format] = model(tokens, labels=tokens).loss.item()
            print(f"{format:<10}{path.stat().st_size / 1e6:6.1f} MB, loss {losses[format]:.3f}")
    return losses


if __name__ == "__main__":
    main()
