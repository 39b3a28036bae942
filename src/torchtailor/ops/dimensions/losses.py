"""Losses. A piece of a mean loss is its share of the mean, so that the pieces simply add up."""

from typing import Any

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.axis import Combiner
from torchtailor.ops.dimensions.reductions import share_of_mean
from torchtailor.ops.dimensions.rule import (
    DIMENSIONS,
    Dimensions,
    Label,
    Piece,
    Runner,
    alike,
    aten,
    every,
    invoke,
)

_NONE, _MEAN = 0, 1
_ELEMENTWISE = """
    mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
"""


def _loss(call: Call, inputs: Any, samples: list[int]) -> Dimensions:
    if call["reduction"] == _NONE:
        return Dimensions(inputs, [samples])
    reduced: dict[Label, Combiner] = dict.fromkeys(samples, "sum")
    runs: dict[Label, Runner] = dict.fromkeys(samples if call["reduction"] == _MEAN else (), share_of_mean)
    return Dimensions(inputs, [()], reduced, runs)


@DIMENSIONS.register(*aten(_ELEMENTWISE))
def _elementwise(call: Call) -> Dimensions:
    samples = list(range(max(tensor.ndim for tensor in call.inputs)))
    return _loss(call, alike(call, samples).inputs, samples)


@DIMENSIONS.register(*aten("cross_entropy_loss nll_loss nll_loss_nd"))
def _classification(call: Call) -> Dimensions:
    if call[0].ndim < 2:
        return Dimensions()
    scores = every(call[0], but=[1])
    samples = [label for label in scores if label is not None]
    if call["target"].is_floating_point():
        return _loss(call, {0: scores, "target": scores}, samples)
    if call["reduction"] != _MEAN:
        return _loss(call, {0: scores, "target": samples}, samples)
    # The divisor depends on every target. They are small, so each piece gets them all.
    runs: dict[Label, Runner] = {label: _share_of_weighted_mean(dim) for dim, label in enumerate(samples)}
    return Dimensions({0: scores}, [()], dict.fromkeys(samples, "sum"), runs)


def _share_of_weighted_mean(dim: int) -> Runner:
    def run(call: Call, piece: Piece) -> Tensor:
        targets, weights = call["target"], call["weight"]
        losses: Tensor = invoke(call, target=piece.of(targets, dim), reduction=_NONE)
        wide = torch.promote_types(losses.dtype, torch.float32)
        counted = targets != call["ignore_index"]
        divisor = (counted if weights is None else weights[targets.long() * counted] * counted).sum(
            dtype=wide
        )
        return losses.sum(dtype=wide).div(divisor).to(losses.dtype)

    return run
