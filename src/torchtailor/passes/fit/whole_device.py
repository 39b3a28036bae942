"""The budget when none is given: the largest whose plan a replay of the GPU's allocator finds room for."""

from collections.abc import Callable

from torchtailor.passes.budget import is_held_by_device, required_bytes
from torchtailor.passes.entries import Found
from torchtailor.profiling.gpu_memory import budgets_to_try, largest_budget
from torchtailor.profiling.summary import Trace


def for_whole_device(plain: Trace, search: Callable[[int], Found]) -> tuple[int, Found]:
    """Return a budget, and what the search found for it. That needs more if nothing fits."""
    limits, usual, needed = budgets_to_try(plain), largest_budget(plain.device), required_bytes(plain)
    if plain.device.backend != "cuda":
        return usual, search(usual)
    if limits[0] < needed <= plain.device.memory and is_held_by_device(plain):
        limits.insert(0, needed)
    found, fallback = None, None
    for limit in limits:
        if found is None or found.chosen.needed > limit:
            found = search(limit)
        if found.chosen.needed <= plain.device.memory and is_held_by_device(found.chosen.trace):
            return max(limit, found.chosen.needed), found
        fallback = fallback or (found if found.chosen.needed <= usual else None)
        if found.chosen.needed > limit:  # it is the smallest
            break
    assert found is not None
    return usual, fallback or found
