"""`--batch max` and `--seq max`."""

import contextlib
import dataclasses
import io
import re
from typing import Annotated, Any

from typer import Option

import torchtailor
from torchtailor.cli.options import StepOptions
from torchtailor.cli.streams import foreign_output_to_stderr, tell
from torchtailor.errors import InputError
from torchtailor.records.profile import ProfileRecord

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
        sizes = {"batch": self.batch, "seq": self.seq}
        sought = [name for name, text in sizes.items() if text is not None and text.lower() == "max"]
        if len(sought) > 1:
            raise InputError("Only one of --batch and --seq can be max. Give the other a number.")
        numbers = {name: 1 if name in sought else _number(name, text) for name, text in sizes.items()}
        options = StepOptions(**{**vars(self), **numbers})
        return _largest(options, sought[0], budget, keywords) if sought else options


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
