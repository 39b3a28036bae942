"""What each rank does with models and training loops that have unusual habits."""

import copy
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.nn import functional

import torchtailor as tt
from support import sharding
from support.ranks import from_first
from support.shard_cases import TRAINING, assert_as_planned, device_mesh, planned
from support.sharding import adamw, assert_same_training, loss_of, whole
from support.zoo import hf_model, text_batch

CLOSE = {"rtol": 1e-3, "atol": 1e-5}


class Around(nn.Module):
    """Two layers and a few tensors, with `body(self, x)` for a forward pass."""

    def __init__(self, body):
        super().__init__()
        self.body, self.up, self.down = body, nn.Linear(8, 16), nn.Linear(16, 8)
        self.scale = nn.Parameter(torch.rand(8))
        self.register_buffer("average", torch.zeros(16))
        self.register_buffer("noise", torch.randn(16), persistent=False)
        self.shift = torch.randn(16)

    def forward(self, x):
        return self.body(self, x)


def gradients(model):
    return {name: whole(weight.grad) for name, weight in model.named_parameters() if weight.grad is not None}


def whole_state(model):
    return {name: whole(value) for name, value in model.state_dict().items()}


def _writing(model, x):
    with torch.no_grad():
        model.up.weight.clamp_(-0.2, 0.2)
    hidden = model.up(x)
    output = model.down(hidden - model.average)
    model.average.data.lerp_(hidden.data.mean(0), 0.5)
    model.down.weight.data.mul_(0.9)  # after its use, which only `.data` allows
    return x if torch.rand([]) < 0.0 else output


def writes_to_its_own_tensors(mesh):
    model, x = Around(_writing), torch.randn(6, 8)
    sharded = planned(model, x, {}, mesh, **TRAINING).apply(model, device_mesh(mesh))
    assert_same_training(model, sharded, (x,), {})


def _collecting(model, x):
    if not getattr(model, "has_hook", False):
        model.up.register_forward_hook(lambda module, _, output: _COLLECTED.append(output))
        model.has_hook = True
    _COLLECTED.clear()
    return model.down(model.up(x)), *_COLLECTED


_COLLECTED = []


def installs_a_hook_once(mesh):
    model, x = Around(_collecting), torch.randn(6, 8)
    sharded = planned(model, x, {}, mesh, train=True).apply(model, device_mesh(mesh))
    for _ in range(2):
        torch.testing.assert_close(sharded(x), model(x))


def _configured(model, x):
    return model.after(model.activation(model.up(x))) * model.options["output"]["scale"]


def changed_after_a_call(mesh):
    """No program outlives the module, function or setting that it was made from."""
    model, x = Around(_configured), torch.randn(6, 8)
    model.after, model.activation, model.options = nn.Tanh(), torch.relu, {"output": {"scale": 2}}
    sharded = planned(model, x, {}, mesh, train=True).apply(model, device_mesh(mesh))
    for change in (
        lambda each: None,
        lambda each: setattr(each, "after", nn.Sigmoid()),
        lambda each: setattr(each, "activation", torch.sin),
        lambda each: each.options["output"].update(scale=3),
    ):
        change(model)
        change(sharded)
        torch.testing.assert_close(sharded(x), model(x))


def _with_unsaved(model, x):
    return model.down(model.up(x) * model.noise + model.shift)


def tensors_that_no_checkpoint_holds(mesh):
    """They too come from the first rank, whether the others drew their own or hold none."""
    model, x = Around(_with_unsaved), torch.randn(6, 8)
    model.up.bias.skips_decay = True
    plan, is_first = planned(model, x, {}, mesh, train=True), dist.get_rank() == 0
    for place in ("cpu", "meta"):
        with torch.device(place):
            other = Around(_with_unsaved)
        sharded = plan.apply(model if is_first else other, device_mesh(mesh))
        torch.testing.assert_close(sharded(x), model(x))
    sharded = plan.apply(model, device_mesh(mesh))
    assert sharded.up.bias.skips_decay
    torch.testing.assert_close(torch.compile(sharded, backend="eager")(x), model(x))
    del other.shift
    with pytest.raises(tt.PlanError, match="'shift' of the first rank"):
        plan.apply(model if is_first else other, device_mesh(mesh))


