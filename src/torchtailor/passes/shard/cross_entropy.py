"""Cross-entropy on logits that are cut by class, as a head that is cut by vocabulary gives them.

The ranks exchange one number for each sample: the logarithm of the softmax's divisor. Backward needs no
collective. torch's `loss_parallel` does the same, but only while the user's backward runs inside it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchtailor.ops.call import Call
from torchtailor.ops.dimensions import Axis, Factor
from torchtailor.passes.shard.layout import Layout, Rank, Shard, windows

aten = torch.ops.aten
Gather = Callable[[Tensor, int], Tensor]
"""Stacks all ranks' tensors along one dimension of the mesh."""

_CLASSES = 1
# The values of ATen's `reduction` argument.
_NONE, _MEAN = 0, 1


def class_factor(call: Call) -> Factor | None:
    """Return the cut by class, if this is a cross-entropy with plain targets."""
    if call.op is not aten.cross_entropy_loss.default or call[0].ndim < 2:
        return None
    if call["target"].is_floating_point() or call["weight"] is not None or call["label_smoothing"]:
        return None
    size = call[0].shape[_CLASSES]
    return Factor(call.op, size, (Axis(_CLASSES, size), None), ("sum",), tuple(call.outputs[0].shape))


def class_dims(call: Call | None, inputs: Sequence[Layout | None]) -> list[int]:
    """Return the dimensions of the mesh that cut a cross-entropy's classes."""
    if call is None or call.op is not aten.cross_entropy_loss.default:
        return []
    return [at for at, each in enumerate(inputs[0] or ()) if isinstance(each, Shard) and each.dim == _CLASSES]


def cut_by_class(whole: Call, inputs: Sequence[Any], rank: Rank, gather: Gather) -> Callable[..., Tensor]:
    """Return a rank's share of the loss: that of the samples whose target is among its classes."""
    shape, dtype, mesh_dims = tuple(whole[0].shape), whole.outputs[0].dtype, class_dims(whole, inputs)
    cuts, ignored, reduction = windows(inputs[0], shape, rank), whole["ignore_index"], whole["reduction"]
    has_all_targets = not any(isinstance(placement, Shard) for placement in inputs[1])

    def combine(divisors: Tensor) -> Tensor:
        for mesh_dim in mesh_dims:
            divisors = gather(divisors, mesh_dim).logsumexp(0)
        return divisors

    def run(logits: Tensor, all_targets: Tensor, *_: Any, **__: Any) -> Tensor:
        targets, classes = (
            all_targets.long().unsqueeze(_CLASSES),
            torch.arange(shape[_CLASSES], device=logits.device),
        )
        for axis, start, stop in cuts:
            if axis.dim == _CLASSES:
                classes = axis._replace(dim=0).take(classes, start, stop)
            elif has_all_targets:
                targets = axis.take(targets, start, stop)
        counted = targets != ignored
        is_known = (targets >= 0) & (targets < shape[_CLASSES])
        aten._assert_async.msg((is_known | ~counted).all(), "A target of cross_entropy is out of bounds.")
        places = torch.searchsorted(classes.contiguous(), targets.contiguous()).clamp_(max=len(classes) - 1)
        losses: Tensor = _Losses.apply(
            logits, places, counted, counted & (classes[places] == targets), combine
        )
        if reduction == _NONE:
            return losses.squeeze(_CLASSES).to(dtype)
        total = losses.sum()
        return (total / (all_targets != ignored).sum() if reduction == _MEAN else total).to(dtype)

    return run


class _Losses(torch.autograd.Function):
    """The gradient is that of the sum of all ranks' results, which each of them receives."""

    @staticmethod
    def forward(
        context: Any,
        logits: Tensor,
        places: Tensor,
        counted: Tensor,
        own: Tensor,
        combine: Callable[[Tensor], Tensor],
    ) -> Tensor:
        wide = torch.promote_types(logits.dtype, torch.float32)
        divisors = combine(logits.to(wide).logsumexp(_CLASSES, keepdim=True))
        context.save_for_backward(logits, divisors, places, counted, own)
        return torch.where(own, divisors - logits.gather(_CLASSES, places), 0)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, divisors, places, counted, own = context.saved_tensors
        result = (logits - divisors).exp_().mul_(torch.where(counted, gradient, 0))
        result.scatter_add_(_CLASSES, places, torch.where(own, -gradient, 0))
        return result.to(logits.dtype), None, None, None, None
