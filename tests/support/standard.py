"""Standard plans on real ranks, against the whole model in one process."""

import copy
import os
import random
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

import torchtailor as tt
from support.allocator import default_loss
from support.parallel import llama, rank_peak, tokens
from torchtailor.passes.shard.standard import search
from torchtailor.records.parallel import Degrees


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()  # a plain tensor among DTensors
        x = x + self.out(functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """With a tied head whose rows do not divide, a scalar weight, and one that is not used."""

    def __init__(self, layers=2, width=32):
        super().__init__()
        self.tokens, self.head = nn.Embedding(1001, width), nn.Linear(width, 1001, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(max(layers, 2)))
        self.head.weight, self.gain, self.spare = (
            self.tokens.weight,
            nn.Parameter(torch.tensor(0.1)),
            nn.LayerNorm(8),
        )

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy((self.gain * self.head(x)).flatten(0, 1), ids.flatten())


def plan_for(parallel, model, kwargs, checkpointing="none", **options):
    """The plan of a search that has only this layout."""
    degrees = Degrees.parse(parallel)
    with (
        mock.patch.object(search, "layouts", lambda *_: [degrees]),
        mock.patch.object(search, "kinds_for", lambda _: [checkpointing]),
    ):
        step = {"train": True, "optimizer": "adamw", "budget": "1GiB"} | options
        return tt.shard(model, (), kwargs, mesh=degrees.world, standard=True, **step)


def _with_lora(model):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _qwen():
    import transformers

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "vocab_size": 1024,
        "head_dim": 16,
    }
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "use_cache": False,
    }
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, **heads))


def _qlora():
    import bitsandbytes

    model = llama(2, 64)
    for block in model.model.layers:
        layer = bitsandbytes.nn.Linear4bit(64, 192, bias=False, quant_type="nf4", compute_dtype=torch.float32)
        layer.load_state_dict(block.mlp.up_proj.state_dict())
        block.mlp.up_proj = layer.to("cpu")
    model.is_loaded_in_4bit = True
    return _with_lora(model)


def _phi():
    """Its `tp_plan` leaves out the norms of each head."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.PhiConfig(**sizes, vocab_size=1024, qk_layernorm=True, use_cache=False)
    return transformers.PhiForCausalLM(config)


def _gpt2():
    """With a tied head, and sizes that no number of ranks divides."""
    import transformers

    sizes = {"n_embd": 75, "n_head": 3, "n_layer": 2, "vocab_size": 1001, "n_positions": 33}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))


def _vit():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, num_labels=7)
    return transformers.ViTForImageClassification(config)


class BasicBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu()


def _resnet():
    parts = {"stem": nn.Conv2d(3, 21, 3, 2), "first": BasicBlock(21), "second": BasicBlock(21)}
    return Classifier(**parts, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), head=nn.Linear(21, 7))


class Classifier(nn.Module):
    def __init__(self, **layers):
        super().__init__()
        self.layers = nn.Sequential(OrderedDict(layers))

    def forward(self, pixel_values, labels):
        return functional.cross_entropy(self.layers(pixel_values), labels)


MODELS = {
    "phi": _phi,
    "gpt2": _gpt2,
    "vit": _vit,
    "resnet": _resnet,
    "gpt": Gpt,
    "llama": lambda: llama(2, 64),
    "qwen": _qwen,
    "lora": lambda: _with_lora(llama(2, 64)),
    "qlora": _qlora,
}


def job_of(name):
    torch.manual_seed(0)
    if name in ("vit", "resnet"):
        return MODELS[name](), {"pixel_values": torch.randn(8, 3, 32, 32), "labels": torch.arange(8) % 7}
    return MODELS[name](), {"ids": tokens(8, 16)["input_ids"]} if name == "gpt" else tokens(8, 16)


def own_share(plan, inputs):
    replica = dist.get_rank() // plan.degrees.tp
    return {key: value.chunk(plan.degrees.replicas)[replica].clone() for key, value in inputs.items()}


def _whole(weight):
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


def same_as_whole(parallel, name, checkpointing, inplace=False):
    """Two steps of SGD on each replica's share give the weights that the global batch gives."""
    model, inputs = job_of(name)
    plan, reference = plan_for(parallel, model, inputs, checkpointing), copy.deepcopy(model)
    if dist.get_rank() and name != "qlora":  # only the first rank's weights count
        for weight in model.parameters():
            weight.data.normal_()
    sharded = plan.apply(model, inplace=inplace)
    for each, batch in ((reference, inputs), (sharded, own_share(plan, inputs))):
        optimizer = torch.optim.SGD([w for w in each.parameters() if w.requires_grad], 0.1, foreach=True)
        for _ in range(2):
            default_loss(each(**batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
    if inplace:
        plan.remove(model)
        assert type(model) is type(reference) and not any(isinstance(w, DTensor) for w in model.parameters())
        torch.testing.assert_close(default_loss(model(**inputs)), default_loss(reference(**inputs)))
    for found, expected in zip(sharded.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(_whole(found), expected, rtol=1e-4, atol=1e-5, check_stride=False)


def keeps_its_peak(parallel, name, checkpointing):
    model, inputs = job_of(name)
    plan = plan_for(parallel, model, inputs, checkpointing)
    real = rank_peak(lambda: plan.apply(model), lambda: own_share(plan, inputs))
    assert abs(plan.after.memory.peak / real - 1) < 0.02, (plan.after.memory.peak, real)
    checked = plan.verify(model, (), inputs)
    assert checked.gradient_error < 1e-5 and abs(checked.peak / real - 1) < 0.1, (checked, real)


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) + random.random())


def keeps_tensor_parallel_ranks_alike():
    model, x = Noisy(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)), torch.randn(4, 8)
    plan = plan_for("tp=2", model, {"x": x})
    outputs = []
    for each, seed in ((model, 0), (plan.apply(model), dist.get_rank())):
        torch.manual_seed(seed)
        random.seed(seed)
        outputs.append(each(x))
    torch.testing.assert_close(outputs[0], outputs[1] + 0)
    with pytest.raises(tt.PlanError, match="different inputs"):
        plan.apply(model)(x.roll(dist.get_rank(), 0))


