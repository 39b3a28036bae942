"""Strides of dimensions of one element, against the real kernels."""

import random

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.allocator import real_peak
from torchtailor.ops.call import Call
from torchtailor.ops.cost import meta_result

aten = torch.ops.aten

# Each letter is an operand: a tensor, one that may broadcast, or a number.
CALLS = [
    (aten.silu.default, "t"),
    (aten.relu.default, "t"),
    (aten.div.Tensor, "tn"),
    (aten.add.Tensor, "tt"),
    (aten.mul.Tensor, "tb"),
    (aten.maximum.default, "bt"),
    (aten.addcmul.default, "tbb"),
]


def permuted(rng, shape):
    order = rng.choice([[0, 1, 2, 3], [0, 2, 3, 1], rng.sample(range(4), 4)])
    dense = torch.empty_permuted(shape, order).stride()
    strides = [stride if size > 1 else rng.choice(dense) for size, stride in zip(shape, dense, strict=True)]
    return torch.empty_strided(shape, strides).fill_(1)


@pytest.mark.parametrize(("op", "operands"), CALLS, ids=str)
def test_pointwise_results(op, operands):
    rng = random.Random(0)
    for _ in range(60):
        shape = [rng.choice([1, 2, 3]) for _ in range(4)]
        shapes = {"t": shape, "b": [rng.choice([1, size]) for size in shape]}
        args = [permuted(rng, shapes[kind]) if kind in shapes else 2.0 for kind in operands]
        on_meta = tuple(
            torch.empty_strided(x.shape, x.stride(), device="meta") if torch.is_tensor(x) else x for x in args
        )
        assert meta_result(Call(op, on_meta, {})).stride() == op(*args).stride()


class TokensToImage(nn.Module):
    """As after the attention of a UNet. The batch's stride keeps the image from counting as channels-last."""

    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(32, 5, 3, padding=1))

    def forward(self, tokens):
        return self.up(tokens.mT.reshape(1, 32, 16, 16) / 2)


def test_the_peak_of_a_batch_of_one_image():
    model, tokens = TokensToImage(), torch.randn(1, 256, 32)
    assert tt.estimate(model, tokens).memory.peak == pytest.approx(real_peak(model, tokens), rel=0.01)
