"""Seeded random programs over two square matrices, with views, writes, tuples and draws."""

import random

import torch
from torch import nn
from torch.nn import functional as F

SIDE = 6

COMPUTING = [
    lambda a, b: a + b,
    lambda a, b: (a * b).tanh(),
    lambda a, b: (a @ b).sin(),
    lambda a, b: (a @ a.mT).cos(),
    lambda a, b: a.softmax(-1),
    lambda a, b: a - b.mean(0, keepdim=True),
    lambda a, b: a * b.sum(1, keepdim=True).sin(),
    lambda a, b: a.triu(1) + torch.arange(SIDE),
    lambda a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
    lambda a, b: torch.cat(a.chunk(2, 0)[::-1]),
    lambda a, b: a.sort(1)[0],
    lambda a, b: F.pad(a[1:] * b[:-1], (0, 0, 1, 0)),
    lambda a, b: a.reshape(3, 2, SIDE).cumsum(1).reshape(SIDE, SIDE),
    lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None], is_causal=True)[0],
    lambda a, b: a.clone(),
]
ALIASING = [
    lambda a, b: a.t(),
    lambda a, b: a.reshape(-1).reshape(SIDE, SIDE),
    lambda a, b: a.contiguous(),
    lambda a, b: a.double(),
    lambda a, b: a.type_as(b),
    lambda a, b: F.dropout(a, 0.5, training=False),
    lambda a, b: torch.einsum("ij->ji", a),
]
WRITING = [
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.sin()),
    lambda a, b: F.relu(a, inplace=True),
    lambda a, b: (a[:2].add_(1), a)[1],
    lambda a, b: (a.chunk(2)[1].neg_(), b)[1],
    lambda a, b: (a + b).sigmoid_(),
]
DRAWING = [lambda a, b: a + torch.rand_like(b), lambda a, b: F.dropout(a, 0.5)]


class Program(nn.Module):
    def __init__(self, seed, steps, length=10):
        super().__init__()
        rng = random.Random(seed)
        self.steps = [
            (rng.choice(steps), -rng.choice([1, 1, 2]), rng.randrange(n + 2)) for n in range(length)
        ]
        self.extra = rng.randrange(length)

    def forward(self, x, y):
        values = [x, y]
        for step, first, second in self.steps:
            values.append(step(values[first], values[second]))
        return values[-1], values[self.extra]


def matrices():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(SIDE, SIDE, dtype=torch.float64, generator=generator) for _ in range(2)]
