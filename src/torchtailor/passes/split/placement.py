"""Which nodes must share a part, and which must stay on the CPU.

An accelerator may have its own memory: a part then gets copies of its inputs, and returns copies.
Order alone keeps a write right if nothing older than it is read afterwards. Otherwise the views and writes of
that memory either all share one part, which hands back what it changed, or else all stay on the CPU.
"""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.fx import Node

from torchtailor._torch.schema import Op, OpPacket
from torchtailor._torch.splitting import reshapes_in_place
from torchtailor.graph.effects import Effects
from torchtailor.passes.split.facts import Facts, layouts_in
from torchtailor.passes.split.partition import Edge, TensorUse, Units, contract

_SIZE_QUERIES = frozenset({"size", "sym_size", "dim", "numel", "sym_numel", "len", "getattr"})


def _short_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def asks_for_size(node: Node) -> bool:
    return _short_name(node) in _SIZE_QUERIES


class Placement:
    """Which part each node of a graph runs in.

    `nodes` get a part each. `carried` ones, weights and sizes, are repeated in the parts that use them.
    """

    def __init__(self, facts: Facts, effects: Effects, output: Node) -> None:
        self.facts, self.effects, self._output = facts, effects, output
        self.carried: dict[Node, tuple[Node, ...]] = {}
        """With the values that each needs from other nodes."""
        self.nodes: list[Node] = []
        arguments: set[Node] = set()
        for node in facts:
            if node.op == "placeholder" or self._is_item_of(node, arguments):
                arguments.add(node)
            elif self._can_be_carried(node):
                self.carried[node] = self.reads(node)
            elif node.op != "get_attr":
                self.nodes.append(node)
        self.index = {node: index for index, node in enumerate(self.nodes)}
        self.results = output.all_input_nodes
        self.returned = set(self.reads(output))
        self.reasons: dict[Node, str] = {}
        """Why a node stays on the CPU."""
        self.shared_memory: set[Node] = set()
        """Values whose changes others see through an older alias."""

    def reads(self, node: Node) -> tuple[Node, ...]:
        """The values that must reach the node's part."""
        arguments = node.all_input_nodes
        if not any(argument in self.carried for argument in arguments):
            return tuple(arguments)
        return tuple(dict.fromkeys(read for a in arguments for read in self.carried.get(a, (a,))))

    def with_carried(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes, each after the carried ones that it needs."""
        ordered: dict[Node, None] = {}
        pending = list(nodes)[::-1]
        while pending:
            missing = [a for a in pending[-1].all_input_nodes if a in self.carried and a not in ordered]
            if missing:
                pending += missing[::-1]
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    def is_unpacking(self, node: Node) -> bool:
        """Whether it only takes an item of a tuple that an op returned, and so is no op of its own."""
        whole = node.args[0] if node.target in (operator.getitem, getattr) else None
        return isinstance(whole, Node) and whole.op.startswith("call") and not self.facts[whole].is_tensor

    def refuse(self, nodes: Iterable[Node], reason: str) -> None:
        for node in nodes:
            self.reasons.setdefault(node, reason)

    def settle(self, pinned: Iterable[Sequence[Node]]) -> Units:
        """Form the units. After this, a unit is on the CPU if and only if its nodes have reasons."""
        self._refuse_for_boundaries()
        edges = self._edges()
        ties = [*self._non_tensor_ties(), *(tie for group in pinned for tie in self._chain(group))]
        wanted = list(self._entangled())
        units = contract(
            len(self.nodes), edges, ties + [tie for group in wanted for tie in self._chain(group)]
        )
        refused = {units.of_node[self.index[node]] for node in self.reasons if node in self.index}
        kept = [group for group in wanted if units.of_node[self.index[group[0]]] not in refused]
        if len(kept) < len(wanted):
            for group in wanted:
                if units.of_node[self.index[group[0]]] in refused:
                    self.refuse(
                        group, "its memory is also written or viewed where the accelerator cannot follow"
                    )
            units = contract(
                len(self.nodes), edges, ties + [tie for group in kept for tie in self._chain(group)]
            )
        for members in units.members:
            if culprit := next((self.nodes[m] for m in members if self.nodes[m] in self.reasons), None):
                self.refuse(map(self.nodes.__getitem__, members), f"it cannot be parted from {culprit.name}")
        return units

    def values(self, units: Units) -> list[TensorUse]:
        readers: dict[Node, set[int]] = {node: set() for node in self.facts}
        for node, unit in zip(self.nodes, units.of_node, strict=True):
            for read in self.reads(node):
                readers[read].add(unit)
        producers = dict(zip(self.nodes, units.of_node, strict=True))
        return [
            TensorUse(
                self.facts[node].value.nbytes, producers.get(node), frozenset(found), node in self.returned
            )
            for node, found in readers.items()
            if self.facts[node].is_tensor and node not in self.carried
        ]

    def _is_item_of(self, node: Node, arguments: set[Node]) -> bool:
        """Taking a tensor out of a list or a dict of the caller's is no work for a part."""
        if node.target not in (operator.getitem, getattr) or node.op != "call_function":
            return False
        whole = node.args[0]
        if not (isinstance(whole, Node) and whole in arguments and node.all_input_nodes == [whole]):
            return False
        return not self.facts[whole].is_tensor and not self.effects.writers(whole)

    def _can_be_carried(self, node: Node) -> bool:
        if node.op == "get_attr":
            return not self.effects.writers(node)
        fact = self.facts[node]
        if fact.is_tensor or node.op not in ("call_function", "call_method") or layouts_in(fact.value):
            return False
        if not (node.users and self.effects.is_pure(node)):
            return False
        if asks_for_size(node):
            return all(self._has_fixed_shape(argument) for argument in node.all_input_nodes)
        return all(a in self.carried and not layouts_in(self.facts[a].value) for a in node.all_input_nodes)

    def _has_fixed_shape(self, node: Node) -> bool:
        return (self.facts[node].is_tensor or node in self.carried) and not self.effects.is_written(node)

    def _refuse_for_boundaries(self) -> None:
        facts = self.facts
        for node in self.nodes:
            if node in self.returned and not facts[node].is_tensor:
                self.refuse([node], "the model returns its value, which is no tensor")
            for read in self.reads(node):
                if not facts[read].is_tensor and read not in self.index:
                    self.refuse([node], f"it takes {read.name}, which is no tensor")
        for node in self.carried:
            if node in self.reasons:
                self.refuse(node.users, f"it needs {node.name}, which is not supported")

    def _edges(self) -> list[Edge]:
        index, after = self.index, self.effects.after
        edges = []
        for end, node in enumerate(self.nodes):
            edges += [(index[start], end) for start in (*self.reads(node), *after[node]) if start in index]
        return edges

    def _non_tensor_ties(self) -> Iterator[Edge]:
        for end, node in enumerate(self.nodes):
            for read in self.reads(node):
                if not self.facts[read].is_tensor and read in self.index:
                    yield self.index[read], end

    def _chain(self, nodes: Iterable[Node]) -> Iterator[Edge]:
        return itertools.pairwise(self.index[node] for node in nodes if node in self.index)

    def _entangled(self) -> Iterator[list[Node]]:
        """The views and writes of each memory for which order is not enough."""
        effects = self.effects
        position = {node: number for number, node in enumerate((*self.facts, self._output))}
        suspects = (n for n in self.facts if effects.writers(n) or _short_name(n).startswith("as_strided"))
        for sample in {effects.group(node): node for node in suspects}.values():
            members = [node for node in effects.aliases(sample) if node in self.facts]
            writers = [node for node in effects.writers(sample) if node in self.index]
            is_raw = any(_short_name(node).startswith("as_strided") for node in members)
            if not is_raw and not effects.is_external(sample) and self._is_linear(members, writers, position):
                continue
            self.shared_memory.update(members)
            views = [n for n in members if n in self.index and effects.bases(n) and not self.is_unpacking(n)]
            outside = [node for node in members if node.op in ("placeholder", "get_attr")]
            can_be_copied = all(not is_raw and self._is_dense(node) for node in outside) and len(outside) < 2
            if not can_be_copied or any(map(_changes_layout, writers)):
                self.refuse((*views, *writers), "a copy of its tensor would not behave like the original")
            elif views or writers:
                yield [*views, *writers]

    def _is_dense(self, node: Node) -> bool:
        return all(layout.is_dense for layout in layouts_in(self.facts[node].value))

    def _is_linear(self, members: list[Node], writers: list[Node], position: dict[Node, int]) -> bool:
        """Whether each write is seen only through its own result."""
        writes, group = [position[writer] for writer in writers], set(members)
        for member in members:
            last_use = max((position.get(user, 0) for user in member.users), default=0)
            if bisect.bisect_right(writes, position[member]) < bisect.bisect_left(writes, last_use):
                return False
        return all(len(group.intersection(writer.all_input_nodes)) == 1 for writer in writers)


def _changes_layout(node: Node) -> bool:
    if isinstance(node.target, Op):
        return reshapes_in_place(node.target)
    overloads = getattr(torch.ops.aten, _short_name(node), None) if node.op != "call_module" else None
    return isinstance(overloads, OpPacket) and any(
        reshapes_in_place(getattr(overloads, name)) for name in overloads.overloads()
    )
