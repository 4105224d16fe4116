"""Trains a small Llama from scratch with torch's AdamW and with AdamW8bit, on the same batches.

It needs transformers, and takes some minutes on a CPU. The text is the bytes of the source of
Python's standard library. `--chart FILE` draws the losses, with matplotlib.
"""

import argparse
import sysconfig
from collections.abc import Callable, Iterator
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


def new_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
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


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "torch's AdamW": lambda params: torch.optim.AdamW(params, RATE),
    "AdamW8bit": lambda params: torchops.optim.AdamW8bit(params, RATE, max_grad_norm=MAX_GRAD_NORM),
}


def main(steps: int = 2000, held_out_rows: int = 256) -> dict[str, Losses]:
    (rows, held_out), outcomes = sequences(), {name: Losses() for name in OPTIMIZERS}
    held_out = held_out[:held_out_rows]
    for name, losses in outcomes.items():
        model = new_model()
        for step in train(model, OPTIMIZERS[name](model.parameters()), rows, steps):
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
    options = parser.parse_args()
    results = main()
    if options.chart:
        draw(results, options.chart)
