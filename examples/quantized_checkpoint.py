"""Quantises a language model in each format, saves it as a checkpoint, and loads it again.

It needs the `checkpoint` extra, and downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoTokenizer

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
FORMATS = ("fp8", "int8", "uint8", "mxfp8", "int4", "uint4", "mxfp4", "nvfp4")


@torch.no_grad()
def main(formats: Sequence[str] = FORMATS) -> dict[str, float]:
    device, losses = "cuda" if torch.cuda.is_available() else "cpu", {}
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids.to(device)
    for format in ("bfloat16", *formats):
        model = torchops.checkpoint.load(MODEL, device=device)
        if format != "bfloat16":
            torchops.nn.quantize(model, format)
        with tempfile.TemporaryDirectory() as folder:
            torchops.checkpoint.save(model, folder)
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            model = torchops.checkpoint.load(folder, dtype=torch.float32, device=device)
        losses[format] = model(tokens, labels=tokens).loss.item()
        print(f"{format:<10}{size / 1e6:6.1f} MB, loss {losses[format]:.3f}")
    return losses


if __name__ == "__main__":
    main()
