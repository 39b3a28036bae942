"""`--batch max` and `--seq max`."""

import contextlib
import dataclasses
import io
import math
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from typer import Option

import torchtailor
from torchtailor.cli.options import StepOptions
from torchtailor.cli.streams import foreign_output_to_stderr, tell
from torchtailor.errors import BudgetError, InputError, TailorError, TraceError
from torchtailor.records.plan import PlanRecord
from torchtailor.records.profile import ProfileRecord
from torchtailor.report.verdict import fits

Planned = TypeVar("Planned", bound=PlanRecord)

_FIRST_SIZES = {"batch": 2, "seq": 512}

Batch = Annotated[
    str | None,
    Option(metavar="N|max", help="Batch size of inferred inputs, or the largest that fits. Default: 1."),
]
Seq = Annotated[
    str | None,
    Option(
        metavar="N|max",
        help="Tokens, frames or samples in each inferred input, or the most that fit. Default: 512 tokens.",
    ),
]


@dataclasses.dataclass
class SearchOptions(StepOptions):
    """A step's options, of which one size may be `max`."""

    batch: Batch = None  # type: ignore[assignment]
    seq: Seq = None  # type: ignore[assignment]

    def settled(self, budget: int | None, **keywords: Any) -> StepOptions:
        """The same options, with numbers for sizes. `keywords` go to `estimate`."""
        options, sought = self.with_numbers()
        return _largest(options, sought, budget, keywords) if sought else options

    def with_numbers(self) -> tuple[StepOptions, str | None]:
        """Return the same options with 1 for `max`, and the name of that size."""
        sizes = {"batch": self.batch, "seq": self.seq}
        sought = [name for name, text in sizes.items() if text is not None and text.lower() == "max"]
        if len(sought) > 1:
            raise InputError("Only one of --batch and --seq can be max. Give the other a number.")
        numbers = {name: 1 if name in sought else _number(name, text) for name, text in sizes.items()}
        return StepOptions(**{**vars(self), **numbers}), next(iter(sought), None)


def _number(name: str, text: str | None) -> int | None:
    if text is not None and not re.fullmatch(r"0*[1-9][0-9]{0,15}", text):
        raise InputError(f"--{name} takes a whole number from 1, or max; not {text!r}.")
    return None if text is None else int(text)


def _largest(options: StepOptions, name: str, budget: int | None, keywords: dict[str, Any]) -> StepOptions:
    import torch

    from torchtailor.hardware.devices import resolve_device
    from torchtailor.profiling.max_size import largest_size

    def sized(size: int) -> StepOptions:
        return StepOptions(**{**vars(options), name: size})

    def profile_at(size: int) -> ProfileRecord:
        # The model is built anew, since a factory may depend on the size. The final step repeats any warning.
        with contextlib.redirect_stderr(io.StringIO()), sized(size).step() as step:
            profile: ProfileRecord = step.run(torchtailor.estimate, **keywords)
        return profile

    with foreign_output_to_stderr():
        size = largest_size(profile_at, budget, resolve_device(options.device, torch.device("cpu")))
    tell(f"The largest --{name} that fits is {size}.")
    return sized(size)


def largest_plan(
    options: StepOptions, name: str, keywords: dict[str, Any], plan_for: Callable[[StepOptions], Planned]
) -> Planned:
    """Return the plan for the largest size that `fit(**keywords)` brings within its budget, to 1%."""
    from torchtailor.passes.fit.outlook import least_share
    from torchtailor.profiling.size_search import largest_feasible

    def sized(size: int) -> StepOptions:
        return StepOptions(**{**vars(options), name: size})

    failures: dict[int, TailorError] = {}
    shares: list[float | None] = []

    def demand_of(size: int) -> float | None:
        """Infinite for a size that does not run, as one beyond the model's last position."""
        tell(f"Trying --{name} {size}.")
        try:
            with contextlib.redirect_stderr(io.StringIO()), sized(size).step() as step:
                # Once a size has needed a search, the next are near the limit, and their shares place it.
                shares.append(step.run(least_share, may_forecast=not any(shares), **keywords))
                return shares[-1]
        except (TraceError, InputError) as error:
            failures[size] = error
            return math.inf

    with foreign_output_to_stderr():
        size = largest_feasible(demand_of, _FIRST_SIZES[name])
    step = max(size // 100, 1)
    while True:  # the size may be only predicted to fit
        try:
            plan = plan_for(sized(size))
            if fits(plan.after) or keywords["budget"] is not None or size == 1:
                break
        except BudgetError:
            if size == 1:
                raise
        size, step = max(size - step, 1), 2 * step
    if failure := failures.get(size + 1):
        reason = str(failure).partition("\n")[0]
        tell(f"Warning: Memory is not the limit: size {size + 1:,} does not run. {reason}")
    tell(f"The largest --{name} that fits is {size}.")
    return plan
