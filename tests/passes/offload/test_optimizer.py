"""Gradients and optimizer state on disk, against the allocator and the unchanged optimizer."""

import copy
import errno
import functools
import gc
import io
import os
import sys
from unittest import mock

import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchtailor as tt
from support.allocator import peak_since_birth
from support.offloading import assert_same, batch, stack, train, weight_bytes
from torchtailor._torch.storage import is_offloaded
from torchtailor.passes import mapped_files
from torchtailor.passes.offload.heap import note_freed
from torchtailor.runtime.coverage import BudgetWarning

pytestmark = pytest.mark.filterwarnings("error")
WEIGHTS = weight_bytes(stack())
X = batch()


@functools.cache
def plan_for(share=1.5, optimizer="adamw", accumulate=1):
    budget = int(share * WEIGHTS)
    return tt.fit(
        stack(), X, train=True, optimizer=optimizer, accumulate=accumulate, budget=budget, offload="disk"
    )


def pair(make=torch.optim.AdamW, plan=None):
    plan, reference = plan or plan_for(), stack()
    fitted = plan.apply(stack())
    return (fitted, plan.wrap(make(fitted.parameters()))), (reference, make(reference.parameters()))


@pytest.mark.parametrize(("share", "accumulate"), [(3, 1), (1.5, 1), (1.5, 2), (0.6, 2)])
def test_adamw_trains_within_the_budget_to_the_same_weights(share, accumulate, transport):
    plan = plan_for(share, accumulate=accumulate)

    def prepare():
        fitted, x = plan.apply(stack()), batch()
        optimizer = plan.wrap(torch.optim.AdamW(fitted.parameters()))
        return lambda: train(fitted, optimizer, x, 1, accumulate=accumulate, clip=0.1)

    assert peak_since_birth(prepare) == pytest.approx(plan.after.memory.peak, rel=0.001)
    assert bool(plan.offloaded_state.weights) == (share < 1) and bool(plan.offloaded_state.kept) == (
        share > 2
    )
    ours, theirs = pair(plan=plan)
    assert train(*ours, X, accumulate=accumulate, clip=0.1) == train(
        *theirs, X, accumulate=accumulate, clip=0.1
    )
    assert_same(ours[1].state_dict()["state"], theirs[1].state_dict()["state"])
    assert_same(ours[0](X), theirs[0](X))


