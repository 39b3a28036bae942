"""The devices of this machine."""

import dataclasses
import os

import torch

from torchtailor.errors import InputError
from torchtailor.hardware.catalogue import CATALOGUE, find_gpu
from torchtailor.hardware.specification import Specification


def local_cpu() -> Specification:
    threads = torch.get_num_threads()
    single = 80e9 * threads
    return Specification(
        name="cpu",
        backend="cpu",
        memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        peaks=(("float64", single / 2), ("float32", single)),
        bandwidth=15e9 * threads**0.5,
        capability=(0, 0),
        multiprocessors=threads,
        cache=32 * 2**20,
        link_bandwidth=2e9,
        source="a typical CPU",
    )


def local_gpu(index: int | None) -> Specification:
    if not torch.cuda.is_available() or (index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"This machine has no CUDA device {index or 0}. Name the GPU to predict for: {', '.join(CATALOGUE)}."
        )
    properties = torch.cuda.get_device_properties(index)
    return dataclasses.replace(find_gpu(properties.name) or CATALOGUE["h100"], memory=properties.total_memory)
