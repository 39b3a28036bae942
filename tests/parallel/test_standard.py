import json
import os
import tomllib

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import torchtailor as tt
from support.cli import run_cli
from support.parallel import fake_world, llama, tokens
from support.ranks import run_on_ranks
from support.standard import CASES, Gpt, plan_for
from torchtailor.hardware.links import network_of
from torchtailor.passes.shard.standard.search import LayoutSearch
from torchtailor.profiling.step import make_step
from torchtailor.records.parallel import Job
from torchtailor.report.launchers import LAUNCHERS

pytestmark = pytest.mark.filterwarnings("ignore:.*(FSDP2-wrapped|deprecated)")
TRAIN = {"train": True, "optimizer": "adamw"}
slow = pytest.mark.skipif(os.environ.get("TORCHTAILOR_SLOW") != "1", reason="set TORCHTAILOR_SLOW=1")


def mlp(layers=3, width=1024):
    with torch.device("meta"):
        blocks = (
            (nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(layers)
        )
        return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


def rows(count):
    return torch.empty(count, 128, 1024, device="meta")


def plan_of(budget, count=64, mesh=2, **options):
    return tt.shard(
        mlp(), rows(count), mesh=mesh, budget=budget, standard=True, device="h100", **TRAIN | options
    )


def test_the_plan_is_the_fastest_estimate_that_fits(tmp_path):
    shares = {"ddp=2": 32, "fsdp=2": 32, "zero2=2": 32, "tp=2": 64}
    profiles = {
        each: tt.estimate(mlp(), rows(n), **TRAIN, device="h100", parallel=each) for each, n in shares.items()
    }
    roomy = plan_of(None)
    assert [row.job.parallel for row in roomy.ranking] == sorted(
        profiles, key=lambda each: profiles[each].seconds.total
    )
    assert roomy.after == profiles[roomy.parallel]
    assert (roomy.micro_batch, roomy.accumulate, roomy.mesh) == (shares[roomy.parallel], 1, (2,))
    tight = plan_of(profiles["fsdp=2"].memory.peak * 9 // 10)
    assert tight.after.memory.peak < tight.budget and tight.job.checkpointing != "none"
    tight.save(tmp_path / "plan.json")
    assert str(tt.load(tmp_path / "plan.json")) == str(tight)
    tight.html(tmp_path / "plan.html")


@slow
def test_the_least_budget_takes_micro_batches_and_no_less_will_do():
    with pytest.raises(tt.BudgetError) as caught:
        plan_of("1MiB", 8)
    least = plan_of(caught.value.minimum, 8)
    assert least.budget == plan_of("min", 8).budget
    with pytest.raises(tt.BudgetError):
        plan_of(least.budget - 1, 8)
    split = plan_of("1GiB", 1024)
    assert split.micro_batch * split.accumulate * split.degrees.replicas == 1024 and split.accumulate > 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"count": 5, "mesh": 3}, "cannot be shared by 3"),
        ({"loss_only": True}, "free-form"),
        ({"mesh": 0}, "mesh must"),
    ],
)
def test_bad_requests(options, words):
    with pytest.raises(tt.TailorError, match=words):
        plan_of(None, **options)


@pytest.mark.parametrize(
    "job", [Job("fsdp=16", "blocks", 1, 1), Job("zero2=8,tp=2", "none", 1, 2), Job("ddp=16", "none", 2, 1)]
)
def test_a_forecast_from_three_layers_comes_true(job):
    step = make_step(mlp(9), rows(32), **TRAIN, device="a100")
    search = LayoutSearch(step, network_of(step.device), None, is_device_limit=False)
    guess, truth = search._cost(job), search._cost(job, whole=True)
    assert guess.is_forecast
    assert guess.figures.peak == pytest.approx(truth.figures.peak, rel=0.02)
    assert guess.figures.seconds == pytest.approx(truth.figures.seconds, rel=0.1)


def text_for(plan, launcher):
    return "\n".join(LAUNCHERS[launcher].lines(plan.settings(launcher)))


