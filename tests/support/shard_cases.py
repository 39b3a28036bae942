"""What each rank does in the sharding tests."""

import copy
import dataclasses
import functools
import operator
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import torchtailor as tt
from support import sharding
from support.allocator import real_peak, tensors_of
from support.ranks import from_all, from_first
from support.sharding import FAST_LINKS, MODELS, adamw, assert_same_training, loss_of, rank_peak, whole
from support.zoo import hf_model, text_batch

TRAINING = {"train": True, "optimizer": adamw, "loss": loss_of}
QUICKLY = {"links": FAST_LINKS, "time_limit": 3}


@functools.cache
def device_mesh(mesh):
    return init_device_mesh("cpu", mesh)


def planned(model, args, kwargs, mesh, **options):
    return from_first(lambda: tt.shard(model, args, kwargs, mesh=mesh, **QUICKLY | options))


def assert_as_planned(plan, sharded, args, kwargs, **step):
    """The real peak, and then the collectives of one more step."""
    peak, predicted = rank_peak(sharded, args, kwargs, **step), plan.peaks[dist.get_rank()]
    assert peak <= plan.terms.budget
    assert peak == pytest.approx(predicted, rel=0.05)
    with sharding.spied_collectives(device_mesh(plan.mesh)) as seen:
        rank_peak(sharded, args, kwargs, **step)
    expected = sharding.planned_on_gloo(plan) * 2
    assert [each[:2] for each in seen] == [each[:2] for each in expected]
    assert seen == expected if dist.get_rank() == 0 else all(map(operator.le, seen, expected))


def training(name, mesh, budget):
    model, args, kwargs = MODELS[name]()
    plan = planned(model, args, kwargs, mesh, budget=budget, **TRAINING)
    before = copy.deepcopy(model.state_dict())
    sharded = plan.apply(model, device_mesh(mesh))
    assert type(sharded) is type(model)
    assert [name for name, _ in sharded.named_parameters()] == [name for name, _ in model.named_parameters()]
    assert all(isinstance(weight, DTensor) for weight in sharded.parameters())
    assert plan.after.flops.total < 0.9 * plan.before.flops.total
    assert_same_training(model, sharded, args, kwargs)
    assert_as_planned(plan, sharded, args, kwargs, optimizer=adamw, loss=loss_of)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def in_place(mesh):
    model, args, kwargs = MODELS["mlp"]()
    plan, reference = planned(model, args, kwargs, mesh, budget="min", **TRAINING), copy.deepcopy(model)
    assert plan.apply(model, device_mesh(mesh), inplace=True) is model
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    assert_same_training(reference, model, args, kwargs)
    trained = model(*args, **kwargs)
    plan.remove(model)
    assert all(type(weight) is nn.Parameter for weight in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(model(*args, **kwargs), trained)
    with pytest.raises(tt.PlanError, match="not been applied"):
        plan.remove(model)


def inference(name, mesh):
    model, args, kwargs = MODELS[name]()
    plan = planned(model, args, kwargs, mesh, budget="min")
    sharded = plan.apply(model, device_mesh(mesh)).eval()
    with torch.inference_mode():
        found = sharded(*args, **kwargs)
        torch.testing.assert_close(tensors_of(found), tensors_of(model.eval()(*args, **kwargs)))
    assert_as_planned(plan, sharded, args, kwargs)


def mixed_precision(mesh):
    model, args, kwargs = sharding.mlp(batch=64)
    model[3] = nn.Tanh()  # At a ReLU's kink, rounding in bfloat16 would switch whole gradients on and off.
    step = {"autocast": torch.bfloat16, "accumulate": 2}
    pin = {"*": (Shard(0),) * len(mesh)}
    plan = planned(
        model, args, kwargs, mesh, pin=pin, links={"within": (0, 1e9)}, budget="min", **TRAINING, **step
    )
    assert any(weight.gathered for weight in plan.weights.values())
    assert plan.verify(model, args, device_mesh=device_mesh(mesh), loss=loss_of).gradient_error < 0.01
    assert_as_planned(
        plan, plan.apply(model, device_mesh(mesh)), args, kwargs, optimizer=adamw, loss=loss_of, **step
    )


def mostly_weights():
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2, "num_attention_heads": 4}
    model, kwargs = hf_model("AutoModelForCausalLM", "llama", vocab_size=512, **sizes), text_batch(1, 16)
    alone = real_peak(copy.deepcopy(model), (), kwargs, train=True, optimizer=adamw)
    plan = planned(model, (), kwargs, (2,), budget=int(0.6 * alone), links=None, **TRAINING)
    assert rank_peak(plan.apply(model, device_mesh((2,))), (), kwargs, adamw) <= 0.6 * alone


