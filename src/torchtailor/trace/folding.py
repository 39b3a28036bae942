"""Lets an estimate run one turn of a loop and count it many times."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from torch import Tensor

from torchtailor._torch.dispatch import current_handler
from torchtailor._torch.intercept import is_under_foreign_mode
from torchtailor.trace import values
from torchtailor.trace.recorder import Recorder, TracedOp


def are_ghosts(tensors: Iterable[Tensor]) -> bool:
    """Whether these tensors belong to an estimate that is running, so that their values do not matter."""
    if is_under_foreign_mode():  # it may keep something of every turn
        return False
    return isinstance(current_handler(), Recorder) and any(
        values.contents_of(tensor.untyped_storage()) is not None for tensor in tensors
    )


@contextlib.contextmanager
def counted(times: int) -> Iterator[None]:
    """Each op inside appears once, with the work and the time of that many calls."""
    recorder = current_handler() if times > 1 else None
    start = len(recorder.ops) if isinstance(recorder, Recorder) else 0
    yield
    if isinstance(recorder, Recorder):
        recorder.ops[start:] = [_repeated(op, times) for op in recorder.ops[start:]]


def forget_values(tensors: Iterable[Tensor]) -> None:
    """For the results of a loop that skipped some turns."""
    for tensor in tensors:
        if values.contents_of(tensor.untyped_storage()) is not None:
            values.overwrite(tensor, None)


def _repeated(op: TracedOp, times: int) -> TracedOp:
    counts, time = op.facts.counts, op.facts.time
    counts = dataclasses.replace(counts, macs=counts.macs * times, flops=counts.flops * times)
    time = time._replace(seconds=time.seconds * times, waiting=time.waiting * times, slack=time.slack * times)
    if traffic := op.facts.traffic:
        amounts = {name: getattr(traffic, name) * times for name in ("count", "nbytes", "seconds")}
        traffic = dataclasses.replace(traffic, **amounts)
    return op._replace(facts=dataclasses.replace(op.facts, counts=counts, time=time, traffic=traffic))
