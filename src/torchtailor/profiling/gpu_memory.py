"""What a GPU holds for a trace: whole granules, cuBLAS's workspaces, and the allocator's cache."""

import bisect
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.optim import Optimizer

from torchtailor._torch.cuda import torch_is_at_least
from torchtailor.hardware.allocator import MIB, SegmentBlock, is_expandable, new_allocator, rounded, settings
from torchtailor.hardware.fabrics import fabric_of
from torchtailor.hardware.specification import Specification
from torchtailor.hardware.unlisted import SCALED
from torchtailor.profiling.summary import Trace
from torchtailor.records.profile import Capacity
from torchtailor.trace.ledger import Block
from torchtailor.trace.recorder import TracedOp

Events = list[tuple[Block, int]]

_MOST_STEPS = 6
_CUBLAS_LT_WORKSPACE = MIB
_CUBLAS_LT_OPS = frozenset(("aten.addmm", "aten._addmm_activation", "aten._transformer_encoder_layer_fwd"))
_OTHER_CUBLAS_OPS = frozenset(("aten._transformer_encoder_layer_fwd", "aten._native_multi_head_attention"))
_UNMODELLED_SETTINGS = frozenset(
    (
        "backend",
        "max_split_size_mb",
        "garbage_collection_threshold",
        "roundup_power2_divisions",
        "large_segment_size_mb",
    )
)
_HOST_STATE = ("step", "mu_product")

# The share of a full device that gaps between tensors take, by whether segments are expandable.
_FRAGMENTATION = {False: 0.14, True: 0.04}
_LEAST_GAPS, _TENSORS_OF_GAPS = 0.03, 4
_IF_GAPS_ARE_WORSE = (0.92, 0.84)


def context_bytes(device: Specification) -> int:
    """What CUDA and its libraries take outside the allocator: code, and a stack for every resident thread."""
    return 400 * MIB + device.multiprocessors * 3 * MIB if device.backend == "cuda" else 0


def largest_budget(device: Specification) -> int:
    """The largest `memory.peak` that a device holds as a rule. `report.verdict.fits` judges one step."""
    if device.backend != "cuda":
        return device.memory
    usable = max(0, device.memory - context_bytes(device))
    return int(usable * (1 - _FRAGMENTATION[is_expandable()]))


