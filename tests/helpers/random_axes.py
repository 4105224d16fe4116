"""Seeded random functions of views and of reductions over any axes, on operands of any layout."""

import math
import random

import torch
import torch.nn.functional as F


def divisors(count):
    return [n for n in range(1, count + 1) if count % n == 0]


def random_shape(chooser, count):
    shape = []
    for _ in range(chooser.randint(0, 3)):
        shape.append(chooser.choice(divisors(count) or [2]))
        count //= shape[-1]
    shape.insert(chooser.randint(0, len(shape)), count)
    return shape


def view(chooser, shape):
    """Returns a function that moves the elements of a tensor of this shape."""
    rank, dim = len(shape), chooser.randrange(len(shape))
    size, other = shape[dim], random_shape(chooser, math.prod(shape))
    order, parts = chooser.sample(range(rank), rank), random_shape(chooser, size)
    start, step = chooser.randrange(size), chooser.choice([1, 1, 2, 2, 3, 4])
    whole, new = (slice(None),) * dim, chooser.randint(0, rank)
    return chooser.choice(
        [
            lambda x: x.reshape(other),
            lambda x: x.permute(order),
            lambda x: x.permute(order).contiguous(),
            lambda x: x.unflatten(dim, parts),
            lambda x: x.flatten(dim),
            lambda x: x.flatten(0, dim),
            lambda x: x[(*whole, slice(start % step if step > 1 else start, None, step))],
            lambda x: x[(*whole, slice(None, start + 1, step))],
            lambda x: x.select(dim, start).unsqueeze(0),
            lambda x: torch.cat([x.narrow(dim, start, size - start).sin(), x], dim),
            lambda x: torch.cat(x.chunk(2, dim)[::-1], dim),
            lambda x: torch.stack([x, x.cos()], new),
            lambda x: torch.stack([x.sin(), x], -1).flatten(-2),
            lambda x: x.unsqueeze(new).expand(*x.shape[:new], 2, *x.shape[new:]),
        ]
    )


def reduction(chooser, shape):
    """Returns a smooth function that reduces some axes, and keeps values near 1."""
    dims = chooser.sample(range(len(shape)), chooser.randint(1, len(shape)))
    dim, is_kept = dims[0], len(dims) == len(shape) or chooser.random() < 0.5
    return chooser.choice(
        [
            lambda x: x.mean(dims, is_kept),
            lambda x: x.sum(dims, is_kept).sin(),
            lambda x: x.amax(dims, is_kept),
            lambda x: x - x.mean(dims, True),
            lambda x: x * (x.var(dims, correction=0, keepdim=True) + 0.5).rsqrt(),
            lambda x: x.softmax(dim),
            lambda x: x.logsumexp(dims, is_kept),
            lambda x: x * x.mean().cos(),
            lambda x: F.layer_norm(x, x.shape[dim:], eps=0.5),
            lambda x: x + torch.arange(x.shape[-1], dtype=x.dtype, device=x.device) / x.shape[-1],
        ]
    )


def operand(chooser, shape, device):
    order = chooser.sample(range(len(shape)), len(shape))
    if chooser.random() < 0.5:
        order.sort()
    gap = chooser.random() < 0.2
    x = torch.randn([shape[dim] + gap for dim in order], dtype=torch.float64, device=device)
    x = x.permute([order.index(dim) for dim in range(len(shape))])
    return x[tuple(slice(gap, None) for _ in shape)]


def random_call(seed, device):
    """Returns a function and its arguments. The steps are chosen for the shapes that they meet."""
    chooser = random.Random(seed)
    shape = [chooser.choice([1, 2, 3, 4, 6, 8]) for _ in range(chooser.randint(1, 3))]
    shape.insert(chooser.randint(0, len(shape)), chooser.choice([2, 5, 12, 64, 130, 1200]))
    args, steps = [operand(chooser, shape, device)], []
    x = args[0].to("meta")
    for _ in range(chooser.randint(2, 6)):
        kind = chooser.random()
        if kind < 0.25:
            sizes = [
                n if chooser.random() < 0.6 else 1 for n in x.shape[chooser.randrange(x.dim()) :]
            ]
            steps.append(len(args))
            args.append(operand(chooser, sizes, device))
        elif x.dim() < 6:
            steps.append((view if kind < 0.7 else reduction)(chooser, list(x.shape)))
            x = steps[-1](x)
    steps, second = tuple(steps), chooser.randrange(len(steps) + 1)

    def fn(*tensors):
        values = (tensors[0].tanh(),)
        for step in steps:
            is_product = isinstance(step, int)
            values = (*values, values[-1] * tensors[step] if is_product else step(values[-1]))
        return values[-1], values[second]

    return fn, *args
