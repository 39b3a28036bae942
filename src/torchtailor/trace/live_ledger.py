"""The ledger of a real run, which has no end and whose storages can change size."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from torchtailor._torch.live import has_storage
from torchtailor._torch.storage import bytes_held, dense_parts, storage_key
from torchtailor.trace.attribution import Scope
from torchtailor.trace.ledger import Block, Kind, Ledger


class LiveLedger(Ledger):
    """It counts the memory of one device."""

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self.sees_all = True
        """False once compiled code has run: a storage that we did not see allocated may then be new."""
        self._place = place
        self._met: list[int] = []
        self._carried = 0

    def use(self, storage: UntypedStorage, kind: Kind = "inputs") -> Block:
        """A stranger counts from now on, since a loader's worker may just have made it. See `read`."""
        block = self.find(storage)
        if block is not None:
            return block
        if storage.device != self._place:
            return Block(0, kind)
        if self.sees_all:
            self._met.append(len(self.events))
        block = Block(bytes_held(storage), kind if self.sees_all else "activations")
        self.events.append((block, block.nbytes))
        self.watch(storage, block)
        return block

    def allocate(self, storage: UntypedStorage, kind: Kind, scope: Scope, op: int) -> None:
        if entry := self._alive.get(storage_key(storage)):
            if entry[0].nbytes != bytes_held(storage):
                self.resize(storage)
        elif storage.device == self._place:
            super().allocate(storage, kind, scope, op)

    def label(self, tensors: Iterable[Tensor], kind: Kind, *, are_old: bool = False) -> None:
        """Say what these tensors are. If they `are_old`, any that we have not met were there all along."""
        for tensor in tensors:
            for part in (
                () if torch.nn.parameter.is_lazy(tensor) else filter(has_storage, dense_parts(tensor))
            ):
                storage = part.untyped_storage()
                if storage.device == self._place:
                    (Ledger.use(self, storage) if are_old else self.use(storage)).kind = kind

    def label_inputs(self, tensors: Iterable[Tensor]) -> None:
        """A batch that the loop made would pass for activations."""
        parts = (part for tensor in tensors if tensor.grad_fn is None for part in dense_parts(tensor))
        for part in filter(has_storage, parts):
            block = self.use(part.untyped_storage())
            block.kind = "inputs" if block.kind in ("activations", "temporary") else block.kind

    def read(self) -> tuple[Ledger, list[Block]]:
        """A copy of the events so far, and the residents that were not known at the last `clear`."""
        past = Ledger()
        past.events, past.residents = self.events.copy(), self.residents.copy()
        for index in self._met:
            block = past.events[index][0]
            if block.is_alive:  # no passing batch, then
                past.events[index] = block, 0
                past.residents.append(block)
        return past, past.residents[self._carried :]

    def clear(self, past: Ledger) -> None:
        """Forget the events that were read. What they left alive is resident from here on."""
        self.withdraw_reuse()
        del self.events[: len(past.events)]  # another thread may have released something since
        self.residents, self._met = past.blocks_after(len(past.events)), []
        self._carried, self.sees_all = len(self.residents), True
