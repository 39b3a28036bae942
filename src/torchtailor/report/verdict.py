"""What a report opens with: whether a step fits its GPU and its budget, and what that rests on."""

import sys
from collections.abc import Iterable
from typing import Literal, NamedTuple

from rich.console import Group, RenderableType

from torchtailor.records.profile import ProfileRecord, Remedy
from torchtailor.report.terminal import bullets, plain, stack
from torchtailor.units import format_bytes, format_count, format_seconds

# Of the device's memory. Estimates of the peak on real GPUs were off by up to about this much.
_TOO_CLOSE_TO_CALL = 0.05
_NO_OPTIMIZER = "The step has no optimizer, so no optimizer state is counted."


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


def verdicts_view(*verdicts: Verdict | None) -> RenderableType:
    """Show the verdicts that exist, bad news first."""
    ordered = sorted(filter(None, verdicts), key=lambda each: each.colour != "red")
    return Group(
        *(
            line
            for each in ordered
            for line in (plain(each.headline, f"bold {each.colour}"), *map(plain, each.details))
        )
    )


def profile_lead(profile: ProfileRecord, budget: int | None = None) -> RenderableType:
    """Return the verdict and its assumptions. With no limit to judge by, the main figures stand for it."""
    verdicts = [None if budget is None else against_budget(profile, budget), on_device(profile)]
    return stack(
        [
            verdicts_view(*verdicts) if any(verdicts) else plain(_main_figures(profile), "bold"),
            bullets("The peak with other training arguments", remedy_lines(profile.remedies)),
            bullets("Assumptions", assumptions_of(profile)),
            uncounted_view(profile),
        ]
    )


def assumptions_of(profile: ProfileRecord) -> tuple[str, ...]:
    step = profile.step
    lacks_optimizer = step.train and not (step.optimizer or profile.flops.optimizer or profile.measurement)
    return (*[_NO_OPTIMIZER] * lacks_optimizer, *profile.assumptions)


def uncounted_view(profile: ProfileRecord) -> RenderableType | None:
    return bullets("Uncounted: these ops have no rule, so the totals omit them", profile.uncounted, "yellow")


def _main_figures(profile: ProfileRecord) -> str:
    work = f"{format_count(profile.macs.total, 'MACs')}, {format_count(profile.flops.total, 'FLOPs')}"
    peak = f"{format_bytes(profile.memory.peak)} at its peak"
    if profile.measurement:
        return f"A step took {format_seconds(profile.measurement.seconds)}, {work} and {peak}."
    return f"A step takes {work} and {peak}."


def remedy_lines(remedies: Iterable[Remedy]) -> list[str]:
    return [
        f"{each.change}: about {format_bytes(each.peak)}, {'which fits' if each.fits else 'not enough'}"
        for each in remedies
    ]


def against_budget(profile: ProfileRecord, budget: int) -> Verdict:
    spare, limit = budget - profile.memory.peak, format_bytes(budget)
    peak = f"The peak of {format_bytes(profile.memory.peak)}"
    if spare < 0:
        return Verdict("red", f"{peak} is {format_bytes(-spare)} over the budget of {limit}.")
    return Verdict("green", f"{peak} is within the budget of {limit}.")


def on_device(profile: ProfileRecord) -> Verdict | None:
    capacity, spare = profile.capacity, spare_bytes(profile)
    if capacity is None or spare is None:
        return None
    device = profile.step.device
    beside_tensors = capacity.total - capacity.context - profile.memory.peak
    cuda, nccl = format_bytes(capacity.context - capacity.nccl), format_bytes(capacity.nccl)
    room = f"Of its {format_bytes(capacity.total)}, the peak takes {format_bytes(profile.memory.peak)}"
    room += (
        f", CUDA itself about {cuda}, and NCCL {nccl}."
        if capacity.nccl
        else f", and CUDA itself about {cuda}."
    )
    is_close = abs(beside_tensors) < _TOO_CLOSE_TO_CALL * capacity.total
    facts = room, *["That is within an estimate's error, so only a real run can settle it."] * is_close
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
        return Verdict("red", f"Does not fit on {device}: {format_bytes(-spare)} short.", (*facts, advice))
    if capacity.releases_cache:
        advice = (
            f"The peak leaves {format_bytes(beside_tensors)}, and the allocator has to release its cache, "
            "which takes time."
        )
        return Verdict("yellow", f"Fits on {device}, but only just.", (*facts, advice))
    return Verdict("green", f"Fits on {device}, with {format_bytes(spare)} to spare.", facts)
