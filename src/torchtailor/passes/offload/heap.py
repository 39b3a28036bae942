"""Gives freed memory back to the system. glibc keeps it, and offloading would then free nothing on a CPU."""

import ctypes
import functools
import sys
from typing import Any

_BETWEEN_TRIMS = 8 << 20
_freed = 0


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def note_freed(nbytes: int) -> None:
    """Trim the heap now and then, since that walks all of it."""
    global _freed
    _freed += nbytes
    if _freed >= _BETWEEN_TRIMS and (trim := _malloc_trim()):
        _freed = 0
        trim(0)
