import copy
import os
import random

import numpy as np
import pytest
import torch
from torch import nn

import torchtailor as tt
from support.allocator import real_peak
from support.watching import Function, macs_by_module, mlp, process_state, sleeper
from support.zoo import ZOO, gpt2
from torchtailor.profiling import room
from torchtailor.report.sections import MEMORY_KINDS

X = torch.ones(4, 6)
QUICK = ("vit", "llama", "mixtral", "lstm", "transformer_encoder")


@pytest.mark.parametrize(
    "step", [{}, {"train": True, "optimizer": torch.optim.AdamW}], ids=["inference", "adamw"]
)
@pytest.mark.parametrize("name", ZOO if os.environ.get("TORCHTAILOR_SLOW") else QUICK)
def test_counts_equal_the_estimates_and_the_peak_the_allocators(name, step):
    model, args, kwargs = ZOO[name]()
    measured = tt.measure(model, args, kwargs, warmup=0, repeat=1, **step)
    estimated = tt.estimate(model, args, kwargs, **step)
    assert macs_by_module(measured) == macs_by_module(estimated)
    assert (measured.flops, measured.memory.saved) == (estimated.flops, estimated.memory.saved)
    assert measured.memory.peak == pytest.approx(real_peak(model, args, kwargs, **step), rel=0.005)
    assert sum(getattr(measured.memory, kind) for kind in MEMORY_KINDS) == measured.memory.peak


def test_attention_counts_the_same_on_the_tenth_run():
    model = Function(lambda _, q, k: nn.functional.scaled_dot_product_attention(q, k, k))
    inputs = torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8)
    assert [tt.measure(model, inputs, repeat=1).macs.total for _ in range(10)] == [3360] * 10


def test_the_peak_sees_scratch_that_no_rule_knows():
    @torch.library.custom_op("measured::hungry", mutates_args=())
    def hungry(x: torch.Tensor) -> torch.Tensor:
        return x + torch.zeros(250_000)[0]

    memory = tt.measure(Function(lambda _, x: hungry(x)), X).memory
    assert (memory.peak, memory.temporary) == (1_000_000 + 2 * 96, 1_000_000)


def test_the_median_ignores_warm_up_and_an_outlier():
    model = nn.Sequential(nn.Linear(6, 6), Function(lambda _, x: sleeper(next(naps))(x)))
    naps = iter([0, 0.6, 0.02, 0.4, 0.02, 0.02, 0.02])  # the estimate's, a warm-up, three timed, two more
    profile = tt.measure(model, X)
    timing = profile.measurement
    assert 0.02 <= timing.fastest <= timing.seconds == profile.seconds.total < 0.2
    assert 0.4 <= timing.slowest < 0.6
    assert profile.modules["1"].seconds.forward > 0.5 * profile.seconds.forward
    assert (timing.steps, timing.samples) == (3, 4)


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.layer, self.norm, self.frozen = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout()
        self.register_buffer("observed", torch.zeros(1))
        self.register_buffer("swapped", torch.zeros(2))
        self.history, self.fails_at = {"calls": []}, fails_at

    def forward(self, x, cache):
        self.history["calls"].append(random.random() + np.random.rand())
        self.observed.resize_(5).fill_(1)
        self.swapped.data = torch.ones(3)
        self.last = x.add_(1)
        cache.append(x)
        if len(cache) > 1 or len(self.history["calls"]) == self.fails_at:
            raise ValueError("out of luck")
        return nn.functional.dropout(self.norm(self.layer(x)))


@pytest.mark.parametrize("fails_at", [None, 3])
def test_everything_is_put_back(fails_at):
    model, x, cache = Restless(fails_at), X.clone(), []
    model.frozen.eval()
    model.layer.bias.grad = gradient = torch.ones(6)
    scale = torch.ones((), requires_grad=True)
    pending = (model.layer.weight**2).sum()
    state = copy.deepcopy(model.state_dict())
    before = (
        process_state(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    step = {"train": True, "optimizer": "adamw", "loss": lambda y: (scale * y * y).sum()}
    if fails_at:
        with pytest.raises(
            tt.TailorError, match=r"failed in the model \(Restless\): ValueError: out of luck"
        ):
            tt.measure(model, (x, cache), **step)
    else:
        tt.measure(model, (x, cache), **step)
    assert before == (
        process_state(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.layer.bias.grad is gradient
    assert (gradient.tolist(), model.layer.weight.grad, scale.grad) == ([1] * 6, None, None)
    assert (model.training, model.frozen.training, model.history, cache) == (True, False, {"calls": []}, [])
    assert torch.equal(x, X)
    assert not hasattr(model, "last")
    pending.backward()  # a graph from before is still valid


def test_inputs_with_a_history_lazy_modules_and_the_callers_modes():
    source = torch.ones(4, 6, requires_grad=True)
    model = nn.Sequential(nn.LazyLinear(8))
    with torch.no_grad(), torch.autocast("cpu"):
        with torch.enable_grad():
            x = source.exp()
        profile = tt.measure(model, x, train=True, accumulate=2)
    assert (profile.macs.forward, profile.macs.backward, profile.params) == (384, 768, 56)
    assert {op.dtype for op in profile.ops} == {"float32"}
    assert source.grad is None
    assert nn.parameter.is_lazy(model[0].weight)


def test_a_cache_is_rewound_between_runs():
    model, _, kwargs = gpt2()
    ids = kwargs["input_ids"]
    with torch.no_grad():
        cache = model.eval()(ids[:, :8]).past_key_values
    inputs = {"input_ids": ids[:, 8:9], "past_key_values": cache}
    assert tt.measure(model, (), inputs).macs == tt.estimate(model, (), inputs).macs
    assert cache.get_seq_length() == 8


def test_a_cache_that_the_step_replaces_is_held_once():
    def extend(_, cache):
        for index in range(4):
            cache[index] = torch.cat([cache[index], torch.ones(1)])

    cache = [torch.ones(1000) for _ in range(4)]
    assert tt.measure(Function(extend), (cache,)).memory.peak == 4000 + 4 * 4004 + 4
    assert [len(keys) for keys in cache] == [1000] * 4


def test_a_model_that_branches_on_its_values_is_measured():
    model = Function(lambda self, x: self.layer(x) if self.layer(x).sum() < 1e9 else x, layer=mlp())
    assert tt.measure(model, X).macs.forward == 2 * 288


def test_a_run_that_cannot_fit_is_refused_before_it_starts(monkeypatch):
    with pytest.raises(tt.BudgetError, match=r"estimated to peak at 4\.00 TiB"):
        tt.measure(Function(lambda _, x: x[:, None] * x), torch.ones(2**20))
    monkeypatch.setattr(room, "free_bytes", lambda place: 500)
    with pytest.raises(tt.BudgetError, match="500 B is free"):
        tt.measure(mlp(), X)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((mlp().to("meta"), X), {}, "real weights"),
        ((mlp(), X.to("meta")), {}, "real inputs"),
        ((mlp(), X), {"repeat": 0}, "repeat must be"),
        ((mlp(), X), {"warmup": 1.5}, "warmup must be"),
        ((mlp(), X), {"device": "h100"}, "The model is on cpu"),
        ((mlp(), X), {"device": "cuda"}, "The model is on cpu"),
        ((mlp(), X.T), {}, r"module '0' \(Linear\)"),
    ],
)
def test_bad_input_is_explained(arguments, options, message):
    with pytest.raises(tt.TailorError, match=message):
        tt.measure(*arguments, **options)
