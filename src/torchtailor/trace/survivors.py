"""Makes ghosts harmless when they outlive their trace, in a hook's list or an exception's frames.

Outside a trace nothing stops a kernel from reading the data that they lack.
"""

import contextlib
import gc
from collections.abc import Iterator

from torch import Tensor

from torchtailor._torch.storage import turn_into_meta
from torchtailor.trace import values


@contextlib.contextmanager
def survivors_turned_to_meta() -> Iterator[None]:
    """For use while automatic collection is off, which keeps new objects apart from the rest."""
    collections = _collections()
    try:
        yield
    finally:
        young = gc.get_objects(0) if collections == _collections() else gc.get_objects()
        for ghost in [found for found in young if issubclass(type(found), Tensor)]:
            if values.lacks_data(ghost):
                turn_into_meta(ghost)


def _collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()]
