"""Planning, which needs no process group."""

import copy
import dataclasses
import itertools
import math
import os
import pickle
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import torchtailor as tt
from support.cli import run_cli
from support.models import scripted
from support.shard_cases import COLUMN_THEN_ROW, Between, without_a_rule
from support.shard_habits import Around
from support.shard_overlap import Classifier
from support.sharding import hand_written, mlp
from torchtailor.passes.shard.dry_run import dry_run_of
from torchtailor.passes.shard.ilp import Amount, Ilp

SLOW = os.environ.get("TORCHTAILOR_SLOW") == "1"
TRAINING = {"train": True, "optimizer": "adamw"}
FIXTURE = Path(__file__).parents[2] / "fixtures" / "shard-plan-v1.json"


def wide_mlp(tokens, width=4096):
    with torch.device("meta"):
        layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        return nn.Sequential(*layers).bfloat16(), torch.empty(tokens, width, dtype=torch.bfloat16)


def summed(model):
    """Its output is a scalar, so that nothing large must be gathered."""
    return nn.Sequential(model, Total())


class Total(nn.Module):
    def forward(self, x):
        return x.sum()


def traffic(plan):
    return [(c.phase, c.kind, c.subject) for c in plan.collectives if "check" not in c.subject]


def test_column_then_row():
    plan = tt.shard(Between(nn.GELU()), torch.ones(4, 8), mesh=2, pin=COLUMN_THEN_ROW, train=True)
    assert plan.after.params == 256
    assert plan.after.macs.forward == 4 * 256
    assert traffic(plan) == [("forward", "all-reduce", "down: linear")]
    assert plan.collectives[1].nbytes == 4 * 8 * 4
    assert all(text in str(plan) for text in ("up.weight", "Shard(1)", "512 B", "all-reduce", "gap"))


def test_an_op_without_a_rule_runs_whole():
    plan = tt.shard(Between(without_a_rule), torch.ones(4, 8), mesh=2, pin=COLUMN_THEN_ROW)
    assert [op.input_shapes for op in plan.after.ops if op.name == "aten.renorm"] == [((4, 32),)]


def test_the_kind_of_parallelism_follows_from_the_costs():
    def plan_for(tokens, **options):
        model, x = wide_mlp(tokens)
        return tt.shard(summed(model), x, mesh=(8,), device="h100", **TRAINING, **options)

    few, many = plan_for(512), plan_for(1 << 19)
    assert [few.weights[f"0.{layer}.weight"].dims for layer in (0, 2)] == [(0,), (1,)]
    assert not any(weight.gathered for weight in few.weights.values())
    # With many tokens only weights and their gradients travel.
    assert max(c.nbytes for c in many.collectives) == 4096 * 16384 * 2
    tight = plan_for(1 << 19, budget="min")
    assert tight.after.memory.optimizer < many.before.memory.optimizer / 7
    assert tight.after.seconds.total >= many.after.seconds.total


def test_gathered_weights_are_not_kept_for_backward():
    with torch.device("meta"):
        model, x = (
            summed(nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))),
            torch.empty(8, 64),
        )
    plan = tt.shard(model, x, mesh=(4,), train=True)
    fsdp, weight = hand_written(plan, model, (x,), {}, train=True)["fsdp"], 64 * 64 * 4
    lean = dry_run_of(fsdp.problem, dataclasses.replace(fsdp.assignment, bucket_bytes=0))
    gathers = [c.phase for c in lean.collectives if c.kind == "all-gather" and c.nbytes == weight]
    assert gathers == ["forward"] * 16 + ["backward"] * 15
    assert lean.profile.memory.peak < 2 * 16 * weight / 4 + 4 * weight
    assert fsdp.dry_run.profile.memory.peak < lean.profile.memory.peak + 5 * fsdp.assignment.bucket_bytes


@pytest.mark.parametrize(("style", "parallel"), [("data", "ddp=8"), ("fsdp", "fsdp=8")])
def test_a_usual_plan_costs_what_torchs_own_engine_does(style, parallel):
    with torch.device("meta"):
        blocks = (nn.Sequential(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048)) for _ in range(8))
        model, x = summed(nn.Sequential(*blocks)).bfloat16(), torch.empty(8 * 8192, 2048).bfloat16()
    step = {"device": "h100", **TRAINING}
    plan = tt.shard(model, x, mesh=(8,), **step)
    ours = hand_written(plan, model, (x,), {}, **step)[style].dry_run.profile
    theirs = tt.estimate(model, x[:8192], parallel=parallel, **step)
    assert ours.seconds.total == pytest.approx(theirs.seconds.total, rel=0.05)
    assert ours.communication.hidden > ours.communication.exposed
    assert plan.after.seconds.total <= ours.seconds.total


