"""SwiGLU as one kernel, forward and backward, in a training step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchops


@torchops.elementwise
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 2 * hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.project(x).chunk(2, dim=-1)  # strided views: no copy is made
        return self.down(swiglu(gate, up))


def main() -> list[float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = FeedForward(16, 128).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    x = torch.randn(256, 16, device=device)
    target = x * x.roll(1, dims=-1)
    losses = []
    for step in range(101):
        loss = F.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 25 == 0:
            print(f"step {step:3}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
