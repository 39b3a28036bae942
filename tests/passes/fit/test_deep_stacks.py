"""A search on a few layers of a deep stack gives plans as good as one on all, and they hold."""

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.fitting import Residual, assert_keeps_its_promise
from support.zoo import hf_model
from torchtailor.passes import sample
from torchtailor.passes.transform import Candidate
from torchtailor.profiling.step import make_step


def stack(depth=10):
    return nn.Sequential(*(Residual() for _ in range(depth))), (torch.randn(512, 16),), {}


def alternating():
    layers = (nn.Sequential(Residual(), nn.Tanh() if index % 2 else nn.Identity()) for index in range(10))
    return nn.Sequential(*layers), (torch.randn(512, 16),), {}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 7, "num_attention_heads": 2}
    model = hf_model("AutoModelForCausalLM", "llama", vocab_size=2000, **sizes).train()
    ids = torch.randint(2000, (2, 96))
    return model, (), {"input_ids": ids, "labels": ids}


def left_out(model, args, kwargs, **options):
    step = make_step(model, args, kwargs, train=True, **options)
    return set(sample.Sample.of(step, Candidate.estimate(step), None).stand_ins)


@pytest.mark.parametrize(
    ("case", "options"), [(stack, {}), (stack, {"accumulate": 2, "optimizer": "adamw"}), (alternating, {})]
)
def test_checkpoints_are_as_good_as_from_a_search_on_every_layer(case, options, monkeypatch):
    case = case()
    assert len(left_out(*case, **options)) >= 6
    half = tt.estimate(*case, train=True, **options).memory.peak // 2
    plan = tt.checkpoint(*case, train=True, budget=half, **options)
    lowest = tt.checkpoint(*case, train=True, budget="min", **options)
    assert plan.verify(*case).peak <= half
    monkeypatch.setattr(sample, "FEWEST_LEFT_OUT", 100)
    thorough = tt.checkpoint(*case, train=True, budget=half, **options)
    assert plan.trade_offs[0].seconds <= 1.03 * thorough.trade_offs[0].seconds
    assert lowest.budget <= 1.01 * tt.checkpoint(*case, train=True, budget="min", **options).budget


def test_a_model_that_counts_on_its_layers_is_searched_whole():
    class Counting(nn.Sequential):
        def forward(self, x):
            for name in map(str, range(8)):
                x = self.get_submodule(name)(x)
            return x

    model, args, kwargs = stack(8)
    case = Counting(*model), args, kwargs
    assert not left_out(*case)
    half = tt.estimate(*case, train=True).memory.peak // 2
    assert_keeps_its_promise(tt.checkpoint(*case, train=True, budget=half), *case)
    assert len(case[0]) == 8


def test_a_chunked_loss_and_checkpoints_reach_the_layers_left_out():
    case = llama()
    assert len(left_out(*case)) == 4
    budget = tt.estimate(*case, train=True).memory.peak // 6
    plan = tt.fit(*case, train=True, budget=budget, loss_only=True)
    assert plan.rewrites
    assert any(block.module.startswith("model.layers.2") for block in plan.recomputation.blocks)
    assert plan.verify(*case).peak <= budget
