"""When each storage of a graph is made and when it can be freed."""

import itertools
from dataclasses import dataclass

from torch import Tensor
from torch.fx import GraphModule, Node

from torchtailor._torch.export import storage_key
from torchtailor.errors import InputError
from torchtailor.ops.call import tensors_in


@dataclass
class Storage:
    nbytes: int
    """0 where the size depends on values."""
    maker: Node
    last_user: Node
    """The last node that takes it or any view of it; the maker if none does."""

    @property
    def external(self) -> bool:
        """An input, a weight or a constant, which outlives the graph."""
        return self.maker.op in ("placeholder", "get_attr")


class Liveness:
    """Of a forward pass without autograd, from the example values. Kernels' scratch is not in it: it shows
    where the memory is, and an estimate of the model says how much."""

    def __init__(self, graph_module: GraphModule) -> None:
        nodes = list(graph_module.graph.nodes)
        self._position = {node: index for index, node in enumerate(nodes)}
        self._of: dict[Node, list[Storage]] = {}
        known: dict[int, Storage] = {}
        for node in nodes:
            for argument in node.all_input_nodes:
                for storage in self._of[argument]:
                    storage.last_user = node
            tensors = {storage_key(tensor): tensor for tensor in tensors_in(node.meta.get("val"))}
            self._of[node] = [
                known.setdefault(k, Storage(_nbytes(t), node, node)) for k, t in tensors.items()
            ]
        if not known and any(node.op.startswith("call") for node in nodes):
            raise InputError("This graph has no example values. Make it with export or make_fx.")
        self.storages = list(known.values())
        changes = [0] * (len(nodes) + 1)
        for storage in self.storages:
            if not storage.external:
                changes[self._position[storage.maker]] += storage.nbytes
                changes[self._position[storage.last_user] + 1] -= storage.nbytes
        self.live: dict[Node, int] = dict(zip(nodes, itertools.accumulate(changes), strict=False))
        """The bytes that the graph has made and still holds while each node runs, its result included."""

    @property
    def peak(self) -> Node:
        return max(self.live, key=self.live.__getitem__)

    def of(self, node: Node) -> list[Storage]:
        """The storages of the node's value."""
        return self._of[node]

    def alive_at(self, node: Node) -> list[Storage]:
        """The storages behind `live[node]`."""
        at = self._position
        return [s for s in self.storages if not s.external and at[s.maker] <= at[node] <= at[s.last_user]]


def _nbytes(tensor: Tensor) -> int:
    size = tensor.untyped_storage().nbytes()
    return size if type(size) is int else 0
