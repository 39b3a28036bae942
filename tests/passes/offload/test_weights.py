"""Weights on disk, against the allocator, the process's resident memory and the unchanged model."""

import copy
import functools
import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional

import torchtailor as tt
from support.allocator import peak_since_birth
from support.offloading import WIDTH, assert_same, batch, stack, weight_bytes
from torchtailor._torch.storage import is_offloaded

pytestmark = pytest.mark.filterwarnings("error::torchtailor.runtime.coverage.BudgetWarning")
WEIGHTS = weight_bytes(stack())


def away(model):
    return sum(w.nbytes for w in model.parameters() if is_offloaded(w.untyped_storage()))


def gradients(model, x):
    return torch.autograd.grad(model(x).square().mean(), [w for w in model.parameters() if w.requires_grad])


@pytest.fixture(scope="module")
def eighth():
    return tt.fit(stack(), batch(), budget=WEIGHTS // 8, offload="disk")


@torch.no_grad()
def test_inference_in_an_eighth_of_the_weights(eighth, transport):
    def prepare():
        fitted, x = eighth.apply(stack()).eval(), batch()
        return lambda: fitted(x)

    assert peak_since_birth(prepare) == eighth.after.memory.peak <= WEIGHTS // 8
    assert_same(prepare()(), stack()(batch()))


@pytest.mark.parametrize("share", [0.25, 0.5, 0.75])
def test_no_more_leaves_than_must(share):
    plan = tt.fit(stack(), batch(), budget=int(share * WEIGHTS), offload="disk")
    one_layer = 2 * WIDTH * WIDTH * 4
    assert plan.budget - 1.1 * one_layer < plan.after.memory.peak <= plan.budget
    assert away(plan.apply(stack())) == plan.after.memory.offloaded
    assert "of weights" in str(plan) and "A step moves" in str(plan)


def frozen():
    model = stack().requires_grad_(False)
    for block in model:
        block.norm.requires_grad_()
    return model


@functools.cache
def frozen_plan(autocast):
    return tt.fit(
        frozen(), batch(256), train=True, autocast=autocast, budget=int(1.2 * WEIGHTS), offload="disk"
    )


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_backward_fetches_frozen_weights_again(transport, autocast):
    x, plan = batch(256), frozen_plan(autocast)
    assert plan.offloaded_state.weights and plan.recomputation.blocks

    def step(model):
        with torch.autocast("cpu", autocast, enabled=bool(autocast)):
            loss = model(x).sum()
        return torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])

    def prepare():
        fitted = plan.apply(frozen())
        return lambda: step(fitted)

    assert peak_since_birth(prepare) + x.nbytes <= plan.budget
    torch.testing.assert_close(
        prepare()(), step(frozen()), rtol=0.02 if autocast else 1e-4, atol=1 if autocast else 1e-3
    )


