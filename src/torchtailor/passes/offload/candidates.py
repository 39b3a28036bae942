"""Which weights may leave the device, as a trace shows, and the order in which to offload them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from torchtailor.passes.blocks import is_within
from torchtailor.passes.offload.places import FEWEST_BYTES
from torchtailor.profiling.step import Step
from torchtailor.profiling.summary import Trace
from torchtailor.records.offload import Fetch
from torchtailor.trace.weight_uses import WeightUse

_SHARE_AHEAD = 16  # two of a 32-layer model's blocks: one that is recomputed, and the next


class WeightGroup(NamedTuple):
    """The weights of some modules, which leave together since they are tied."""

    owners: tuple[str, ...]
    uses: tuple[WeightUse, ...]

    @property
    def nbytes(self) -> int:
        return sum(use.nbytes for use in self.uses)

    @property
    def first_op(self) -> float:
        return min((op for use in self.uses for op in use.users.values()), default=torch.inf)


def _tied(trace: Trace) -> list[WeightGroup]:
    groups: dict[WeightUse, WeightGroup] = {}
    for owner, own in trace.weights.items():
        uses = tuple(use for use in own if use.nbytes >= FEWEST_BYTES)
        joined = [*dict.fromkeys(groups[use] for use in uses if use in groups), WeightGroup((owner,), uses)]
        every = tuple(dict.fromkeys(use for group in joined for use in group.uses))
        merged = WeightGroup(tuple(name for group in joined for name in group.owners), every)
        groups |= dict.fromkeys(every, merged)
    return list(dict.fromkeys(groups.values()))


def movable_weights(step: Step, trace: Trace) -> list[WeightGroup]:
    """Return the weights that only a module around them reads, and nothing but an optimizer writes."""
    modules = dict(step.model.named_modules())

    def can_fetch(user: str, group: WeightGroup) -> bool:
        is_planned = any(is_within(user, entry) for entry in step.entry_names)
        is_python = not isinstance(modules.get(user), torch.jit.ScriptModule)
        return is_planned and is_python and any(is_within(owner, user) for owner in group.owners)

    def can_leave(group: WeightGroup) -> bool:
        users = {user for use in group.uses for user in use.users} or group.owners
        return not any(use.is_written for use in group.uses) and all(can_fetch(each, group) for each in users)

    return sorted(filter(can_leave, _tied(trace)), key=lambda group: group.first_op)


def missed_owners(trace: Trace) -> set[str]:
    return {owner for owner, uses in trace.weights.items() if any(use.is_missed for use in uses)}


def ahead_for(sizes: Collection[int]) -> int:
    """Return how many bytes to fetch early: enough for any of these but the few largest."""
    total, below = sum(sizes), 0
    for size in sorted(sizes):
        if 4 * (below := below + size) >= total:
            return max(size, total // _SHARE_AHEAD)
    return 0


def in_order_of_leaving(groups: list[WeightGroup], ahead: int) -> list[WeightGroup]:
    """Order them so that any first few are spread over the step, with work between their copies.

    Those that the step does not use go first. One too large to fetch early goes last.
    """

    def rank(position: int) -> tuple[bool, int, str]:
        group = groups[position]
        spread = f"{len(groups) - 1 - position:032b}"[::-1]
        return group.first_op < torch.inf, group.nbytes * (group.nbytes > ahead), spread

    return [groups[position] for position in sorted(range(len(groups)), key=rank)]


def window_of(groups: Iterable[WeightGroup], ahead: int) -> int:
    """Return about the most of these bytes that are on the device at once."""
    sizes = [group.nbytes for group in groups if group.first_op < torch.inf]
    return min(max(sizes, default=0) + ahead, sum(sizes))


def fetches_for(groups: Iterable[WeightGroup], trace: Trace) -> tuple[Fetch, ...]:
    owners: dict[str, list[str]] = defaultdict(list)
    first_ops: dict[str, float] = {}
    for group in groups:
        users = [pair for use in group.uses for pair in use.users.items()]
        for user, op in (*users, *((owner, torch.inf) for owner in group.owners)):
            owners[user] += [owner for owner in group.owners if is_within(owner, user)]
            first_ops[user] = min(op, first_ops.get(user, op))
    # By class, since a trace runs backward through only some of a stack's equal layers.
    uses = (use for own in trace.weights.values() for use in own if use.nbytes >= FEWEST_BYTES)
    in_backward = {trace.modules[user].kind for use in uses for user in use.users_in_backward}
    return tuple(
        Fetch(
            user, tuple(dict.fromkeys(owners[user])), op < torch.inf, trace.modules[user].kind in in_backward
        )
        for user, op in sorted(first_ops.items(), key=lambda pair: pair[1])
    )
