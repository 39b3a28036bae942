"""What a budget promises: the real peak, with room for what an estimate cannot know, for a padded batch."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchtailor.errors import BudgetError, InputError
from torchtailor.ops.cost import Counts
from torchtailor.profiling.gpu_memory import largest_budget, lower_budgets
from torchtailor.profiling.step import Step
from torchtailor.profiling.summary import Trace
from torchtailor.profiling.trainer import TrainerStep
from torchtailor.records.budget import Terms
from torchtailor.runtime.guards import floats_of, named_call, step_key
from torchtailor.runtime.padding import is_one_long_sequence, marks_padding, padding_masks
from torchtailor.runtime.settings import dropout_rates, setting_names
from torchtailor.state.structure import build, flatten
from torchtailor.trace.ledger import Block
from torchtailor.trace.nesting import named_tensors_inside
from torchtailor.trace.sites import listed
from torchtailor.trace.values import is_ghost
from torchtailor.units import format_bytes, parse_budget

Found = TypeVar("Found")

# Room for: Python numbers that torch wraps in tensors; small errors in what a step adds; a GPU's blocks
# that are handed out unsplit; and kernels whose scratch depends on the processor and its threads.
_SCALARS = 256
_OF_TRANSIENTS = 0.0025
_OF_A_GPU_PEAK = 0.025
_OF_SCRATCH = {"convolution": 0.25, "recurrent": 0.25, "attention": 0.1}

_IGNORED = -100
_HOLDERS_SHOWN = 4
_KINDS = {"optimizer": "optimizer state", "temporary": "temporary tensors"}


def limit_of(budget: object, step: Step) -> int | None:
    """The budget in bytes, or `None` for `"min"`."""
    parsed = parse_budget(budget)
    return largest_budget(step.device) if parsed is None else None if parsed == "min" else parsed


def is_held_by_device(trace: Trace) -> bool:
    """Return whether the device has room for the step, with the gaps that its allocator leaves."""
    reserved, capacity = trace.allocator()
    return reserved is None or capacity is None or reserved <= capacity.total - capacity.context


def search_within(
    budget: object, step: Step, search: Callable[[int | None], Found], trace_of: Callable[[Found], Trace]
) -> tuple[int | None, Found]:
    """Return the limit, and what `search` found for it. A default is lowered until the device has room."""
    limit = limit_of(budget, step)
    found = search(limit)
    if budget is None and not is_held_by_device(trace_of(found)):
        with contextlib.suppress(BudgetError):
            for lower in lower_budgets(step.device):
                if is_held_by_device(trace_of(smaller := search(lower))):
                    return lower, smaller
    return limit, found  # if the device has no room for it, its report says so


def check_loss_only(loss_only: bool, step: Step) -> bool:
    """Return whether training calls are to return only the loss."""
    if loss_only and not step.train:
        raise InputError("loss_only describes a training step. Add train=True (--train).")
    return bool(loss_only) or step.reads_only_the_loss


def required_bytes(trace: Trace) -> int:
    """The smallest budget that this step can be promised to keep: its estimated peak, and some room."""
    levels = trace.ledger.levels()
    with_scratch = (levels[op.events] + room_for_scratch(op.facts.counts) for op in trace.ops)
    peak = int(max(max(levels), max(with_scratch, default=0)))
    return peak + room_at(peak, trace)


def room_for_scratch(counts: Counts) -> float:
    return max(counts.room, counts.workspace * _OF_SCRATCH.get(counts.family or "", 0))


def room_at(peak: int, trace: Trace) -> int:
    """What to leave above such a peak of this step, apart from the room for kernels' scratch."""
    transient = max(peak - sum(block.nbytes for block in trace.ledger.residents), 0)
    is_gpu = trace.device.backend == "cuda"
    return int(peak * _OF_A_GPU_PEAK if is_gpu else transient * _OF_TRANSIENTS) + _SCALARS


def padded(step: Step) -> Step:
    """The step on the batch that costs most.

    Models skip work when a mask hides nothing or very much, and for the labels that a loss ignores.
    """
    named = step.named_inputs()
    labels = (tensor for name, tensor in named_tensors_inside(named) if name.endswith("labels"))
    masks = {id(tensor): _all_counted(tensor) for tensor in labels}
    if not is_one_long_sequence(named):
        masks |= {id(mask): _padded_mask(name, mask) for name, mask in padding_masks(named)}
    if all(mask is None for mask in masks.values()):
        return step
    flat = flatten((step.args, step.kwargs))
    tensors = [old if (new := masks.get(id(old))) is None else new for old in flat.tensors]
    args, kwargs = build(flat.structure, tensors)[0]
    return dataclasses.replace(step, args=args, kwargs=kwargs)


