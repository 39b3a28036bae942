"""Offloading in the programs that people run: transformers, peft, TRL, accelerate and the command line."""

import functools
import json

import pytest
import torch
from torch import nn

import torchtailor as tt
from support import trainers
from support.allocator import peak_since_birth, real_peak
from support.cli import run_cli
from support.fitting import slow
from support.offloading import assert_same, batch, stack, train, weight_bytes
from torchtailor._torch.storage import is_offloaded
from torchtailor.passes.checkpoint.transform import Checkpointing
from torchtailor.passes.chunk.runtime import Chunking
from torchtailor.passes.transform import Stack
from torchtailor.profiling.step import make_step
from torchtailor.records.checkpoint import Recomputation, Recomputed
from torchtailor.report.verdict import fits
from torchtailor.runtime.coverage import BudgetWarning
from torchtailor.runtime.forward_overrides import wrapped

pytestmark = pytest.mark.filterwarnings(
    "error::torchtailor.runtime.coverage.BudgetWarning", 'ignore:budget="min"'
)


def llama(layers=6):
    return trainers.llama(layers, hidden_size=64, intermediate_size=512)


def call(length, rows=1):
    tokens = torch.randint(3, 200, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "labels": tokens}


def three_steps(model, optimizer, inputs):
    losses = []
    for _ in range(3):
        (loss := model(**inputs).loss).backward()
        losses.append(loss.detach())
        gradients = [weight.grad.clone() for weight in model.parameters() if weight.requires_grad]
        optimizer.step()
        optimizer.zero_grad()
    return losses, gradients, [weight.detach() for weight in model.parameters()]


@slow
def test_a_deep_llama_in_half_of_the_activations_of_transformers_checkpointing():
    def build():
        return trainers.llama(48, vocab_size=256, intermediate_size=64)

    inputs, theirs = call(1024, rows=2), build()
    theirs.gradient_checkpointing_enable()
    state = 2 * weight_bytes(theirs)
    budget = state + (real_peak(theirs, (), inputs, train=True) - state) // 2
    plan = tt.fit(build(), (), inputs, train=True, budget=budget, loss_only=True, offload="disk")
    assert plan.offloaded.blocks and real_peak(plan.apply(build()), (), inputs, train=True) <= budget
    runs = (
        three_steps(m, torch.optim.SGD(m.parameters(), 0.1), inputs) for m in (plan.apply(build()), build())
    )
    torch.testing.assert_close(*runs)


def test_a_llama_trains_with_adamw_in_one_and_a_half_times_its_weights():
    def build():
        return trainers.llama(
            12, vocab_size=256, hidden_size=64, intermediate_size=512, num_key_value_heads=2
        )

    inputs, budget = call(8), int(1.5 * weight_bytes(build()))
    plan = tt.fit(build(), (), inputs, train=True, optimizer="adamw", budget=budget, offload="disk")

    def prepare():
        optimizer = plan.wrap(torch.optim.AdamW((fitted := plan.apply(build())).parameters()))
        return lambda: [fitted(**inputs).loss.backward(), optimizer.step(), optimizer.zero_grad()]

    assert peak_since_birth(prepare) <= budget
    fitted, reference = plan.apply(build()), build()
    assert_same(
        three_steps(fitted, plan.wrap(torch.optim.AdamW(fitted.parameters())), inputs),
        three_steps(reference, torch.optim.AdamW(reference.parameters()), inputs),
    )


@pytest.mark.parametrize("job", [trainers.plain, pytest.param(trainers.sft, marks=slow)])
def test_a_trainer_clips_accumulates_and_resumes_by_itself(job, tmp_path):
    def make(name):
        settings = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1, "max_grad_norm": 0.1}
        saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
        return job(tmp_path / name, llama(), **settings, **saving)

    def log(trainer):
        return [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history if "loss" in line]

    budget = int(2.6 * weight_bytes(llama()))
    (expected := make("plain")).train()
    plan = tt.fit(trainer := make("fitted"), budget=budget, offload="disk")
    assert plan.offloaded_state.optimizer
    assert plan.verify(trainer).peak <= plan.budget
    plan.apply(trainer).train()
    (resumed := plan.apply(make("resumed"))).train(str(tmp_path / "fitted" / "checkpoint-2"))
    for each in (trainer, resumed):
        torch.testing.assert_close(log(each), log(expected), rtol=2e-3, atol=0)
        states = (state["exp_avg"] for state in each.optimizer.state.values())
        assert any(is_offloaded(state.untyped_storage()) for state in states)
    plan.remove(trainer)
    assert "create_optimizer" not in vars(trainer)


def test_accelerate_prepares_the_fitted_model_and_its_optimizer():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # an earlier trainer's precision
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="no")
    budget, reference = weight_bytes(stack()), stack()
    plan = tt.fit(stack(), batch(), train=True, optimizer="adamw", budget=budget, offload="disk")
    fitted = plan.apply(stack())
    prepared = accelerator.prepare(fitted, plan.wrap(torch.optim.AdamW(fitted.parameters())))
    expected = train(reference, torch.optim.AdamW(reference.parameters()), batch(), clip=0.1)
    assert train(*prepared, batch(), clip=0.1) == expected


def test_compiled_code_finds_the_weights():
    plan = tt.fit(stack(2), batch(), train=True, optimizer="sgd", budget="min", offload="disk")
    fitted, reference = plan.apply(stack(2)), stack(2)
    torch.compiler.reset()
    found = train(
        torch.compile(fitted, backend="aot_eager"), plan.wrap(torch.optim.SGD(fitted.parameters())), batch()
    )
    assert found == pytest.approx(train(reference, torch.optim.SGD(reference.parameters()), batch()))


