"""Functions with views and reductions over any axes, as users write them, with their inputs."""

import torch
import torch.nn.functional as F

import torchops


def interleaved_rotary(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def each_head(x, weight, cos, sin):
    heads = x.view(x.shape[0], x.shape[1], -1, weight.shape[0])
    return interleaved_rotary(F.rms_norm(heads, weight.shape, weight, 1e-6), cos, sin).flatten(2)


def group_norm_by_hand(x, weight):
    groups = x.reshape(x.shape[0], 2, -1)
    variance, mean = torch.var_mean(groups, -1, keepdim=True)
    return ((groups - mean) * (variance + 1e-5).rsqrt()).view_as(x) * weight[:, None, None]


def causal(x):
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return x.masked_fill(rows[:, None] < columns, -torch.inf).softmax(-1)


def losses(x, target):
    return (
        F.mse_loss(x, target),
        F.kl_div(x, target.exp(), reduction="batchmean"),
        F.binary_cross_entropy_with_logits(x, target.sigmoid(), reduction="none"),
        F.cosine_similarity(x, target),
    )


def shuffles(x, y):
    return torchops.cat_shuffle([x.sin(), torchops.shuffle_channel(y, 3)], chunks=2)


def weighted_rows(x, index, weights):
    return (x[index].view(*weights.shape, -1) * weights[..., None]).sum(1)


def statistics(x):
    return x.sum(0), x.mean((0, 2), keepdim=True), x.amax(1), x.std((0, 1)), x.sum(), x.argmin(1)


# Each function comes with its arguments' shapes. An int stands for labels of that many classes.
CALLS = {
    "interleaved rotary": (interleaved_rotary, (2, 3, 16), (3, 8), (3, 8)),
    "interleaved gate": (lambda x: F.silu(x[..., ::2]) * x[..., 1::2], (5, 34)),
    "odd steps": (lambda x: x[1::2, ::3].sin(), (6, 7)),
    "each head": (each_head, (2, 3, 40), (8,), (3, 1, 4), (3, 1, 4)),
    "group norm": (lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)), (2, 6, 5, 4), (6,), (6,)),
    "group norm of features": (lambda x: F.group_norm(x, 2), (3, 8)),
    "group norm by hand": (group_norm_by_hand, (2, 6, 5, 7), (6,)),
    "channels": (lambda x: x.softmax(1), (2, 5, 3, 4)),
    "layer norm of two axes": (lambda x, w: F.layer_norm(x, (5, 8), w).sin(), (2, 5, 8), (5, 8)),
    "statistics": (statistics, (5, 3, 4)),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), (2, 8, 3, 5)),
    "pixel unshuffle": (lambda x: F.pixel_unshuffle(x, 3).tanh(), (2, 2, 6, 9)),
    "channel shuffle": (lambda x: F.channel_shuffle(x * 2, 2), (2, 6, 3, 5)),
    "our shuffles": (shuffles, (2, 6, 3, 5), (2, 6, 3, 5)),
    "cross entropy": (lambda x, labels: F.cross_entropy(x, labels), (7, 5), 5),
    "soft labels": (
        lambda x, y: F.cross_entropy(x, y.softmax(1), label_smoothing=0.1),
        (7, 5),
        (7, 5),
    ),
    "gathered rows": (lambda x, index: x[index - 3].sin(), (7, 5), 7),
    "embedding": (lambda x, ids: F.embedding(ids[:, None] // 2, x, 1).softmax(-1), (6, 9), 6),
    "losses": (losses, (4, 5), (4, 5)),
    "glu": (lambda x: F.glu(x, 1), (2, 6, 5)),
    "causal mask": (causal, (2, 4, 5)),
    "reshapes": (lambda x: (x * 2).view(6, 4).t().contiguous().view(3, 8)[1:, 2:].exp(), (8, 3)),
    "stack and unbind": (lambda x: torch.stack(x.unbind(1)[::-1]).mT.sin(), (4, 3, 5)),
    "repeated heads": (lambda x: x[:, :, None].expand(-1, -1, 3, -1).flatten(1, 2) * 2, (2, 4, 5)),
    "cat of batches": (lambda x, y: torch.cat([x, y.sin()]).mean(0) * x, (4, 5), (2, 5)),
}


def make(name, device, dtype=torch.float64):
    """Returns a function and then its arguments."""
    fn, *shapes = CALLS[name]
    return fn, *(
        torch.randint(shape, shapes[0][:1], device=device)
        if isinstance(shape, int)
        else torch.randn(shape, device=device).to(dtype)
        for shape in shapes
    )
