"""Checks that all ranks are doing the same. A rank that fails tells the others, so that none waits for it."""

import hashlib
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchtailor._torch.autograd import is_needed, is_written_in_python, running_node
from torchtailor.errors import PlanError, TailorError
from torchtailor.passes.shard.collectives import Collectives, GhostCollectives

Result = TypeVar("Result")

_SUBJECT = "the ranks' check of their call"
_FIELDS = 5
_UNPLANNED, _IN_BACKWARD = -1, -2
_MOST_SAMPLES = 512
_ROUNDING = 1e-5
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def gathered(value: Result, groups: Sequence[Any]) -> list[Result]:
    """Every rank's value, in the mesh's order."""
    values = [value]
    for group in reversed(groups):
        found: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(found, values, group=group)
        values = list(itertools.chain.from_iterable(found))
    return values


def together(
    work: Callable[[], Result], groups: Sequence[Any], *, share: bool = False
) -> tuple[Result, list[Any]]:
    """Run `work` on each rank; if it raises on any, all raise. With `share`, all get all results too."""
    try:
        result = work()
    except Exception as error:
        told = error if isinstance(error, TailorError) else PlanError(f"{type(error).__name__}: {error}")
        gathered((told, None), groups)
        raise
    outcomes = gathered((None, result if share else None), groups)
    for rank, (failure, _) in enumerate(outcomes):
        if isinstance(failure, TailorError):
            failure.add_note(f"This happened on rank {rank} of the mesh.")
            raise failure
    return result, [shared for _, shared in outcomes]


def agree_on_call(
    comm: Collectives, device: torch.device, call: str | None, common: Sequence[Tensor], seed: int
) -> int | None:
    """Raise unless all ranks have the same `call` and `common`, and return the first rank's seed.

    If any rank has no program for its call yet, that is `None`, and so is every rank's result.
    """
    fields = (
        _UNPLANNED if call is None else _digest(call),
        seed,
        *_checksum(common),
        _digest(repr(_sums_of_integers(common))),
    )
    rows = _exchange(comm, torch.tensor(fields, dtype=torch.float64, device=device))
    first = rows[0]
    if any(row[0] == _UNPLANNED for row in rows):
        return None
    for rank, row in enumerate(rows):
        if row[0] != first[0]:
            raise PlanError(
                f"Ranks 0 and {rank} called the sharded model differently: with other shapes, options, "
                "training flags, grad mode or autocast. All ranks must make the same calls."
            )
        if abs(row[2] - first[2]) > _ROUNDING * max(row[3], first[3]) or row[4] != first[4]:
            raise PlanError(
                f"Ranks 0 and {rank} passed different values for an input that must be the same on all. "
                "Pass every rank the whole batch, or plan with per_rank_batch=True."
            )
    return int(first[1])


def agree_before_backward(comm: Collectives, *outputs: Tensor) -> None:
    """Have a backward pass from these outputs raise, unless all ranks start one from the same outputs."""
    ends = [output for output in outputs if output.grad_fn is not None]
    # A strong reference would keep an unused output's activations. Only nodes written in Python have weak
    # ones, as those of all outputs are when ranks take losses of their own.
    nodes = [weakref.ref(end.grad_fn) for end in ends if is_written_in_python(end.grad_fn)]

    def check(_: object) -> None:
        if isinstance(comm, GhostCollectives):
            dry_run_agreement(comm)
        else:
            _agree_on_backward(comm, [_is_reached(node()) for node in nodes])
        if torch.is_grad_enabled():
            raise PlanError("A sharded model has no second derivatives, so it cannot take create_graph=True.")

    if ends:
        torch.autograd.graph.register_multi_grad_hook(ends, check, mode="any")


def _is_reached(node: Any) -> bool:
    return node is not None and (node is running_node() or is_needed(node))


def _agree_on_backward(comm: Collectives, reached: list[bool]) -> None:
    fields = _IN_BACKWARD, _digest(repr((reached, torch.is_grad_enabled()))), *[0] * (_FIELDS - 2)
    rows = _exchange(comm, torch.tensor(fields, dtype=torch.float64, device=comm.device))
    for rank, row in enumerate(rows):
        if row != rows[0]:
            raise PlanError(
                f"Ranks 0 and {rank} began different backward passes. All ranks' losses must use the same "
                "outputs of the sharded model: to leave one out on a rank, multiply it by 0."
            )


def dry_run_agreement(comm: GhostCollectives) -> None:
    _gather(comm, torch.empty(_FIELDS, dtype=torch.float64))


def _exchange(comm: Collectives, message: Tensor) -> list[list[float]]:
    """Return all ranks' messages. Those of a call and of a backward pass are alike, so that they can meet."""
    rows: list[list[float]] = _gather(comm, message).view(-1, _FIELDS).tolist()
    in_backward = [row[0] == _IN_BACKWARD for row in rows]
    if any(in_backward) and not all(in_backward):
        raise PlanError(
            f"Rank {in_backward.index(True)} began a backward pass, but rank {in_backward.index(False)} "
            "called the sharded model again. All ranks must take the same backward passes: to skip a batch, "
            "skip it on all."
        )
    return rows


def _gather(comm: Collectives, message: Tensor) -> Tensor:
    for mesh_dim, ranks in reversed(list(enumerate(comm.rank.mesh))):
        if ranks > 1:
            message = comm.all_gather(message, mesh_dim, _SUBJECT)
    return message


def _digest(text: str) -> int:
    """Small enough to travel as a double."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big")


def _sums_of_integers(tensors: Sequence[Tensor]) -> list[int]:
    """A sample would miss a few changed tokens. Sums may wrap around, since a wider dtype means a copy."""
    return [
        int(tensor.count_nonzero() if tensor.dtype is torch.bool else tensor.sum(dtype=tensor.dtype))
        for tensor in tensors
        if tensor.dtype in _INTEGERS and tensor.layout is torch.strided and not tensor.is_meta
    ]


def _checksum(tensors: Sequence[Tensor]) -> tuple[float, float]:
    """A weighted sum of a sample, and its scale: inputs that each rank computed may differ by rounding."""
    total = scale = 0.0
    for tensor in tensors:
        values = [value for value in _sample(tensor) if math.isfinite(value)]
        # Each tensor counts alike, so that large token numbers do not drown small features.
        size = math.sqrt(math.fsum(value * value for value in values)) or 1.0
        total += (
            math.log(size) + math.fsum(value * math.sin(1 + at) for at, value in enumerate(values)) / size
        )
        scale += 1
    return total, scale


def _sample(tensor: Tensor) -> list[float]:
    """Evenly spaced elements, read without allocating a tensor."""
    if tensor.is_meta or tensor.layout is not torch.strided:
        return []
    view = tensor.detach()
    while view.numel() > _MOST_SAMPLES:
        dim = max(range(view.ndim), key=view.size)
        view = view[(slice(None),) * dim + (slice(None, None, 2),)]
    values = [view.tolist()]
    for _ in range(view.ndim):
        values = list(itertools.chain.from_iterable(values))
    return [complex(value).real for value in values]  # type: ignore[call-overload]
