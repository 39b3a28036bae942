import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.cli import run_cli

FACTORIES = """
import os
import torch
from torch import nn

class Noisy(nn.Linear):
    def forward(self, x):
        print("from Python")
        os.write(1, b"from C")
        return super().forward(x)

def linear():
    return nn.Linear(6, 10)

def noisy():
    print("while building")
    return Noisy(6, 10), torch.randn(2, 7, 6)

def sized(batch=1):
    return linear(), (), {"input": torch.randn(batch, 7, 6)}

def broken():
    return 1 / 0

def number():
    return 3
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "my models").mkdir()
    for path in ("nets.py", "my models/nets.py"):
        (tmp_path / path).write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    sys.modules.pop("nets", None)


@pytest.mark.parametrize(
    "arguments",
    [
        ["nets.py:linear", "--input", "2x7x6"],
        ["my models/nets.py:linear", "--input", "input=2,7,6:fp32"],
        ["nets:sized", "--batch", "2"],
    ],
)
def test_factories(arguments):
    profile = run_cli("estimate", *arguments, "--json", "-").json()
    assert (profile["params"], profile["macs"]["total"]) == (70, 840)


def test_the_command_agrees_with_the_library():
    options = ["--train", "--optimizer", "adamw", "--accumulate", 2, "--autocast", "BF16", "--device", "cpu"]
    printed = run_cli("estimate", "nets.py:sized", *options, "--json", "out.json")
    step = {"train": True, "optimizer": "adamw", "accumulate": 2, "autocast": torch.bfloat16}
    expected, saved = tt.estimate(nn.Linear(6, 10), torch.randn(1, 7, 6), **step), tt.load("out.json")
    assert (saved.memory, saved.flops) == (expected.memory, expected.flops)
    assert printed.out == f"{saved}\n" == run_cli("show", "out.json").out
    assert run_cli("show", "out.json", "--json", "-").out == Path("out.json").read_text()


def test_a_budget_decides_the_exit_code():
    peak = run_cli("estimate", "nets.py:sized", "--json", "-").json()["memory"]["peak"]
    assert run_cli("estimate", "nets.py:sized", "--budget", peak).code == 0
    code, out, err = run_cli("estimate", "nets.py:sized", "--budget", f"{peak - 1} B")
    assert (code, "Peak memory" in out, "1 B over the budget" in err) == (1, True, True)


def test_dtype_converts_weights_and_inputs():
    memory = run_cli("estimate", "nets.py:sized", "--dtype", "bf16", "--json", "-").json()["memory"]
    assert (memory["parameters"], memory["inputs"]) == (140, 84)


def test_an_exported_program_brings_its_inputs_and_modules():
    model = nn.Sequential(nn.Linear(6, 10), nn.ReLU())
    torch.export.save(torch.export.export(model, (torch.randn(2, 7, 6),)), "net.pt2")
    profile = run_cli("estimate", "net.pt2", "--train", "--json", "-").json()
    assert profile["modules"]["0"]["macs"] == {"forward": 840, "backward": 840, "optimizer": 0, "total": 1680}


def test_a_factory_may_load_a_checkpoint():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
    model.save_pretrained("saved")
    Path("nets.py").write_text(
        "from transformers import AutoModelForCausalLM\n"
        "build = lambda: AutoModelForCausalLM.from_pretrained('saved')"
    )
    loaded, from_config = (
        run_cli("estimate", name, "--json", "-").json() for name in ("nets.py:build", "saved")
    )
    assert loaded["params"] == model.num_parameters()
    assert (loaded["memory"], loaded["macs"]) == (from_config["memory"], from_config["macs"])


def test_a_checkpoint_is_not_an_exported_program():
    torch.save({}, "weights.pt2")
    assert "not written by torch.export.save" in run_cli("estimate", "weights.pt2").err


def test_the_shipped_example_matches_its_closed_form():
    example = Path(__file__).parents[2] / "examples" / "gpt.py"
    profile = run_cli("estimate", f"{example}:build", "--batch", 2, "--seq", 64, "--json", "-").json()
    per_token = 12 * (12 * 768**2 + 2 * 64 * 768) + 768 * 50_257
    assert (profile["params"], profile["macs"]["forward"]) == (124_439_808, 2 * 64 * per_token)


def test_a_models_prints_stay_out_of_the_json():
    command = [sys.executable, "-m", "torchtailor", "estimate", "nets.py:noisy", "--json", "-"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["macs"]["forward"] == 840
    assert all(noise in done.stderr for noise in ("while building", "from Python", "from C"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nets.py:linear --input 2x5", "Linear"),
        ("nets.py:linear", "Give each as --input"),
        ("nets.py:linear --input y=2x6", "do not suit Linear.forward(input)"),
        ("nets.py:linear --input 2x6 --batch 2", "--batch and --seq do not apply"),
        ("nets.py:linaer", "Did you mean 'linear'"),
        ("nets.py:broken", "return 1 / 0"),
        ("nets.py:number", "should give an nn.Module"),
        ("nets.py:noisy --batch 2", "--batch would be ignored"),
        ("nets.py:sized --optimizer adam", "Add --train"),
        ("nets.py:sized --train --optimizer adamz", "adamz"),
        ("nets.py:sized --device h1000", "h1000"),
        ("nets.py:sized --dtype int8", "'int8' cannot be used here"),
        ("nets.py:sized --dtype int4", "'int4'. Choose from float32, bfloat16, float16, float64."),
        ("nets.py:sized --train --autocast fp32", "Choose from bfloat16, float16."),
        ("nets.py:sized --json out --csv ./out", "two outputs"),
        ("nets.py:sized --batch 0", "--batch"),
        ("nets.py:sized --json absent/out.json", "folder does not exist"),
        ("nets.py", "nets.py:build"),
        ("absent.py:build", "no file absent.py"),
        ("absent.package:build", "No module named 'absent'"),
        ("absent.pt2", "no file absent.pt2"),
        ("./absent", "no file or folder"),
        (".", "has no config.json"),
        ("model.safetensors", "names weights"),
    ],
)
def test_bad_input_exits_2_with_a_message(arguments, message):
    code, out, err = run_cli("estimate", *arguments.split())
    assert (code, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


@pytest.mark.parametrize(
    "command",
    [
        "estimate model --json model/config.json",
        "fit model/config.json --json ./model/../model/config.json",
        "estimate nets.py:sized --csv nets.py",
        "estimate nets.py:sized --device gpu.json --json gpu.json",
        "show gpu.json --html gpu.json",
    ],
)
def test_no_output_replaces_an_input(command):
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    Path("gpu.json").write_text('{"kind": "device", "version": 1, "name": "mine"}')
    target = Path(command.split()[-1])
    before, outcome = target.read_bytes(), run_cli(*command.split())
    assert (outcome.code, target.read_bytes()) == (2, before)
    assert "which this command reads" in outcome.err