def qlora():
    bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
    model = stack(3)
    for block in model:
        for name in ("up", "down"):
            dense = getattr(block, name)
            layer = bnb.nn.Linear4bit(dense.in_features, dense.out_features, quant_type="nf4")
            layer.load_state_dict(dense.state_dict())
            setattr(block, name, layer.to("cpu"))
    config = peft.LoraConfig(r=2, target_modules=["up", "down"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def adapters_gradients(model, x):
    return torch.autograd.grad(
        model(x).sum(), [weight for weight in model.parameters() if weight.requires_grad]
    )


@functools.cache
def qlora_plan():
    return tt.fit(qlora(), batch(), train=True, budget="min", offload="disk")


def test_quantised_weights_are_offloaded(transport):
    plan = qlora_plan()
    assert any("base_layer" in owner for fetch in plan.offloaded_state.weights for owner in fetch.owners)
    found, expected = (adapters_gradients(model, batch()) for model in (plan.apply(qlora()), qlora()))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_loop_over_quantised_layers_runs_inside_a_checkpoint():
    model, x = qlora(), batch(512)
    step = make_step(model, x, train=True)
    loops = Chunking(tt.chunk(model, x, train=True, budget="min").rewrites)
    assert loops.rewrites
    fitted = wrapped(
        model, Stack(step.device, [loops, Checkpointing(Recomputation((Recomputed(""),)))]).wrappers
    )
    torch.testing.assert_close(
        adapters_gradients(fitted, x), adapters_gradients(model, x), rtol=1e-3, atol=1e-2
    )


def test_a_cache_that_nobody_can_read_is_not_filled():
    model, inputs = llama(2), call(32)
    plan = tt.fit(model, (), inputs, train=True, budget="1GiB", loss_only=True)
    caches = []
    model.model.register_forward_hook(lambda _, __, output: caches.append(output.past_key_values))
    fitted = plan.apply(model)
    assert_same(fitted(**inputs).loss, model(**inputs).loss)
    packed = inputs | {"position_ids": torch.arange(16).repeat(1, 2)}  # without a cache, two sequences
    assert_same(fitted(**packed).loss, model(**packed).loss)
    assert caches[0] is None and caches[1] is not None


def test_one_long_sequence_is_planned_without_padding_and_checked_for_it():
    class Attends(nn.Linear):
        def forward(self, x, attention_mask):
            square = 0 if attention_mask.all() else (attention_mask.T & attention_mask).sum()
            return super().forward(x) + square

    model, x, mask = Attends(4, 4).eval(), torch.ones(1, 8192, 4), torch.ones(1, 8192, dtype=torch.bool)
    plan = tt.checkpoint(model, (x, mask), train=True, budget="8MiB")
    assert "no padding" in str(plan)
    fitted, padded = plan.apply(model.train()), mask.index_fill(1, torch.tensor([8191]), 0)
    fitted(x, mask).sum().backward()
    with pytest.raises(tt.BudgetError):
        fitted(x, padded)
    with pytest.raises(tt.BudgetError):
        tt.checkpoint(model, (x, padded), train=True, budget="8MiB")
    state = {"model": model}
    tt.checkpoint(
        lambda x, attention_mask: model(x, attention_mask).sum().backward(),
        (x, mask),
        state=state,
        train=True,
    ).apply(state)
    with pytest.warns(BudgetWarning, match="without padding"):
        model(x, padded)


def test_without_a_budget_the_allocators_replay_decides():
    def planned(layers, **options):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(16384, 16384) for _ in range(layers)))
            return tt.fit(model, torch.ones(64, 16384), device="rtx4090", **options)

    as_it_is, offloaded = planned(22), planned(30, offload="host")
    for plan in (as_it_is, offloaded):
        assert 21 * 2**30 < plan.after.memory.peak <= plan.budget and fits(plan.after)
    with pytest.raises(tt.BudgetError, match='offload="host"'):
        planned(30)


def test_the_plan_and_its_page_show_what_is_away_and_when(tmp_path):
    plan = tt.fit(
        stack(), batch(), train=True, optimizer="adamw", budget=2 * weight_bytes(stack()), offload="disk"
    )
    plan.save(tmp_path / "plan.json")
    loaded = tt.load(tmp_path / "plan.json")
    assert loaded.offloaded_state == plan.offloaded_state
    away = loaded.after.timeline.offloaded
    assert (
        max(away) == plan.after.memory.offloaded == pytest.approx(1.5 * away[0], rel=0.01)
    )  # with gradients
    assert "plan.wrap(optimizer)" in str(plan) and "in optimizer" in str(plan)
    plan.html(tmp_path / "plan.html")
    assert json.dumps(list(away)).replace(" ", "") in (tmp_path / "plan.html").read_text().replace(" ", "")
    assert plan.before.timeline.offloaded == ()


def test_the_largest_batch_that_fit_reaches(tmp_path):
    (source := tmp_path / "model.py").write_text(
        "import torch\nfrom torch import nn\n\n\ndef build(batch):\n"
        "    layers = (nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)) for _ in range(3))\n"
        "    return nn.Sequential(*layers), (torch.ones(batch, 256, 64),)\n"
    )
    step = "fit", f"{source}:build", "--budget", "1MiB", "--device", "cpu", "--offload", "disk"
    found = run_cli(*step, "--batch", "max")
    size = int(found.err.partition("The largest --batch that fits is ")[2].partition(".")[0])
    assert found.code == 0 and f"{size}x256x64" in found.out
    assert run_cli(*step, "--batch", size + 1).code != 0
    assert "one device" in run_cli(*step, "--batch", "max", "--mesh", 2).err
