"""A linear layer that multiplies in float8. Its input is quantised at each call."""

import torch
from torch import Tensor, nn

import torchops


class Float8Linear(nn.Module):
    """A linear layer for inference, with a scale for each token and each row of the weight."""

    data: Tensor
    scale: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = torchops.quantize(linear.weight.detach(), "fp8")
        self.register_buffer("data", weight.data)
        self.register_buffer("scale", weight.scale)
        self.bias = linear.bias

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        weight = torchops.Quantized(self.data, self.scale, "fp8")
        return torchops.linear(torchops.quantize(x, "fp8"), weight, self.bias, dtype=x.dtype)


def main() -> float:
    torch.manual_seed(0)
    options = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.bfloat16}
    linear, x = nn.Linear(1024, 512, **options), torch.randn(4, 32, 1024, **options)
    expected = linear(x).float()
    error = ((Float8Linear(linear)(x) - expected).norm() / expected.norm()).item()
    print(f"the float8 layer is {error:.1%} off the bfloat16 one")
    return error


if __name__ == "__main__":
    main()
