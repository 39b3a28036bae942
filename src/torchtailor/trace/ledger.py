"""Which storages are alive, and when."""

import itertools
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from torch import UntypedStorage

from torchtailor._torch.storage import bytes_held, storage_key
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
        self.off_device: list[tuple[int, int]] = []
        """The allocations and releases of offloaded bytes, which are in no level, after their op's index."""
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
            block = self._expected.get(storage) or Block(bytes_held(storage), kind)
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
        if old is not None and old.nbytes != bytes_held(storage):
            new = Block(bytes_held(storage), old.kind, old.scope, old.op)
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

    def leave(self, storage: UntypedStorage, kind: Kind) -> None:
        """Note that a storage lives on, off the device."""
        block = self.use(storage)
        block.kind, block.is_alive = kind, False
        self.events.append((block, -block.nbytes))

    def start_off_device(self, storage: UntypedStorage) -> None:
        """Note that a storage older than the step was off the device from the start."""
        block = self.use(storage)
        block.is_alive = False
        self.residents.remove(block)

    def arrive(self, storage: UntypedStorage, scope: Scope, op: int) -> None:
        """Note that a storage is back on the device, in a new block."""
        former, reference = self._alive[key := storage_key(storage)]
        block = Block(former.nbytes, former.kind, scope, op)
        self._alive[key] = block, reference
        self.events.append((block, block.nbytes))

    def _release(self, block: Block) -> None:
        if not block.is_alive:  # it was off the device
            return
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
        return [block for block, _ in self._alive.values() if block.is_alive]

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
        self.settle_off_device(0)

    def settle_off_device(self, since: int) -> None:
        """Take the changes from that one on out of the step. Their sum was there before it."""
        self.off_device[since:] = [(0, sum(change for _, change in self.off_device[since:]))]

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

    def off_device_levels(self) -> list[tuple[int, int]]:
        """The bytes off the device after each change, with the index of its op."""
        changes = sorted(self.off_device, key=lambda change: change[0])
        levels = itertools.accumulate(change for _, change in changes)
        return [(op, level) for (op, _), level in zip(changes, levels, strict=True)]

    @property
    def most_off_device(self) -> int:
        return max((level for _, level in self.off_device_levels()), default=0)

    def blocks_after(self, events: int) -> list[Block]:
        """The blocks alive after that many events."""
        balance = Counter({block: block.nbytes for block in self.residents})
        for block, change in itertools.islice(self.events, events):
            balance[block] += change
        return [block for block, nbytes in balance.items() if nbytes > 0]
