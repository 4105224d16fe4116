"""A residual add and the RMSNorm after it as one kernel, which gives both results."""

import torch
from torch import Tensor, nn

import torchops


class AddAndNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    @torchops.elementwise
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        # The cast rounds, so the norm sees the sum that the next layer gets.
        total = (x + residual).to(x.dtype)
        scale = torch.rsqrt(total.square().mean(-1, keepdim=True) + self.eps)
        return total * scale * self.weight, total


def main() -> float:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, stock = AddAndNorm(576).to(device), nn.RMSNorm(576, eps=1e-6).to(device)
    x, residual, gradient = torch.randn(3, 4, 32, 576, device=device)

    normed, _ = layer(x, residual)
    normed.backward(gradient)
    expected = stock(x + residual)
    expected.backward(gradient)

    pairs = [(normed, expected), (layer.weight.grad, stock.weight.grad)]
    error = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
    print(f"largest difference from nn.RMSNorm, values and the weight's gradient: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
