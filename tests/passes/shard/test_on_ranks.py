"""Sharded models on real gloo processes. Starting those is slow, so each test runs many cases in one set."""

import math
import os
import re
from pathlib import Path

import pytest
import torch
import train_sharded
from torch import nn

from support import decoding_ranks as decoding
from support import quantized_ranks
from support import random_sharding as drawn
from support import shard_cases as cases
from support import shard_habits as habits
from support import shard_overlap as overlap
from support.ranks import run_on_ranks, torchrun
from support.sharding import MODELS

LINE, GRID = (2,), (2, 2)
slow = pytest.mark.skipif(os.environ.get("TORCHTAILOR_SLOW") != "1", reason="set TORCHTAILOR_SLOW=1")


def run(mesh, *calls, seconds=900):
    run_on_ranks(math.prod(mesh), {f"{call[0].__name__}{call[1:]}": call for call in calls}, seconds)


def test_two_ranks():
    pytest.importorskip("transformers")
    run(
        LINE,
        (cases.column_then_row, nn.GELU(), "all-reduce"),
        (cases.column_then_row, cases.without_a_rule, "all-to-all"),
        (cases.odd_vocabulary, LINE),
        (cases.training, "gpt2", LINE, None),
        (cases.training, "resnet", LINE, None),
        (cases.inference, "mlp", LINE),
        (cases.own_batches, "mlp", LINE),
        (cases.mostly_weights,),
        (cases.checkpoints, LINE),
        (cases.disagreements,),
        (cases.false_plans,),
        (overlap.skipped_backward,),
        (overlap.other_outputs_on_each_rank,),
        (overlap.one_strided_element, LINE),
        (overlap.cross_entropy_by_class, LINE),
        (overlap.ways_to_take_gradients, LINE, "data"),
        (overlap.ways_to_take_gradients, LINE, "fsdp"),
        (cases.released_plans,),
        (cases.in_place, LINE),
        (cases.levers_of_one_device, LINE, 0.18),
        (habits.writes_to_its_own_tensors, LINE),
        (habits.tensors_that_no_checkpoint_holds, LINE),
        (habits.shared_outputs_of_own_batches, LINE),
        (habits.vocabulary_parallel, LINE),
        (habits.one_token_differs, LINE),
        (habits.changed_after_a_call, LINE),
        (habits.installs_a_hook_once, LINE),
        (habits.parts_by_themselves, LINE),
        (decoding.generates, "llama", LINE, "beams", "static"),
        (decoding.under_other_attention_kernels, LINE),
        (decoding.a_loop_by_hand, LINE),
        (decoding.a_cache_of_its_own, LINE),
        (decoding.a_planned_step, LINE, "dynamic"),
        (decoding.its_own_call_planned_again, LINE),
        (decoding.from_save_pretrained, "mixtral"),
        (decoding.from_save_pretrained, "gpt_neox"),
    )


@slow
def test_quantised_layers_on_two_ranks():
    pytest.importorskip("bitsandbytes")
    run(LINE, (quantized_ranks.between_plain_layers, LINE), (quantized_ranks.qlora, LINE))


def test_two_by_two_ranks():
    run(
        GRID,
        (cases.training, "mlp", GRID, "min"),
        (cases.odd_vocabulary, GRID),
        (cases.empty_pieces, GRID),
        (cases.dropout, GRID),
        (overlap.cross_entropy_by_class, GRID),
        (overlap.ways_to_take_gradients, GRID, "fsdp"),
        (drawn.random_cuts_of_random_graphs, GRID, range(3)),
        (drawn.random_cuts_of_irregular_ops, GRID),
    )


@slow
@pytest.mark.parametrize("mesh", [LINE, GRID], ids=str)
def test_every_model(mesh):
    pytest.importorskip("transformers")
    run(
        mesh,
        *((cases.training, name, mesh, budget) for name in MODELS for budget in (None, "min")),
        *((case, name, mesh) for case in (cases.inference, cases.own_batches) for name in MODELS),
        *((cases.recomputation, name, mesh) for name in ("resnet", "llama")),
        *((case, mesh) for case in (cases.dropout, cases.mixed_precision, cases.other_calls)),
        *((case, mesh) for case in (cases.checkpoints, cases.generation)),
        (cases.levers_of_one_device, mesh, 0.18),
        seconds=3600,
    )


@slow
@pytest.mark.parametrize("mesh", [(3,), GRID], ids=str)
def test_any_cuts_give_the_same_results(mesh):
    pytest.importorskip("transformers")
    run(
        mesh,
        (drawn.every_strategy_of_every_rule, mesh, 1),
        (drawn.random_cuts_of_random_graphs, mesh, range(60)),
        *((drawn.random_cuts_of_a_model, name, mesh, 4) for name in MODELS),
        seconds=3600,
    )


@slow
@pytest.mark.parametrize("mesh", [(3,), GRID], ids=str)
def test_habits_of_models_and_training_loops(mesh):
    pytest.importorskip("transformers")
    run(
        mesh,
        (habits.writes_to_its_own_tensors, mesh),
        (habits.tensors_that_no_checkpoint_holds, mesh),
        (habits.shared_outputs_of_own_batches, mesh),
        (habits.vocabulary_parallel, mesh),
        (habits.optimizers_and_clipping, mesh),
        (habits.resumes_under_another_plan, mesh),
        (habits.transformer_inside_another_model, mesh),
    )


@slow
@pytest.mark.parametrize("mesh", [LINE, GRID], ids=str)
def test_decoding(mesh):
    pytest.importorskip("transformers")
    run(
        mesh,
        (decoding.generates, "llama", mesh, *decoding.SETTINGS),
        *((decoding.generates, name, mesh, "beams", "static") for name in ("sliding", "hybrid", "t5")),
        (decoding.generates, "mixtral", mesh, "default"),
        (decoding.a_planned_step, mesh, "static"),
        (decoding.losses_at_any_length, mesh),
        (decoding.own_prompts, mesh),
        seconds=3600,
    )


@slow
def test_decoding_with_awkward_heads_and_budgets():
    pytest.importorskip("transformers")
    run(
        LINE,
        *((decoding.generates, name, LINE, "beams", "static") for name in ("three heads", "one head")),
        (decoding.outgrows_its_budget, LINE),
    )


@slow
def test_other_models():
    pytest.importorskip("peft")
    mesh = (3,)
    run(
        mesh,
        *((habits.other_model, name, mesh) for name in habits.OTHER_MODELS),
        *((habits.generation_through_parts, name, mesh) for name in ("t5", "lora")),
    )


@slow
def test_the_example_trains_and_resumes(tmp_path):
    script = Path(__file__).parents[3] / "examples" / "train_sharded.py"
    runs = [torchrun(str(script), "--checkpoint", str(tmp_path / "weights")) for _ in range(2)]
    first, second = ([float(loss) for loss in re.findall(r"loss ([\d.]+)", run)] for run in runs)
    torch.manual_seed(0)
    model, alone = train_sharded.build(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in [*range(10), 0]:
        alone.append(loss := model(*train_sharded.batch(step)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [*first, second[0]] == pytest.approx([loss.item() for loss in alone], abs=2e-3)
    assert second[0] < first[0]
