"""DPO and distillation on a language model's hidden states, without the student's logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops

IGNORED = -100


def dpo(hidden: Tensor, head: Tensor, labels: Tensor, reference: Tensor, beta: float) -> Tensor:
    """Returns the DPO loss of a batch: chosen answers, then rejected ones, with prompts IGNORED.

    `reference` has the reference model's log-probability of each answer.
    """
    answers = -torchops.linear_cross_entropy(hidden, head, labels, reduction="none").sum(-1)
    chosen, rejected = (answers - reference).chunk(2)
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def divergence(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(teacher, student) for each token, from the logits of both."""
    student, teacher = ((z.float() / temperature).log_softmax(-1) for z in (logits, teacher))
    return (teacher.exp() * (teacher - student)).sum(-1) * temperature**2


def distillation(hidden: Tensor, head: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    return torchops.linear_loss(divergence, hidden, head, teacher, temperature)


def main() -> float:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        hidden = torch.randn(4, 32, 64, requires_grad=True)
        head = (torch.randn(8000, 64) / 8).requires_grad_()
        labels, teacher = torch.randint(8000, (4, 32)), torch.randn(4, 32, 8000)
        labels[:, :12], reference = IGNORED, torch.full((4,), -190.0)

    ours = dpo(hidden, head, labels, reference, 0.1) + distillation(hidden, head, teacher, 2.0)

    logits = F.linear(hidden, head)
    answers = -F.cross_entropy(logits.mT, labels, reduction="none").sum(-1)
    chosen, rejected = (answers - reference).chunk(2)
    stock = (
        -F.logsigmoid(0.1 * (chosen - rejected)).mean() + divergence(logits, teacher, 2.0).mean()
    )

    results = ((loss, *torch.autograd.grad(loss, (hidden, head))) for loss in (ours, stock))
    error = max((a - b).abs().max().item() for a, b in zip(*results, strict=True))
    print(f"loss {ours.item():.4f}; largest difference from stock torch: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
