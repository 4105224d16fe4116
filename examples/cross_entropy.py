"""Cross-entropy that reads the logits once, and stores no probabilities for the backward."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops

IGNORED = -100


@torchops.elementwise
def token_losses(logits: Tensor, target: Tensor) -> Tensor:
    logits = logits.float()
    # An index out of range picks NaN, which `where` drops for the ignored tokens alone.
    picked = logits.gather(-1, target.unsqueeze(-1)).squeeze(-1)
    return torch.where(target == IGNORED, 0, logits.logsumexp(-1) - picked)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return token_losses(logits, target).sum() / (target != IGNORED).sum()


def main() -> float:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = torch.randn(64, 32000, device=device, requires_grad=True)
    target = torch.randint(32000, (64,), device=device)
    target[::5] = IGNORED

    loss, expected = cross_entropy(logits, target), F.cross_entropy(logits, target)
    ours, theirs = (torch.autograd.grad(each, logits)[0] for each in (loss, expected))

    error = max((loss - expected).abs().item(), (ours - theirs).abs().max().item())
    print(f"loss {loss.item():.4f}; largest difference from F.cross_entropy: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
