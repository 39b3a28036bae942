"""Small models to checkpoint and fit, and a plan's promise against the real allocator."""

import copy
import os

import pytest
import torch
from gpt import GPT
from torch import nn

from support.allocator import default_loss, real_peak

slow = pytest.mark.skipif(os.environ.get("TORCHTAILOR_SLOW") != "1", reason="set TORCHTAILOR_SLOW=1")


class Residual(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.norm = nn.Linear(width, 4 * width), nn.BatchNorm1d(4 * width)
        self.drop, self.down = nn.Dropout(0.1), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(nn.functional.gelu(self.norm(self.up(x)))))


def residual_stack(depth=4, rows=512):
    return nn.Sequential(*(Residual() for _ in range(depth))), (torch.randn(rows, 16),), {}


def small_gpt(vocabulary=2000, batch=4, length=64):
    ids = torch.randint(vocabulary, (batch, length))
    model = GPT(vocabulary, context=128, width=16, heads=2, depth=3)
    nn.init.normal_(model.tokens.weight, std=0.1)
    return model, (ids, ids.roll(1)), {}


def trained_once(model, args, kwargs, autocast=None):
    """The loss, the gradients and the buffers after one step from a fixed seed."""
    torch.manual_seed(1)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = default_loss(model.train()(*args, **kwargs))
    loss.backward()
    return loss, [weight.grad for weight in model.parameters()], list(model.buffers())


def assert_keeps_its_promise(plan, model, args, kwargs, **step):
    fitted, autocast = plan.apply(copy.deepcopy(model)), step.get("autocast")
    expected = trained_once(copy.deepcopy(model), args, kwargs, autocast)
    torch.testing.assert_close(trained_once(fitted, args, kwargs, autocast), expected)
    assert real_peak(fitted, args, kwargs, train=True, **step) <= plan.terms.budget


def sweep(verb, model, args, kwargs, shares=(0.7, 0.35, 0.1), **step):
    """Plans for shares of the way up from the minimum, and then for `"min"`."""
    lowest = verb(model, args, kwargs, train=True, budget="min", **step)
    least, most = lowest.terms.budget, lowest.before.memory.peak
    assert least < most
    for share in shares:
        yield verb(model, args, kwargs, train=True, budget=int(least + share * (most - least)), **step)
    yield lowest
