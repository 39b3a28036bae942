"""Whether a step fits its GPU, and its budget."""

import sys
from collections.abc import Iterable
from typing import Literal, NamedTuple

from rich.console import RenderableType
from rich.text import Text

from torchtailor.records.profile import ProfileRecord, Remedy
from torchtailor.report.terminal import plain
from torchtailor.units import format_bytes


class Verdict(NamedTuple):
    colour: Literal["green", "yellow", "red"]
    headline: str
    details: tuple[str, ...] = ()


def spare_bytes(profile: ProfileRecord) -> int | None:
    """What is left of the GPU's memory, negative if the step does not fit. `None` without a GPU."""
    capacity, reserved = profile.capacity, profile.memory.reserved
    return None if capacity is None or reserved is None else capacity.total - capacity.context - reserved


def fits(profile: ProfileRecord) -> bool:
    return (spare_bytes(profile) or 0) >= 0


def verdict(profile: ProfileRecord) -> RenderableType | None:
    if not (judged := on_device(profile)):
        return None
    return Text("\n").join([plain(judged.headline, f"bold {judged.colour}"), *map(plain, judged.details)])


def remedy_lines(remedies: Iterable[Remedy]) -> list[str]:
    return [
        f"{each.change}: about {format_bytes(each.peak)}, {'which fits' if each.fits else 'not enough'}"
        for each in remedies
    ]


def against_budget(profile: ProfileRecord, budget: int) -> Verdict:
    spare, limit = budget - profile.memory.peak, format_bytes(budget)
    if spare < 0:
        return Verdict("red", f"The peak is {format_bytes(-spare)} over the budget of {limit}.")
    return Verdict("green", f"The peak is within the budget of {limit}.")


def on_device(profile: ProfileRecord) -> Verdict | None:
    capacity, spare = profile.capacity, spare_bytes(profile)
    if capacity is None or spare is None:
        return None
    device = profile.step.device
    beside_tensors = capacity.total - capacity.context - profile.memory.peak
    cuda, nccl = format_bytes(capacity.context - capacity.nccl), format_bytes(capacity.nccl)
    room = f"Of its {format_bytes(capacity.total)}, CUDA itself takes about {cuda}"
    room += f", and NCCL {nccl}." if capacity.nccl else "."
    remedy = (
        "shard --standard` looks for a layout that fits."
        if profile.step.parallel
        else "fit` may bring it within."
    )
    if spare < 0:
        advice = (
            "Gaps between tensors make the difference: try PYTORCH_ALLOC_CONF=expandable_segments:True."
            if beside_tensors >= 0 and not capacity.is_expandable and sys.platform != "win32"  # none there
            else f"`torchtailor {remedy}"
        )
        return Verdict("red", f"Does not fit on {device}: {format_bytes(-spare)} short.", (room, advice))
    if capacity.releases_cache:
        advice = (
            f"The peak leaves {format_bytes(beside_tensors)}, and the allocator has to release its cache, "
            "which takes time."
        )
        return Verdict("yellow", f"Fits on {device}, but only just.", (room, advice))
    return Verdict("green", f"Fits on {device}, with {format_bytes(spare)} to spare.", (room,))
