"""A profile's report, as a list of sections. A section that has nothing to say returns `None`."""

from collections.abc import Callable
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from torchtailor.records.profile import Phases, ProfileRecord, StepSummary
from torchtailor.report import measured
from torchtailor.report.modules import module_tree, top_modules
from torchtailor.report.speed import bounds_by_kind, communication, speed
from torchtailor.report.terminal import columns, plain, stack
from torchtailor.report.verdict import profile_lead
from torchtailor.units import format_bytes, format_count, format_seconds, format_share

MEMORY_KINDS = ("parameters", "buffers", "inputs", "gradients", "optimizer", "activations", "temporary")
_BAR_WIDTH = 30


def profile_view(
    profile: ProfileRecord, depth: int | None = None, budget: int | None = None
) -> RenderableType:
    return stack(
        [
            profile_lead(profile, budget),
            heading(profile),
            totals(profile),
            speed(profile),
            communication(profile),
            measured.rates(profile),
            measured.ranks(profile),
            memory(profile),
            module_tree(profile, depth),
            measured.latencies(profile, depth),
            top_modules(profile),
            bounds_by_kind(profile),
        ]
    )


def describe_step(step: StepSummary) -> str:
    """Like `training step on h100, AdamW, bfloat16 autocast`."""
    details = [
        f"{'training step' if step.train else 'inference'} on {step.device}",
        step.parallel and f"one rank of {step.parallel}",
        step.optimizer or (step.train and "no optimizer"),
        step.accumulate > 1 and f"{step.accumulate} micro-batches",
        step.autocast and f"{step.autocast} autocast",
    ]
    return ", ".join(detail for detail in details if detail)


def heading(profile: ProfileRecord) -> RenderableType:
    step = profile.step
    params = (
        f"{format_count(profile.params)} ({profile.params:,})" if profile.params > 999 else profile.params
    )
    trainable = (
        "all" if profile.trainable_params == profile.params else format_count(profile.trainable_params)
    )
    facts = columns("", "", left=2)
    facts.add_row("Inputs", plain(", ".join(step.inputs) or "none"))
    facts.add_row("Parameters", f"{params}, {trainable} trainable" if step.train else str(params))
    return Group(Text.assemble(plain(step.model, "bold"), plain(f": {describe_step(step)}")), facts)


def totals(profile: ProfileRecord) -> RenderableType:
    phases = ["forward"]
    if profile.step.train or profile.flops.total != profile.flops.forward:
        phases += ["backward", "optimizer", "total"]
    rows: list[tuple[str, Phases[Any] | None, Callable[[Any], str]]] = [
        ("MACs", profile.macs, format_count),
        ("FLOPs", profile.flops, format_count),
        ("Time", profile.seconds, format_seconds),
    ]
    table = columns("Compute".ljust(len("Peak memory  ")), *(phase.rjust(9) for phase in phases))
    for label, amounts, write in rows:
        if amounts is not None:
            table.add_row(f"  {label}", *(write(getattr(amounts, phase)) for phase in phases))
    return table


def memory(profile: ProfileRecord) -> RenderableType:
    held = profile.memory
    table = columns("Peak memory  ", format_bytes(held.peak).rjust(9), "")
    table.add_column()
    for kind in MEMORY_KINDS:
        if size := getattr(held, kind):
            bar = Text("#" * round(_BAR_WIDTH * min(size / max(held.peak, 1), 1)), style="cyan")
            table.add_row(f"  {kind}", format_bytes(size), format_share(size, held.peak), bar)
    notes = []
    if profile.ops:
        op = max(profile.ops, key=lambda op: op.live)
        notes.append(f"The peak comes in {op.phase}, at {op.name}{op.module and f' in {op.module}'}.")
    if held.saved:
        notes.append(f"Autograd saves {format_bytes(held.saved)} for backward.")
    if held.reserved is not None:
        notes.append(f"The GPU's caching allocator reserves {format_bytes(held.reserved)}.")
    return Group(table, *map(plain, notes))
