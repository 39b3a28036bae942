import os

import pytest
import torch

from support.ranks import torchrun
from torchtailor.hardware.devices import resolve_device
from torchtailor.hardware.links import Network, collective_seconds, network_of, store_network, usual_network
from torchtailor.records.shard import Link

FAST, SLOW = Link(1e-6, 400e9), Link(5e-6, 25e9)
CPU, H100 = (resolve_device(name, torch.device("cpu")) for name in ("cpu", "h100"))


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHTAILOR_CONFIG_DIR", str(tmp_path))


def test_an_all_reduce_sends_each_byte_nearly_twice():
    assert collective_seconds("all-reduce", 8 * 10**9, 8, Link(0, 1e9)) == pytest.approx(14)
    assert collective_seconds("all-gather", 0, 8, Link(1e-6, 1e9)) == pytest.approx(7e-6)


def test_only_dimensions_that_leave_a_node_are_slow():
    network = Network(FAST, SLOW, node_size=8)
    assert network.along((2, 4)) == (FAST, FAST)
    assert [link.node_ranks for link in network.along((8, 8))] == [1, 0]
    assert network.along((64,))[0] == network.among(range(64))
    assert network.along((4, 3))[1].network_latency == SLOW.latency


def test_between_nodes_each_rank_sends_its_share_over_its_own_card():
    network, size = Network(Link(0, 400e9), Link(0, 25e9)), 10**9

    def seconds(kind, ranks):
        return collective_seconds(kind, size, len(ranks), network.among(ranks))

    assert seconds("all-gather", range(64)) == pytest.approx(size * 63 / 64 / (8 * 25e9))
    assert seconds("all-gather", range(0, 64, 8)) == pytest.approx(size * 7 / 8 / 25e9)
    assert seconds("all-reduce", range(16)) == pytest.approx(size / 8 / 25e9)
    assert seconds("all-to-all", range(16)) == pytest.approx(size / 2 / 25e9)


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "nbytes", "microseconds"),
    [  # from the nccl-tests of ai-dynamo/aiconfigurator
        ("a100", "all-gather", 2, 2**29, 1790),
        ("a100", "all-reduce", 8, 2**10, 21.8),
        ("h100", "all-reduce", 8, 2**29, 2111),
        ("h100", "reduce-scatter", 8, 2**26, 200),
        ("l40s", "all-reduce", 2, 2**28, 13400),
    ],
)
def test_a_device_has_its_own_link(name, kind, ranks, nbytes, microseconds):
    link = network_of(resolve_device(name, torch.device("cpu"))).among(range(ranks))
    assert collective_seconds(kind, nbytes, ranks, link) == pytest.approx(microseconds * 1e-6, rel=0.15)


def test_given_links_come_before_stored_ones_and_those_before_the_usual(tmp_path):
    store_network(H100, Network(FAST, SLOW, 4))
    assert network_of(H100, {"between": (1e-5, 1e9)}) == Network(FAST, Link(1e-5, 1e9), 4)
    assert network_of(CPU) == usual_network(CPU)
    (tmp_path / "links.json").write_text("{")
    with pytest.warns(UserWarning, match="calibrate"):
        assert network_of(H100) == usual_network(H100)


@pytest.mark.skipif(os.environ.get("TORCHTAILOR_SLOW") != "1", reason="set TORCHTAILOR_SLOW=1")
def test_calibrate_under_torchrun_measures_the_links():
    assert "within a node" in torchrun("-m", "torchtailor", "calibrate")
    assert network_of(CPU).within != usual_network(CPU).within
    assert network_of(CPU).between == usual_network(CPU).between


def test_only_on_a_cpus_loopback_does_a_gather_cost_an_all_reduce():
    def share(device, ranks):
        link = network_of(device, {"within": (0.0, 1e9), "between": (0.0, 1e12)}).among(range(ranks))
        gather, reduce = (collective_seconds(k, 10**9, ranks, link) for k in ("all-gather", "all-reduce"))
        return gather / reduce

    assert [share(CPU, 2), share(H100, 2), share(CPU, 16)] == pytest.approx([1, 0.5, 0.5])