def test_a_head_cut_by_vocabulary_never_sends_its_logits():
    model, args = Classifier(1000), (torch.ones(64, 8), torch.zeros(64, dtype=torch.long))
    plan = tt.shard(model, args, mesh=2, pin={"head.weight": "S0"}, budget="min", train=True)
    assert max(each.nbytes for each in plan.collectives) == 2 * 64 * 4
    assert plan.after.memory.peak < 0.5 * plan.before.memory.peak


@pytest.mark.parametrize(
    ("mesh", "tokens"), [((4,), 4096), *[((4,), 64), ((2, 8), 64), ((2, 8), 4096)] * SLOW]
)
def test_it_is_never_slower_than_a_usual_plan_that_fits(mesh, tokens):
    from gpt import GPT

    with torch.device("meta"):
        model = GPT(8192, tokens, width=2048, heads=16, depth=2 if SLOW else 1).bfloat16()
        args = torch.zeros(2, 16, tokens, dtype=torch.long).unbind()
    step = {"device": "h100", **TRAINING}
    free = tt.shard(model, args, mesh=mesh, **step)
    usual = hand_written(free, model, args, {}, **step)
    stored = {name: set(found.assignment.weights.values()) for name, found in usual.items()}
    assert stored[" x ".join(["data"] * len(mesh))] == {("replicate",) * len(mesh)}
    for name, found in usual.items():
        assert free.after.seconds.total <= found.dry_run.seconds
        if SLOW or name == "fsdp":
            plan = tt.shard(model, args, mesh=mesh, budget=found.dry_run.needed, time_limit=3, **step)
            assert plan.after.seconds.total <= found.dry_run.seconds
            assert plan.after.memory.peak <= found.dry_run.needed


def test_a_budget_out_of_reach_names_one_that_succeeds():
    model, args, _ = mlp()
    with pytest.raises(tt.BudgetError, match="more ranks") as caught:
        tt.shard(model, args, mesh=(2,), budget=1000, **TRAINING)
    plan = tt.shard(model, args, mesh=(2,), budget=caught.value.minimum, **TRAINING)
    assert max(plan.peaks) <= caught.value.minimum < 0.7 * plan.before.memory.peak


def test_a_number_of_devices_gives_the_best_of_its_meshes():
    model, x = wide_mlp(8192)
    options = {"device": "h100", "links": {"node_size": 2}, **TRAINING}
    picked, *given = (tt.shard(model, x, mesh=mesh, **options) for mesh in (4, (4,), (2, 2)))
    best = min(given, key=lambda plan: plan.after.seconds.total)
    assert (picked.mesh, picked.after.seconds) == (best.mesh, best.after.seconds)
    assert len({plan.after.seconds for plan in given}) == 2


def test_the_most_specific_pin_counts_in_any_order():
    pins = [("up.weight", (Replicate(), Shard(-1))), ("*", ("S0", "R"))]
    for pin in (dict(pins), dict(pins[::-1])):
        plan = tt.shard(Between(nn.GELU()), torch.ones(4, 8), mesh=4, pin=pin)
        assert plan.mesh == (2, 2)
        assert {name: w.dims for name, w in plan.weights.items()} == {
            "up.weight": (None, 1),
            "down.weight": (0, None),
        }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"mesh": mesh}, "mesh must be") for mesh in (0, (2, 2, 2), (), "2x2", 2.5, True, (2, -1), None)),
        ({"pin": {"up.wieght": Shard(0)}}, "Did you mean 'up.weight'"),
        ({"pin": {"*": Shard(2)}}, "cannot be pinned to Shard"),
        ({"pin": {"*": Partial()}}, "Shard.dim. or Replicate"),
        ({"pin": {"*": (Shard(0), Shard(0))}}, "one placement for each"),
        ({"pin": ["up.weight"]}, "pin must be a dict"),
        ({"links": {"inside": (0, 1)}}, "no entry"),
        ({"links": {"within": (1e-6, 0)}}, "bytes per second"),
        ({"time_limit": 0}, "time_limit"),
        ({"loss_only": True}, "train=True"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tt.TailorError, match=message):
        tt.shard(Between(nn.GELU()), torch.ones(4, 8), **{"mesh": (2,), **options})