def budgets_to_try(plain: Trace) -> list[int]:
    """Return ever lower budgets for a plan of this step, of which the allocator's replay is to choose one.

    The first leaves the gaps that its tensors are likely to need: a few times the size of a typical one.
    """
    device, usual = plain.device, largest_budget(plain.device)
    if device.backend != "cuda":
        return [usual]
    usable = device.memory - context_bytes(device)
    sizes = sorted(block.nbytes for block, change in plain.ledger.events if change >= MIB)
    gaps = max(_LEAST_GAPS * usable, _TENSORS_OF_GAPS * sizes[len(sizes) // 2] if sizes else 0)
    first = max(int(usable - gaps), usual)
    higher = (first, (first + usual) // 2) if first - usual > _LEAST_GAPS * usable else ()
    return [*higher, usual, *lower_budgets(device)]


def lower_budgets(device: Specification) -> list[int]:
    """Return the budgets for a step whose gaps are worse than `largest_budget` allows for."""
    return [int(largest_budget(device) * share) for share in _IF_GAPS_ARE_WORSE]


def state_on_host(optimizer: Optimizer, device: Specification) -> Iterator[Tensor]:
    """The counters that an optimizer keeps in the host's memory, unless its kernel needs them."""
    if device.backend != "cuda":
        return
    for group in getattr(optimizer, "param_groups", ()):
        if not (group.get("fused") or group.get("capturable")):
            states = (getattr(optimizer, "state", {}).get(parameter, {}) for parameter in group["params"])
            counters = (state.get(name) for state in states for name in _HOST_STATE)
            yield from (counter for counter in counters if isinstance(counter, Tensor) and counter.dim() == 0)


def place_on_gpu(trace: Trace) -> None:
    """Round the trace's blocks, add what libraries keep, and fill in `allocator`."""
    if trace.device.backend != "cuda":
        return
    ledger = trace.ledger
    for block in {*ledger.residents, *(block for block, _ in ledger.events)}:
        block.nbytes = rounded(block.nbytes)
    ledger.events[:] = [(block, _sign(change) * block.nbytes) for block, change in ledger.events]
    if _caches_cublas_workspaces():
        workspaces = list(_cublas_workspaces(trace.ops, trace.device))
    else:
        workspaces = []
        _borrow_cublas_workspaces(trace)
    step = ledger.events[: max((op.events for op in trace.ops), default=0)]  # the rest is the trace's own end
    first_step = _first_step(trace, step, workspaces)
    ledger.residents += [block for _, block in workspaces]

    trace.assumptions += _caveats(trace)
    trace.allocator = functools.cache(
        functools.partial(_replay, first_step, step, trace.device, trace.communicators)
    )


def _caveats(trace: Trace) -> Iterator[str]:
    device = trace.device
    if device.vendor == "amd":
        yield (
            f"{device.name} is traced with CUDA's kernels, scratch memory and context, not ROCm's. "
            "Neither memory nor time has been checked on an AMD GPU, so leave room."
        )
    if device.source.startswith(SCALED):
        yield f"The speed of {device.name} is {device.source}. `torchtailor calibrate` measures it."
    if ignored := sorted(settings().keys() & _UNMODELLED_SETTINGS):
        yield f"Reserved memory is predicted without the allocator's {', '.join(ignored)}."
    if any(op.facts.name == "aten._cudnn_rnn" for op in trace.ops):
        yield "cuDNN's reserve and workspace for recurrent layers are approximate."


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)


def _caches_cublas_workspaces() -> bool:
    return not torch_is_at_least(2, 15) or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"


def _calls_cublas(op: TracedOp) -> bool:
    return op.facts.counts.family == "matmul" or op.facts.name in _OTHER_CUBLAS_OPS


def _borrow_cublas_workspaces(trace: Trace) -> None:
    """Give each product a workspace for as long as it runs. One that adds a bias goes to cuBLASLt."""
    events, size = trace.ledger.events, rounded(_cublas_workspace(trace.device))
    borrowers = {op.events: (index, op) for index, op in enumerate(trace.ops) if _calls_cublas(op)}
    positions = sorted(borrowers)
    merged = events[: positions[0]] if positions else events
    for start, end in itertools.pairwise([*positions, len(events)]):
        index, op = borrowers[start]
        adds_bias = op.facts.name in _CUBLAS_LT_OPS and len(op.facts.input_shapes[0]) == 1
        nbytes = _CUBLAS_LT_WORKSPACE if adds_bias else size
        block = Block(nbytes, "temporary", op.scope, index, is_alive=False, is_scratch=True)
        merged += [(block, nbytes), (block, -nbytes), *events[start:end]]
    events[:] = merged
    trace.ops[:] = [
        op._replace(events=op.events + 2 * bisect.bisect_left(positions, op.events) + _calls_cublas(op))
        for op in trace.ops
    ]


def _cublas_workspaces(ops: list[TracedOp], device: Specification) -> Iterator[tuple[int, Block]]:
    """Each with the event at which it is made. Backward has its own thread, and so its own handle."""
    made: set[tuple[bool, str]] = set()
    sizes = {"cublas": _cublas_workspace(device), "cublasLt": _CUBLAS_LT_WORKSPACE}
    for op in ops:
        if _calls_cublas(op):
            for library in sizes if op.facts.name in _CUBLAS_LT_OPS else ("cublas",):
                if (handle := (op.phase == "backward", library)) not in made:
                    made.add(handle)
                    yield op.events, Block(rounded(sizes[library]), "temporary")


def _cublas_workspace(device: Specification) -> int:
    default = ":4096:8" if device.capability[0] in (9, 10, 11, 12) else ":4096:2:16:8"
    pattern = r":(\d+):(\d+)"
    parts = re.findall(pattern, os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")) or re.findall(pattern, default)
    return sum(1024 * int(kib) * int(count) for kib, count in parts)


def _first_step(trace: Trace, step: Events, workspaces: list[tuple[int, Block]]) -> Events:
    """From an empty device. What the steady state starts with comes to be on the way, among other blocks."""
    residents, events = trace.ledger.residents, list(step)
    state = [block for block in residents if block.kind == "optimizer"]
    update = max((op.events for op in trace.ops if op.phase != "optimizer"), default=0)
    while update < len(events) and events[update][1] <= 0:
        update += 1
    latecomers = [(update, state), *((position, [block]) for position, block in workspaces)]
    for position, blocks in sorted(latecomers, key=lambda latecomer: latecomer[0])[::-1]:
        events[position:position] = _allocations(blocks)
    model = [block for block in residents if block.kind in ("parameters", "buffers")]
    inputs = [block for block in residents if block.kind not in ("parameters", "buffers", "optimizer")]
    return _allocations([*model, *inputs]) + events


def _allocations(blocks: Iterable[Block]) -> Events:
    return [(block, block.nbytes) for block in blocks]


def _replay(
    first_step: Events, step: Events, device: Specification, communicators: int
) -> tuple[int, Capacity]:
    """The most that the allocator reserves until it stops growing, and whether it ran short on the way."""
    nccl = communicators * fabric_of(device).communicator
    context = context_bytes(device) + nccl
    allocator = new_allocator(device.memory - context)
    pieces: dict[Block, SegmentBlock] = {}
    made = dict.fromkeys(block for block, change in step if change > 0)
    # An input that the step lets go of, such as a cache that it extends, is there again for the next.
    consumed = _allocations(block for block, change in step if change < 0 and block not in made)
    before = -1
    for events in (first_step, *[consumed + step] * (_MOST_STEPS - 1)):
        for block, change in events:
            if change > 0:
                pieces[block] = allocator.allocate(change, block.stream)
            elif change < 0 and block in pieces:
                allocator.free(pieces.pop(block))
        for block in made:  # gradients, mostly
            if block in pieces:
                allocator.free(pieces.pop(block))
        if allocator.most_reserved == before:
            break
        before = allocator.most_reserved
    return allocator.most_reserved, Capacity(
        device.memory, context, allocator.was_pressed, is_expandable(), nccl
    )
