"""Read back any saved result."""

import dataclasses
import pkgutil
from typing import Any

from torchtailor.errors import InputError
from torchtailor.records.files import StrPath, read_json
from torchtailor.records.plan import PlanRecord
from torchtailor.report.profile import Profile

# Each class has a `FORMAT`. It is imported on demand: a plan needs torch, and a profile does not.
_CLASSES = {
    "checkpoint-plan": "torchtailor.passes.checkpoint.plan:CheckpointPlan",
    "fit-plan": "torchtailor.passes.fit.plan:FitPlan",
    "profile": "torchtailor.report.profile:Profile",
    "shard-plan": "torchtailor.passes.shard.plan:ShardPlan",
    "standard-plan": "torchtailor.passes.shard.standard.plan:StandardPlan",
    "split-plan": "torchtailor.passes.split.plan:SplitPlan",
    "chunk-plan": "torchtailor.passes.chunk.plan:ChunkPlan",
}


def load(path: StrPath) -> Any:
    """Read the `Profile` or `Plan` that `save` wrote. No code from the file is run."""
    document = read_json(path)
    kind = document.get("kind")
    if not isinstance(kind, str) or kind not in _CLASSES:
        found = f"its kind is {kind!r}" if isinstance(kind, str) else 'it has no "kind"'
        raise InputError(
            f"{path} is not a torchtailor profile or plan: {found}. "
            "Give a file that `save` or `--json` wrote."
        )
    cls = pkgutil.resolve_name(_CLASSES[kind])
    result = cls.FORMAT.parse(cls, document, path)
    if isinstance(result, PlanRecord):
        result = dataclasses.replace(
            result, before=Profile._of(result.before), after=Profile._of(result.after)
        )
        try:
            str(result)  # Values of the right types may still make no sense, like pieces of no rows.
        except (ArithmeticError, LookupError) as error:
            raise InputError(f"{path} is a damaged {kind}: its figures lead to {error}.") from None
    return result
