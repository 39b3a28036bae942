"""Measures the links between the processes that `torchrun` started."""

import dataclasses
import os
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from torchtailor.errors import InputError
from torchtailor.hardware.links import Network
from torchtailor.records.shard import Link

_SMALL = 1 << 10
_LARGE = {"cpu": 1 << 24, "cuda": 1 << 28}
_REPEATS = 21
_BUSY = 512


def measure_network(place: torch.device, usual: Network) -> Network:
    """On all ranks of a process group. What the job does not span stays as in `usual`."""
    world = dist.get_world_size()
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    if world % node_size:
        raise InputError(f"{world} ranks do not make nodes of {node_size}. Start as many on each node.")
    network = usual
    if node_size > 1:
        nodes = [list(range(first, first + node_size)) for first in range(0, world, node_size)]
        network = dataclasses.replace(network, within=_link(nodes, place), smaller_groups=(1.0, 1.0))
    if world > node_size:
        # Every rank talks to its peers at once, as they do on a mesh.
        peers = [list(range(first, world, node_size)) for first in range(node_size)]
        network = dataclasses.replace(network, between=_link(peers, place), node_size=node_size)
    return dataclasses.replace(network, node_size=max(network.node_size, node_size))


def _link(members: list[list[int]], place: torch.device) -> Link:
    """The latency and bandwidth with which a ring would take as long for a small and a large all-reduce."""
    group, _ = dist.new_subgroups_by_enumeration(members)
    ranks, large = len(members[0]), _LARGE[place.type]
    short, long = (_seconds(nbytes, group, place) / (2 * (ranks - 1)) for nbytes in (_SMALL, large))
    return Link(short, large / ranks / max(long - short, long / 2))


def _seconds(nbytes: int, group: Any, place: torch.device) -> float:
    """Of one all-reduce, on the slowest rank."""
    buffer, work = torch.zeros(nbytes // 4, device=place), torch.ones(_BUSY, _BUSY, device=place)
    is_cpu, times = place.type == "cpu", []
    calls = 20 if nbytes == _SMALL and not is_cpu else 1
    for _ in range(_REPEATS):
        if is_cpu:  # in a step, gloo's threads have gone to sleep meanwhile
            work @ work
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(buffer, group=group)
        buffer[0].item()  # waits for a GPU
        times.append((time.perf_counter() - start) / calls)
    slowest = torch.tensor(statistics.median(times), device=place)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)
