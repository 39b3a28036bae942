"""What each rank does in the tests of sharded decoding, and of what `apply` is given."""

import contextlib
import copy
import dataclasses
import os
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchtailor as tt
from support.allocator import storage_bytes, tensors_of, transient_peak
from support.ranks import from_first
from support.shard_cases import Between, device_mesh, planned
from support.sharding import assert_same_training, whole
from support.standard import plan_for
from support.zoo import hf_model
from torchtailor.passes.shard import planner, problem, runtime

_TOKENS = {"vocab_size": 131, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
# Large weights, so that each token depends on those before it.
_DECODER = {**_TOKENS, **_SIZES, "initializer_range": 0.3}
_GROUPED = {**_DECODER, "num_key_value_heads": 2}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
CONFIGS = {
    "llama": ("llama", _GROUPED),
    "sliding": ("mistral", {**_GROUPED, "sliding_window": 12}),
    "hybrid": ("gemma2", {**_GROUPED, "sliding_window": 12, "head_dim": 8}),
    "three heads": ("gpt2", {**_TOKENS, "n_embd": 48, "n_layer": 1, "n_head": 3, "initializer_range": 0.3}),
    "one head": ("llama", {**_DECODER, "num_key_value_heads": 1}),
    "t5": ("t5", {**_TOKENS, **_T5}),
    "mixtral": ("mixtral", {**_GROUPED, "num_local_experts": 2, "num_experts_per_tok": 1}),
    "gpt_neox": ("gpt_neox", _DECODER),
}
SETTINGS = {
    "default": {},
    "static": {"cache_implementation": "static"},
    "beams": {"num_beams": 2},
    "sampling": {"do_sample": True},
    "no cache": {"use_cache": False},
    "lookup": {"prompt_lookup_num_tokens": 2},
}


def language_model(name, **changes):
    kind, config = CONFIGS[name]
    task = "AutoModelForSeq2SeqLM" if kind == "t5" else "AutoModelForCausalLM"
    return hf_model(task, kind, **config | changes).eval()


def prompts(length, batch=2):
    """The first row is padded on the left."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, : 2 * (batch > 1)] = 0
    return {"input_ids": torch.randint(3, 131, (batch, length)) * mask, "attention_mask": mask}


@contextlib.contextmanager
def counted():
    """Yields the mocks whose calls are the exports and, on the first rank, the searches."""
    with (
        mock.patch.object(problem, "export", wraps=problem.export) as exports,
        mock.patch.object(planner, "Search", wraps=planner.Search) as searches,
    ):
        yield types.SimpleNamespace(exports=exports, searches=searches)


def keys_and_values(cache):
    parts = [getattr(cache, name, cache) for name in ("self_attention_cache", "cross_attention_cache")]
    layers = [layer for part in dict.fromkeys(parts) for layer in part.layers]
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def assert_cut(found, expected, share):
    assert all(isinstance(tensor, DTensor) for tensor in found)
    torch.testing.assert_close(list(map(whole, found)), list(expected), rtol=1e-3, atol=1e-4)
    assert sum(t.to_local().numel() for t in found) <= share * sum(t.numel() for t in expected)


def generates(name, mesh, *kinds):
    """A model that was planned for its prompt alone."""
    model, tokens = language_model(name), 24
    # One for the prompt, one for the first token and two for a template; more around a window's end.
    exports = {"sliding": 10, "hybrid": 10, "t5": 5}.get(name, 4)
    example = prompts(5) | (
        {"decoder_input_ids": torch.ones(2, 1, dtype=torch.int64)} if name == "t5" else {}
    )
    sharded = planned(model, (), example, mesh, links=None).apply(model, device_mesh(mesh)).eval()
    for kind in kinds:
        settings = prompts(5, batch=1 if kind == "lookup" else 2) | SETTINGS[kind]
        settings |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "return_dict_in_generate": True}
        outputs = []
        with counted() as calls, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*plans again")
            for each in (sharded, model):
                torch.manual_seed(1)
                outputs.append(each.generate(**settings, output_logits=True))
        found, expected = outputs
        assert torch.equal(found.sequences, expected.sequences)
        torch.testing.assert_close(found.logits, expected.logits, rtol=1e-3, atol=1e-4)
        count = max(calls.exports.call_count, calls.searches.call_count)
        assert count <= (12 if kind == "lookup" else exports), count
        if kind != "no cache":
            share = 2 / 3 if name == "three heads" else 1 / dist.get_world_size()
            assert_cut(*(keys_and_values(each.past_key_values) for each in outputs), share)


def a_loop_by_hand(mesh):
    """Prompts of other lengths, a copied and a cropped cache, and one that comes from the whole model."""
    model = language_model("llama", num_hidden_layers=1)
    ids = torch.randint(3, 131, (2, 300))
    sharded = planned(model, (), {"input_ids": ids[:, :4].clone()}, mesh).apply(model, device_mesh(mesh))
    with torch.inference_mode():
        expected = model(ids)

        def step(cache, start, stop):
            output = sharded(input_ids=ids[:, start:stop], past_key_values=cache, use_cache=True)
            torch.testing.assert_close(output.logits, expected.logits[:, start:stop], rtol=1e-3, atol=1e-4)
            return output.past_key_values

        cache = step(step(step(None, 0, 4), 4, 5), 5, 6)
        step(None, 0, 7)
        with counted() as calls:
            cache = step(copy.deepcopy(cache), 6, 7)
            cache.crop(-2)
            for at in range(5, 9):
                cache = step(cache, at, at + 1)
            step(model(ids[:, :20]).past_key_values, 20, 21)
            cache = step(step(None, 0, 299), 299, 300)  # beyond the sizes of the first dry runs
        assert calls.exports.call_count == calls.searches.call_count == 0
        assert_cut(
            keys_and_values(cache), keys_and_values(expected.past_key_values), 1 / dist.get_world_size()
        )
    cache = sharded.generate(ids[:, :4], max_new_tokens=1, return_dict_in_generate=True).past_key_values
    with warnings.catch_warnings(record=True, action="always") as caught:
        with_gradients = sharded(input_ids=ids[:, 4:5], past_key_values=cache).logits
    assert any("no_grad" in str(each.message) for each in caught) == (dist.get_rank() == 0)
    torch.testing.assert_close(with_gradients, expected.logits[:, 4:5], rtol=1e-3, atol=1e-4)


class Appending(nn.Module):
    """Attention with a cache in tuples, whose positions come before its heads."""

    def __init__(self):
        super().__init__()
        self.positions, self.qkv, self.out = nn.Embedding(64, 16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, start, past):
        x = x + self.positions(torch.arange(start, start + x.shape[1]))
        query, *new = self.qkv(x).unflatten(-1, (3, 4, 4)).unbind(2)
        past = tuple(torch.cat(pair, 1) for pair in zip(past, new, strict=True))
        mixed = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (query, *past)))
        return self.out(mixed.transpose(1, 2).flatten(2)), past, start + x.shape[1]


class Looping(Appending):
    def forward(self, x, start, past):
        return super().forward(x * len(range(past[0].shape[1])), start, past)


class Asking(Appending):
    def forward(self, x, start, past):
        return super().forward(x if isinstance(past[0].shape[1], int) else -x, start, past)


@torch.no_grad()
@mock.patch.object(runtime, "_MOST_UNUSED_TEMPLATES", 1)
def a_cache_of_its_own(mesh):
    for model, steps in ((Appending().eval(), 8), (Looping().eval(), 4), (Asking().eval(), 3)):
        x, first = torch.randn(2, 1, 16), (2, (torch.randn(2, 2, 4, 4), torch.randn(2, 2, 4, 4)))
        sharded = planned(model, (x, *first), {}, mesh).apply(model, device_mesh(mesh))
        states = [first, first]
        with counted() as calls, warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(steps):
                found, expected = (
                    each(x, *state) for each, state in zip((sharded, model), states, strict=True)
                )
                torch.testing.assert_close(found[::2], expected[::2])
                states = [(start, past) for _, past, start in (found, expected)]
        assert_cut(found[1], expected[1], 1 / dist.get_world_size())
        has_warned = any("plans again for each size" in str(each.message) for each in caught)
        assert has_warned == (type(model) is not Appending and dist.get_rank() == 0)
        assert calls.exports.call_count == 3 or type(model) is not Appending


def decoding_step(model, length, kind="dynamic"):
    import transformers

    cache = None if kind == "dynamic" else transformers.StaticCache(model.config, length + 8)
    with torch.no_grad():
        cache = model(torch.randint(3, 131, (2, length)), past_key_values=cache).past_key_values
    return {"input_ids": torch.randint(3, 131, (2, 1)), "past_key_values": cache}


@torch.no_grad()
def peak_of_a_step(sharded, step):
    """The step runs on a copy of the cache, made while the allocator is watched."""
    weights = storage_bytes([*(weight.to_local() for weight in sharded.parameters()), *sharded.buffers()])

    def run():
        cache = copy.copy(step["past_key_values"])
        cache.layers = list(map(copy.copy, cache.layers))
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        sharded(**step | {"past_key_values": cache})

    return weights + transient_peak(run)


@torch.no_grad()
def a_planned_step(mesh, kind):
    model = language_model("llama", num_hidden_layers=3)
    step = decoding_step(model, 500, kind)
    plan = planned(model, (), step, mesh, budget="min", links=None)
    with counted() as calls:
        found = plan.verify(model, (), step, device_mesh=device_mesh(mesh))
    assert not calls.searches.called
    sharded = plan.apply(model, device_mesh(mesh))
    cache = keys_and_values(sharded(**copy.deepcopy(step)).past_key_values)
    assert all(tensor.to_local().numel() * dist.get_world_size() == tensor.numel() for tensor in cache)
    assert max(each.nbytes for each in plan.collectives) < cache[0].to_local().nbytes
    assert plan.after.memory.peak < 0.8 * plan.before.memory.peak, (plan.after.memory, plan.before.memory)
    assert found.peak == pytest.approx(plan.peaks[dist.get_rank()], rel=0.05)


@torch.no_grad()
def outgrows_its_budget(mesh):
    """Each step keeps the budget, until one is refused. Every step adds 48 positions."""
    model = language_model("llama", num_hidden_layers=1)
    step = decoding_step(model, 48) | {"input_ids": torch.randint(3, 131, (2, 48)), "logits_to_keep": 1}
    plan = planned(model, (), step, mesh, budget=400_000, links=None)
    sharded, cache, peaks = plan.apply(model, device_mesh(mesh)), step["past_key_values"], []
    sharded(**step)
    with counted() as calls, pytest.raises(tt.BudgetError, match="Plan for this call"):
        for _ in range(100):
            sharded(**copy.deepcopy(step))  # planning takes memory of its own
            peaks.append(peak_of_a_step(sharded, step))
            sharded(**step)
    assert cache.get_seq_length() == 48 * (2 + len(peaks))
    assert calls.exports.call_count < len(peaks)
    assert len(peaks) > 3
    assert 0.7 * plan.budget < max(peaks) <= plan.budget


def its_own_call_planned_again(mesh):
    model, x = Between(nn.GELU()).eval(), torch.randn(4, 8)
    plan = planned(model, x, {}, mesh)
    foreign = dataclasses.replace(plan, schedule=dataclasses.replace(plan.schedule, graph="another"))
    for each, inputs, is_told in ((plan, x, False), (foreign, x[:2], False), (foreign, x, True)):
        with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
            torch.testing.assert_close(each.apply(model, device_mesh(mesh))(inputs), model(inputs))
        assert any("plans again" in str(w.message) for w in caught) == (is_told and dist.get_rank() == 0)


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.qkv, self.dropout = nn.Linear(16, 16), dropout

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (2, 8)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=self.dropout)
        return mixed.transpose(1, 2).contiguous().view(x.shape)


def under_other_attention_kernels(mesh):
    """As on another device, attention's result has other strides than where the plan was made."""
    model, x = Attention(0.0), torch.randn(2, 6, 16)
    sharded = planned(model, x, {}, mesh, train=True).apply(model, device_mesh(mesh))
    with counted() as calls, sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(action="error"):
        assert_same_training(model, sharded, (x,), {}, steps=1)
    assert (calls.exports.call_count, calls.searches.call_count) == (2, 0)


@torch.no_grad()
def losses_at_any_length(mesh):
    """One program serves evaluation too. Its head is cut by vocabulary, and its loss is a mean."""
    model = language_model("llama", num_hidden_layers=1, use_cache=False)
    batches = [prompts(length) for length in (6, 9, 4, 17)]
    batches = [
        each | {"labels": each["input_ids"].masked_fill(each["attention_mask"] == 0, -100)}
        for each in batches
    ]
    pin = {"lm_head.weight": ["S0"] * len(mesh), "model.embed_tokens.weight": ["S0"] * len(mesh)}
    sharded = planned(model, (), batches[0], mesh, pin=pin).apply(model, device_mesh(mesh))
    with counted() as calls:
        for batch in batches:
            torch.testing.assert_close(
                *(tensors_of(each(**batch)) for each in (sharded, model)), rtol=1e-3, atol=1e-4
            )
    assert calls.exports.call_count == 3


def own_prompts(mesh):
    model = language_model("llama", num_hidden_layers=1)
    torch.manual_seed(dist.get_rank())
    own = prompts(5)
    sharded = planned(model, (), own, mesh, per_rank_batch=True).apply(model, device_mesh(mesh))
    settings = own | {"max_new_tokens": 8, "min_new_tokens": 8}
    with counted() as calls:
        assert torch.equal(sharded.generate(**settings), model.generate(**settings))
    assert calls.searches.call_count <= 3


def from_save_pretrained(name, mesh=(2,)):
    """transformers saves Mixtral's experts one by one, and renames GPT-NeoX's head."""
    model, kwargs = language_model(name, num_hidden_layers=1, use_cache=False), prompts(6)
    folder = Path(os.environ["SHARED_FOLDER"], name)
    from_first(lambda: model.save_pretrained(folder))
    row = {name: tensor[:1] for name, tensor in kwargs.items()}
    from safetensors.torch import load_file

    assert set(load_file(folder / "model.safetensors")) != set(model.state_dict())
    with torch.device("meta"):
        empty = type(model)(model.config).eval()
    free_form = planned(empty, (), kwargs, mesh, pin={"*": ["S0"] * len(mesh)})
    inference = {"train": False, "optimizer": None}
    standard = [
        from_first(lambda each=each: plan_for(each, empty, kwargs, **inference))
        for each in ("fsdp=2", "tp=2")
    ]
    for plan in (free_form, *standard):
        sharded = plan.apply(empty, checkpoint=folder)
        assert any(isinstance(weight, DTensor) for weight in sharded.parameters())
        torch.testing.assert_close(
            list(map(whole, sharded.parameters())), list(model.parameters()), rtol=0, atol=0
        )
        with torch.no_grad():
            torch.testing.assert_close(
                tensors_of(sharded(**row)), tensors_of(model(**row)), rtol=1e-3, atol=1e-4
            )
