"""Lion (Chen et al., 2023) on transform_many: a few launches a step, with stochastic rounding."""

import hashlib

import torch
from torch import Tensor

import torchops


def update(p: Tensor, g: Tensor, m: Tensor, lr: float, decay: float, seed: int) -> list[Tensor]:
    moved = p * (1 - lr * decay) - lr * (0.9 * m + 0.1 * g).sign()
    results = (moved, 0.99 * m + 0.01 * g)
    return [torchops.cast(x, p.dtype, rounding="stochastic", seed=seed) for x in results]


def first_seed(params: list[Tensor], index: int) -> int:
    """Hashes the weights, so DDP's replicas get the same seed, and a later optimizer a new one."""
    digest = hashlib.blake2b(str(index).encode(), digest_size=7)
    for p in params:
        digest.update(p.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return int.from_bytes(digest.digest(), "little")


class Lion(torch.optim.Optimizer):
    def __init__(self, params: list[Tensor], lr: float = 1e-4, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "seed": None})

    @torch.no_grad()
    def step(self) -> None:
        for index, group in enumerate(self.param_groups):
            if params := [p for p in group["params"] if p.grad is not None]:
                if group["seed"] is None:
                    group["seed"] = first_seed(params, index)
                group["seed"] += 1
                self.state |= {p: {"m": torch.zeros_like(p)} for p in params if not self.state[p]}
                grads, means = [p.grad for p in params], [self.state[p]["m"] for p in params]
                settings = (group["lr"], group["weight_decay"], group["seed"])
                torchops.transform_many(
                    update, params, grads, means, *settings, out=(params, means)
                )


def main() -> tuple[float, float]:
    """Fits bfloat16 weights near 1, in steps that nearest rounding would lose."""
    torch.manual_seed(0)
    x = torch.randn(256, 32, device="cuda" if torch.cuda.is_available() else "cpu")
    target = x @ (1 + 0.1 * torch.randn_like(x[:32, :8]))
    weight = torch.ones_like(x[:32, :8], dtype=torch.bfloat16, requires_grad=True)
    optimizer, losses = Lion([weight], lr=5e-4), []
    for _ in range(800):
        optimizer.zero_grad()
        losses.append((x @ weight.float() - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    print(f"loss {losses[0]:.4f} before, {losses[-1]:.4f} after")
    return losses[0].item(), losses[-1].item()


if __name__ == "__main__":
    main()
