"""Models whose activations dwarf their weights, and the checks that chunking tests share."""

import importlib.util
from pathlib import Path

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.allocator import real_peak, tensors_of
from support.zoo import TOKENS, hf_model, text_batch

_spec = importlib.util.spec_from_file_location(
    "evoformer", Path(__file__).parents[2] / "examples/evoformer.py"
)
evoformer = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(evoformer)


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(width=8, hidden=256):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def randomised(model):
    """Layers that start at zero would hide errors."""
    with torch.no_grad():
        for weight in model.parameters():
            if not (weight.is_meta or weight.any()):
                weight.normal_(std=weight.shape[-1] ** -0.5)
    return model.eval()


def evoformer_block(length=48, widths=(32, 16), sequences=8):
    return evoformer.EvoformerBlock(*widths).eval(), (), evoformer.inputs(length, sequences, *widths)


def evoformer_stack(length=48, widths=(32, 16), sequences=8, blocks=3):
    return evoformer.EvoformerStack(blocks, *widths).eval(), (), evoformer.inputs(length, sequences, *widths)


def extra_msa_block(length=32, widths=(32, 16), sequences=128):
    return evoformer.ExtraMsaBlock(*widths).eval(), (), evoformer.inputs(length, sequences, *widths)


def esmfold_block(length=48, widths=(32, 16)):
    esmfold = pytest.importorskip("transformers.models.esm.modeling_esmfold")
    from transformers.models.esm.configuration_esm import TrunkConfig

    single, pair = widths
    config = TrunkConfig(
        sequence_state_dim=single,
        pairwise_state_dim=pair,
        sequence_head_width=single // 4,
        pairwise_head_width=pair // 4,
    )
    block = randomised(esmfold.EsmFoldTriangularSelfAttentionBlock(config))
    states = torch.randn(1, length, single), torch.randn(1, length, length, pair)
    return block, states, {"mask": (torch.arange(length) < length - 1).float()[None]}


def gpt2(length=256, width=32, heads=4):
    settings = {"n_embd": width, "n_layer": 2, "n_head": heads, "n_positions": max(length, 1024)}
    model = hf_model("AutoModel", "gpt2", "eager", **settings, **TOKENS)
    return randomised(model), (), text_batch(1, length, labels=False)


def vit(length=16, width=32, heads=4):
    """`length` patches along each side."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "image_size": 4 * length, "patch_size": 4}
    model = hf_model("AutoModel", "vit", "eager", num_hidden_layers=2, num_attention_heads=heads, **sizes)
    return randomised(model), (torch.randn(1, 3, 4 * length, 4 * length),), {}


def unet(length=32, width=16, batch=2):
    model = pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(width, 2 * width),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    return randomised(model), (torch.randn(batch, 3, length, length), torch.arange(batch)), {}


MODELS = {
    each.__name__: each
    for each in (evoformer_block, evoformer_stack, extra_msa_block, esmfold_block, gpt2, vit, unet)
}


def fixed_bytes(profile):
    memory = profile.memory
    return memory.parameters + memory.buffers + memory.inputs + memory.optimizer


def share_of(share, model, args=(), kwargs=None, **step):
    """The budget that leaves this share of what the step adds to its weights and inputs."""
    profile = tt.estimate(model, args, kwargs, **step)
    return int(fixed_bytes(profile) + share * (profile.memory.peak - fixed_bytes(profile)))


def assert_same_outputs(fitted, model, args=(), kwargs=None):
    with torch.no_grad():
        found, expected = (each(*args, **kwargs or {}) for each in (fitted, model))
    assert type(found) is type(expected)
    torch.testing.assert_close(tensors_of(found), tensors_of(expected), rtol=0, atol=1e-4)


def checked_plan(model, args=(), kwargs=None, *, budget, **step):
    """A plan for inference whose real peak and outputs have been checked. A float is a share."""
    model.eval()
    limit = share_of(budget, model, args, kwargs, **step) if isinstance(budget, float) else budget
    plan = tt.chunk(model, args, kwargs, budget=limit, **step)
    fitted = plan.apply(model)
    assert real_peak(fitted, args, kwargs, **step) <= (plan.terms.budget if limit == "min" else limit)
    assert_same_outputs(fitted, model, args, kwargs)
    return plan


def regions_of(plan):
    return [region for rewrite in plan.rewrites for region in rewrite.recipe.regions]
