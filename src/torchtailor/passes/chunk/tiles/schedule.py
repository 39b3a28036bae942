"""Which steps share a sweep over the tiles, and in what order all run, given the tensors that are kept.

A kept tensor is made in the earliest sweep that can make it, and later sweeps read it. Any other tiled tensor
never exists whole: each sweep that needs it computes it again from kept ones.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from torchtailor.ops.dimensions import Axis
from torchtailor.passes.chunk.liveness import have_one_layout
from torchtailor.passes.chunk.tiles.steps import Step, Steps


class Sweep(NamedTuple):
    """One loop over tiles."""

    members: tuple[Step, ...]
    targets: tuple[Step, ...]
    """The members whose values it makes whole."""
    reads: tuple[Step, ...]


Item = Step | Sweep


def reads(item: Item) -> Sequence[Step]:
    return item.reads if isinstance(item, Sweep) else item.operands


def makes(item: Item) -> Sequence[Step]:
    return item.targets if isinstance(item, Sweep) else (item,)


def depths(steps: Steps, kept: Collection[Step]) -> dict[Step, int]:
    """Count the sweeps that must end before each step can run. A sum shares the sweep of what it adds up."""
    depth: dict[Step, int] = defaultdict(int)
    for step in steps.all:
        found = 0
        for each in step.operands + step.after:
            own = depth[each] + (each in kept and not (step.reduces and each in step.piped))
            found = own if own > found else found
        depth[step] = found
    return depth


def schedule(steps: Steps, kept: Collection[Step]) -> list[Item]:
    """`kept` includes the steps that are `forced`."""
    depth, order = depths(steps, kept), {step: index for index, step in enumerate(steps.all)}
    by_depth: dict[int, set[Step]] = defaultdict(set)
    for step in kept:
        by_depth[depth[step]].add(step)
    sweep_of: dict[Step, Sweep] = {}
    for targets in by_depth.values():
        for group in _linked(targets, kept):
            members = tuple(sorted(group, key=order.__getitem__))
            wholes = dict.fromkeys(each for step in members for each in step.operands if each not in group)
            sweep = Sweep(members, tuple(step for step in members if step in kept), tuple(wholes))
            sweep_of.update(dict.fromkeys(sweep.targets, sweep))
    items: list[Item] = []
    done: set[Step] = set()
    for step in steps.all:
        sweep = sweep_of.get(step)  # type: ignore[assignment]
        pending = [step] if not step.merge or (sweep and step is sweep.targets[-1]) else []
        while pending:
            item = sweep_of.get(pending[-1]) or pending[-1]
            if pending[-1] not in done:
                if missing := [each for each in _awaited(item) if each.position >= 0 and each not in done]:
                    pending += reversed(missing)
                    continue
                items.append(item)
                done.update(makes(item))
            pending.pop()
    return items


def _awaited(item: Item) -> Sequence[Step]:
    if isinstance(item, Sweep):
        return [*item.reads, *(each for step in item.members for each in step.after)]
    return item.operands + item.after


def _linked(targets: Collection[Step], kept: Collection[Step]) -> list[set[Step]]:
    """Return the steps that the targets need, in groups that share none."""
    groups: list[set[Step]] = []
    for target in targets:
        group, pending = {target}, [target]
        while pending:
            for each in pending.pop().operands:
                if each.merge and each not in group and (each not in kept or each in targets):
                    group.add(each)
                    pending.append(each)
        apart = [other for other in groups if group.isdisjoint(other)]
        groups = [*apart, group.union(*(other for other in groups if not group.isdisjoint(other)))]
    return groups


class Overwrites:
    """Finds the inputs that a sweep may write its results over, in a pass without gradients."""

    def __init__(self, steps: Steps) -> None:
        graph, effects = steps.graph, steps.graph.effects
        self._outputs = steps.outputs
        self._group: dict[Step, Hashable] = {step: effects.group(node) for node, step in steps.of.items()}
        # A submodule may keep what it takes or returns.
        shown = {each for node in graph.barriers for each in (node, *node.all_input_nodes)}
        self._shared = {effects.group(node) for node in (*graph.placeholders, *shown)}

    def of(self, items: Sequence[Item]) -> list[dict[Step, Step]]:
        """For each item, map some of its targets to the input whose memory they take over."""
        group = self._group.get
        last = {group(each): index for index, item in enumerate(items) for each in reads(item)}
        last |= dict.fromkeys((None, *self._shared, *map(group, self._outputs)), -1)
        found: list[dict[Step, Step]] = [{} for _ in items]
        for index, item in enumerate(items):
            if isinstance(item, Sweep):
                groups = [group(each) for each in item.reads]
                spare = [s for s in item.reads if last[group(s)] == index and groups.count(group(s)) == 1]
                for target in item.targets:
                    if source := next((s for s in spare if _can_replace(item, target, s)), None):
                        found[index][target] = source
                        spare.remove(source)
        return found


def _can_replace(sweep: Sweep, target: Step, source: Step) -> bool:
    merge = target.merge
    if not (isinstance(merge, Axis) and target.nbytes == source.nbytes):
        return False
    pairs = (pair for step in sweep.members for pair in zip(step.operands, step.axes, strict=True))
    axes = (axis for each, axis in pairs if each is source)
    return have_one_layout(source.example, target.example) and all(
        axis and axis.dim == merge.dim for axis in axes
    )
