"""Trains a small Llama from scratch with torch's AdamW and with AdamW8bit, on the same batches.

It needs transformers, and takes some minutes on a CPU. The text is the bytes of the source of
Python's standard library. `--float8` compares bfloat16 products with float8 ones instead, in a
wider model that wants a GPU. `--chart FILE` draws the losses, with matplotlib.
"""

import argparse
import os
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import torchops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH, BATCH, RATE, MAX_GRAD_NORM = 128, 16, 2e-3, 1.0

Losses = dict[int, float]


def sequences() -> tuple[Tensor, Tensor]:
    """Returns the sequences to train on, and every hundredth, which are held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    rows = text.unfold(0, LENGTH, LENGTH).to(DEVICE, torch.int64)
    return rows[torch.arange(len(rows)) % 100 != 0], rows[::100]


def new_model(width: int = 128, seed: int = 0) -> LlamaForCausalLM:
    torch.manual_seed(seed)
    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": width // 32,
    }
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=4, **sizes)).to(DEVICE)


def train(
    model: LlamaForCausalLM, optimizer: torch.optim.Optimizer, rows: Tensor, steps: int
) -> Iterator[int]:
    """Yields the count after each step, while the gradients are still there."""
    # The rate rises over the first twentieth of the steps, and then falls to 0.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) * 20 / steps, 1 - step / steps)
    )
    picks = torch.randint(len(rows), (steps, BATCH), generator=torch.Generator().manual_seed(0))
    for step, batch in enumerate(picks, 1):
        optimizer.zero_grad()
        model(rows[batch], labels=rows[batch], use_cache=False).loss.backward()
        if not isinstance(optimizer, torchops.optim.AdamW):
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        schedule.step()
        yield step


Run = tuple[LlamaForCausalLM, torch.optim.Optimizer]


def with_optimizer(is_8bit: bool) -> Run:
    model = new_model()
    if is_8bit:
        return model, torchops.optim.AdamW8bit(
            model.parameters(), RATE, max_grad_norm=MAX_GRAD_NORM
        )
    return model, torch.optim.AdamW(model.parameters(), RATE)


def with_products(is_float8: bool, seed: int = 0) -> Run:
    model = torchops.nn.fuse(new_model(512, seed).bfloat16())
    if is_float8:
        torchops.nn.to_float8(model)
    return model, torchops.optim.AdamW(model.parameters(), RATE / 4, max_grad_norm=MAX_GRAD_NORM)


RUNS = {"torch's AdamW": partial(with_optimizer, False), "AdamW8bit": partial(with_optimizer, True)}
FLOAT8_RUNS = {"bfloat16": partial(with_products, False), "float8": partial(with_products, True)}


def main(
    steps: int = 2000, held_out_rows: int = 256, runs: Mapping[str, Callable[[], Run]] = RUNS
) -> dict[str, Losses]:
    (rows, held_out), outcomes = sequences(), {name: Losses() for name in runs}
    held_out = held_out[:held_out_rows]
    for name, losses in outcomes.items():
        model, optimizer = runs[name]()
        for step in train(model, optimizer, rows, steps):
            if step % (steps // 10) == 0:
                with torch.no_grad():
                    losses[step] = model(held_out, labels=held_out).loss.item()
        print(f"{name:<14} held-out loss {' '.join(f'{x:.4f}' for x in losses.values())}")
    return outcomes


def draw(outcomes: dict[str, Losses], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rc("svg", fonttype="none")
    figure, axes = pyplot.subplots(figsize=(5.6, 3.2), layout="constrained")
    for (name, losses), style in zip(outcomes.items(), ("-", "--"), strict=True):
        axes.plot(list(losses), list(losses.values()), style, label=name)
    axes.set(xlabel="step", ylabel="loss on held-out text")
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", metavar="FILE")
    parser.add_argument("--float8", action="store_true")
    options = parser.parse_args()
    # The model is too small to gain from float8, which a GPU would therefore not use.
    os.environ["TORCHOPS_FLOAT8"] = "always"
    results = main(runs=FLOAT8_RUNS if options.float8 else RUNS)
    if options.chart:
        draw(results, options.chart)
