"""Tells whether a block's second run computed what its first did, without comparing large values.

Each storage gets a digest of the op that wrote it, of that op's other arguments, and of its inputs' digests.
Whatever state the block's Python read, it can reach a saved tensor only through one of those.
"""

import itertools
import weakref
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.storage import storage_key
from torchtailor.passes.checkpoint.storages import is_plain, plain_parts
from torchtailor.trace.values import is_ghost

Digests = weakref.WeakKeyDictionary[UntypedStorage, int]
_SPELT_OUT = {int, float, bool, complex, str, type(None), torch.dtype, torch.memory_format}
_tokens = itertools.count()


class Provenance:
    """Follows one run of a block."""

    def __init__(self, start: Sequence[Tensor]) -> None:
        self.saved: list[int] = []
        self._written: Digests = weakref.WeakKeyDictionary()
        self._found: Digests = weakref.WeakKeyDictionary()
        """What the storages older than the run held when it began."""
        self._inherited: list[Digests] = []
        self._start = [[(self._initial(p.untyped_storage()), _place(p)) for p in _parts(t)] for t in start]

    def again(self, start: Sequence[Tensor], filled: Collection[int]) -> "Provenance | None":
        """For a second run, on the counterparts of the first one's tensors.

        `filled` are the keys of the older storages that the first run wrote before it read them. The result
        is `None` if the counterparts are laid out otherwise, since the two runs then cannot be compared.
        """
        second = Provenance(())
        for tensor, expected in zip(start, self._start, strict=True):
            parts = _parts(tensor)
            if [_place(part) for part in parts] != [place for _, place in expected]:
                return None
            second._found.update(
                (p.untyped_storage(), token) for p, (token, _) in zip(parts, expected, strict=True)
            )
        # The second run may find what the first one left in a cache, and not make it again.
        for storage, digest in self._written.items():
            if storage not in second._found and (
                storage not in self._found or storage_key(storage) in filled
            ):
                second._written[storage] = digest
        second._inherited = [self._found]
        return second

    def note(
        self, op: Any, arguments: Iterable[Any], written: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        """Note an op that is no view. What it overwrites counts among its `arguments`."""
        for storage in (part.untyped_storage() for part in written):
            if self._inherited and storage in self._inherited[0] and storage not in self._found:
                self._written.pop(storage, None)  # it is filled again after all
                self._initial(storage)
        arguments = tuple(arguments)
        scalars = () if written else map(_values, filter(self._is_older_scalar, arguments))
        digest = hash((op, *map(self._describe, arguments), *scalars))
        for index, tensor in (*enumerate(written), *enumerate(results)):  # these are one, for an op in place
            for part in _parts(tensor):
                self._written[part.untyped_storage()] = digest + index

    def note_constant(self, data: Tensor, result: Tensor) -> None:
        """For a tensor that was made from Python's or NumPy's `data`."""
        if is_plain(data) and not data.is_meta:
            self._written[result.untyped_storage()] = _values(data)

    def note_save(self, tensor: Tensor) -> None:
        self.saved.append(hash(self._describe(tensor)))

    def _is_older_scalar(self, value: Any) -> bool:
        """Whether it is cheap to check by value. Writes through `.data` or NumPy leave no other trace."""
        return (
            type(value) is Tensor
            and not value.requires_grad
            and value.is_cpu
            and is_plain(value)
            and value.numel() == 1
            and value.untyped_storage() not in self._written
            and not is_ghost(value)
        )

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SPELT_OUT:
            return repr(value)  # -1 and -2 have one hash
        if kind is list or kind is tuple:
            return tuple(map(self._describe, value))
        if isinstance(value, Tensor):  # an empty one has no values, whichever storage it has
            return tuple(
                [(p.numel() and self._digest(p.untyped_storage()), _place(p)) for p in _parts(value)]
            )
        return kind

    def _digest(self, storage: UntypedStorage) -> int:
        digest = self._written.get(storage)
        return self._initial(storage) if digest is None else digest

    def _initial(self, storage: UntypedStorage) -> int:
        if (token := self._found.get(storage)) is None:
            earlier = (found[storage] for found in self._inherited if storage in found)
            token = self._found[storage] = next(earlier, None) or -3 - next(_tokens)
        return token


def _values(tensor: Tensor) -> int:
    with unintercepted():
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return zlib.crc32(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)


def _parts(tensor: Tensor) -> list[Tensor]:
    return [tensor] if is_plain(tensor) else list(filter(is_plain, plain_parts(tensor)))


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