def test_what_a_rank_would_get_wrong_is_refused():
    hooked = Between(nn.GELU())
    hooked.up.register_full_backward_hook(lambda *_: None)
    with pytest.raises(tt.TailorError, match="backward hook"):
        tt.shard(hooked, torch.ones(4, 8), mesh=2)
    ids = torch.zeros(2, dtype=torch.long)
    with pytest.raises(tt.TailorError, match="sparse gradients"):
        tt.shard(nn.Embedding(4, 4, sparse=True), ids, mesh=2)
    with pytest.raises(tt.TailorError, match="changes it in place"):
        tt.shard(nn.Embedding(4, 4, max_norm=1), ids, mesh=2, pin={"*": Shard(0)})


def _reversing(model, x):
    hidden = model.up(x)
    hidden.register_hook(torch.neg)
    return hidden


def _assigning(model, x):
    model.average.data = model.average + 1
    return model.up(x)


def _forces(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model.up(x).square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (_reversing, "gradient hook"),
        (_assigning, "assign to `.data`"),
        (_forces, "gradients inside its forward"),
        (lambda model, x: model.up(x) * random.random(), "Python's or NumPy's generator"),
        (lambda model, x: model.up(x if torch.rand([]) < 0.1 else -x), "depends on a tensor's values"),
    ],
)
def test_what_a_graph_would_lose_is_refused(body, message):
    with pytest.raises(tt.TailorError, match=message):
        tt.shard(Around(body), torch.ones(4, 8), mesh=2, train=True)


def test_what_a_copy_of_the_model_would_lose_is_refused():
    hooked = Between(nn.GELU())
    hooked.up.weight.register_hook(torch.neg)
    for model, message in ((hooked, "gradient hook"), (Between(scripted(nn.GELU())), "TorchScript")):
        with pytest.raises(tt.TailorError, match=message):
            tt.shard(model, torch.ones(4, 8), mesh=2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.GRU(8, 8), "takes for a sequence"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8), "takes for a sequence"),
        (lambda: Around(lambda model, x: model.up(torch.cat([x, -x]))), "not ordered by batch"),
        (lambda: Around(lambda model, x: model.up(x.transpose(0, 1).flatten(0, 1))), "not ordered by batch"),
    ],
)
def test_own_batches_that_would_be_mixed_up_are_refused(build, message):
    with pytest.raises(tt.TailorError, match=message):
        tt.shard(build(), torch.ones(3, 5, 8), mesh=2, per_rank_batch=True)


def test_costs_by_module_are_those_of_a_ranks_pieces():
    plan = tt.shard(Between(nn.GELU()), torch.ones(4, 8), mesh=2, pin=COLUMN_THEN_ROW, train=True)
    up, middle, down = (plan.after.modules[name] for name in ("up", "middle", "down"))
    assert (up.params, up.calls, up.output_shapes) == (128, 1, ((4, 16),))
    assert [(each.macs.forward, each.macs.backward) for each in (up, down)] == [(512, 512), (512, 1024)]
    assert middle.saved == 4 * 16 * 4
    assert [op.module for op in plan.after.ops if op.macs] == ["up", "down", "down", "down", "up"]
    waited = sum(collective.seconds for collective in plan.collectives)
    assert plan.after.communication.exposed == pytest.approx(waited)
    assert plan.after.modules[""].seconds == plan.after.seconds
    assert plan.after.seconds.total == pytest.approx(sum(op.seconds for op in plan.after.ops))


def test_recomputed_blocks_are_counted_in_their_modules():
    """The softmax mixes the rows, so that no loop over them takes the place of recomputation."""
    model = nn.Sequential(nn.Sequential(*(Between(nn.Softmax(0)) for _ in range(4))), Total())
    plan = tt.fit(model, torch.ones(4096, 8), mesh=(2,), budget="min", train=True)
    blocks = [plan.after.modules[f"0.{index}"] for index in range(4)]
    assert "0.1" in plan.schedule.recomputed
    assert [cost.calls for cost in (plan.after.modules["0"], *blocks)] == [1] * 5
    assert blocks[1].macs.backward > 2 * blocks[1].macs.forward
    assert sum(block.macs.total for block in blocks) == plan.after.macs.total


