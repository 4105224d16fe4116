"""Fine-tunes a language model with transformers.Trainer, in float32 and in three cheaper ways.

It needs transformers and accelerate, downloads HuggingFaceTB/SmolLM2-135M-Instruct, and wants a
GPU. The text is the Python language reference that comes with Python. `--float8` compares bfloat16
products with float8 ones instead. `--chart FILE` draws the losses, with matplotlib.
"""

import argparse
import gc
import os
import tempfile
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from torchops.nn import fuse, to_float8
from torchops.optim import AdamW, AdamW8bit, for_trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Run(NamedTuple):
    dtype: torch.dtype
    optimizer: type[AdamW] = AdamW
    rounding: str = "stochastic"
    changes: tuple[Callable[[torch.nn.Module], object], ...] = ()


RUNS = {
    "float32": Run(torch.float32, rounding="nearest"),
    "bfloat16, nearest": Run(torch.bfloat16, rounding="nearest"),
    "bfloat16, stochastic": Run(torch.bfloat16),
    "bfloat16, AdamW8bit": Run(torch.bfloat16, AdamW8bit),
}
FLOAT8_RUNS = {
    "bfloat16": Run(torch.bfloat16, changes=(fuse,)),
    "float8": Run(torch.bfloat16, changes=(fuse, to_float8)),
}

Examples = list[dict[str, torch.Tensor]]


class Outcome(NamedTuple):
    """One run's held-out loss by step, the bytes of its training state, and its peak GPU memory."""

    losses: dict[int, float]
    held_bytes: int  # parameters, gradients and the optimizer's state
    peak_bytes: int


def examples(model: str, length: int) -> Examples:
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(model)("\n\n".join(paragraphs), verbose=False).input_ids
    return [{"input_ids": x, "labels": x} for x in torch.tensor(tokens).split(length)[:-1]]


def train(model: str, data: Examples, run: Run, steps: int) -> Outcome:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=run.dtype)
    for change in run.changes:
        change(network)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=4,
            learning_rate=1e-5,
            lr_scheduler_type="constant",
            eval_strategy="steps",
            eval_steps=0.1,
            eval_on_start=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(
            network,
            settings,
            train_dataset=[x for at, x in enumerate(data) if at % 20],
            eval_dataset=data[::20][:16],
            optimizer_cls_and_kwargs=for_trainer(settings, run.optimizer, rounding=run.rounding),
        )
        trainer.train()
    history = trainer.state.log_history
    state = [x for own in trainer.optimizer.state.values() for x in own.values()]
    return Outcome(
        {entry["step"]: entry["eval_loss"] for entry in history if "eval_loss" in entry},
        # The parameters are listed twice, the second time for their gradients.
        sum(x.nbytes for x in (*trainer.model.parameters(), *trainer.model.parameters(), *state)),
        torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0,
    )


def main(
    model: str = MODEL, steps: int = 200, length: int = 256, runs: dict[str, Run] = RUNS
) -> dict[str, Outcome]:
    data, outcomes = examples(model, length), {}
    for name, run in runs.items():
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        outcomes[name] = train(model, data, run, steps)
    for name, (losses, held, peak) in outcomes.items():
        print(
            f"{name:<21} loss {losses[0]:.3f} to {losses[steps]:.3f}; "
            f"{held / 1e9:.2f} GB held, {peak / 1e9:.2f} GB at the GPU's peak"
        )
    return outcomes


def draw(outcomes: dict[str, Outcome], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rc("svg", fonttype="none")
    figure, axes = pyplot.subplots(figsize=(5.6, 3.2), layout="constrained")
    for (name, outcome), style in zip(outcomes.items(), ("-", ":", "--", "-."), strict=False):
        axes.plot(list(outcome.losses), list(outcome.losses.values()), style, label=name)
    axes.set(xlabel="step", ylabel="loss on held-out text")
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--chart", metavar="FILE")
    parser.add_argument("--float8", action="store_true")
    options = parser.parse_args()
    # The model is too small to gain from float8, which a GPU would therefore not use.
    os.environ["TORCHOPS_FLOAT8"] = "always"
    results = main(options.model, runs=FLOAT8_RUNS if options.float8 else RUNS)
    if options.chart:
        draw(results, options.chart)
