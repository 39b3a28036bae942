"""Plans on a real GPU: the same results, and the allocator's peak within the budget."""

import pytest
import torch

import torchtailor as tt
from support.gpu import needs_gpu
from support.zoo import hf_model, text_batch

pytestmark = needs_gpu


def llama(attention):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = hf_model("AutoModelForCausalLM", "llama", attention, vocab_size=8000, use_cache=False, **sizes)
    return model.cuda(), {name: tensor.cuda() for name, tensor in text_batch(4, 1024, 8000).items()}


@pytest.mark.parametrize(
    ("verb", "attention", "options"),
    [
        ("chunk", "eager", {}),
        ("checkpoint", "sdpa", {"train": True, "optimizer": "adamw"}),
        ("checkpoint", "eager", {"train": True, "autocast": torch.bfloat16}),
        ("fit", "sdpa", {"train": True, "optimizer": "adamw"}),
    ],
)
def test_the_budget_holds(verb, attention, options):
    model, batch = llama(attention)
    memory = tt.estimate(model, (), batch, **options).memory
    budget = memory.peak - (memory.activations + memory.temporary) // 4
    plan = getattr(tt, verb)(model, (), batch, budget=budget, **options)
    assert plan.verify(model, (), batch).peak <= budget
