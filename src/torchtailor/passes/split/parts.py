"""From runs of nodes to the records of parts: what crosses their boundaries, and what they cost."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from torchtailor._torch.schema import Op
from torchtailor.graph.behaviour import module_behaviour
from torchtailor.passes.split.facts import Fact, Facts
from torchtailor.passes.split.placement import Placement
from torchtailor.passes.split.support import Names
from torchtailor.records.split import Crossing, Part

# A host's link to a card, about PCIe 4.0 x16, and the cost of starting one copy and waiting for it.
_HOST_LINK_BYTES_PER_SECOND = 25e9
_SECONDS_PER_TRANSFER = 10e-6


class Stage(NamedTuple):
    accelerated: bool
    nodes: list[fx.Node]


class PartReporter:
    """Makes the record of each part of a split.

    `accelerator` has the nodes' costs there, where a device was named.
    """

    def __init__(self, placement: Placement, names: Names, accelerator: Facts | None) -> None:
        self.placement, self.names, self.accelerator = placement, names, accelerator
        self.reader_counts = Counter(read for node in placement.nodes for read in placement.reads(node))
        self.reader_counts.update(placement.returned)
        self._position = {node: number for number, node in enumerate(placement.facts)}

    def parts(self, stages: Sequence[Stage]) -> tuple[Part, ...]:
        return tuple(self._part(number, stage) for number, stage in enumerate(stages))

    def is_stateful(self, node: fx.Node) -> bool:
        if isinstance(node.target, Op) and node.target.namespace != "aten":
            return torch.Tag.nondeterministic_seeded in node.target.tags  # A back end calls it as it is.
        if node.op != "call_module":
            return self.placement.effects.is_random(node)
        module = self.names.modules[str(node.target)]
        behaviour = module_behaviour(node, module)
        return (behaviour.random or behaviour.writes_own_state) and any(m.training for m in module.modules())

    def _part(self, number: int, stage: Stage) -> Part:
        placement, (accelerated, nodes) = self.placement, stage
        occupancy = Occupancy(self, accelerated)
        for node in nodes:
            occupancy.add(node)
        inputs = sorted(occupancy.inputs, key=self._position.__getitem__)
        outputs = [node for node in nodes if occupancy.readers_left[node]]
        written = self._written(nodes, inputs) if accelerated else []
        ops = [node for node in nodes if not placement.is_unpacking(node)]
        seconds = sum(occupancy.facts[node].cost.seconds for node in nodes)
        if accelerated and self.accelerator:
            seconds += sum(_transfer_seconds(placement.facts[node]) for node in (*inputs, *outputs, *written))
        return Part(
            name=f"_run_on_{'acc' if accelerated else 'cpu'}_{number}",
            accelerated=accelerated,
            nodes=tuple(node.name for node in placement.with_carried(nodes)),
            ops=dict(Counter(map(self.names.op, ops))),
            modules=(self.names.module(ops[0]), self.names.module(ops[-1])),
            inputs=tuple(_crossing(node, placement.facts[node]) for node in inputs),
            outputs=tuple(_crossing(node, placement.facts[node]) for node in outputs),
            written=tuple(node.name for node in written),
            stateful=any(map(self.is_stateful, ops)),
            flops=sum(placement.facts[node].cost.flops for node in nodes),
            weight_bytes=occupancy.weight_bytes,
            memory=occupancy.total,
            seconds=seconds,
        )

    def _written(self, nodes: list[fx.Node], inputs: list[fx.Node]) -> list[fx.Node]:
        shared, effects = self.placement.shared_memory.intersection(inputs), self.placement.effects
        if not shared:
            return []
        groups = {effects.group(target) for node in nodes for target in effects.writes(node)}
        return [node for node in inputs if node in shared and effects.group(node) in groups]


class Occupancy:
    """The memory of a part that grows node by node."""

    def __init__(self, reporter: PartReporter, accelerated: bool) -> None:
        self._placement, self._reader_counts = reporter.placement, reporter.reader_counts
        self.facts = (accelerated and reporter.accelerator) or reporter.placement.facts
        self.inputs: set[fx.Node] = set()
        self.readers_left: dict[fx.Node, int] = {}
        self.weight_bytes = self._input_bytes = self._live = self._highest = 0
        self._weights: set[object] = set()
        self._held: dict[Hashable, int] = {}
        self._holders: dict[Hashable, int] = {}

    @property
    def total(self) -> int:
        return self.weight_bytes + self._input_bytes + self._highest

    def add(self, node: fx.Node) -> None:
        fact, group = self.facts[node], self._placement.effects.group(node)
        for holder in (node, *(a for a in node.all_input_nodes if a in self._placement.carried)):
            if self.facts[holder].weights and holder.target not in self._weights:
                self._weights.add(holder.target)
                self.weight_bytes += self.facts[holder].weights
        self._highest = max(self._highest, self._live + fact.cost.highest)
        self._live += fact.cost.allocated
        self._held[group] = self._held.get(group, 0) + fact.cost.allocated
        self.readers_left[node] = readers = self._reader_counts[node]
        self._hold(group, readers)
        for read in self._placement.reads(node):
            if read in self.readers_left:
                self.readers_left[read] -= 1
                self._hold(self._placement.effects.group(read), -1)
            elif read not in self.inputs:
                self.inputs.add(read)
                self._input_bytes += _bytes(self.facts[read])

    def _hold(self, group: Hashable, change: int) -> None:
        holders = self._holders[group] = self._holders.get(group, 0) + change
        if not holders:
            self._live -= self._held.pop(group, 0)


def _bytes(fact: Fact) -> int:
    return int(fact.value.nbytes) if fact.is_tensor else 0


def _transfer_seconds(fact: Fact) -> float:
    return _SECONDS_PER_TRANSFER + _bytes(fact) / _HOST_LINK_BYTES_PER_SECOND


def _crossing(node: fx.Node, fact: Fact) -> Crossing:
    if not fact.is_tensor:  # Only an argument or a result of the whole model, at a CPU part.
        return Crossing(node.name, (), (), "object", 0)
    shape, strides, dtype, nbytes = fact.value
    return Crossing(node.name, shape, strides, str(dtype).removeprefix("torch."), nbytes)