def test_loss_only_drops_the_logits_wherever_the_loss_stands():
    model = Around(lambda model, x: (logits := model.up(x), logits.sum()))
    plan = tt.shard(model, torch.ones(4, 8), mesh=2, train=True, loss=lambda pair: pair[1], loss_only=True)
    assert plan.after.modules[""].output_shapes == ((),)


def test_a_plan_is_data_and_leaves_the_model_alone(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = tt.shard(model, torch.ones(4, 4), mesh=(2,), train=True, loss=lambda output: output.sum())
    torch.testing.assert_close(model.state_dict(), state)
    assert not model.training
    assert torch.equal(generator, torch.get_rng_state())
    plan.save(tmp_path / "plan.json")
    plan.html(tmp_path / "plan.html")
    assert tt.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))
    assert "0.weight" in (tmp_path / "plan.html").read_text(encoding="utf-8")
    with pytest.raises(tt.PlanError, match="torchrun"):
        plan.apply(model)


def test_the_first_version_of_the_file_loads():
    plan = tt.load(FIXTURE)
    assert (plan.mesh, plan.weights["down.weight"].dims) == ((2,), (1,))
    assert "all-reduce" in str(plan)


def test_the_command(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\ndef build():\n    return nn.Linear(64, 64)\n")
    command = "shard", f"{tmp_path / 'net.py'}:build", "--input", "4x64", "--mesh"
    result = run_cli(*command, "1x2", "--pin", "weight=R,S1", "--json", str(tmp_path / "plan.json"))
    assert result.code == 0
    assert "Replicate(), Shard(1)" in result.out
    assert run_cli("show", str(tmp_path / "plan.json")).out == result.out
    assert run_cli(*command, "2", "--budget", "1KB").code == 1
    assert [run_cli(*command, *bad).code for bad in (["2x"], ["0"], ["2", "--pin", "weight"])] == [2, 2, 2]


@pytest.mark.parametrize("seed", range(5))
def test_the_programme_agrees_with_brute_force(seed):
    rng, ilp, labels = random.Random(seed), Ilp(), (0, 1, 2)
    decisions = [ilp.decision(3) for _ in range(5)]
    edges = [(*rng.sample(decisions, 2), rng.randrange(4)) for _ in range(7)]
    tables = [
        {pair: (rng.random(), rng.random()) for pair in itertools.product(labels, labels)} for _ in edges
    ]
    for (first, second, moment), table in zip(edges, tables, strict=True):
        seconds, nbytes = Amount(), Amount()
        for pair, columns in ilp.pairs(first, labels, second, labels).items():
            seconds.add(columns, table[pair][0])
            nbytes.add(columns, table[pair][1])
        ilp.spend(seconds)
        ilp.hold(nbytes, moment, moment + 1)

    def outcome(options):
        costs = [
            (*table[options[a], options[b]], at) for (a, b, at), table in zip(edges, tables, strict=True)
        ]
        levels = (sum(nbytes for _, nbytes, at in costs if at <= now <= at + 1) for now in range(5))
        return math.fsum(cost[0] for cost in costs), max(levels)

    everything = [outcome(options) for options in itertools.product(labels, repeat=5)]
    lowest = min(peak for _, peak in everything)
    limit = (lowest + min(everything)[1]) / 2 * 1.01
    solver = ilp.solver([0])
    seconds, peak = outcome(solver.fastest(limit, 10).options)
    assert peak <= limit * 1.002
    assert seconds <= min(each for each, peak in everything if peak <= limit) * 1.002
    assert solver.smallest(solver.fastest(None, 10), 10).peak <= lowest * 1.03


@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
def test_a_decoding_step_keeps_its_cache_cut(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "vocab_size": 1024}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=4, **sizes)
        ).bfloat16()
        cache = getattr(transformers, kind)(
            config=model.config, **{"max_cache_len": 8192} if "Static" in kind else {}
        )
        for layer in range(4):
            cache.update(*(torch.empty(64, 16, 8000, 128, dtype=torch.bfloat16) for _ in "kv"), layer)
        step = {"input_ids": torch.empty(64, 1, dtype=torch.int64), "past_key_values": cache}
    plan = tt.shard(model, (), step, mesh=(2,), device="h100")
    assert max(each.nbytes for each in plan.collectives) < cache.layers[0].keys.nbytes / 1000
    assert plan.after.memory.peak < 0.55 * plan.before.memory.peak
    assert plan.after.seconds.total < plan.before.seconds.total
