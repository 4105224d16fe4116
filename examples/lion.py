"""Lion (Chen et al., 2023) with 8-bit momentum, on transform_many: a few launches a step."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

import torchops

BLOCK = 128


def update(
    p: Tensor, g: Tensor, data: Tensor, scale: Tensor, lr: float, decay: float, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Works on flattened tensors, so that the blocks suit any shape. Both roundings are stochastic,
    since rounding to nearest would lose small changes."""
    m = torchops.dequantize(torchops.Quantized(data, scale, "fp8", BLOCK))
    g = g.flatten()
    moved = p.flatten() * (1 - lr * decay) - lr * (0.9 * m + 0.1 * g).sign()
    moved = torchops.cast(moved, p.dtype, rounding="stochastic", seed=seed)
    q = torchops.quantize(0.99 * m + 0.01 * g, "fp8", block=BLOCK, rounding="stochastic", seed=seed)
    return moved.view_as(p), q.data, q.scale


def first_seed(params: list[Tensor], index: int) -> int:
    """Hashes the weights, so DDP's replicas get the same seed, and a later optimizer a new one."""
    digest = hashlib.blake2b(str(index).encode(), digest_size=7)
    for p in params:
        digest.update(p.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return int.from_bytes(digest.digest(), "little")


def new_state(p: Tensor) -> dict[str, Tensor]:
    q = torchops.quantize(p.new_zeros(p.numel(), dtype=torch.float32), "fp8", block=BLOCK)
    return {"data": q.data, "scale": q.scale}


class Lion(torch.optim.Optimizer):
    def __init__(self, params: list[Tensor], lr: float = 1e-4, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "seed": None})

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = closure() if closure else None
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        for index, group in enumerate(self.param_groups):
            if params := [p for p in group["params"] if p.grad is not None]:
                if group["seed"] is None:
                    group["seed"] = first_seed(params, index)
                group["seed"] += 1
                self.state |= {p: new_state(p) for p in params if not self.state[p]}
                data, scales = ([self.state[p][key] for p in params] for key in ("data", "scale"))
                settings = (group["lr"], group["weight_decay"], group["seed"])
                grads, out = [p.grad for p in params], (params, data, scales)
                torchops.transform_many(update, params, grads, data, scales, *settings, out=out)

    def load_state_dict(self, state_dict: dict) -> None:
        """Keeps the state's dtypes, which torch would convert to the parameter's."""
        super().load_state_dict(state_dict)
        params = [p for group in self.param_groups for p in group["params"]]
        for index, saved in state_dict["state"].items():
            p = params[index]
            self.state[p] = {key: x.to(p.device, copy=True) for key, x in saved.items()}

    def momentum_norms(self) -> list[Tensor]:
        """Returns the norm of each momentum, as for a log. It is a reduction over each item."""
        data, scales = ([own[key] for own in self.state.values()] for key in ("data", "scale"))
        return torchops.transform_many(norm, data, scales)


def norm(data: Tensor, scale: Tensor) -> Tensor:
    return torchops.dequantize(torchops.Quantized(data, scale, "fp8", BLOCK)).square().sum().sqrt()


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
    (momentum,) = optimizer.momentum_norms()
    print(f"loss {losses[0]:.4f} before, {losses[-1]:.4f} after; momentum of norm {momentum:.4f}")
    return losses[0].item(), losses[-1].item()


if __name__ == "__main__":
    main()
