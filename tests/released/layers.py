"""A layer of each kind that nn.fuse changes. Recorded pickles name these: do not change them."""

import torch
from torch import nn


def apply_rotary_pos_emb(q, k, cos, sin):
    def rotate(x):
        low, high = x.chunk(2, -1)
        return x * cos.unsqueeze(1) + torch.cat([-high, low], -1) * sin.unsqueeze(1)

    return rotate(q), rotate(k)


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.act = nn.Linear(width, 6), nn.Linear(width, 6), nn.SiLU()

    def forward(self, x):
        return self.act(self.gate(x)) * self.up(x)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mlp = RMSNorm(width), Gated(width)

    def forward(self, x, angles):
        q, k = apply_rotary_pos_emb(self.norm(x), x, angles.cos(), angles.sin())
        return self.mlp(q + k)


class Labelled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.head = nn.Linear(width, 3 * width)

    def forward(self, x, labels):
        logits = self.head(x)
        return nn.functional.cross_entropy(logits, labels), logits