def trains_batch_norm_under_autocast():
    model, inputs = job_of("resnet")
    checked = plan_for("fsdp=2", model, inputs, autocast=torch.bfloat16).verify(model, (), inputs)
    assert checked.output_error < 0.02


def loads_a_checkpoint(parallel):
    model, inputs = job_of("llama")
    folder = Path(os.environ["SHARED_FOLDER"], f"{parallel}-{dist.get_rank()}")
    folder.mkdir()
    torch.save(model.state_dict(), folder / "weights.pt")
    with torch.device("meta"):
        empty = llama(2, 64)
    plan = plan_for(parallel, empty, inputs)
    own = own_share(plan, inputs)
    torch.testing.assert_close(
        plan.apply(empty, checkpoint=folder / "weights.pt")(**own).loss, model(**own).loss
    )


def _cases(*calls):
    return {f"{call[0].__name__}{call[1:]}": call for call in calls}


CASES = {
    2: _cases(
        *((same_as_whole, each, "gpt", "none") for each in ("ddp=2", "fsdp=2", "tp=2")),
        *((same_as_whole, each, "gpt", "blocks", True) for each in ("ddp=2", "fsdp=2", "tp=2")),
        *((same_as_whole, "tp=2", name, "own") for name in ("qwen", "lora", "phi", "vit")),
        (keeps_tensor_parallel_ranks_alike,),
        (trains_batch_norm_under_autocast,),
        *((same_as_whole, each, "qlora", "none") for each in ("ddp=2", "fsdp=2")),
        *((keeps_its_peak, each, "llama", "own") for each in ("ddp=2", "zero2=2", "tp=2")),
        (keeps_its_peak, "fsdp=2", "gpt", "blocks"),
        *((loads_a_checkpoint, each) for each in ("ddp=2", "tp=2")),
    ),
    4: _cases(
        *((same_as_whole, each, "qwen", "own") for each in ("fsdp=2,tp=2", "ddp=2,tp=2", "ddp=2,fsdp=2")),
        (same_as_whole, "zero2=2,tp=2", "gpt", "none"),
        (keeps_its_peak, "fsdp=2,tp=2", "lora", "none"),
        (loads_a_checkpoint, "fsdp=2,tp=2"),
    ),
}