class Habits(nn.Module):
    """It uses its weights in all the ways that a schedule by module might overlook."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(64, WIDTH), nn.Linear(WIDTH, 64, bias=False)
        self.head.weight = self.embed.weight
        self.attention = nn.MultiheadAttention(
            WIDTH, 2, batch_first=True
        )  # it reads `out_proj.weight` itself
        self.hooked = nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))
        self.clamped, self.twice, self.idle = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.listed = nn.ParameterList([torch.randn(WIDTH, WIDTH) / WIDTH])
        self.body = stack(4)

    def forward(self, tokens):
        x = self.twice(self.embed(tokens))
        self.clamped.weight.data.mul_(0.9)
        x = self.body(self.clamped(self.hooked(self.attention(x, x, x)[0])))
        return self.head(self.twice(functional.linear(x, self.listed[0])))


def test_weights_that_are_tied_written_or_read_from_outside(transport):
    tokens, reference = torch.arange(8).view(2, 4), Habits()
    plan = tt.fit(Habits(), tokens, train=True, budget="min", offload="disk")
    fitted = plan.apply(Habits())
    kept = {
        name
        for name, w in fitted.named_parameters()
        if w.dim() == 2 and not is_offloaded(w.untyped_storage())
    }
    assert kept == {"clamped.weight", "hooked.weight_orig"}
    for _ in range(2):
        for model in (fitted, reference):
            model.zero_grad()
            model(tokens).sum().backward()
        assert_same([w.grad for w in fitted.parameters()], [w.grad for w in reference.parameters()])
    assert_same(fitted.idle(torch.ones(WIDTH)), reference.idle(torch.ones(WIDTH)))


@pytest.mark.parametrize("transport", ["mapped", "copied"], indirect=True)
@torch.no_grad()
def test_offloaded_weights_are_tensors_like_any_other(eighth, transport):
    model, reference, x = stack(), stack(), batch()
    fitted = eighth.apply(model).eval()
    assert_same(model(x), reference(x))
    for each in (fitted, reference):
        each[1].up.weight.data.add_(1)
        each.load_state_dict({name: 2 * value for name, value in each.state_dict().items()})
    for each in (fitted, copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        assert_same(each(x), reference(x))
        assert_same(each.state_dict(), reference.state_dict())
        assert away(each) == eighth.after.memory.offloaded
    assert_same(fitted.bfloat16()(x.bfloat16()), reference.bfloat16()(x.bfloat16()))


@torch.no_grad()
def test_remove_and_verify_bring_them_back(eighth, transport):
    model = eighth.apply(stack(), inplace=True)
    assert away(model)
    eighth.remove(model)
    assert not away(model)
    assert_same(model.state_dict(), stack().state_dict())
    if transport != "unreadable":
        assert eighth.verify(model, batch()).peak == eighth.after.memory.peak
        assert not away(model)


def test_an_array_that_views_a_weight_stays_valid(eighth):
    array = (model := stack())[0].up.weight.detach().numpy()
    eighth.apply(model)
    [torch.full((2 * WIDTH, WIDTH), torch.nan) for _ in range(8)]
    assert_same(torch.from_numpy(array), stack()[0].up.weight.detach())


def test_threads_share_one_model(eighth, transport):
    fitted, reference = eighth.apply(stack()).eval(), stack()
    inputs = [torch.randn(2, 4, WIDTH) for _ in range(24)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.inference_mode()(fitted), inputs))
    assert_same(found, [reference(x).detach() for x in inputs])


@torch.no_grad()
def test_larger_inputs_offload_more_and_smaller_ones_get_it_back(transport):
    plan = tt.fit(stack(), batch(), budget=WEIGHTS // 2, offload="disk")
    fitted, first = plan.apply(stack()).eval(), plan.after.memory.offloaded
    assert_same(fitted(batch(128)), stack()(batch(128)))
    assert away(fitted) > first
    assert_same(fitted(batch()), stack()(batch()))
    assert away(fitted) == first


def test_an_error_in_forward_or_backward_leaves_nothing_behind(transport):
    plan = tt.fit(stack(), batch(), train=True, budget=int(1.3 * WEIGHTS), offload="disk")
    fitted, reference = plan.apply(stack()), stack()

    def fail(*_):
        raise ValueError

    for register in (fitted[4].register_forward_hook, fitted[4].up.weight.register_hook):
        with register(fail), pytest.raises(Exception):  # noqa: B017 (planning again meets it too)
            fitted(batch()).sum().backward()
        gc.collect()
        assert not any(
            w.untyped_storage()._torchtailor_movable.is_here
            for w in fitted.parameters()
            if is_offloaded(w.untyped_storage())
        )
    assert_same(gradients(fitted, batch()), gradients(reference, batch()))


def test_an_estimate_or_a_profiler_of_the_fitted_model_sees_what_is_away(eighth):
    fitted, x = eighth.apply(stack()).eval(), batch()
    assert tt.estimate(fitted, x).memory.peak == eighth.after.memory.peak
    with tt.Profiler(fitted) as profiler, torch.no_grad():
        fitted(x)
    assert profiler.profile.memory.peak == pytest.approx(eighth.after.memory.peak, rel=0.03)


def test_a_budget_error_says_what_offloading_would_reach():
    with pytest.raises(tt.BudgetError, match=r'offload="disk": about .*, which fits'):
        tt.fit(stack(), batch(), budget=WEIGHTS // 8)
    with pytest.raises(tt.BudgetError) as caught:
        tt.fit(stack(), batch(), budget=WEIGHTS // 8, offload="disk", offload_budget=WEIGHTS // 2)
    least = tt.fit(stack(), batch(), budget=caught.value.minimum, offload="disk", offload_budget=WEIGHTS // 2)
    assert 0 < least.after.memory.offloaded <= WEIGHTS // 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep a file's pages mapped")
@torch.no_grad()
def test_resident_memory_follows_the_schedule():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
    x, weights, process, seen = torch.ones(4, 1024), weight_bytes(model), psutil.Process(), []
    for layer in model:
        layer.register_forward_pre_hook(lambda *_: seen.append(process.memory_info().shared))
    plan = tt.fit(model, x, budget=weights // 8, offload="disk")
    fitted = plan.apply(model.to_empty(device="cpu")).eval()
    seen.clear()
    before = process.memory_info().shared  # the pages of files
    fitted(x)
    assert max(seen) - before < weights // 8


@torch.no_grad()
def test_state_is_saved_and_loaded_wherever_it_rests(eighth, transport):
    fitted, doubled = eighth.apply(stack()), {name: 2 * value for name, value in stack().state_dict().items()}
    fitted.load_state_dict(doubled)
    assert_same(fitted.state_dict(), doubled)
    assert away(fitted) == eighth.after.memory.offloaded


@pytest.mark.parametrize("transport", ["mapped", "copied"], indirect=True)
def test_a_call_between_forward_and_backward_takes_no_weight_back(transport):
    plan = tt.fit(stack(), batch(), train=True, budget=int(1.9 * WEIGHTS), offload="disk")
    loss = (fitted := plan.apply(stack()))(x := batch(192)).square().mean()
    before = away(fitted)
    assert before > plan.after.memory.offloaded
    with torch.no_grad():
        fitted(batch())
    assert away(fitted) >= before
    torch.testing.assert_close(torch.autograd.grad(loss, list(fitted.parameters())), gradients(stack(), x))
