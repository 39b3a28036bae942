"""A profile's modules as a tree in which repeated layers are folded."""

import dataclasses
import functools
import itertools
import re
import string
from collections.abc import Hashable, Iterator, Mapping, Sequence

from torchtailor.errors import InputError
from torchtailor.records.profile import ModuleCost

MAX_DEPTH = 100
"""Modules nested deeper are shown as children of their ancestor at this level."""

_NUMBERED = re.compile(r"(.*?)(\d{1,9})", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Node:
    """One module, or several alike that stand for each other."""

    label: str
    """Relative to the parent, like `mlp` or `layers.0-31`."""
    costs: tuple[ModuleCost, ...]
    """Of every module that the node stands for, through folded ancestors too."""
    children: tuple["Node", ...]
    repeats: int = 1

    def walk(self, depth: int, above: tuple["Node", ...] = ()) -> Iterator[tuple["Node", ...]]:
        """The path to each node down to `depth` levels below this one, parents first."""
        path = (*above, self)
        yield path
        for child in self.children if depth else ():
            yield from child.walk(depth - 1, path)

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for modules alike in structure and size. Backward costs and saved bytes may differ."""
        cost = self.costs[0]
        inside = tuple((child.label, child.signature) for child in self.children)
        return cost.kind, cost.params, cost.calls, cost.macs.forward, cost.output_shapes[:1], inside


def fold(modules: Mapping[str, ModuleCost]) -> Node:
    children: dict[str, list[str]] = {name: [] for name in modules}
    for name in filter(None, modules):
        parent = ".".join(name.split(".")[:-1][:MAX_DEPTH])
        while parent and parent not in modules:
            parent = parent.rpartition(".")[0]
        children[parent].append(name)

    def build(name: str, parent: str) -> Node:
        built = (build(child, name) for child in children[name])
        below = _fold_siblings([node for node in built if not _is_idle(node)])
        label = name.removeprefix(f"{parent}.")
        return Node(label, (modules[name],), tuple(map(_skip_container, below)))

    return build("", "")


def any_layer(name: str) -> str:
    """`layers.*.mlp` for `layers.7.mlp`."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def check_depth(depth: object) -> None:
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise InputError(f"depth must be a whole number from 0, not {depth!r}.")


def _is_idle(node: Node) -> bool:
    cost = node.costs[0]
    return not (cost.calls or cost.params or cost.flops.total or cost.saved or node.children)


def _skip_container(node: Node) -> Node:
    """A list of equal layers needs no row of its own: `layers` over `0-31` becomes `layers.0-31`."""
    if len(node.children) != 1 or node.repeats > 1:
        return node
    [child], cost = node.children, node.costs[0]
    inner = sum(each.flops.total for each in child.costs), sum(each.params for each in child.costs)
    if child.repeats == 1 or inner != (cost.flops.total, cost.params):
        return node
    return dataclasses.replace(child, label=f"{node.label}.{child.label}")


def _fold_siblings(siblings: Sequence[Node]) -> list[Node]:
    """Merge numbered siblings that are alike, whether they run in a row or alternate with others."""
    alike: dict[Hashable, dict[int, Node]] = {}
    for node in siblings:
        if numbered := _NUMBERED.fullmatch(node.label):
            alike.setdefault((numbered[1], node.signature), {})[int(numbered[2])] = node
    rows = {node.label: node for node in siblings}
    for group in alike.values():
        first, *others = nodes = list(group.values())
        prefix = first.label.rstrip(string.digits)
        # A pair like `norm1` and `norm2` plays two parts. Neighbours in a list are a repeated layer.
        if len(group) > 2 or (not prefix and max(group) - min(group) == 1):
            label = prefix + _ranges(sorted(group))
            rows[first.label] = dataclasses.replace(_merge(nodes), label=label, repeats=len(nodes))
            for node in others:
                del rows[node.label]
    return list(rows.values())


def _merge(alike: Sequence[Node]) -> Node:
    costs = tuple(cost for node in alike for cost in node.costs)
    children = tuple(map(_merge, zip(*(node.children for node in alike), strict=True)))
    return dataclasses.replace(alike[0], costs=costs, children=children)


def _ranges(numbers: Sequence[int]) -> str:
    """`0-31`, `0,2,..,30` or `0-4,6-10`."""
    steps = {after - before for before, after in itertools.pairwise(numbers)}
    if len(steps) == 1 and steps != {1} and len(numbers) > 4:
        return f"{numbers[0]},{numbers[1]},..,{numbers[-1]}"
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    ]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(parts if len(parts) <= 4 else [*parts[:2], "..", parts[-1]])