def _all_counted(labels: Tensor) -> Tensor | None:
    """Labels of which none is ignored, if some of these are."""
    if labels.dtype != torch.int64 or labels.is_meta or is_ghost(labels):
        return None
    ignored = labels == _IGNORED
    return labels.masked_fill(ignored, 0) if ignored.any() else None


def _padded_mask(name: str, mask: Tensor) -> Tensor:
    """A mask that hides only the batch's last position."""
    hidden: Any = (-torch.inf if mask.is_floating_point() else 1) if marks_padding(name) else 0
    result = torch.full(mask.shape, 0 if marks_padding(name) else 1, dtype=mask.dtype, device="cpu")
    result[-1, -1] = hidden
    return result


def terms_of(step: Step, limit: int | None, needed: int, trace: Trace | None = None) -> Terms:
    """What a plan for this step promises. The estimate's own assumptions are in its profile."""
    budget, lowest = limit or needed, limit is None
    conditions = [f"It runs on {step.device.name}."]
    if unpadded := is_one_long_sequence(step.named_inputs()):
        conditions.append("The sequence has no padding.")
    elif padded(step) is not step:
        conditions.append("It holds whether or not the batch is padded.")
    if trace and trace.sized_by_values:
        conditions.append(
            f"No batch's values select or count more than this one's do ({listed(trace.sized_by_values)})."
        )
    if step.is_function:
        conditions.append("Each step runs the code that was traced, on inputs that are nowhere larger.")
        function: Any = {
            "entries": step.entries,
            "unpadded": unpadded,
            "has_second_order": bool(trace and trace.differentiated_twice),
        }
        own = step.own_settings if isinstance(step, TrainerStep) else ()
        return Terms(budget, lowest, "", (), tuple(conditions), own, **function)
    if step.train:
        conditions.append("Only the loss is held during backward. DDP's buckets are not included.")
    key = step_key(step)
    floats = floats_of(named_call(step.model, step.args, step.kwargs))
    settings = setting_names(step.model), len(dropout_rates(step.model))
    return Terms(
        budget, lowest, key.family, key.sizes, tuple(conditions), *settings, floats, unpadded=unpadded
    )


def out_of_reach(budget: int, best: Trace, remedies: Iterable[str] = ()) -> BudgetError:
    """`best` is the step under the plan that `"min"` gives. Each remedy completes "Try ..."."""
    minimum = required_bytes(best)
    holders = ", ".join(f"{format_bytes(size)} of {what}" for what, size in _holders(best))
    options = ", or ".join([f'a budget of {minimum:,} bytes (or "min")', *remedies])
    return BudgetError(
        f"No plan keeps {best.step.model} within {format_bytes(budget)}: the least is "
        f"{format_bytes(minimum)}. The peak is then {_place(best)} and holds {holders}. Try {options}.",
        minimum,
    )


def blocks_at_peak(trace: Trace) -> list[Block]:
    levels = trace.ledger.levels()
    return trace.ledger.blocks_after(levels.index(max(levels)))


def _holders(trace: Trace) -> list[tuple[str, int]]:
    sizes: Counter[str] = Counter()
    for block in blocks_at_peak(trace):
        sizes[_KINDS.get(block.kind, block.kind)] += block.nbytes
    shown = dict(sizes.most_common(_HOLDERS_SHOWN))
    made = [block for block in blocks_at_peak(trace) if block.kind == "activations" and block.op is not None]
    if made and "activations" in shown:
        largest = max(made, key=lambda block: block.nbytes)
        maker = _describe_op(trace, largest.op or 0)
        note = f"activations (the largest, {format_bytes(largest.nbytes)}, from {maker})"
        shown = {note if kind == "activations" else kind: size for kind, size in shown.items()}
    return list(shown.items())


def _place(trace: Trace) -> str:
    levels = trace.ledger.levels()
    if not trace.ops:
        return "at the start"
    index = max(range(len(trace.ops)), key=lambda index: levels[trace.ops[index].events])
    return f"at {_describe_op(trace, index)} ({trace.ops[index].phase})"


def _describe_op(trace: Trace, index: int) -> str:
    op = trace.ops[min(index, len(trace.ops) - 1)]
    return f"{op.facts.name} in {repr(op.scope.name) if op.scope.name else trace.step.model}"