def _policy(model, x):
    return model.down(model.up(x)).flatten(), model.scale, model.scale.exp()


def _policy_loss(output):
    rows, weight, derived = output
    return (rows.view(-1, 8) * weight - derived).square().mean()


def shared_outputs_of_own_batches(mesh):
    """Each rank has its own gradient for an output that all share, such as a returned weight."""
    model, batches = Around(_policy), torch.randn(dist.get_world_size(), 3, 8)
    x, step = batches[dist.get_rank()].clone(), {"optimizer": adamw, "loss": _policy_loss}
    plan = planned(model, x, {}, mesh, per_rank_batch=True, train=True, **step)
    sharded = plan.apply(model, device_mesh(mesh))
    output = sharded(x)
    torch.testing.assert_close(output, (model(x)[0], model.scale.detach(), model.scale.exp()))
    _policy_loss(output).backward()
    torch.stack([_policy_loss(model(batch)) for batch in batches]).mean().backward()
    torch.testing.assert_close(gradients(sharded), gradients(model), **CLOSE)
    sharded.zero_grad()
    assert_as_planned(plan, sharded, (x,), {}, **step)


class Tagger(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, 64), nn.Linear(64, vocabulary, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids, labels):
        return functional.cross_entropy(self.head(self.tokens(ids).tanh()).flatten(0, 1), labels.flatten())


def vocabulary_parallel(mesh):
    """The table is never gathered, and the mean is over all labels, though the first rank has none."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    model, (ids, labels) = Tagger(1001), torch.randint(1001, (2, ranks, 5))
    labels[0], labels[-1, 3:] = -100, -100
    own = ids[rank, None].clone(), labels[rank, None].clone()
    pin = {"*": ("R", "S0")[-len(mesh) :]}
    plan = planned(model, own, {}, mesh, pin=pin, per_rank_batch=True, links={"within": (0, 1e9)}, **TRAINING)
    assert not plan.weights["tokens.weight"].gathered
    sharded = plan.apply(model, device_mesh(mesh))
    losses = sharded(*own), model(ids, labels)
    torch.testing.assert_close(*losses)
    torch.autograd.backward(losses)
    torch.testing.assert_close(gradients(sharded), gradients(model), **CLOSE)


def one_token_differs(mesh):
    model, ids = nn.Embedding(100, 2), torch.randint(99, (8, 1024))
    sharded = planned(model, ids, {}, mesh, train=True).apply(model, device_mesh(mesh))
    ids[3, 5] += dist.get_rank() > 0
    with pytest.raises(tt.PlanError, match="different values"):
        sharded(ids)


def parts_by_themselves(mesh):
    """A part keeps the whole model's budget, in which the other weights count too."""
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16)), nn.Linear(16, 4096))
    x, pin = torch.randn(6, 8), {"*": ["S0"] * len(mesh)}
    least = planned(model, x, {}, mesh, pin=pin, budget="min", **TRAINING).terms.budget
    plan = planned(model, x, {}, mesh, pin=pin, budget=least, **TRAINING)
    sharded = plan.apply(model, device_mesh(mesh))
    assert_same_training(model[0], sharded[0], (x,), {}, steps=1)
    with pytest.raises(tt.BudgetError) as caught:
        sharded[0](torch.ones(8192, 8))
    stored = sum(weight.bytes_per_rank for weight in plan.weights.values())
    assert caught.value.minimum > 4 * stored + 8192 * 8 * 4


