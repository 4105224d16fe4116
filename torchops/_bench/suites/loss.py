"""Times a language model's head together with its loss, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops._bench.case import (
    COMPILE,
    EAGER,
    LIGER,
    OURS,
    Case,
    Config,
    Contender,
    Deferred,
    Workload,
)

CUT = "Cut Cross-Entropy"

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

_IGNORED = -100
# Eager torch holds 12 bytes for each logit, so it is left out of cases with more logits than this.
_MAX_STOCK_LOGITS = 2**31
_REFERENCE_TOKENS = 2048


class Job(NamedTuple):
    tokens: int
    features: int
    classes: int
    reduction: str = "mean"
    ignores_half: bool = False
    softcap: float | None = None
    autocasts: bool = False
    z_loss: bool = False


def cases(config: Config) -> Iterator[Case]:
    tokens, features, classes = (8192, 2048, 128256) if config.cuda else (1024, 256, 32000)
    usual = Job(tokens, features, classes)
    jobs = [
        ("", usual),
        ("half ignored", usual._replace(ignores_half=True)),
        ("a gradient for each token", usual._replace(reduction="none")),
        ("odd vocabulary", Job(tokens, features * 3 // 8, 50257)),
        ("few tokens", usual._replace(tokens=64)),
        ("autocast", usual._replace(autocasts=True)),
        ("a formula with a z-loss", usual._replace(z_loss=True)),
    ]
    if config.cuda:
        jobs += [
            ("odd vocabulary", Job(tokens, 4096, 32001)),
            ("few tokens", usual._replace(tokens=512)),
            ("soft cap", Job(tokens, 2304, 256000, softcap=30.0)),
            ("many tokens", usual._replace(tokens=65536)),
        ]
    for label, job in jobs:
        name = f"{job.tokens} x {job.features} x {job.classes}" + f", {label}" * bool(label)
        yield Case(name, partial(_workload, config, job))


def _with_z_loss(logits: Tensor, target: Tensor) -> Tensor:
    total = logits.float().logsumexp(-1)
    return total - logits.gather(-1, target.unsqueeze(-1)).squeeze(-1) + 1e-4 * total.square()


def _ours(job: Job, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    if job.z_loss:
        return torchops.linear_loss(_with_z_loss, x, weight, target)
    options: dict[str, Any] = {"reduction": job.reduction, "softcap": job.softcap}
    return torchops.linear_cross_entropy(x, weight, target, **options)


def _stock(job: Job, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(x, weight)
    if job.z_loss:
        losses = _with_z_loss(logits, target)
        return losses if job.reduction == "none" else losses.mean()
    if job.softcap:
        logits = job.softcap * torch.tanh(logits / job.softcap)
    return F.cross_entropy(logits.float(), target, reduction=job.reduction)


def _liger(job: Job) -> Loss:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss(
        reduction=job.reduction, softcap=job.softcap, lse_square_scale=1e-4 * job.z_loss
    )
    return lambda x, weight, target: loss(weight, x, target)


def _cut(job: Job) -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, reduction=job.reduction, softcap=job.softcap)


def _workload(config: Config, job: Job) -> Workload:
    if config.quick:
        job = job._replace(tokens=32, features=16, classes=200 + job.classes % 8)
    dtype = torch.bfloat16 if config.cuda and not job.autocasts else torch.float32
    with config.device:
        x = torch.randn(job.tokens, job.features, dtype=dtype, requires_grad=True)
        weight = (torch.randn(job.classes, job.features) * 0.02).to(dtype).requires_grad_()
        target = torch.randint(job.classes, (job.tokens,))
        if job.ignores_half:
            target[torch.rand(job.tokens) < 0.5] = _IGNORED
        grad = torch.rand(job.tokens) if job.reduction == "none" else None

    def step(loss: Loss) -> tuple[Tensor, ...]:
        with torch.autocast(config.device.type, torch.bfloat16, enabled=job.autocasts):
            value = loss(x, weight, target)
        return torch.autograd.grad(value, (x, weight), grad)

    def deferred(make: Callable[[], Loss]) -> Deferred:
        return Deferred(lambda: partial(step, make()))

    ours, stock = partial(step, partial(_ours, job)), partial(_stock, job)
    contenders: dict[str, Contender] = {OURS: ours}
    if job.tokens * job.classes <= _MAX_STOCK_LOGITS:
        contenders[EAGER] = partial(step, stock)
    contenders[COMPILE] = deferred(partial(torch.compile, stock, fullgraph=True, dynamic=False))
    if config.cuda:
        contenders[LIGER] = deferred(partial(_liger, job))
    if config.cuda and not (job.z_loss or job.autocasts):
        contenders[CUT] = deferred(partial(_cut, job))

    errors: list[float] = []

    def check() -> None:
        pairs = zip(ours(), _exact(job, x, weight, target, grad), strict=True)
        errors.extend(float((got - exact).norm() / exact.norm()) for got, exact in pairs)
        if not max(errors) < 0.01:
            raise AssertionError(f"the gradients' relative errors are {errors}")

    return Workload(
        contenders,
        check,
        "wall",
        record_extra_bytes=False,
        record_peak_bytes=True,
        metrics={"error": lambda: max(errors)},
    )


def _exact(
    job: Job, x: Tensor, weight: Tensor, target: Tensor, grad: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns stock torch's gradients in float32. Chunks of tokens keep the logits small."""
    x, weight = (each.detach().float().requires_grad_() for each in (x, weight))
    if grad is None:
        grad = torch.ones_like(x[:, 0]) / (target != _IGNORED).sum()
    for first in range(0, job.tokens, _REFERENCE_TOKENS):
        part = slice(first, first + _REFERENCE_TOKENS)
        _stock(job._replace(reduction="none"), x[part], weight, target[part]).backward(grad[part])
    assert x.grad is not None and weight.grad is not None
    return x.grad, weight.grad
