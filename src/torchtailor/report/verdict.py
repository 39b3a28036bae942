"""Whether a step fits its GPU."""

from rich.console import RenderableType
from rich.text import Text

from torchtailor.records.profile import ProfileRecord
from torchtailor.report.terminal import plain
from torchtailor.units import format_bytes


def spare_bytes(profile: ProfileRecord) -> int | None:
    """What is left of the GPU's memory, negative if the step does not fit. `None` without a GPU."""
    capacity, reserved = profile.capacity, profile.memory.reserved
    return None if capacity is None or reserved is None else capacity.total - capacity.context - reserved


def fits(profile: ProfileRecord) -> bool:
    return (spare_bytes(profile) or 0) >= 0


def verdict(profile: ProfileRecord) -> RenderableType | None:
    capacity, spare = profile.capacity, spare_bytes(profile)
    if capacity is None or spare is None:
        return None
    device = profile.step.device
    beside_tensors = capacity.total - capacity.context - profile.memory.peak
    if spare < 0:
        headline, style = f"Does not fit on {device}: {format_bytes(-spare)} short.", "bold red"
        advice = (
            "Gaps between tensors make the difference: try PYTORCH_ALLOC_CONF=expandable_segments:True."
            if beside_tensors >= 0 and not capacity.is_expandable
            else "`torchtailor fit` may bring it within."
        )
    elif capacity.releases_cache:
        headline, style = f"Fits on {device}, but only just.", "bold yellow"
        advice = (
            f"The peak leaves {format_bytes(beside_tensors)}, and the allocator has to release its cache, "
            "which takes time."
        )
    else:
        headline, style, advice = f"Fits on {device}, with {format_bytes(spare)} to spare.", "bold green", ""
    room = f"Of its {format_bytes(capacity.total)}, CUDA itself takes about {format_bytes(capacity.context)}."
    return Text("\n").join([plain(headline, style), *map(plain, filter(None, (room, advice)))])
