"""The whole numbers of a call, and an export in which some of them are symbols.

They are the tensors' sizes, and then the counters: ints among the arguments, such as a cache's length.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtailor._torch.symbolic import assume_equal
from torchtailor.state.structure import Flat, Structure, with_constants

_SMALLEST_SYMBOL = 2  # export takes sizes of 0 and 1 for constants


def counters_of(structure: Structure) -> tuple[Structure, list[int]]:
    """Return a structure that is equal whatever the counters are, and the counters."""
    counters: list[int] = []

    def blank(value: Any) -> Any:
        if not _is_counter(value):
            return value
        counters.append(value)
        return 0

    return with_constants(structure, blank), counters


def with_counters(structure: Structure, counters: Iterable[Any]) -> Structure:
    given = iter(counters)
    return with_constants(structure, lambda value: next(given) if _is_counter(value) else value)


def _is_counter(value: Any) -> bool:
    return type(value) is int and value >= 0


class Symbols:
    """`labels` has an entry for each number of the call. Equal ones are one symbol, and `None` is none.

    Export has symbols for sizes only, so each counter takes its own from a further input, its lender.
    """

    def __init__(self, call: Flat, labels: Sequence[Hashable]) -> None:
        given = iter(labels)
        self._dims = [[next(given, None) for _ in tensor.shape] for tensor in call.tensors]
        self._counters = [(next(given, None), value) for value in counters_of(call.structure)[1]]
        self._lent = {label: value for label, value in self._counters if label is not None}
        self.lenders = [torch.empty(n + _SMALLEST_SYMBOL, device="meta") for n in self._lent.values()]

    @property
    def dims(self) -> list[list[int]]:
        """The symbolic dimensions of the call's tensors, and then of the lenders."""
        own = ([dim for dim, label in enumerate(labels) if label is not None] for labels in self._dims)
        return [*own, *([0] for _ in self.lenders)]

    def bind(self, structure: Structure, inputs: Sequence[Tensor], lenders: Sequence[Tensor]) -> Structure:
        """During the export, tie the sizes that are one symbol, and return the call with its counters."""
        firsts: dict[Hashable, Any] = {}
        for tensor, labels in zip(inputs, self._dims, strict=True):
            for size, label in zip(tensor.shape, labels, strict=True):
                if label is not None and firsts.setdefault(label, size) is not size:
                    assume_equal(size, firsts[label])
        return with_counters(structure, self.counters(lenders)) if lenders else structure

    def counters(self, lenders: Sequence[Tensor]) -> list[Any]:
        lent = {
            label: each.shape[0] - _SMALLEST_SYMBOL for label, each in zip(self._lent, lenders, strict=True)
        }
        return [lent.get(label, value) for label, value in self._counters]