def generation_through_parts(name, mesh):
    """`generate` calls T5's encoder, and the model inside an adapter, by themselves."""
    model, kwargs = OTHER_MODELS[name]().eval(), text_batch(2, 6, 131)
    sharded = planned(model, (), kwargs, mesh).apply(model, device_mesh(mesh))
    settings = {"input_ids": kwargs["input_ids"], "max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(sharded.generate(**settings), model.generate(**settings))


def optimizers_and_clipping(mesh):
    model, (x,), _ = sharding.mlp()
    pin = {"0.weight": ["S0"] * len(mesh), "2.weight": ["S1"] * len(mesh), "4.*": ["R"] * len(mesh)}
    plan = planned(model, x, {}, mesh, pin=pin, train=True, accumulate=2)
    for kind in ("foreach", "fused"):
        pair = copy.deepcopy(model), plan.apply(model, device_mesh(mesh))
        for each in pair:
            optimizer = torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-4, **{kind: True})
            for _ in range(2):
                for batch in (x, -x):
                    loss_of(each(batch)).backward()
                assert whole(nn.utils.clip_grad_norm_(each.parameters(), 0.05)) > 0.05
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(*map(whole_state, pair), rtol=1e-3, atol=1e-4)


def resumes_under_another_plan(mesh):
    """With the optimizer's state."""
    (model, (x,), _), folder = sharding.mlp(), Path(os.environ["SHARED_FOLDER"], "resume")
    first, second = (
        planned(model, x, {}, mesh, pin={"*.weight": [cut] * len(mesh)}, train=True) for cut in ("S0", "S1")
    )
    with torch.device("meta"):
        empty = sharding.mlp()[0]
    early = first.apply(model, device_mesh(mesh))
    late = second.apply(empty, device_mesh(mesh)).to_empty(device="cpu")
    optimizers = {each: adamw(each.parameters()) for each in (model, early, late)}

    def step(each):
        loss_of(each(x)).backward()
        optimizers[each].step()
        optimizers[each].zero_grad()

    def state_of(each):
        return dict(zip(("model", "optim"), states.get_state_dict(each, optimizers[each]), strict=True))

    step(early)
    dcp.save(state_of(early), checkpoint_id=folder)
    dcp.load(state := state_of(late), checkpoint_id=folder)
    states.set_state_dict(
        late, optimizers[late], model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    for each in (late, model, model):
        step(each)
    torch.testing.assert_close(whole_state(late), whole_state(model), rtol=1e-3, atol=1e-4)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids):
        return self.inner(ids, use_cache=False).logits


def transformer_inside_another_model(mesh):
    """On `meta`, its rotary frequencies are computed again, though the outer model cannot do that."""
    (inner, _, kwargs), file = sharding.llama(batch=1), Path(os.environ["SHARED_FOLDER"], "wrapper.pt")
    model, ids = Wrapper(inner).eval(), kwargs["input_ids"]
    with torch.device("meta"):
        empty = Wrapper(type(inner)(inner.config)).eval()
    from_first(lambda: torch.save(model.state_dict(), file))
    sharded = planned(empty, ids, {}, mesh).apply(empty, device_mesh(mesh), checkpoint=file)
    with torch.no_grad():
        torch.testing.assert_close(sharded(ids), model(ids))


_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 131}


def _opt():
    sizes = {"ffn_dim": 64, "word_embed_proj_dim": 32, "max_position_embeddings": 32, **_SIZES}
    return hf_model("AutoModelForCausalLM", "opt", dropout=0.0, **sizes)


def _mixtral():
    sizes = {"num_local_experts": 4, "num_key_value_heads": 2, "intermediate_size": 64, **_SIZES}
    return hf_model("AutoModelForCausalLM", "mixtral", output_router_logits=True, **sizes)


def _t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "vocab_size": 131}
    return hf_model("AutoModelForSeq2SeqLM", "t5", decoder_start_token_id=0, dropout_rate=0.0, **sizes)


def _lora():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(sharding.llama()[0], config)


OTHER_MODELS = {"opt": _opt, "mixtral": _mixtral, "t5": _t5, "lora": _lora}


def other_model(name, mesh):
    model, kwargs = OTHER_MODELS[name]().train(), text_batch(3, 14, 131)
    plan = planned(model, (), kwargs, mesh, **TRAINING)
    sharded = plan.apply(model, device_mesh(mesh))
    assert_same_training(model, sharded, (), kwargs, steps=2)
    assert_as_planned(plan, sharded, (), kwargs, optimizer=adamw, loss=loss_of)
