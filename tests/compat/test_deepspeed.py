import importlib.util
import inspect
import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.watching import Function, mlp, process_state
from support.zoo import gpt2
from torchtailor.compat import deepspeed as ours
from torchtailor.compat.deepspeed import FlopsProfiler, get_model_profile

X = torch.ones(4, 6)


def lenet():
    features = [
        nn.Conv2d(1, 6, 5),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.Tanh(),
        nn.AvgPool2d(2),
    ]
    head = [nn.Conv2d(16, 120, 5), nn.Tanh(), nn.Flatten(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)]
    return nn.Sequential(*features, *head)


def test_lenet_and_the_models_mode(capsys):
    model, before = lenet(), process_state()
    model[1].eval()
    flops, macs, params = get_model_profile(model, (2, 1, 32, 32), as_string=False)
    assert (512 * macs, params) == (426_516_480, 61_706)
    assert flops == pytest.approx(2 * macs, rel=0.05)
    assert "3 x Conv2d" in capsys.readouterr().out
    assert get_model_profile(model, (2, 1, 32, 32), print_profile=False)[1:] == ("833.04 KMACs", "61.71 K")
    assert capsys.readouterr().out == ""
    assert (model.training, model[1].training, process_state()) == (True, False, before)


def test_a_training_loop_as_deepspeed_documents_it(tmp_path, capsys):
    model, before = mlp(), process_state()
    profiler = FlopsProfiler(model)
    profiler.print_model_profile()
    profiler.end_profile()
    for _ in range(10):
        profiler.start_profile()
        loss = model(X).sum()
        assert (profiler.get_total_macs(), profiler.get_total_params()) == (288, 83)
        loss.backward()
        profiler.stop_profile()
        assert process_state() == before
        model(X)
        assert profiler.get_total_macs(as_string=True) == "288 MACs"
        assert profiler.get_total_duration() > 0
    assert capsys.readouterr().out == ""
    profiler.print_model_profile(profile_step=9, output_file=tmp_path / "logs" / "profile.txt")
    assert "step 9" in (tmp_path / "logs" / "profile.txt").read_text()
    profiler.print_model_aggregated_profile(module_depth=1, top_modules=2)
    assert "2 x Linear" in capsys.readouterr().out
    profiler.end_profile()
    assert (profiler.get_total_flops(), profiler.started) == (0, False)


def test_totals_add_up_until_reset():
    model = mlp()
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    assert profiler.get_total_macs() == 0
    model(X), model(X)
    assert profiler.get_total_macs() == 576
    profiler.reset_profile()
    model(X)
    assert profiler.get_total_macs() == 288
    profiler.end_profile()


def test_generate_keywords_and_ignored_modules():
    model, _, _ = gpt2()
    kwargs = {"input_ids": torch.full((1, 4), 5), "min_new_tokens": 2, "max_new_tokens": 2, "pad_token_id": 0}
    options = {"kwargs": kwargs, "mode": "generate", "as_string": False, "print_profile": False, "warm_up": 0}
    whole, headless = (
        get_model_profile(model, ignore_modules=kinds, **options)[1] for kinds in (None, [nn.Linear])
    )
    assert whole - headless == 2 * 128 * 512


@pytest.mark.parametrize(
    "options", [{}, {"input_shape": 4}, {"args": [X], "mode": "generate"}, {"args": [X], "warm_up": -1}]
)
def test_bad_arguments(options):
    with pytest.raises(tt.TailorError):
        get_model_profile(mlp(), **options)


def test_a_lone_tensor_is_one_argument():
    totals = get_model_profile(nn.Linear(8, 4), args=torch.ones(3, 8), print_profile=False, as_string=False)
    assert totals[1:] == (3 * 8 * 4, 36)


def test_a_failure_leaves_nothing_behind():
    model, before = Function(lambda _, x: x[99]), process_state()
    with pytest.raises(IndexError):
        get_model_profile(model, args=[X], warm_up=0)
    assert (model.training, process_state()) == (True, before)


def test_strings():
    assert [ours.number_to_string(n) for n in (0, 12, 1500, 2.5e12, 0.002)] == [
        "0 ",
        "12 ",
        "1.5 K",
        "2.5 T",
        "2 m",
    ]
    assert (ours.params_to_string(7e9), ours.params_to_string(5e8, "B")) == ("7 B", "0.5 B")
    assert (ours.flops_to_string(1234567, precision=1), ours.duration_to_string(2e-5)) == (
        "1.2 MFLOPS",
        "20 us",
    )


def facts_of(package):
    """Signatures, strings and counts, from DeepSpeed's module or from ours."""
    methods = [name for name in vars(FlopsProfiler) if name == "__init__" or not name.startswith("_")]
    functions = {name: getattr(package.FlopsProfiler, name) for name in methods}
    functions |= {name: getattr(package, name) for name in ours.__all__}
    numbers = (0, 1, 999.999, 1234, 5.678e7, 1e9, 3.3e15, 0.25, 4e-7, -3)
    return {
        "signatures": {
            name: [f"{p.name}={p.default!r}" for p in inspect.signature(function).parameters.values()]
            for name, function in functions.items()
        },
        "strings": [
            getattr(package, name)(number, units, precision)
            for name in ours.__all__
            if name.endswith("_to_string")
            for number in numbers
            for units in (None, "", "T", "G", "B", "K", "u", "x")
            for precision in (0, 2)
        ],
        "lenet": list(
            package.get_model_profile(lenet(), (8, 1, 32, 32), print_profile=False, as_string=False)[1:]
        ),
    }


@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs deepspeed")
def test_against_the_real_package(tmp_path):
    script = (
        "import json, runpy, sys; from deepspeed.profiling import flops_profiler as theirs; "
        "json.dump(runpy.run_path(sys.argv[1])['facts_of'](theirs), open(sys.argv[2], 'w'))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "DS_ACCELERATOR": "cpu"}
    subprocess.run([sys.executable, "-c", script, __file__, tmp_path / "facts"], env=environment, check=True)
    assert facts_of(ours) == json.loads((tmp_path / "facts").read_text())
