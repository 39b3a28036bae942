"""How long collectives take, from the latency and bandwidth of the links between ranks."""

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchtailor.errors import InputError
from torchtailor.hardware.calibration import calibration_path, prepare_folder
from torchtailor.hardware.fabrics import fabric_of
from torchtailor.hardware.local import cpu_name
from torchtailor.hardware.specification import Specification
from torchtailor.records.files import Format
from torchtailor.records.shard import CollectiveKind, Link
from torchtailor.units import suggestion

_FORMAT = Format("links")
_NODE_SIZE = 8
_OF_THE_NETWORK = 0.9  # what is left of a card's rate after the packets' headers
_NETWORK_LATENCY = 6e-6
_LOOPBACK = Link(1.5e-4, 1.5e9, is_loopback=True)
_ETHERNET = Link(2.5e-4, 1e9)
# NCCL pipelines a message in slices. Filling that pipeline costs the geometric mean of the fixed and the
# streaming time, times this.
_FILLING = 1.5
# In a training step, in units of an op's overhead; from benchmarks/sharding_plans.py.
_PYTHON_PER_WEIGHT = {"tp": 200, "fsdp": 100, "free-form": 90}


@dataclass(frozen=True)
class Network:
    """Nodes of `node_size` consecutive ranks."""

    within: Link
    between: Link
    node_size: int = _NODE_SIZE
    smaller_groups: tuple[float, float] = (1.0, 1.0)
    """The shares of the bandwidth within a node that 2 ranks reach, and 3 or 4."""

    def along(self, mesh: tuple[int, ...]) -> tuple[Link, ...]:
        """Return the link for each dimension of a mesh, whose last one runs over neighbours."""
        links = []
        for dim, size in enumerate(mesh):
            span = math.prod(mesh[dim:])
            # A later group may straddle nodes where the first does not.
            firsts = range(0, math.prod(mesh), span)[: self.node_size]
            groups = (range(first, first + span, span // size) for first in firsts)
            links.append(self._link(size, max(map(self._nodes, groups))))
        return tuple(links)

    def among(self, ranks: Sequence[int]) -> Link:
        """Return the link of a process group."""
        return self._link(len(ranks), self._nodes(ranks))

    def _nodes(self, ranks: Sequence[int]) -> int:
        return len({rank // self.node_size for rank in ranks})

    def _link(self, size: int, nodes: int) -> Link:
        local, link = max(size // nodes, 1), self.within
        if local <= 4:
            link = replace(link, bandwidth=link.bandwidth * self.smaller_groups[local > 2], switch_gain=1.0)
        if nodes == 1:
            return link
        outer = self.between
        return replace(
            link, node_ranks=local, network_latency=outer.latency, network_bandwidth=outer.bandwidth
        )


def collective_seconds(kind: CollectiveKind, nbytes: int, ranks: int, link: Link) -> float:
    """Return a collective's time. `nbytes` is the whole buffer.

    Between nodes it has two levels, which run at once: a node's ranks exchange all the data among
    themselves, and each sends its own share of that over its own network card.
    """
    if ranks == 1:
        return 0.0
    local = link.node_ranks or ranks
    nodes = math.ceil(ranks / local)
    hops, crossings = float(local - 1), float(nodes - 1)
    inside, outside = nbytes * (local - 1) / local, nbytes / local * (ranks - 1) / ranks
    # Gathering and scattering send half as much, but fill and copy buffers that take as long again.
    if kind == "all-reduce" or (
        link.is_loopback and kind != "broadcast" and nodes == 1
    ):  # up and down a tree of nodes
        hops, crossings = 2 * hops, 2 * math.ceil(math.log2(nodes))
        inside, outside = 2 * inside / link.switch_gain, 2 * nbytes / local * (nodes - 1) / nodes
    elif kind == "all-to-all":  # nothing is passed on, and no two ranks send the same
        hops, crossings = min(hops, 1) if link.startup else hops, min(crossings, 1)
        inside, outside = nbytes * (local - 1) / ranks, nbytes * (ranks - local) / ranks
    else:  # one ring through all the ranks
        hops = ranks - nodes
    streaming = max(inside / link.bandwidth, outside / link.network_bandwidth if nodes > 1 else 0)
    latency = link.startup + hops * link.latency + crossings * link.network_latency
    return latency + streaming + _FILLING * math.sqrt(link.startup * streaming)


def share_taken(device: Specification, link: Link) -> float:
    """Return the share of a collective's time that computation beside it loses.

    NCCL's kernels take some multiprocessors. Within a machine, the ranks' own cores do all of gloo's work.
    """
    if device.backend == "cuda":
        return fabric_of(device).channels / device.multiprocessors
    return float(link.is_loopback and not link.node_ranks)


def python_seconds(device: Specification, engine: str, *, train: bool) -> float:
    """Return what an engine's own Python adds for each use of a sharded weight. A GPU's host runs ahead."""
    return (
        (device.backend == "cpu") * _PYTHON_PER_WEIGHT[engine] * (1 if train else 1 / 3) * device.op_overhead
    )


def network_of(device: Specification, given: Mapping[str, Any] | None = None) -> Network:
    """What the user gives comes first, then what `calibrate` measured, then what is usual for the device."""
    network = _with_given(
        _stored().get(_hardware(device)) or usual_network(device), {} if given is None else given
    )
    return replace(network, within=replace(network.within, is_loopback=device.backend == "cpu"))


def _with_given(network: Network, given: Mapping[str, Any]) -> Network:
    if not isinstance(given, Mapping):
        raise InputError(f'links must be a dict like {{"between": (5e-6, 25e9)}}, not {given!r:.80}.')
    readers = {"within": _given_link, "between": _given_link, "node_size": _given_size}
    for key in given:
        if key not in readers:
            hint = suggestion(str(key), readers) or f" It takes {', '.join(readers)}."
            raise InputError(f"links has no entry {key!r}.{hint}")
    changes: dict[str, Any] = {key: readers[key](key, value) for key, value in given.items()}
    if "within" in given:
        changes["smaller_groups"] = 1.0, 1.0
    return replace(network, **changes)


def usual_network(device: Specification) -> Network:
    if device.backend != "cuda":
        return Network(_LOOPBACK, _ETHERNET)
    fabric = fabric_of(device)
    pair, four, node = fabric.shares
    within = Link(fabric.hop, node * device.link_bandwidth, fabric.startup, fabric.switch_gain)
    between = Link(_NETWORK_LATENCY, _OF_THE_NETWORK * fabric.network)
    return Network(within, between, smaller_groups=(pair / node, four / node))


def _given_link(key: str, value: Any) -> Link:
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    if not (is_pair and all(isinstance(figure, numbers.Real) for figure in value) and _is_sane(Link(*value))):
        raise InputError(
            f"links[{key!r}] must be (seconds, bytes per second), like (5e-6, 25e9), not {value!r:.80}."
        )
    return Link(float(value[0]), float(value[1]))


def _given_size(key: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise InputError(f"links[{key!r}] must be the number of ranks in a node, not {value!r:.80}.")
    return value


def _is_sane(link: Link) -> bool:
    is_timely = 0 <= link.latency < 1e3 and 0 <= link.startup < 1e3
    return is_timely and 1 <= link.bandwidth < math.inf and link.switch_gain > 0


@dataclass(frozen=True)
class _StoredNetworks:
    networks: dict[str, Network]
    """By the hardware's name."""


def store_network(device: Specification, network: Network) -> Path:
    prepare_folder()
    _FORMAT.save(_StoredNetworks({**_stored(), _hardware(device): network}), _path())
    return _path()


def _hardware(device: Specification) -> str:
    return device.name if device.backend == "cuda" else cpu_name()


def _path() -> Path:
    return calibration_path().with_name("links.json")


def _stored() -> dict[str, Network]:
    """A damaged file must not stop a plan."""
    try:
        networks = _FORMAT.load(_StoredNetworks, _path()).networks if _path().is_file() else {}
        if not all(
            _is_sane(n.within) and _is_sane(n.between) and min(n.node_size, *n.smaller_groups) > 0
            for n in networks.values()
        ):
            raise InputError(f"{_path()} is damaged: every figure must be positive.")
    except (InputError, OSError) as error:
        warnings.warn(f"{error} Run `torchtailor calibrate` under torchrun again.", stacklevel=2)
        return {}
    return networks
