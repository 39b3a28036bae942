"""What a rewritten model has prepared for the kinds of call that it has met."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Entry = TypeVar("Entry")

# Beside the caches, so that copies and pickles of a model start empty and a trace does not rewind them.
_ENTRIES: "weakref.WeakKeyDictionary[Cache[Any], list[Any]]" = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


class Cache(Generic[Entry]):
    """Keeps the entries that were used last. Any thread may use it."""

    def __init__(self, size: int) -> None:
        self._size = size

    def entries(self) -> list[Entry]:
        """Return the entries, the latest first."""
        return _ENTRIES.get(self, [])

    def find(self, suits: Callable[[Entry], bool]) -> Entry | None:
        found = next(filter(suits, self.entries()), None)
        return None if found is None else self.add(found)

    def add(self, entry: Entry, instead_of: Entry | None = None) -> Entry:
        with _LOCK:
            others = (each for each in self.entries() if each is not entry and each is not instead_of)
            _ENTRIES[self] = [entry, *others][: self._size]
        return entry
