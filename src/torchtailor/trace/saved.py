"""What autograd keeps for backward in a real run.

It is read from the graph. Saved-tensor hooks would displace the user's own, and `torch.func` refuses them.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torchtailor._torch.autograd import next_node_number, node_number
from torchtailor._torch.live import has_storage, is_attached, is_python_node, saved_by
from torchtailor._torch.storage import dense_parts
from torchtailor.ops.call import tensors_in
from torchtailor.trace.attribution import Scope
from torchtailor.trace.ledger import Block
from torchtailor.trace.live_attribution import LiveAttribution
from torchtailor.trace.live_ledger import LiveLedger


class SavedTensors:
    def __init__(
        self, ledger: LiveLedger, attribution: LiveAttribution, before_node: Callable[..., None]
    ) -> None:
        """`before_node` is called before each node that is Python code, which may take time without ops."""
        self._ledger, self._attribution, self._before_node = ledger, attribution, before_node
        self._numbers = range(0)
        self._visited: set[int] = set()
        self._savers: dict[Block, tuple[int, Scope]] = {}
        self._newest = -1, Block(0, "activations")
        self._candidates: list[Block] = []
        self._most: dict[Block, Scope] = {}
        self._hooks: list[RemovableHandle] = []

    def begin_step(self) -> None:
        self._numbers = range(next_node_number(), 1 << 62)

    def visit(self, nodes: Iterable[Any]) -> None:
        """Take in these nodes, and those of this step that they lead to."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node is None or (number := node_number(node)) in self._visited or number not in self._numbers:
                continue
            self._visited.add(number)
            pending += [edge[0] for edge in node.next_functions]
            if is_python_node(node):
                self._hooks.append(node.register_prehook(self._before_node))
            for tensor in tensors_in(saved_by(node)):
                self._note(tensor, number, node)

    def _note(self, tensor: Tensor, number: int, node: Any) -> None:
        for part in filter(has_storage, dense_parts(tensor)):
            storage = part.untyped_storage()
            # A scalar that no op has seen as a tensor is a Python number.
            block = self._ledger.use(storage) if part.dim() else self._ledger.find(storage)
            if block is None or block.kind in ("parameters", "buffers"):
                continue
            if block not in self._savers or number < self._savers[block][0]:
                self._savers[block] = number, self._attribution.maker_of(node)
            if block.scope and number > self._newest[0]:
                self._newest = number, block

    def begin_forward(self) -> None:
        """Close the account of a graph that was dropped without a backward pass."""
        if self._savers and not self._newest[1].is_alive:
            self._conclude()

    def begin_backward(self) -> None:
        self._numbers = range(self._numbers.start, next_node_number())  # a recomputation's are not kept
        self._savers = {block: saver for block, saver in self._savers.items() if block.is_alive}
        self._candidates = [block for block in self._ledger.alive() if block.kind == "activations"]

    def end_backward(self) -> None:
        # What died with the graph was kept by it too, on a custom Function's context or in a closure.
        for block in self._candidates:
            if block.scope and not block.is_alive:
                self._savers.setdefault(block, (0, block.scope))
        self._numbers, self._candidates = range(self._numbers.start, 1 << 62), []
        self._conclude()

    def most(self) -> dict[Block, Scope]:
        """The largest set that was kept at once, and which module first had each block kept."""
        now = {block: scope for block, (_, scope) in self._savers.items() if scope.owners}
        return max(self._most, now, key=bytes_in)

    def clear(self) -> None:
        self._most = {}
        self._savers = {block: saver for block, saver in self._savers.items() if block.is_alive}
        self._visited.clear()
        self._hooks = [hook for hook in self._hooks if is_attached(hook)]

    def _conclude(self) -> None:
        self._most, self._savers = self.most(), {}
        self._visited.clear()

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def bytes_in(blocks: Iterable[Block]) -> int:
    return sum(block.nbytes for block in blocks)
