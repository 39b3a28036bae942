"""Which storages are alive, and when."""

import itertools
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from torch import UntypedStorage

from torchtailor._torch.storage import storage_key
from torchtailor.trace.attribution import Scope

Kind = Literal["parameters", "buffers", "inputs", "gradients", "optimizer", "activations", "temporary"]


@dataclass(eq=False, slots=True)
class Block:
    """The memory of one storage, or of one kernel's scratch."""

    nbytes: int
    kind: Kind
    scope: Scope | None = None
    """Where it was allocated; `None` if it is older than the step."""
    op: int | None = None
    """The index of the op that allocated it."""
    is_alive: bool = True
    is_scratch: bool = False
    savers: int = 0
    """How many times autograd holds it for backward right now."""
    first_saver: Scope | None = None
    stream: int = 0
    """The CUDA stream that allocated it. The caching allocator keeps each one's memory apart."""


class Ledger:
    """`residents` are alive when the step starts. `events` are its allocations (+) and releases (-)."""

    def __init__(self) -> None:
        self.residents: list[Block] = []
        self.events: list[tuple[Block, int]] = []
        self.off_device: list[int] = []
        """The allocations and releases of offloaded bytes, which are in no level."""
        self._alive: dict[int, tuple[Block, weakref.ref[UntypedStorage]]] = {}
        self._expected: weakref.WeakKeyDictionary[UntypedStorage, Block] = weakref.WeakKeyDictionary()
        self._reuse: tuple[Block, int, int] | None = None

    def expect(self, storage: UntypedStorage, kind: Kind, nbytes: int) -> None:
        """Say what a storage is, in case the step uses it."""
        self._expected.setdefault(storage, Block(0, kind)).nbytes = nbytes

    def find(self, storage: UntypedStorage) -> Block | None:
        entry = self._alive.get(storage_key(storage))
        return entry[0] if entry else None

    def use(self, storage: UntypedStorage, kind: Kind = "inputs") -> Block:
        """The block of a storage. One that we did not see allocated was there before the step."""
        block = self.find(storage)
        if block is None:
            block = self._expected.get(storage) or Block(storage.nbytes(), kind)
            self.residents.append(block)
            self.watch(storage, block)
        return block

    def allocate(self, storage: UntypedStorage, kind: Kind, scope: Scope, op: int) -> None:
        """Note a storage that an op returned. Nothing happens if it is not new."""
        if storage_key(storage) not in self._alive:
            block = Block(storage.nbytes(), kind, scope, op)
            self.events.append((block, block.nbytes))
            self.watch(storage, block)

    def resize(self, storage: UntypedStorage) -> None:
        """Follow a storage whose size may have changed. The new memory is taken before the old is freed."""
        old = self.find(storage)
        if old is not None and old.nbytes != storage.nbytes():
            new = Block(storage.nbytes(), old.kind, old.scope, old.op)
            self.watch(storage, new)
            self.events.append((new, new.nbytes))
            self._release(old)

    def borrow(self, nbytes: int, scope: Scope, op: int) -> None:
        """Note scratch memory, which is released at once."""
        block = Block(nbytes, "temporary", scope, op, is_alive=False, is_scratch=True)
        self.events += [(block, nbytes), (block, -nbytes)]

    def watch(self, storage: UntypedStorage, block: Block) -> None:
        """Book the release of this storage as that of this block."""
        key = storage_key(storage)

        def release(_: object) -> None:
            self._release(self._alive.pop(key)[0])

        # torch keeps a storage's Python object for as long as the storage itself.
        self._alive[key] = block, weakref.ref(storage, release)

    def _release(self, block: Block) -> None:
        if self._reuse is not None and self._reuse[0] is block and self._reuse[1] in self._alive:
            _, heir, event = self._reuse
            self.events[event] = self._alive[heir][0], 0
            self._alive[heir] = block, self._alive[heir][1]
            self._reuse = None
        else:
            block.is_alive = False
            self.events.append((block, -block.nbytes))

    def offer_reuse(self, block: Block, heir: UntypedStorage) -> None:
        """If `block` is released before `withdraw_reuse`, the newest storage was really in its memory."""
        self._reuse = block, storage_key(heir), len(self.events) - 1

    def withdraw_reuse(self) -> None:
        self._reuse = None

    def alive(self) -> list[Block]:
        return [block for block, _ in self._alive.values()]

    def settle(self, since: int, kind: Kind) -> None:
        """Take the events from `since` on out of the step. What they left alive was there before it."""
        earlier, later = self.events[:since], self.events[since:]
        born = {block: None for block, change in later if change > 0}
        for block in born:
            if block.is_alive:
                block.kind, block.scope, block.op = kind, None, None
                self.residents.append(block)
        self.events[:] = earlier + [event for event in later if event[0] not in born]

    def restart(self) -> None:
        """Forget the events so far. What is alive now was there before the step."""
        self.withdraw_reuse()
        self.residents = [block for block in self.residents if block.is_alive]
        self.residents += [block for block in self.alive() if block.scope]
        for block in self.residents:
            block.kind = "buffers" if block.kind in ("activations", "temporary") else block.kind
            block.scope = block.op = None
        self.events.clear()

    def close(self) -> list[UntypedStorage]:
        """Stop watching. Returns the storages that the step allocated and that are still alive."""
        storages = [reference() for block, reference in self._alive.values() if block.scope]
        self._alive.clear()
        self._expected.clear()
        return [storage for storage in storages if storage is not None]

    def levels(self) -> list[int]:
        """The bytes alive after each number of events, from none to all."""
        start = sum(block.nbytes for block in self.residents)
        return list(itertools.accumulate((change for _, change in self.events), initial=start))

    @property
    def most_off_device(self) -> int:
        return max(itertools.accumulate(self.off_device, initial=0))

    def blocks_after(self, events: int) -> list[Block]:
        """The blocks alive after that many events."""
        balance = Counter({block: block.nbytes for block in self.residents})
        for block, change in itertools.islice(self.events, events):
            balance[block] += change
        return [block for block, nbytes in balance.items() if nbytes > 0]
