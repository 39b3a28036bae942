"""The state of the random generators, to draw the same numbers a second time."""

import random
from collections.abc import Collection

import numpy as np
import torch


class TorchDraws:
    """Where torch's default generators are now."""

    def __init__(self, accelerators: Collection[torch.device]) -> None:
        # Not `get_state`: its 5 kB tensor would stay in the allocator, for each block.
        self._cpu = torch.default_generator.clone_state()
        self._others = {place: torch.get_device_module(place).get_rng_state(place) for place in accelerators}

    def restore(self) -> None:
        torch.default_generator.set_state(self._cpu.get_state())
        for place, state in self._others.items():
            torch.get_device_module(place).set_rng_state(state, place)


class Draws(TorchDraws):
    """With Python's and NumPy's generators, and those that the model has made itself."""

    def __init__(self, accelerators: Collection[torch.device], own: Collection[torch.Generator] = ()) -> None:
        super().__init__(accelerators)
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self.own: list[torch.Generator] = []
        self._own_states: list[torch.Generator] = []
        for generator in own:
            self.include(generator)

    def include(self, generator: torch.Generator) -> None:
        """An op passes on a new Python object each time, so one generator may be included many times."""
        self.own.append(generator)
        self._own_states.append(generator.clone_state())

    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in zip(reversed(self.own), reversed(self._own_states), strict=True):
            generator.set_state(state.get_state())