class Between(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.middle, self.down = nn.Linear(8, 32, bias=False), middle, nn.Linear(32, 8, bias=False)

    def forward(self, x):
        return self.down(self.middle(self.up(x)))


COLUMN_THEN_ROW = {"up.weight": Shard(0), "down.weight": Shard(1)}


def released_plans():
    """The first file's schedule is for an earlier graph, so it plans again. The other's must run."""
    fixtures, model, x = Path(__file__).parents[1] / "fixtures", Between(nn.GELU()).eval(), torch.randn(4, 8)

    @torch.no_grad()
    def check(name):
        plan = tt.load(fixtures / name)
        sharded = plan.apply(model, device_mesh(plan.mesh))
        torch.testing.assert_close(sharded(x), model(x))
        assert rank_peak(sharded, (x,), {}) <= plan.terms.budget
        return plan, sharded

    check("shard-plan-v1.json")
    with mock.patch("torchtailor.passes.shard.runtime.best_proposal", None):
        assert_as_planned(*check("shard-plan-v1-scheduled.json"), (x,), {})
        for name in ("shard-plan-v1-recomputed.json", "shard-plan-v2.json"):
            plan, (stack, rows) = tt.load(fixtures / name), three_blocks()
            assert plan.schedule.recomputed
            sharded = plan.apply(stack, device_mesh(plan.mesh))
            assert (
                rank_peak(sharded, (rows,), {}, functools.partial(torch.optim.SGD, lr=0)) <= plan.terms.budget
            )
            torch.testing.assert_close(sharded(rows), stack(rows))


def three_blocks():
    return nn.Sequential(*(Between(nn.GELU()) for _ in range(3))), torch.randn(2048, 8)


def without_a_rule(x):
    return torch.renorm(x, 2, 0, 0.5)


def column_then_row(middle, first_collective):
    model, x = Between(middle), torch.randn(4, 8)
    sharded = (
        planned(model, x, {}, (2,), pin=COLUMN_THEN_ROW, links=None).apply(model, device_mesh((2,))).eval()
    )
    assert sum(weight.to_local().numel() for weight in sharded.parameters()) == 256
    with torch.no_grad():
        torch.testing.assert_close(sharded(x), model(x))
        with sharding.spied_collectives(device_mesh((2,))) as seen:
            sharded(x)
    check, *kinds = (kind for kind, _, _ in seen)
    assert (check, kinds[0]) == ("all-to-all", first_collective)
    assert kinds == ["all-reduce"] or middle is without_a_rule


def odd_vocabulary(mesh):
    model = nn.Sequential(nn.Embedding(50_257, 4), nn.Linear(4, 50_257, bias=False))
    model[1].weight = model[0].weight
    ids = torch.tensor([[0, 25_128, 25_129, 50_256]])
    plan = planned(model, ids, {}, mesh, pin={"1.weight": (Shard(0),) * len(mesh)}, **TRAINING)
    sharded = plan.apply(model, device_mesh(mesh))
    assert sharded[0].weight is sharded[1].weight
    assert_same_training(model, sharded, (ids,), {}, steps=1)
    rows = from_all(len(sharded[0].weight.to_local()))
    assert sum(rows) == 50_257
    assert max(rows) - min(rows) <= 1


def empty_pieces(mesh):
    """As under FSDP, a weight may have fewer rows than there are ranks."""
    model, x = nn.Sequential(nn.Linear(500, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(1, 500)
    plan = planned(model, x, {}, mesh, pin={"*": (Shard(0),) * len(mesh)}, **TRAINING)
    sharded = plan.apply(model, device_mesh(mesh))
    assert_same_training(model, sharded, (x,), {})
    assert_as_planned(plan, sharded, (x,), {}, optimizer=adamw, loss=loss_of)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Between(nn.Dropout(0.5))
        nn.init.ones_(self.inner.up.weight)

    def forward(self, x):
        hidden = self.inner.middle(self.inner.up(x))
        return hidden, self.inner.middle(without_a_rule(self.inner.down(hidden)))


def dropout(mesh):
    """Replicas draw one mask, though the ranks' own generators differ. Pieces and calls draw their own."""
    model, x = Noisy(), torch.ones(16, 8)
    rest = (Replicate(),) * (len(mesh) - 1)
    pin = {f"inner.{name}": (*rest, placement) for name, placement in COLUMN_THEN_ROW.items()}
    sharded = planned(model, x, {}, mesh, pin=pin, train=True, links=None).apply(model, device_mesh(mesh))
    torch.manual_seed(dist.get_rank())
    first, second = sharded(x), sharded(x)
    first[0].sum().backward()
    # Backward uses forward's mask: each row of the gradient counts the units that were kept.
    torch.testing.assert_close(whole(sharded.inner.up.weight.grad)[:, 0], first[0].sum(0) / 8)
    hidden, last, next_hidden, next_last = masks = [tensor != 0 for tensor in (*first, *second)]
    for theirs in from_all(masks):
        torch.testing.assert_close(theirs, masks)
    assert not torch.equal(*hidden.chunk(2, 1))
    assert not torch.equal(hidden, next_hidden)
    assert not torch.equal(last, next_last)
    assert 0.4 < hidden.float().mean() < 0.6


def other_calls(mesh):
    """Other shapes, flags and modes are planned again, and a call beyond the budget raises."""
    model, (x,), _ = sharding.resnet(batch=4)
    sharded = planned(model, x, {}, mesh, budget=400_000, **TRAINING).apply(model, device_mesh(mesh))
    assert_same_training(model, copy.deepcopy(sharded), (x[:1, :, :12],), {}, steps=1)
    for each in (model, sharded):
        each.eval()[0].requires_grad_(False)
    with torch.no_grad():
        torch.testing.assert_close(sharded(x), model(x))
    assert_same_training(model, sharded, (x,), {}, steps=1)
    with pytest.raises(tt.BudgetError, match="Plan for this call"):
        sharded(torch.zeros(256, 3, 18, 18))


def generation(mesh):
    model, _, kwargs = sharding.llama(batch=2)
    sharded = planned(model, (), kwargs, mesh, loss_only=True, **TRAINING).apply(model, device_mesh(mesh))
    output = sharded(**kwargs)
    assert output.logits is None
    torch.testing.assert_close(output.loss, model(**kwargs).loss)
    settings = {
        "input_ids": kwargs["input_ids"][:, :4],
        "max_new_tokens": 2,
        "do_sample": False,
        "pad_token_id": 0,
    }
    assert torch.equal(sharded.eval().generate(**settings), model.eval().generate(**settings))


def own_batches(name, mesh):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    model, args, kwargs = MODELS[name](batch=2 * ranks)
    own_args = tuple(x.chunk(ranks)[rank].clone() for x in args)
    own_kwargs = {key: x.chunk(ranks)[rank].clone() for key, x in kwargs.items()}
    plan = planned(model, own_args, own_kwargs, mesh, per_rank_batch=True, **TRAINING)
    sharded = plan.apply(model, device_mesh(mesh))
    plan.verify(model, own_args, own_kwargs, device_mesh=device_mesh(mesh), loss=loss_of)
    found, expected = sharded(*own_args, **own_kwargs), model(*args, **kwargs)
    rows = [t.chunk(ranks)[rank] if t.ndim else t for t in tensors_of(expected)]
    torch.testing.assert_close(tensors_of(found), rows, rtol=1e-3, atol=1e-4)
    for output in (found, expected):
        loss_of(output).backward()
    gradients = [[whole(weight.grad) for weight in each.parameters()] for each in (sharded, model)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    sharded.zero_grad()
    assert_as_planned(plan, sharded, own_args, own_kwargs, optimizer=adamw, loss=loss_of)


def recomputation(name, mesh):
    model, args, kwargs = MODELS[name](batch=12)
    without = planned(model, args, kwargs, mesh, budget="min", links=None, **TRAINING)
    plan = from_first(
        lambda: tt.fit(model, args, kwargs, mesh=mesh, budget=int(0.93 * without.terms.budget), **TRAINING)
    )
    assert plan.schedule.recomputed
    sharded = plan.apply(model, device_mesh(mesh))
    assert_same_training(model, sharded, args, kwargs, steps=2)
    assert_as_planned(plan, sharded, args, kwargs, optimizer=adamw, loss=loss_of)


def levers_of_one_device(mesh, share):
    """Sharding and whole checkpoints leave the logits, so this budget needs a chunked loss."""
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 2048}
    model = hf_model("AutoModelForCausalLM", "llama", num_attention_heads=2, use_cache=False, **sizes)
    kwargs, step = text_batch(4 if len(mesh) > 1 else 3, 256, 2048), TRAINING | {"loss_only": True}
    budget = int(share * tt.estimate(model, (), kwargs, **TRAINING).memory.peak)
    plan = from_first(lambda: tt.fit(model, (), kwargs, mesh=mesh, budget=budget, **step))
    assert plan.schedule.rewrites and plan.schedule.recomputed
    found = plan.verify(model, (), kwargs, device_mesh=device_mesh(mesh), loss=loss_of, optimizer=adamw)
    assert found.gradient_error < 1e-5
    assert_as_planned(plan, plan.apply(model, device_mesh(mesh)), (), kwargs, optimizer=adamw, loss=loss_of)


def checkpoints(mesh):
    """A plan from a `meta` model and a file, and weights from each kind of checkpoint."""
    folder = Path(os.environ["SHARED_FOLDER"])
    model, _, kwargs = sharding.llama(batch=1)
    with torch.device("meta"):
        empty = type(model)(model.config).eval()
    from_first(
        lambda: tt.shard(empty, (), kwargs, mesh=mesh, pin={"*": (Shard(0),) * len(mesh)}).save(
            folder / "plan.json"
        )
    )
    from_first(
        lambda: (torch.save(model.state_dict(), folder / "whole.pt"), model.save_pretrained(folder / "hub"))
    )
    plan = tt.load(folder / "plan.json")
    dcp.save({"model": plan.apply(model, device_mesh(mesh)).state_dict()}, checkpoint_id=folder / "pieces")
    for name in ("pieces", "whole.pt", "hub"):
        sharded = plan.apply(empty, device_mesh(mesh), checkpoint=folder / name)
        assert all(weight.to_local().numel() < weight.numel() for weight in sharded.parameters())
        with torch.no_grad():
            torch.testing.assert_close(sharded(**kwargs).logits, model.eval()(**kwargs).logits)
    assert all(tensor.is_meta for tensor in (*empty.parameters(), *empty.buffers()))
    from_first(lambda: torch.save({"lm_head.weight": torch.ones(1)}, folder / "other.pt"))
    with pytest.raises(tt.PlanError, match="lacks"):
        plan.apply(empty, device_mesh(mesh), checkpoint=folder / "other.pt")
    with pytest.raises(tt.TailorError, match="no checkpoint"):
        plan.apply(empty, device_mesh(mesh), checkpoint=folder / ("hub" if dist.get_rank() else "absent"))
    with pytest.raises(tt.PlanError, match="still on `meta`"):
        plan.apply(empty, device_mesh(mesh))(**kwargs)


def disagreements():
    """Each is an error on both ranks, after which they can go on."""
    model, x, mesh, is_odd = Between(nn.GELU()), torch.randn(4, 8), device_mesh((2,)), dist.get_rank() == 1
    plan, other, wider = (
        planned(model, x, {}, m, pin=p) for m, p in (((2,), COLUMN_THEN_ROW), ((2,), {"*": "R"}), (4, None))
    )
    for given in (mesh, None):
        for wrong, message in ((other, "different plans"), (wider, "This plan is for a mesh of")):
            with pytest.raises(tt.PlanError, match=message):
                (wrong if is_odd else plan).apply(model, given)
    with pytest.raises(tt.PlanError, match="must ascend"):
        plan.apply(model, DeviceMesh("cpu", [1, 0]))
    with pytest.raises(tt.PlanError, match="another model"):
        plan.apply(Between(nn.ReLU()) if is_odd else model, mesh)
    torch.manual_seed(dist.get_rank())
    sharded = plan.apply(Between(nn.GELU()) if is_odd else model).eval()
    with torch.no_grad():
        for _ in range(2):  # before and after the ranks have a program
            for wrong, message in (
                (x[:2], "differently|Cannot export"),
                (x.flip(0), "different values"),
                (x.T, "differently|Cannot export"),
            ):
                with pytest.raises(tt.TailorError, match=message):
                    sharded(wrong if is_odd else x)
        torch.testing.assert_close(sharded(x), model(x))  # The first rank's weights count.


def false_plans():
    model, x, mesh = Between(nn.GELU()), torch.randn(4, 8), device_mesh((2,))
    plan = planned(model, x, {}, (2,), pin=COLUMN_THEN_ROW, train=True)
    assert plan.verify(model, x, device_mesh=mesh).peak == pytest.approx(plan.after.memory.peak, rel=0.05)
    tight = dataclasses.replace(plan, terms=dataclasses.replace(plan.terms, budget=1000))
    with pytest.raises(tt.PlanError, match="above the budget"):
        tight.verify(model, x, device_mesh=mesh)
    with pytest.raises(tt.PlanError, match="loss= on every rank"):
        plan.verify(model, x, device_mesh=mesh, loss=None if dist.get_rank() else loss_of)
    for cut in ("9/1/1", "x", "0/0/0", ""):  # A damaged schedule is made again.
        schedule = dataclasses.replace(plan.schedule, cuts=(cut,) * len(plan.schedule.cuts))
        torch.testing.assert_close(
            dataclasses.replace(plan, schedule=schedule).apply(model, mesh)(x), model(x)
        )
