from pathlib import Path

import pytest

from support.cli import run_cli
from torchtailor.hardware.catalogue import CATALOGUE


def test_the_list_has_every_device_with_its_source():
    outcome = run_cli("devices")
    rows = {line.split()[0]: line for line in outcome.out.splitlines() if line}
    assert outcome.code == 0 and "cpu" in rows
    for name, gpu in CATALOGUE.items():
        assert gpu.source in rows[name]
    assert rows["h100"].split()[1:6] == ["79.2", "GiB", "3,350", "989", "67"]


def test_one_device_in_full():
    assert "65.0 TFLOP/s" in run_cli("devices", "Tesla T4").out
    assert "22.0 GiB" in run_cli("devices", Path(__file__).parents[1] / "fixtures" / "device-v1.json").out


def test_a_near_miss():
    outcome = run_cli("devices", "h10")
    assert outcome.code == 2 and "Did you mean 'h100'" in outcome.err and not outcome.out


@pytest.mark.parametrize("text", ['{"kind": "calibration",}', "// mine\n{}", "{'kind': 1}"])
def test_loose_json_gets_one_line_that_names_the_cause(text, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHTAILOR_CONFIG_DIR", str(tmp_path))
    (tmp_path / "calibration.json").write_text(text)
    [warning] = run_cli("devices", "cpu").err.splitlines()
    assert warning.startswith("Warning: Cannot read")
    assert "no comments, trailing commas or single quotes" in warning
