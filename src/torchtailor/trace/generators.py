"""Puts back random generators, and NumPy arrays, that a step has changed."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_MOST_ARRAY_BYTES = 1 << 24

# How to read and to set each kind's state.
_STATES: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (lambda own: own.get_state(legacy=False), lambda own, state: own.set_state(state)),
    np.random.Generator: (
        lambda own: own.bit_generator.state,
        lambda own, state: setattr(own.bit_generator, "state", state),
    ),
}


class Generators:
    """Starts with the global ones."""

    def __init__(self) -> None:
        self._kept: list[tuple[Any, Any, Callable[[Any], Any], Callable[[Any, Any], Any]]] = [
            (random, random.getstate(), lambda _: random.getstate(), lambda _, state: random.setstate(state)),
            (np.random, np.random.get_state(legacy=False), *_STATES[np.random.RandomState]),
        ]
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self.keep(torch.default_generator)

    def keep(self, value: object) -> None:
        """Anything that is neither a generator nor an array is passed over."""
        if isinstance(value, np.ndarray):
            if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_ARRAY_BYTES:
                self._arrays.append((value, value.copy()))
        elif isinstance(value, tuple(_STATES)):
            read, write = next(pair for kind, pair in _STATES.items() if isinstance(value, kind))
            self._kept.append((value, read(value), read, write))

    def have_drawn(self) -> bool:
        """From any but torch's, whose draws a trace sees."""
        return any(
            pickle.dumps(read(generator)) != pickle.dumps(state)
            for generator, state, read, _ in self._kept
            if not isinstance(generator, torch.Generator)
        )

    def restore(self) -> None:
        for generator, state, _, write in self._kept:
            write(generator, state)
        for array, before in self._arrays:
            array[...] = before
