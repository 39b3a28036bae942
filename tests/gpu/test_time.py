"""Predicted times against a real GPU's. The steps are large, so that the host's speed does not matter."""

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.gpu import needs_gpu
from support.step_times import real_seconds, real_step
from torchtailor.hardware.calibration import store
from torchtailor.hardware.devices import resolve_device
from torchtailor.profiling.calibrate import calibrate

pytestmark = needs_gpu


def transformer():
    layer = nn.TransformerEncoderLayer(2048, 16, 8192, dropout=0.0, batch_first=True, norm_first=True)
    return layer.half(), torch.randn(16, 1024, 2048).half()


def convolutions():
    layers = (
        nn.Conv2d(128, 128, 3, padding=1),
        nn.BatchNorm2d(128),
        nn.ReLU(),
        nn.Conv2d(128, 128, 3, groups=128),
    )
    return nn.Sequential(*layers).half(), torch.randn(128, 128, 112, 112).half()


def float32_mlp():
    return nn.Sequential(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048)), torch.randn(16384, 2048)


@pytest.fixture(scope="module", autouse=True)
def _calibrated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHTAILOR_CONFIG_DIR", str(tmp_path_factory.mktemp("calibrated")))
        store(calibrate(torch.device("cuda")))
        yield


def test_the_device_is_this_card():
    device = resolve_device(None, torch.device("cuda"))
    assert device.memory == torch.cuda.mem_get_info()[1]
    assert device.capability == torch.cuda.get_device_capability()
    assert device.source == "calibrated on this machine"


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("build", [transformer, convolutions, float32_mlp])
def test_a_steps_time_is_within_a_quarter(build, train):
    with torch.device("cuda"):
        model, source = build()
    real = real_seconds(real_step(model, (source,), train=train), on_gpu=True)
    assert tt.estimate(model, source, train=train).seconds.total == pytest.approx(real, rel=0.25)


def test_the_largest_batch_really_runs():
    def images(batch, device="meta"):
        return torch.zeros(batch, 64, 128, 128, device=device)

    layers = [layer for _ in range(8) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.GELU())]
    model = nn.Sequential(*layers).cuda()
    torch.cuda.empty_cache()
    batch = tt.max_size(model, images, train=True)
    real_step(model, (images(batch, "cuda"),), train=True)()
    with pytest.raises(torch.OutOfMemoryError):
        real_step(model, (images(int(1.35 * batch), "cuda"),), train=True)()
