"""What connects each kind of GPU to its peers, and what NCCL makes of that.

Times and shares are fitted to the nccl-tests of ai-dynamo/aiconfigurator: see benchmarks/collectives.py.
"""

from statistics import NormalDist
from typing import NamedTuple

from torchtailor.hardware.allocator import MIB
from torchtailor.hardware.catalogue import is_for_desktops
from torchtailor.hardware.specification import Specification

FASTEST_PCIE = 63e9
_CHANNEL = 29 * MIB  # a user of four A100s, whose rings have 24, reported 688 MB a group
# The standard deviation of the speeds of GPUs of one model. Those of one node differ by 5% and more.
_SPREAD = 0.02


class Fabric(NamedTuple):
    startup: float
    """Seconds of a collective that carries nothing."""
    hop: float
    shares: tuple[float, float, float]
    """Of the device's link, that rings of 2, 4 and 8 ranks reach."""
    network: float
    """Bytes per second that leave the usual node, for each of its GPUs."""
    channels: int
    """NCCL's, each of which has its own buffers, and takes a multiprocessor while a collective runs."""
    switch_gain: float = 1.0
    """How much faster a whole node's all-reduce is when its switches do the sums."""

    @property
    def communicator(self) -> int:
        """Bytes of NCCL's buffers for one process group."""
        return self.channels * _CHANNEL


# A pair uses fewer of NCCL's channels than a ring does.
_NVLINK_2 = Fabric(9.5e-6, 0.7e-6, (0.3, 0.5, 0.8), 6.25e9, 12)  # no switch: a pair has 2 of 6 links
_NVLINK_3 = Fabric(9.5e-6, 0.7e-6, (0.65, 0.75, 0.77), 25e9, 24)
_NVLINK_4 = Fabric(5.8e-6, 0.65e-6, (0.7, 0.8, 0.82), 50e9, 32, switch_gain=1.26)
_NVLINK_5 = Fabric(8.5e-6, 1.1e-6, (0.63, 0.78, 0.78), 50e9, 32, switch_gain=1.05)
# Each peer has a link of its own, so a group uses one for each other member.
_XGMI = Fabric(9.5e-6, 1.1e-6, (0.1, 0.3, 0.7), 50e9, 32)
# More than two cards share the host's bridges.
_PCIE_4 = Fabric(5.5e-6, 1.2e-6, (0.68, 0.41, 0.34), 1.5625e9, 4)
_PCIE_5 = _PCIE_4._replace(shares=(0.55, 0.41, 0.34))
_TEN_GIGABITS = 1.25e9 / 8


def lag_of_slowest(ranks: int) -> float:
    """Return how much longer than the average the slowest of so many GPUs computes, as a share."""
    return _SPREAD * NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))  # Blom's expected maximum


def fabric_of(gpu: Specification) -> Fabric:
    if gpu.link_bandwidth <= FASTEST_PCIE:
        bus = _PCIE_5 if gpu.link_bandwidth > FASTEST_PCIE / 2 else _PCIE_4
        return bus._replace(network=_TEN_GIGABITS) if is_for_desktops(gpu.name) else bus
    if gpu.vendor == "amd":
        return _XGMI
    return {7: _NVLINK_2, 8: _NVLINK_3, 9: _NVLINK_4}.get(gpu.capability[0], _NVLINK_5)
