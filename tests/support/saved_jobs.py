"""The models and steps that the plans in `tests/fixtures` were made for. They must stay as they are."""

import torch
from torch import nn

import torchtailor as tt


def blocks(depth=3, width=16, hidden=256):
    torch.manual_seed(0)
    layers = (
        nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(depth)
    )
    return nn.Sequential(*layers)


def heavy_blocks():
    """Its weights outweigh its activations."""
    return blocks(4, 64, 256), torch.randn(8, 64)


def convolutions():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 3, 3, padding=1)
    return nn.Sequential(*layers).eval(), torch.randn(1, 3, 201, 103)


def triplets():
    """Return a step function, its inputs and its state."""
    encoder = blocks(2)
    optimizer = torch.optim.SGD(encoder.parameters(), 0.1)

    def step(*batch):
        nn.functional.triplet_margin_loss(*map(encoder, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, tuple(torch.randn(512, 16) for _ in range(3)), {"encoder": encoder, "optimizer": optimizer}


def check_on_a_rank(file):
    model, x = heavy_blocks()
    torch.testing.assert_close(tt.load(file).apply(model)(x), model(x))
