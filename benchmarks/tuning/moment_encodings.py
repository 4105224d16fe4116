"""Measures how far each 8-bit encoding of AdamW's moments moves its updates from the exact ones.

The gradients are those of examples/pretrain.py under torch's AdamW. Every encoding gets the same
ones, so no difference comes from training on another path. In a second pass each column of every
matrix is scaled by a factor from 1e-8 to 1, so that blocks span eight orders of magnitude.
"""

from __future__ import annotations

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import torchops

STEPS, BETAS, EPS, BLOCK = 1000, (0.9, 0.999), 1e-16, 64

# An encoding takes each step's gradient, and returns that step's update at a rate of 1.
Encoding = Callable[[Tensor], Tensor]


def of_optimizer(kind: type[torch.optim.Optimizer], like: Tensor) -> Encoding:
    p = torch.zeros_like(like)
    optimizer = kind([p], lr=1, betas=BETAS, eps=EPS, weight_decay=0)  # type: ignore[call-arg]

    def update(gradient: Tensor) -> Tensor:
        p.zero_().grad = gradient
        optimizer.step()
        return p

    return update


def of_formats(first: str, root: str, like: Tensor) -> Encoding:
    """Holds the first moment, and the root of the second, in formats of `torchops.quantize`."""
    m, v, steps = torch.zeros_like(like), torch.zeros_like(like), iter(range(1, STEPS + 1))

    def stored(x: Tensor, format: str) -> Tensor:
        rounding = "nearest" if format == "int8" else "stochastic"
        return torchops.dequantize(torchops.quantize(x, format, block=BLOCK, rounding=rounding))  # type: ignore[arg-type]

    def update(gradient: Tensor) -> Tensor:
        step = next(steps)
        m.lerp_(gradient, 1 - BETAS[0])
        v.lerp_(gradient.square(), 1 - BETAS[1])
        made = -m / (1 - BETAS[0] ** step) / ((v / (1 - BETAS[1] ** step)).sqrt() + EPS)
        m.copy_(stored(m, first))
        v.copy_(stored(v.sqrt(), root).square())
        return made

    return update


ENCODINGS: dict[str, Callable[[Tensor], Encoding]] = {
    "AdamW8bit": partial(of_optimizer, torchops.optim.AdamW8bit),
    "e4m3, and the root in e4m3": partial(of_formats, "fp8", "fp8"),
    "e4m3, and the root in e5m2": partial(of_formats, "fp8", "fp8_e5m2"),
    "int8, and the root in int8, to nearest": partial(of_formats, "int8", "int8"),
}


def main() -> None:
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pretrain.py"))
    model = example["new_model"]()
    chosen = [p for name, p in model.named_parameters() if "embed" in name or ".1." in name]
    chosen = [p for p in chosen if p.dim() == 2]
    like = torch.cat([p.detach().flatten() for p in chosen])
    spread = torch.logspace(-8, 0, BLOCK, device=like.device).repeat(len(like) // BLOCK)
    factors = {"as they are": 1.0, "over eight orders": spread}
    exact = {key: of_optimizer(torch.optim.AdamW, like) for key in factors}
    rounded = {(name, key): make(like) for name, make in ENCODINGS.items() for key in factors}
    errors, squares = dict.fromkeys(rounded, 0.0), dict.fromkeys(factors, 0.0)
    excesses = dict(errors)
    optimizer = torch.optim.AdamW(model.parameters(), example["RATE"])
    for _ in example["train"](model, optimizer, example["sequences"]()[0], STEPS):
        flat = torch.cat([p.grad.flatten() for p in chosen])
        gradients = {key: flat * factor for key, factor in factors.items()}
        wanted = {key: exact[key](gradient) for key, gradient in gradients.items()}
        for key, x in wanted.items():
            squares[key] += x.square().sum().item()
        for (name, key), update in rounded.items():
            got = update(gradients[key])
            errors[name, key] += (got - wanted[key]).square().sum().item()
            excess = (got.abs() - wanted[key].abs()).max().item()
            excesses[name, key] = max(excesses[name, key], excess)
    for (name, key), error in errors.items():
        relative = (error / squares[key]) ** 0.5
        print(f"{name:<40}{key:<19}error {relative:.3g}, worst excess {excesses[name, key]:.3g} lr")


if __name__ == "__main__":
    main()
