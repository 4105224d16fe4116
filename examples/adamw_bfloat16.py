"""AdamW with bfloat16 weights and state, as one kernel for each parameter.

A step smaller than half the gap between two bfloat16 values is lost to nearest rounding, so
training stalls. Stochastic rounding keeps it on average, and follows float32.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchops

BETA1, BETA2, EPS, DECAY = 0.9, 0.999, 1e-8, 0.01


def make_step(dtype: torch.dtype, rounding: str) -> Callable[..., tuple[Tensor, ...]]:
    @torchops.elementwise
    def adamw(
        p: Tensor, g: Tensor, m: Tensor, v: Tensor, lr: float, step: int
    ) -> tuple[Tensor, ...]:
        # lr and step are arguments, so they may change without a new trace or kernel.
        m = BETA1 * m.float() + (1 - BETA1) * g.float()
        v = BETA2 * v.float() + (1 - BETA2) * g.float().square()
        update = m * (lr / (1 - BETA1**step)) / ((v * (1 / (1 - BETA2**step))).sqrt() + EPS)
        p = p.float() * (1 - lr * DECAY) - update
        return tuple(torchops.cast(x, dtype, rounding=rounding) for x in (p, m, v))

    return adamw


def train(dtype: torch.dtype, rounding: str, steps: int = 1500, lr: float = 5e-4) -> float:
    """Fits a linear model whose weights start near 1, and returns the final loss."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(512, 64, device=device)
    target = x @ (1 + 0.15 * torch.randn(64, 8, device=device))
    weight = nn.Parameter(torch.ones(64, 8, device=device, dtype=dtype))
    m, v = torch.zeros_like(weight), torch.zeros_like(weight)
    adamw = make_step(dtype, rounding)
    for step in range(1, steps + 1):
        loss = F.mse_loss(x @ weight.float(), target)
        (grad,) = torch.autograd.grad(loss, weight)
        with torch.no_grad():
            adamw(weight, grad, m, v, lr, step, out=(weight, m, v))
    return loss.item()


def main() -> dict[str, float]:
    losses = {
        "float32": train(torch.float32, "nearest"),
        "bfloat16, nearest": train(torch.bfloat16, "nearest"),
        "bfloat16, stochastic": train(torch.bfloat16, "stochastic"),
    }
    for name, loss in losses.items():
        print(f"{name:<22} final loss {loss:.4f}")
    return losses


if __name__ == "__main__":
    main()
