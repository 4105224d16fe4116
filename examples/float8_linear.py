"""A linear layer that multiplies in float8, in eager mode. Its input is quantised at each call."""

import torch
from torch import Tensor, nn

import torchops


class Float8Linear(nn.Module):
    """For inference. Both of its widths must be multiples of 16."""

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
        q = torchops.quantize(x.flatten(0, -2), "fp8")
        if x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 9):
            y = torch._scaled_mm(
                q.data, self.data.t(), q.scale, self.scale.t(), self.bias, None, x.dtype
            )
        else:  # the same product, where there is no float8 kernel
            weight = torchops.Quantized(self.data, self.scale, "fp8")
            y = nn.functional.linear(
                *(torchops.dequantize(each, x.dtype) for each in (q, weight)), self.bias
            )
        return y.unflatten(0, x.shape[:-1])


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
