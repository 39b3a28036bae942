import copy
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchtailor as tt
from torchtailor.errors import InputError
from torchtailor.hardware.catalogue import CATALOGUE
from torchtailor.hardware.devices import resolve_device

FIXTURE = Path(__file__).parents[1] / "fixtures" / "device-v1.json"


def resolve(spec):
    return resolve_device(spec, torch.device("meta"))


@pytest.mark.parametrize(
    ("name", "spellings"),
    {
        "a100": [
            "A100",
            "a100-80gb",
            "NVIDIA A100-SXM4-80GB",
            "NVIDIA A100 80GB PCIe",
            "a100_80G",
            "a100-sxm",
        ],
        "a100-40gb": ["A100 40GB", "a100-40", "NVIDIA A100-PCIE-40GB", "NVIDIA A100-SXM4-40GB", "a100:40GiB"],
        "h100": [" H100 ", "NVIDIA H100 80GB HBM3", "h100-sxm5", "H100 SXM 80GB", "nvidia-h100"],
        "h100-pcie": ["NVIDIA H100 PCIe", "H100 80GB PCIe"],
        "h200": ["NVIDIA H200", "h200-sxm-141gb"],
        "b200": ["NVIDIA B200"],
        "l4": ["NVIDIA L4", "L4 24GB"],
        "l40s": ["NVIDIA L40S", "l40-s"],
        "t4": ["Tesla T4", "nvidia-tesla-t4"],
        "v100": ["V100", "Tesla V100-SXM2-32GB"],
        "v100-16gb": ["Tesla V100-SXM2-16GB", "Tesla V100-PCIE-16GB"],
        "rtx3090": ["3090", "NVIDIA GeForce RTX 3090"],
        "rtx4090": ["RTX 4090", "rtx-4090", "RTX_4090"],
        "rtx5090": ["GeForce RTX 5090"],
        "cpu": ["CPU", None, torch.device("cpu"), torch.device("meta")],
    }.items(),
)
def test_usual_spellings(name, spellings):
    assert {resolve(spelling).name for spelling in spellings} == {name}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("h10", "h100"), ("a1000", "a100"), ("rtx4080", "rtx4090"), ("RTX 3090 Ti", "rtx3090"), ("L40", "l40s")],
)
def test_a_near_miss_is_refused_with_a_suggestion(typed, meant):
    with pytest.raises(InputError, match=f"Did you mean [^?]*'{meant}'"):
        resolve(typed)


@pytest.mark.parametrize("spec", ["", "tpu", 0, ["h100"], torch.device("mps"), "cuda:99"])
def test_what_is_no_device_is_refused(spec):
    with pytest.raises(InputError):
        resolve(spec)


@pytest.mark.parametrize(
    ("name", "gigabytes", "bandwidth", "half"),
    [("a100", 80, 2039, 312), ("h100", 80, 3350, 989), ("l4", 24, 300, 121), ("rtx4090", 24, 1008, 165.2)],
)
def test_datasheet_figures(name, gigabytes, bandwidth, half):
    device = resolve(name)
    assert 0.9 * gigabytes * 2**30 < device.memory < gigabytes * 2**30
    assert (device.bandwidth, device.flops[torch.bfloat16]) == (bandwidth * 1e9, half * 1e12)


def test_every_entry_names_a_source_and_older_gpus_lack_newer_units():
    assert all(gpu.source for gpu in CATALOGUE.values())
    for gpu in CATALOGUE.values():
        assert gpu.has_units(torch.bfloat16) == gpu.has_units("tf32") == (gpu.capability >= (8, 0))
    assert resolve("t4").peak(torch.bfloat16) == resolve("t4").peak(torch.float32)


def test_like_supplies_the_rest():
    mine = tt.Device("mine", memory="48GiB", flops={torch.bfloat16: 1e14, "TF32": 5e13}, like="a100")
    a100 = resolve("a100")
    assert (mine.name, mine.memory) == ("mine", 48 * 2**30)
    assert mine.flops == {**a100.flops, torch.bfloat16: 1e14, "tf32": 5e13}
    assert (mine.bandwidth, mine.capability) == (a100.bandwidth, a100.capability)
    assert tt.Device("smaller", memory=2**30, like=mine).flops == mine.flops
    assert tt.Device("T4", memory=2**30).capability == (7, 5)
    assert tt.Device("laptop", like="cpu").backend == "cpu"


def test_a_device_is_a_value():
    device = tt.Device("mine", bandwidth=1e12)
    assert len({device, copy.deepcopy(device), pickle.loads(pickle.dumps(device))}) == 1
    assert device != tt.Device("mine", bandwidth=2e12)
    with pytest.raises(AttributeError):
        device.memory = 1


@pytest.mark.parametrize(
    "figures",
    [
        {"name": ""},
        {"memory": 0},
        {"memory": "lots"},
        {"bandwidth": -1},
        {"bandwidth": float("nan")},
        {"bandwidth": "fast"},
        {"flops": 1e15},
        {"flops": {torch.float16: float("inf")}},
        {"flops": {"fp17": 1e12}},
        {"like": "h1000"},
    ],
)
def test_bad_figures_are_refused(figures):
    with pytest.raises(InputError):
        tt.Device(**{"name": "mine", **figures})


def test_a_file_of_version_1_loads():
    expected = tt.Device("a10g", "22GiB", {torch.bfloat16: 70e12, "tf32": 35e12}, 600e9, like="rtx3090")
    assert resolve(FIXTURE) == resolve(str(FIXTURE)) == expected
    assert tt.estimate(nn.Linear(4, 4), torch.ones(1, 4), device=str(FIXTURE)).step.device == "a10g"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 2}, "newer"),
        ({"kind": "profile"}, "not a torchtailor device"),
        ({"bandwith": 1e12}, "bandwith"),
        ({"memory": [1]}, "memory size"),
        ({"like": "mine.json"}, "not a file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, complaint):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({**json.loads(FIXTURE.read_text()), **change}))
    with pytest.raises(InputError, match=f"mine.json.*{complaint}"):
        resolve(path)


@pytest.fixture
def install_card(monkeypatch):
    def install(name, capability, multiprocessors):
        card = SimpleNamespace(name=name, total_memory=12345 * 2**20, L2_cache_size=2**22)
        card.major, card.minor, card.multi_processor_count = *capability, multiprocessors
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)

    return install


def test_a_real_gpu_is_its_entry_with_its_own_memory(install_card):
    install_card("Tesla T4", (7, 5), 40)
    device = resolve_device(None, torch.device("cuda", 0))
    assert (device.name, device.memory, device.flops) == ("t4", 12345 * 2**20, resolve("t4").flops)


def test_an_unlisted_gpu_is_scaled_from_its_generation(install_card):
    install_card("NVIDIA GeForce RTX 3060", (8, 6), 41)
    device = resolve("cuda")
    assert device.peak(torch.float16) == resolve("rtx3090").peak(torch.float16) / 2
    assert "uncalibrated" in device.source
