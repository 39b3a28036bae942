"""Keeps the ranks of a tensor-parallel group on the same inputs and the same random numbers."""

import random
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtailor.errors import PlanError
from torchtailor.passes.shard.agreement import together
from torchtailor.state.structure import flatten
from torchtailor.trace.reading import is_tracing_ghosts

_MOST_SAMPLES = 1024
_ROUNDING = 1e-3


class _Sample(NamedTuple):
    shape: tuple[int, ...]
    values: list[complex]
    tolerance: float
    """Floats that each rank has computed for itself may differ by rounding."""


class Lockstep:
    """A forward pre-hook. Each rank holds a copy of the activations between cut layers, and torch assumes
    that the copies are equal.

    It makes the host wait for the device, so it acts only on calls 1, 2, 4, 8... of training and of
    evaluation.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._calls = mesh, Counter[bool]()

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_tracing_ghosts():
            return
        self._calls[module.training] += 1
        if self._calls[module.training].bit_count() > 1:
            return
        tensors, device = flatten((args, kwargs)).tensors, torch.get_device_module(self._mesh.device_type)
        generators = [torch] if device is torch.cpu else [torch, device]

        def describe() -> Any:
            states = [each.get_rng_state().numpy() for each in generators]
            return list(map(_sample, tensors)), states, random.getstate(), np.random.get_state()

        _, found = together(describe, [self._mesh.get_group("tp")], share=True)
        samples, states, in_python, in_numpy = found[0]
        if not all(len(own) == len(samples) and all(map(_is_close, own, samples)) for own, *_ in found):
            size = len(found)
            raise PlanError(
                f"The {size} ranks of a tensor-parallel group passed different inputs, which would give "
                f"wrong results. Give each rank the rows of replica `rank // {size}`, as with "
                f"DistributedSampler(num_replicas=world_size // {size}, rank=rank // {size})."
            )
        for generator, state in zip(generators, states, strict=True):
            generator.set_rng_state(torch.from_numpy(state))
        random.setstate(in_python)
        np.random.set_state(in_numpy)


def _sample(tensor: Tensor) -> _Sample:
    """Return evenly spaced elements, which are read without a copy of the tensor."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return _Sample((), [], 0)
    view = tensor.detach()
    while view.numel() > _MOST_SAMPLES:
        view = view[(slice(None),) * max(range(view.ndim), key=view.size) + (slice(None, None, 2),)]
    values = np.nan_to_num(np.ravel(view.tolist()), posinf=0, neginf=0).astype(complex)
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    rounding = 0 if is_exact else max(_ROUNDING, 4 * torch.finfo(tensor.dtype).eps)
    return _Sample(tuple(tensor.shape), values.tolist(), rounding * float(np.abs(values).max(initial=0)))


def _is_close(own: _Sample, first: _Sample) -> bool:
    pairs = zip(own.values, first.values, strict=False)
    return own.shape == first.shape and all(abs(a - b) <= first.tolerance for a, b in pairs)
