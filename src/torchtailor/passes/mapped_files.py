"""Ranges of files that are also mapped into memory, so that a tensor can live there."""

import bisect
import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

PAGES_ON_DEMAND = sys.platform == "linux"
"""Whether we can map a range's pages before their use, and unmap them after it."""

_SMALLEST_FILE = 1 << 30  # it is sparse, and each takes two descriptors
# Linux's numbers, which `mmap` does not have.
_MAP_FIXED, _MAP_NORESERVE, _POPULATE_READ, _POPULATE_WRITE = 0x10, 0x4000, 22, 23
_IN_MEMORY, _IN_SWAP, _OF_A_FILE = 0x80, 0x40, 0x20  # in the highest byte of a page's entry


class MappedFile:
    def __init__(self, file: BinaryIO, name: str, *, is_private: bool) -> None:
        """Writes to the mapping of a file that `is_private` stay in memory, and never reach the file."""
        self.file, self.name, self.is_private = file, name, is_private
        weakref.finalize(self, file.close)
        if is_private and PAGES_ON_DEMAND:  # or a file larger than memory is refused
            self.memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        else:
            self.memory = mmap.mmap(
                file.fileno(), 0, access=mmap.ACCESS_COPY if is_private else mmap.ACCESS_WRITE
            )
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self._stamp = self._current_stamp() if is_private else None

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def has_changed(self) -> bool:
        """Return whether somebody has written to a user's file since it was opened."""
        return self._stamp is not None and self._stamp != self._current_stamp()

    def make_private(self) -> None:
        """Keep this process's writes from the file, at the same addresses."""
        size, flags = ctypes.c_size_t(len(self.memory)), mmap.MAP_PRIVATE | _MAP_FIXED
        flags |= _MAP_NORESERVE * PAGES_ON_DEMAND
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _libc().mmap(ctypes.c_void_p(self.address), size, access, flags, self.file.fileno(), ctypes.c_long(0))
        self.is_private = True


class Extent:
    """Some bytes of a mapped file."""

    def __init__(self, file: MappedFile, offset: int, nbytes: int) -> None:
        self.file, self.offset, self.nbytes = file, offset, nbytes
        self.address = file.address + offset

    def tensor(self) -> Tensor:
        """Return the mapped bytes. They keep this extent from being used for anything else."""
        view = (ctypes.c_char * self.nbytes).from_address(self.address)
        vars(view)["extent"] = self
        return torch.frombuffer(view, dtype=torch.uint8)

    def transfer(self, method: str, address: int) -> None:
        """Call the file's `write` or `readinto`, on the one thread that does so."""
        rest, file = memoryview((ctypes.c_char * self.nbytes).from_address(address)), self.file.file
        while rest:
            offset = self.offset + self.nbytes - len(rest)
            if hasattr(os, "fork"):  # a child shares the file's position
                count = (os.pwritev if method == "write" else os.preadv)(file.fileno(), [rest], offset)
            else:
                file.seek(offset)
                count = getattr(file, method)(rest)
            if not count:
                raise OSError("the file has become shorter")
            rest = rest[count:]

    def populate(self, *, to_write: bool) -> None:
        """Map the pages now. An error here would otherwise be a signal at their first use."""
        start = self.address - self.address % mmap.PAGESIZE
        advice = _POPULATE_WRITE if to_write and not self.file.is_private else _POPULATE_READ
        if (code := _advise(start, self.address + self.nbytes, advice)) == errno.EINVAL:  # before Linux 5.14
            _advise(start, self.address + self.nbytes, mmap.MADV_WILLNEED)
        elif code:
            raise OSError("the disk is full, or the file has become shorter")

    def unmap(self) -> None:
        """Take the pages out of this process's memory. That undoes any writes to a private file."""
        start, stop = self.address, self.address + self.nbytes
        if PAGES_ON_DEMAND:  # a page at either end of a user's tensor may hold its neighbour too
            stop -= stop % mmap.PAGESIZE if self.file.is_private else 0
            _advise(start + -start % mmap.PAGESIZE, stop, mmap.MADV_DONTNEED)

    def differs_from_file(self) -> bool:
        """Return whether a private file's pages may have been written to, as by `weight.data += x`."""
        if not self.file.is_private:
            return False
        first, last = self.address // mmap.PAGESIZE, (self.address + self.nbytes - 1) // mmap.PAGESIZE
        with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as table:
            entries = os.pread(table.fileno(), 8 * (last + 1 - first), 8 * first)
            flags = set(entries[7 if sys.byteorder == "little" else 0 :: 8])
            return any(each & (_IN_MEMORY | _IN_SWAP) and not each & _OF_A_FILE for each in flags)
        return True


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _advise(start: int, stop: int, advice: int) -> int:
    """Return `madvise`'s error, or 0. Python's own would hold the interpreter's lock while the disk reads."""
    failed = stop > start and _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
    return ctypes.get_errno() if failed else 0


class Scratch:
    """Files without names, so that no other process meets them and they go when this one ends."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self.taken: dict[MappedFile, list[tuple[int, int]]] = {}
        self._freed: list[tuple[MappedFile, int]] = []

    def reserve(self, nbytes: int) -> Extent:
        """Return the first gap of this size, which is free again when the extent has gone."""
        size = nbytes + -nbytes % mmap.PAGESIZE
        with self._lock:
            while self._freed:
                file, offset = self._freed.pop()
                del self.taken[file][bisect.bisect(self.taken[file], (offset,))]
            file, offset = self._gap(size) or (self._new_file(max(size, _SMALLEST_FILE)), 0)
            bisect.insort(self.taken[file], (offset, offset + size))
        extent = Extent(file, offset, nbytes)
        weakref.finalize(extent, self._freed.append, (file, offset))  # no lock: a collection may run anywhere
        return extent

    def _gap(self, size: int) -> tuple[MappedFile, int] | None:
        for file, taken in self.taken.items():
            end = 0
            for start, stop in (*taken, (len(file.memory), 0)):
                if start - end >= size:
                    return file, end
                end = stop
        return None

    def _new_file(self, size: int) -> MappedFile:
        raw = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        raw.truncate(size)
        file = MappedFile(raw, self._folder or tempfile.gettempdir(), is_private=False)
        self.taken[file] = []
        if hasattr(os, "register_at_fork"):  # or a child's writes to its weights would reach its parent's
            os.register_at_fork(after_in_child=file.make_private)
        return file


@functools.cache
def scratch_in(folder: str | None, process: int) -> Scratch:
    return Scratch(folder)
