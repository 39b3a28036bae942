"""torch's global switches that decide which ops a block runs, and that must be the same in both its runs."""

import contextlib
from collections.abc import Iterator

import torch
from torch.backends import cuda

# Despite their home, these hold on a CPU too. A model may set them with `sdpa_kernel` around its blocks.
_KERNELS = (
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
)


def kernel_switches() -> tuple[bool, ...]:
    return tuple(is_on() for is_on, _ in _KERNELS)


@contextlib.contextmanager
def switched(states: tuple[bool, ...]) -> Iterator[None]:
    former = kernel_switches()
    _set(states)
    try:
        yield
    finally:
        _set(former)


def _set(states: tuple[bool, ...]) -> None:
    for (_, switch), state in zip(_KERNELS, states, strict=True):
        switch(state)


@contextlib.contextmanager
def no_cached_casts() -> Iterator[None]:
    """Autocast's cache would keep the cast weights, and spare only one of the two runs its casts."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
