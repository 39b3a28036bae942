"""The report that a `Profiler` prints, with the parts that DeepSpeed's settings choose among."""

from rich.console import RenderableType

from torchtailor.records.profile import ProfileRecord
from torchtailor.report import measured, sections
from torchtailor.report.terminal import stack
from torchtailor.report.tree import MAX_DEPTH
from torchtailor.report.verdict import profile_lead


def loop_view(profile: ProfileRecord, depth: int | None, top: int, detailed: bool) -> RenderableType:
    levels = MAX_DEPTH + 1 if depth is None else depth
    return stack(
        [
            profile_lead(profile),
            sections.heading(profile),
            sections.totals(profile),
            measured.rates(profile),
            measured.ranks(profile),
            sections.memory(profile),
            measured.top_by_depth(profile, depth, top),
            measured.shares(profile, levels) if detailed else None,
            measured.latencies(profile, levels) if detailed else None,
        ]
    )
