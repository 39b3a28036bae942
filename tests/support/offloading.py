"""Models and loops for the tests of offloaded weights and optimizer state."""

import torch
from torch import nn

WIDTH = 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu_())


def stack(depth=8):
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(depth)))


def batch(rows=8):
    return torch.randn(2, rows // 2, WIDTH, generator=torch.Generator().manual_seed(rows))


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def train(model, optimizer, x, steps=3, *, accumulate=1, clip=None, scheduler=None):
    """Return the losses, and the gradients' norms."""
    seen = []
    for _ in range(steps):
        for _ in range(accumulate):
            (loss := model(x).square().mean()).backward()
            seen.append(loss.item())
        if clip:
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return seen


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
