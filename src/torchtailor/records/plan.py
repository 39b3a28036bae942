"""What every kind of plan has in common."""

from dataclasses import dataclass

from torchtailor.records.profile import ProfileRecord


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """The structure of a model, without its values or its device."""

    modules: dict[str, str]
    """Class names, by module name; the model itself is `""`."""
    tensors: dict[str, str]
    """Parameters and persistent buffers, each like `8x4:float32` or `tied to embed.weight`."""


@dataclass(frozen=True, repr=False)
class PlanRecord:
    """The data that all plans have. Each pass adds its own in a subclass."""

    model: Fingerprint
    before: ProfileRecord
    after: ProfileRecord


@dataclass(frozen=True, slots=True)
class Verification:
    """What a real run of a plan gave. Errors are the largest absolute differences from the original."""

    output_error: float
    gradient_error: float
    buffer_error: float
    peak: int
    """The most bytes alive at once, everything included, by the allocator's own count."""
