import re

import pytest
import torch
from torch import nn

import torchtailor as tt
from torchtailor.units import format_count


@pytest.fixture(scope="module")
def profile():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(512, 8192), nn.Linear(8192, 8192), nn.GELU()).bfloat16()
        ids = torch.zeros(16, 1024, dtype=torch.int64)
    return tt.estimate(model, ids, train=True, accumulate=2, device="h100")


def test_throughput_counts_every_micro_batch(profile):
    for unit, amount in (("samples", 32), ("tokens", 32 * 1024)):
        rate = format_count(amount / profile.seconds.total)
        assert re.search(rf"{unit}/s +{rate} +{amount:,} a step", str(profile))


def test_utilisation_is_of_the_datasheets_peak(profile):
    share = profile.flops.total / profile.seconds.total / 989e12
    assert re.search(rf"utilisation +{share:.0%} .* of 989 TFLOP/s", str(profile))


def test_each_class_of_module_has_its_bound(profile):
    assert re.search(r"\n  Linear .* compute\n", str(profile))
    assert re.search(r"\n  GELU .* bandwidth\b", str(profile))


def test_a_small_model_is_bound_by_launches_and_a_scalar_has_no_samples():
    text = str(tt.estimate(nn.ReLU(), torch.tensor(1.0), device="h100"))
    assert re.search(r"bound by +launch", text) and "samples/s" not in text