class Counting(torch.optim.Optimizer):
    """It counts steps in its groups and on itself, as apex's optimizers and timm's do."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for weight in (each for each in group["params"] if each.grad is not None):
                weight.data -= self.change(weight) * group["lr"] / (group["step"] + self.calls)

    def change(self, weight):
        return weight.grad


class Normalising(Counting):
    def change(self, weight):
        every = (
            each.grad for group in self.param_groups for each in group["params"] if each.grad is not None
        )
        return weight.grad / nn.utils.get_total_norm(every)


def named(module, name, **options):
    return lambda weights: getattr(pytest.importorskip(module), name)(weights, **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
        functools.partial(torch.optim.AdamW, fused=True),
        torch.optim.Adagrad,
        torch.optim.Adafactor,
        lambda weights: torch.optim.Muon([w for w in weights if w.dim() == 2]),
        Counting,
        named("bitsandbytes.optim", "AdamW8bit"),
        named("transformers.optimization", "Adafactor"),
    ],
)
@pytest.mark.parametrize("transport", ["mapped", "copied"], indirect=True)
def test_any_optimizer_that_treats_each_parameter_alone(make, transport):
    ours, theirs = pair(make, plan_for(0.6, accumulate=2))
    assert train(*ours, X) == train(*theirs, X)
    assert_same(ours[0].state_dict(), theirs[0].state_dict())


@pytest.mark.parametrize("make", [Normalising, torch.optim.LBFGS])
def test_any_other_is_refused(make):
    with pytest.raises(tt.PlanError, match="depends on the others"):
        pair(make)


def test_a_plan_that_leaves_it_alone_returns_it_unchanged():
    optimizer = torch.optim.LBFGS((model := stack()).parameters())
    before = dict(vars(optimizer))
    for verb, options in ((tt.fit, {"offload": "disk"}), (tt.fit, {}), (tt.checkpoint, {})):
        assert verb(model, X, train=True, budget="1GiB", **options).wrap(optimizer) is optimizer
    assert vars(optimizer) == before


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers_hooks_and_closures(scheduler_first):
    outcomes = []
    for plan in (plan_for(), None):
        model, calls = plan.apply(stack()) if plan else stack(), []
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = functools.partial(torch.optim.lr_scheduler.OneCycleLR, optimizer, 0.01, total_steps=9)
        scheduler = schedule() if scheduler_first else None
        assert not plan or plan.wrap(optimizer) is optimizer
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        losses = train(model, optimizer, X, scheduler=scheduler or schedule())
        last = optimizer.step(lambda model=model: [loss := model(X).sum(), loss.backward()][0])
        outcomes.append((losses, last, len(calls), model.state_dict()))
    assert_same(*outcomes)


def test_resuming(transport):
    (fitted, optimizer), theirs = pair()
    train(fitted, optimizer, X, 2)
    torch.save((fitted.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    (resumed, optimizer), _ = pair()
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    resumed.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert is_offloaded(optimizer.state[resumed[0].up.weight]["exp_avg"].untyped_storage())
    assert train(resumed, optimizer, X, 2) == train(*theirs, X, 4)[2:]


def scaled_and_unscaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(X).sum()).backward()
    scaler.unscale_(optimizer)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.01, norm_type="inf"),
        lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.01),
        lambda model, _: [w.grad.data.view(-1)[::2].clamp_(0) for w in model.parameters()],
        lambda model, _: [setattr(w.grad, "data", w.grad.data / 3) for w in model.parameters()],
        lambda model, _: [setattr(w, "grad", w.grad / 3) for w in model.parameters()],
        lambda model, _: torch._foreach_mul_([w.grad for w in model.parameters()], 3),
        lambda model, optimizer: [optimizer.zero_grad(set_to_none=False), model(X).std().backward()],
        lambda model, _: checkpoint(model, X.clone().requires_grad_(), use_reentrant=True).sum().backward(),
        scaled_and_unscaled,
    ],
)
@pytest.mark.filterwarnings("ignore::torchtailor.runtime.coverage.BudgetWarning")
def test_whatever_is_done_to_a_gradient_takes_effect(use, transport):
    outcomes = []
    for model, optimizer in pair():
        model(X).sum().backward()
        use(model, optimizer)
        gradients = [w.grad for w in model.parameters()]
        kept = copy.deepcopy(gradients), gradients[2].numpy().tolist(), gradients[2].tolist()
        optimizer.step()
        outcomes.append((kept, model.state_dict()))
    assert_same(*outcomes)


def test_an_optimizer_that_was_not_wrapped_warns_and_is_right():
    fitted, theirs = plan_for().apply(stack()), pair()[1]
    with pytest.warns(BudgetWarning, match="plan.wrap") as caught:
        assert train(fitted, torch.optim.AdamW(fitted.parameters()), X) == train(*theirs, X)
    assert len(caught) == 1


def test_the_original_model_trains_as_it_did():
    plan_for().apply(model := stack())(X).sum().backward()
    model.zero_grad()
    assert train(model, torch.optim.AdamW(model.parameters()), X) == train(*pair()[1], X)
    model(X).sum().backward()
    assert all(type(weight.grad) is torch.Tensor for weight in model.parameters())


@pytest.mark.parametrize(("earlier_steps", "failing_copy"), [(0, 1), (0, 20), (1, 7), (1, 22)])
def test_a_full_disk_in_mid_step_loses_nothing(earlier_steps, failing_copy, monkeypatch, transport):
    ours, theirs = pair(plan=plan_for(0.6, accumulate=2))
    for model, optimizer in (ours, theirs):
        train(model, optimizer, X, earlier_steps)
        model(X).sum().backward()
    left = iter(range(failing_copy))

    def failing(proceed):
        def method(*args, **kwargs):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            proceed(*args, **kwargs)

        return method

    with monkeypatch.context() as patch:
        for name in ("transfer", "populate"):
            patch.setattr(mapped_files.Extent, name, failing(getattr(mapped_files.Extent, name)))
        with pytest.raises(tt.PlanError, match="No space left"):
            ours[1].step()
    for _, optimizer in (ours, theirs):
        optimizer.step()  # ours takes up where it failed
        optimizer.zero_grad()
    assert train(*ours, X) == train(*theirs, X)


def test_a_functions_optimizers_are_wrapped_by_apply():
    def job():
        model = stack()
        state = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters()))}
        return lambda x: [
            model(x).sum().backward(),
            nn.utils.clip_grad_norm_(model.parameters(), 1),
            optimizer.step(),
            optimizer.zero_grad(),
        ][1], state

    step, state = job()
    plan = tt.fit(step, X, state=state, train=True, budget=int(1.5 * WEIGHTS), offload="disk")

    def prepare():
        (step, state), x = job(), batch()
        plan.apply(state)
        return lambda: step(x)

    assert peak_since_birth(prepare) == pytest.approx(plan.after.memory.peak, rel=0.001)
    assert plan.verify(step, X, state=state).peak <= plan.budget
    plan.apply(state)
    reference = job()[0]
    assert_same([step(X) for _ in range(3)], [reference(X) for _ in range(3)])
    plan.remove(state)
    assert "step" not in vars(state["optimizer"])
    assert_same(step(X), reference(X))


def test_a_step_that_is_given_up_does_not_make_the_next_skip_anything():
    ours, theirs = pair(torch.optim.SGD)
    ours[0](X).sum().backward()
    turns, own = iter(range(5)), torch.optim.SGD._init_group

    def interrupted(*args):
        if next(turns, None) is None:
            raise KeyboardInterrupt
        return own(*args)

    with mock.patch.object(torch.optim.SGD, "_init_group", interrupted), pytest.raises(KeyboardInterrupt):
        ours[1].step()
    theirs[0].load_state_dict(ours[0].state_dict())
    ours[1].zero_grad(set_to_none=False)
    assert train(*ours, X) == train(*theirs, X)


def test_a_replaced_step_is_not_dropped_and_a_subclass_runs_its_hooks_once():
    optimizer = torch.optim.AdamW(stack().parameters())
    optimizer.step = functools.partial(optimizer.step)
    with pytest.raises(tt.PlanError, match="has been replaced"):
        plan_for().wrap(optimizer)

    class Logging(torch.optim.AdamW):
        def step(self):
            super().step()

    (fitted, optimizer), _ = pair(Logging)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    train(fitted, optimizer, X)
    assert len(calls) == 3


def test_another_optimizer_than_the_planned_one_warns():
    with pytest.warns(BudgetWarning, match="the plan counts on"):
        train(*pair(functools.partial(torch.optim.AdamW, amsgrad=True))[0], X, 1)
    with pytest.warns(BudgetWarning, match="none of the fitted model's"):
        train(plan_for().apply(stack()), plan_for().wrap(torch.optim.AdamW(stack().parameters())), X, 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_cannot_change_its_parents_weights():
    fitted = plan_for(0.6, accumulate=2).apply(stack())
    if not (child := os.fork()):
        try:
            for weight in fitted.parameters():
                weight.detach().numpy().fill(0)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert_same(fitted.state_dict(), stack().state_dict())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep a file's pages mapped")
def test_resident_memory_in_training():
    def build():
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(40)))

    x, process, seen = torch.ones(4, 1024), psutil.Process(), []
    with torch.device("meta"):
        most = int(1.5 * weight_bytes(blank := build()))
    # A budget bounds tensors. The heap also keeps some freed ones resident, as many as its history has it.
    plan = tt.fit(blank, x, train=True, optimizer="adamw", budget=most - (32 << 20), offload="disk")

    class Watched(torch.optim.AdamW):
        def step(self):
            super().step()
            seen.append(process.memory_info().rss)

    train(small := build()[:1], Watched(small.parameters()), x, 1)  # the kernels' own code and buffers
    gc.collect()
    note_freed(1 << 30)
    before, fitted = process.memory_info().rss, plan.apply(build())
    optimizer = plan.wrap(Watched(fitted.parameters()))
    seen.clear()
    train(fitted, optimizer, x, 2, clip=1)
    assert max(seen) - before < most
