"""Seeded random functions of rows, with operands of random shapes and layouts."""

import random

import torch
import torch.nn.functional as F

# Each function keeps its operand's length, or makes it 1. All are smooth, and keep values near 1.
UNARY = [
    torch.tanh,
    torch.sin,
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(-1).tanh(),
    lambda x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 0.5),
    lambda x: F.layer_norm(x, x.shape[-1:], eps=0.5),
    lambda x: x.mean(-1, keepdim=True),
    lambda x: x.sum(-1).unsqueeze(-1).cos(),
    lambda x: x.var(-1, keepdim=True, correction=0),
    lambda x: x.logsumexp(-1, True),
    lambda x: x[..., :1],
    lambda x: torch.cat([x[..., 2:], x[..., :2]], -1),
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: torch.cat([x[..., : x.shape[-1] // 3].cos(), x[..., x.shape[-1] // 3 :]], -1),
    lambda x: torch.cat([x, -x], -1)[..., 1 : x.shape[-1] + 1],
    lambda x: torch.cat([x.amax(-1, True), x], -1)[..., :-1],
]
BINARY = [torch.add, torch.mul, torch.sub, lambda a, b: a * b.detach() + b]
ENDINGS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.sum(-1),
    lambda x: x[..., 3:],
    lambda x: x[..., -1],
]


def program(chooser):
    steps = []
    for count in range(3, chooser.randint(6, 10)):
        arity = chooser.choice([1, 1, 2])
        operands = tuple(
            chooser.choice([count - 1, chooser.randrange(count)]) for _ in range(arity)
        )
        steps.append((chooser.choice(UNARY if arity == 1 else BINARY), operands))
    steps.append((torch.addcmul, (len(steps) + 2, chooser.randrange(3), chooser.randrange(3))))
    steps, other = tuple(steps), chooser.randrange(3, len(steps) + 3)
    endings = tuple(chooser.choices(ENDINGS, k=2))

    def fn(a, b, c):
        values = (a, b, c)
        for function, operands in steps:
            values = (*values, function(*[values[at] for at in operands]))
        return endings[0](values[-1]), endings[1](values[other])

    return fn


def operand(chooser, shape, device):
    x = torch.randn(shape, dtype=torch.float64, device=device)
    if len(shape) > 1 and chooser.random() < 0.3:
        return x.transpose(0, -2).contiguous().transpose(0, -2)
    return torch.cat([x, x], -1)[..., 1 : shape[-1] + 1] if chooser.random() < 0.3 else x


def random_call(seed, device):
    chooser = random.Random(seed)
    shape = [chooser.randint(1, 5) for _ in range(chooser.randint(0, 3))]
    shape.append(chooser.choice([1, 2, 5, 48, 131, 1536, 9001]))
    shapes = [shape]
    for _ in range(2):
        kept = shape[chooser.randrange(len(shape)) :]
        shapes.append([size if chooser.random() < 0.7 else 1 for size in kept])
    return program(chooser), *(operand(chooser, each, device) for each in shapes)
