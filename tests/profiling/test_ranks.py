import os
import subprocess
import sys

import pytest

import torchtailor as tt
from support import profiled_ranks
from support.profiled_ranks import LAYERS, WIDTH

PARAMS = LAYERS * WIDTH**2
MACS_A_SAMPLE = (3 * LAYERS - 1) * WIDTH**2  # the input needs no gradient


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder that two gloo processes wrote to, and what each printed."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = ([sys.executable, "-m", profiled_ranks.__name__, str(rank), folder] for rank in (0, 1))
    ranks = [subprocess.Popen(each, env=environment, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        printed = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return folder, printed


@pytest.mark.parametrize(
    ("name", "stored", "samples", "share"),
    [
        ("ddp", PARAMS, [4, 8], 1),
        ("fsdp", PARAMS // 2, [4, 8], 1),
        ("measured", PARAMS // 2, [4, 8], 1),
        ("tensor", PARAMS // 2, [4, 4], 0.5),
    ],
)
def test_each_rank_knows_its_own_part_and_the_others(run, name, stored, samples, share):
    first, second = (tt.load(run[0] / f"{name}-{rank}.json") for rank in (0, 1))
    macs = [count * MACS_A_SAMPLE * share for count in samples]
    assert [first.macs.total, second.macs.total] == macs
    assert first.measurement.ranks == second.measurement.ranks
    assert [(cost.params, cost.macs, cost.samples) for cost in first.measurement.ranks] == [
        (stored, macs[rank], samples[rank]) for rank in (0, 1)
    ]
    assert (first.params, first.measurement.world_size) == (PARAMS, 2)


def test_only_rank_0_prints(run):
    first, second = run[1]
    assert (first.count("World size 2"), first.count("  whole model"), second) == (3, 3, "")


def test_fsdp_frees_the_weights_that_it_gathered(run):
    profiled, real = map(int, (run[0] / "peaks-0").read_text().split())
    assert profiled == pytest.approx(real, rel=0.005)
    assert profiled < tt.load(run[0] / "ddp-0.json").memory.peak


def test_one_rank_may_profile_alone(run):
    profile = tt.load(run[0] / "alone-0.json")
    assert [cost.rank for cost in profile.measurement.ranks] == [0]
    assert "The other ranks had not profiled" in str(profile)
