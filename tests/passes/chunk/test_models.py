"""Real architectures: every budget that is accepted holds, by the allocator's own count."""

import os

import pytest
import torch

import torchtailor as tt
from support.chunk_models import MODELS, checked_plan, evoformer_stack, share_of

slow = pytest.mark.skipif(not os.environ.get("TORCHTAILOR_SLOW"), reason="set TORCHTAILOR_SLOW=1")


@pytest.mark.parametrize("name", ["evoformer_block", "esmfold_block", "gpt2", "vit"])
def test_attention_models_reach_a_third(name):
    assert checked_plan(*MODELS[name](), budget=0.33).rewrites


@slow
@pytest.mark.parametrize("name", MODELS)
def test_sweep_down_to_the_minimum(name):
    case = MODELS[name]()
    lowest = checked_plan(*case, budget="min")
    assert lowest.terms.budget < share_of(0.7 if name == "unet" else 0.4, *case)
    for share in (0.8, 0.6, 0.4, 0.25, 0.15):
        if share_of(share, *case) >= lowest.terms.budget:
            checked_plan(*case, budget=share)


def test_a_stack_is_solved_once():
    plan = checked_plan(*evoformer_stack(), budget=0.6)
    for rewrite in plan.rewrites:
        assert all(name.startswith("blocks.") for name in rewrite.modules)
    assert len({rewrite.recipe.regions for rewrite in plan.rewrites}) < sum(
        len(r.modules) for r in plan.rewrites
    )


def test_planning_allocates_no_activations():
    with torch.device("meta"):
        model, args, kwargs = evoformer_stack(4096, (256, 128), sequences=64, blocks=1)
    plan = tt.chunk(model, args, kwargs, device="h100")
    assert plan.before.memory.peak > 2**40
    assert plan.after.memory.peak < 80e9
    assert plan.after.macs.total == plan.before.macs.total
