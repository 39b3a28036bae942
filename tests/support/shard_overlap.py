"""What each rank does to test buckets, prefetching and the loss that is cut by class."""

import copy
import dataclasses
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchtailor as tt
from support.random_sharding import assert_same, problem_of
from support.ranks import from_first
from support.shard_cases import COLUMN_THEN_ROW, Between, device_mesh, planned
from support.sharding import hand_written, whole
from torchtailor.passes.shard.collectives import GroupCollectives


class Classifier(nn.Module):
    def __init__(self, classes, **options):
        super().__init__()
        self.head, self.options = nn.Linear(8, classes, bias=False), options

    def forward(self, x, targets):
        return functional.cross_entropy(self.head(x).movedim(-1, 1), targets, **self.options)


def cross_entropy_by_class(mesh):
    rng = random.Random(0)
    for reduction, samples in itertools.product(("mean", "sum", "none"), ((5,), (4, 3))):
        model, targets = (
            Classifier(11, reduction=reduction, ignore_index=3).double(),
            torch.randint(11, samples),
        )
        targets.view(-1)[:3] = torch.tensor([0, 3, 10])
        args = 30 * torch.randn(*samples, 8, dtype=torch.float64), targets
        problem = problem_of(model, args, {}, mesh)
        *_, (node, kind) = problem.kinds.items()
        by_class = [each for each in kind.strategies(frozenset()) if kind.gathers_along(each)]
        assert by_class
        for strategy in by_class:
            strategies = {other: each.replicated for other, each in problem.kinds.items()} | {node: strategy}
            assert_same(problem, strategies, model, args, {}, rng)
    with pytest.raises(RuntimeError, match="out of bounds"):
        assert_same(problem, strategies, model, (args[0], torch.full_like(targets, 11)), {}, rng)


def one_strided_element(mesh):
    """A rank's piece of `scores[:, 0]`, in the gather that NCCL would run."""
    comm, scores = GroupCollectives(device_mesh(mesh)), torch.arange(10.0).view(2, 5)
    comm.only_exchanges = False
    piece = scores[:, 0].chunk(2)[dist.get_rank()]
    assert comm.all_gather(piece, 0, "scores").tolist() == [[0.0], [5.0]]


class TwoHeads(nn.Module):
    """One layer runs twice, and two weights get the very same gradient tensor."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Between(nn.Tanh()) for _ in range(3)))
        self.twice, self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 3), nn.Linear(8, 5)
        self.one, self.other = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        hidden = self.twice(self.blocks(self.twice(x))) * (self.one + self.other)
        return self.first(hidden), self.second(hidden)


def _one_head(model, x):
    model(x)[0].square().sum().backward()


def _accumulated(model, x):
    for rows in (x, x.flip(0)):
        sum(out.square().sum() for out in model(rows)).backward()


def _two_calls_at_once(model, x):
    (model(x)[0].sum() * model(2 * x)[1].sum()).backward()


def _retained(model, x):
    first, second = model(x)
    first.sum().backward(retain_graph=True)
    second.square().sum().backward()


def _some_weights(model, x):
    loss, weights = model(x)[1].square().sum(), [model.second.weight, model.blocks[1].up.weight]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient


def _checkpointed(model, x):
    checkpoint(model, x, use_reentrant=False)[0].square().sum().backward()


def _refusals(model, x):
    """Neither a second derivative nor a pass through changed weights may give gradients."""
    with pytest.raises(tt.PlanError, match="second derivatives"):
        torch.autograd.grad(model(x)[0].sum(), model.twice.weight, create_graph=True)
    model.zero_grad()
    first, second = model(x)
    second.sum().backward(retain_graph=True)
    torch.optim.SGD([model.first.weight, model.second.weight], lr=0, foreach=True).step()
    first.sum().backward()  # it needs no weight that the step changed
    loss = model(x)[0].sum()
    torch.optim.SGD(model.parameters(), lr=0, foreach=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def ways_to_take_gradients(mesh, style):
    model, x = TwoHeads(), torch.randn(512, 8)
    plan = planned(model, x, {}, mesh, pin={"*": ("S0" if style == "fsdp" else "R",) * len(mesh)}, train=True)

    def usual():
        found = hand_written(plan, model, (x,), {}, train=True)[" x ".join([style] * len(mesh))]
        assert any("more" in each.subject for each in found.dry_run.collectives)
        return found.problem.schedule(found.assignment)

    bucketed = from_first(usual)
    uncut = dataclasses.replace(bucketed, cuts=(" ".join("-" * len(mesh)),) * len(bucketed.cuts))
    for schedule in (bucketed, dataclasses.replace(bucketed, bucket_bytes=0), uncut):
        sharded = dataclasses.replace(plan, schedule=schedule).apply(model, device_mesh(mesh))
        for take in (_one_head, _accumulated, _two_calls_at_once, _retained, _some_weights, _checkpointed):
            gradients = []
            for each in (sharded, copy.deepcopy(model)):
                each.zero_grad()
                take(each, x)
                gradients.append({name: whole(weight.grad) for name, weight in each.named_parameters()})
            torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2, msg=lambda m, t=take: f"{t}: {m}")
            assert not torch._C._distributed_c10d._get_work_registry_size()
        _refusals(sharded, x)


def skipped_backward():
    """It is an error on both ranks, after which they can go on."""
    model, x = Between(nn.GELU()), torch.randn(4, 8)
    for pin in (COLUMN_THEN_ROW, {"*": "S0"}):
        sharded = planned(model, x, {}, (2,), pin=pin, train=True).apply(model, device_mesh((2,)))
        loss = sharded(x).sum()
        with pytest.raises(tt.PlanError, match="Rank 0 began a backward pass, but rank 1"):
            sharded(x) if dist.get_rank() else loss.backward()
        for each in (sharded, reference := copy.deepcopy(model)):
            each(x).sum().backward()
        torch.testing.assert_close(whole(sharded.up.weight.grad), reference.up.weight.grad)


def other_outputs_on_each_rank():
    """Their gradients would be summed with each other's. A loss that multiplies one by 0 is right."""
    model, x, rank = TwoHeads(), torch.randn(2, 4, 8), dist.get_rank()
    plan = planned(model, x[0], {}, (2,), pin={"*": "R"}, train=True, per_rank_batch=True)
    sharded = plan.apply(model, device_mesh((2,)))
    for used in ([0], [1]), ([1], [0, 1]):
        outputs = sharded(x[rank])
        with pytest.raises(tt.PlanError, match="different backward passes"):
            sum(outputs[at].sum() for at in used[rank]).backward()
    sum(out.sum() * (at == rank) for at, out in enumerate(sharded(x[rank]))).backward()
    (sum(model(x[at])[at].sum() for at in range(2)) / 2).backward()
    torch.testing.assert_close(*([whole(w.grad) for w in each.parameters()] for each in (sharded, model)))
