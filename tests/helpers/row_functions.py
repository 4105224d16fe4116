"""Functions of rows, and how their results are judged against eager torch in float64."""

import torch
import torch.nn.functional as F

import torchops


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def swiglu(x):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def cross_entropy(logits, target):
    target_logit = logits.gather(-1, target.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return torch.where(target >= 0, logits.logsumexp(-1) - target_logit, 0)


def resplit(x, w):
    a, b, c = (x * w).split([1, x.size(-1) - 3, 2], -1)
    return torch.cat([c * a, b[..., 1:], torch.cat([b[..., :0], a], -1)], -1).softmax(-1)


# Each function takes rows `x` and a weight `w` of a row's length. Some combine several calls, so
# that fewer kernels are compiled.
FUNCTIONS = {
    "sums": lambda x, w: ((x * w).sum(-1), x.mean(-1, keepdim=True), x.sum(dim=[x.dim() - 1])),
    "extremes": lambda x, w: (x.amax(-1) - (x * w).amin(-1), (x + w).max(-1).values, x.min(-1)[0]),
    "variance": lambda x, w: (
        x.var(-1),
        (x * w).std(-1, False),
        *torch.var_mean(x, -1, correction=0.5),
    ),
    "logsumexp": lambda x, w: (x + w).logsumexp(-1, True),
    "norms": lambda x, w: (
        x.norm(dim=-1) + (x * w).norm(1, -1) + torch.linalg.vector_norm(x, 3, -1),
        torch.linalg.norm(x, float("inf"), dim=-1) + torch.norm(x, -float("inf"), -1),
    ),
    "predicates": lambda x, w: ((x > w).any(-1), (x < 2).all(-1, keepdim=True), (x > 0).sum(-1)),
    "softmax": lambda x, w: (x * w).softmax(-1),
    "log_softmax": lambda x, w: F.log_softmax(x + w, dim=-1),
    "rms_norm": lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-6),
    "layer_norm": lambda x, w: F.layer_norm(x, (x.size(-1),), w, w * 0.5),
    "normalize": lambda x, w: F.normalize(x, dim=-1) * w,
    "with_statistics": lambda x, w: (x - (m := x.mean(-1, keepdim=True)) * w, m, w * 2),
    "rotate": lambda x, w: x * w.cos() + rotate_half(x) * w.sin(),
    "halves": lambda x, w: swiglu(torch.cat([x, x + w], -1)),
    "resplit": resplit,
    "slices": lambda x, w: (x[..., 1:] - x[..., :-1], x[..., -2:] * w[:2], x[..., 0], x[..., 9:2]),
    "by_length": lambda x, w: x * x.shape[-1] ** -0.5 + w / x.size(-1),
    "bias": lambda x, w: F.gelu(x + w),
}


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def tracked(x, dtype=None):
    return x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x


def assert_near(got, wanted, dtype=None, terms=1):
    """Allows the rounding error of `dtype`, and of float32 sums as large as the largest value."""
    assert got.shape == wanted.shape
    if not wanted.is_floating_point():
        return torch.testing.assert_close(got, wanted)
    dtype = dtype or got.dtype
    sum_error = 1e-12 if dtype == torch.float64 else 1e-5
    scale = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
    torch.testing.assert_close(
        got.double(),
        wanted,
        rtol=max(torch.finfo(dtype).eps, sum_error),
        atol=sum_error * max(scale, terms**0.5) + torch.finfo(dtype).tiny,
        equal_nan=True,
    )


def check(fn, *args, gradients=True):
    ours, theirs = [tracked(x) for x in args], [tracked(x, torch.float64) for x in args]
    got, wanted = listed(torchops.transform(fn, *ours)), listed(fn(*theirs))
    terms = max(max(x.shape, default=1) for x in args)
    assert [y.dtype for y in got] == [y.dtype for y in listed(fn(*args))]
    for y, expected in zip(got, wanted, strict=True):
        assert y.requires_grad == expected.requires_grad
        assert_near(y, expected, terms=terms)
    differentiable = [at for at, y in enumerate(got) if y.requires_grad]
    if not (gradients and differentiable):
        return
    incoming = [torch.randn_like(got[at]) for at in differentiable]
    found = [
        torch.autograd.grad(
            [results[at] for at in differentiable],
            [x for x in inputs if x.requires_grad],
            [g.to(results[at].dtype) for at, g in zip(differentiable, incoming, strict=True)],
            materialize_grads=True,
        )
        for results, inputs in ((got, ours), (wanted, theirs))
    ]
    for gradient, expected in zip(*found, strict=True):
        assert_near(gradient, expected, terms=terms)