@pytest.mark.parametrize("parallel", ["ddp=4", "zero2=4", "ddp=2,fsdp=2", "fsdp=2,tp=2"])
def test_accelerate_reads_its_settings(parallel, tmp_path, monkeypatch):
    launch = pytest.importorskip("accelerate.commands.launch")
    from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
    from accelerate.utils.launch import prepare_multi_gpu_env

    plan = plan_for(parallel, Gpt(1), {"ids": tokens(4, 8)["input_ids"]}, autocast=torch.bfloat16)
    (tmp_path / "config.yaml").write_text(text_for(plan, "accelerate"))
    given = ["--config_file", str(tmp_path / "config.yaml"), "train.py"]
    arguments = launch._validate_launch_command(launch.launch_command_parser().parse_args(given))[0]
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda port: False)
    monkeypatch.setattr(os, "environ", prepare_multi_gpu_env(arguments))
    assert (arguments.num_processes, os.environ["ACCELERATE_MIXED_PRECISION"]) == (4, "bf16")
    assert arguments.use_fsdp == (parallel != "ddp=4")
    if arguments.use_fsdp:
        plugin = FullyShardedDataParallelPlugin()
        assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, "fsdp" in parallel)
        assert plugin.transformer_cls_names_to_wrap == ["Block"]
    if "," in parallel:
        sizes = ParallelismConfig()
        assert (sizes.dp_replicate_size, sizes.dp_shard_size, sizes.tp_size) == (
            plan.degrees.ddp,
            2,
            plan.degrees.tp,
        )


def test_settings_for_deepspeed_and_torchtitan():
    inputs = {"ids": tokens(8, 8)["input_ids"]}
    hybrid = plan_for("ddp=2,fsdp=2", Gpt(1), inputs, accumulate=3)
    config = json.loads(text_for(hybrid, "deepspeed"))
    assert config["zero_optimization"] == {"stage": 3, "mics_shard_size": 2}
    assert (
        config["train_batch_size"]
        == 24
        == 4 * config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"]
    )
    titan = tomllib.loads(text_for(hybrid, "torchtitan"))
    assert list(titan["parallelism"].values()) == [2, 2, 1, "default"]
    assert (titan["training"]["local_batch_size"], titan["training"]["global_batch_size"]) == (2, 24)
    with pytest.raises(tt.PlanError, match="stages 0 to 2"):
        plan_for("fsdp=2,tp=2", Gpt(1), inputs).settings("deepspeed")


@slow
def test_the_command_line(tmp_path):
    pytest.importorskip("transformers")
    llama(1, 64).config.save_pretrained(tmp_path)
    step = [str(tmp_path), "--train", "--device", "t4", "--seq", "64"]
    assert "Layouts that fit" in run_cli("shard", *step, "--batch", "2", "--mesh", "2", "--standard").out
    options = ["--batch", "max", "--budget", "16MiB", "--parallel", "fsdp=4", "--json", "-"]
    profile = json.loads(run_cli("estimate", *step, *options).out)
    assert profile["step"]["parallel"] == "fsdp=4" and 14 * 2**20 < profile["memory"]["peak"] <= 16 * 2**20


@pytest.mark.parametrize(
    ("parallel", "kind"), [("ddp=4", DistributedDataParallel), ("fsdp=2,tp=2", FSDPModule)]
)
def test_apply_uses_torchs_engines_and_warns_of_a_larger_call(parallel, kind):
    model, inputs = Gpt(1), {"ids": tokens(8, 8)["input_ids"]}
    plan = plan_for(parallel, model, inputs)
    with pytest.raises(tt.PlanError, match="torchrun"):
        plan.apply(model)
    with fake_world(4):
        sharded = plan.apply(model)
        assert isinstance(sharded, kind) and type(model) is Gpt
        assert not any(isinstance(weight, DTensor) for weight in model.parameters())
        own, step = {"ids": inputs["ids"][: plan.micro_batch].clone()}, {"train": True, "optimizer": "adamw"}
        expected = tt.estimate(model, (), own, parallel=parallel, **step).memory.buffers
        assert tt.estimate(sharded, (), own, **step).memory.buffers == expected
        with pytest.warns(UserWarning, match="its own share"):
            sharded(**inputs)
    with fake_world(2), pytest.raises(tt.PlanError, match="Start 4 processes"):
        plan.apply(model)


@slow
@pytest.mark.parametrize("world", CASES)
def test_real_ranks_train_as_one_does(world):
    run_on_ranks(world, CASES[world])
