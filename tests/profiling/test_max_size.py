import math
import random
import statistics

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.allocator import real_peak
from torchtailor.errors import InputError, TraceError
from torchtailor.profiling.size_search import largest_within
from torchtailor.report.verdict import fits


def mlp(device="meta"):
    return nn.Sequential(nn.Linear(64, 256, device=device), nn.ReLU(), nn.Linear(256, 8, device=device))


def rows(size):
    return (torch.empty(size, 64, device="meta"),), {}


def random_peak(generator, squared):
    """The higher of the optimizer's peak and backward's, in whole blocks."""
    weights = generator.randint(10**6, 10**10)
    each = weights * 10 ** generator.uniform(-3, 0)
    curvature = squared * each / generator.uniform(10, 5000)
    return lambda n: (
        math.ceil(max(5 * weights + 8 * n, 3 * weights + each * n + curvature * n * n) / 512) * 512
    )


@pytest.mark.parametrize("squared", [False, True])
def test_the_search_is_exact_in_a_handful_of_steps(squared):
    generator, steps = random.Random(0), []
    for _ in range(60):
        peak = random_peak(generator, squared)
        limit = int(peak(1) * 10 ** generator.uniform(0.01, 1.5))
        tried = []
        size = largest_within(limit, lambda n, peak=peak, tried=tried: tried.append(n) or peak(n), 1, peak(1))
        assert peak(size) <= limit < peak(size + 1)
        assert max(tried) <= 32 * size
        steps.append(len(tried))
    assert statistics.median(steps) <= 6 and max(steps) <= 12


def test_the_search_survives_any_rising_function():
    generator = random.Random(0)
    for _ in range(20):
        peaks = sorted(int(10 ** generator.uniform(3, 12)) for _ in range(2000))
        limit = generator.choice(peaks[1:-1])
        size = largest_within(limit, lambda n, peaks=peaks: peaks[n] if n < 2000 else math.inf, 1, peaks[1])
        assert peaks[size] <= limit < peaks[size + 1]


def test_the_size_really_fits_and_the_next_does_not():
    model = mlp("cpu")
    state = torch.get_rng_state()
    size = tt.max_size(model, lambda n: ((torch.randn(n, 64),), {}), budget="2MB", train=True)
    assert torch.equal(torch.get_rng_state(), state)
    within, beyond = (real_peak(model, (torch.randn(n, 64),), train=True) for n in (size, size + 1))
    assert within <= 2_000_000 < beyond


def test_without_a_budget_the_device_decides():
    small = tt.Device("small", memory="2GiB", like="t4")
    size = tt.max_size(mlp(), rows, device=small, train=True, optimizer="adamw")
    assert fits(tt.estimate(mlp(), *rows(size), device=small, train=True, optimizer="adamw"))
    assert not fits(tt.estimate(mlp(), *rows(int(1.25 * size)), device=small, train=True, optimizer="adamw"))


@pytest.mark.parametrize(
    "make", [lambda n: rows(n)[0][0], lambda n: rows(n)[0], lambda n: {"input": rows(n)[0][0]}]
)
def test_arguments_or_keywords_alone_do(make):
    assert tt.max_size(mlp(), make, budget=10**6) == tt.max_size(mlp(), rows, budget=10**6)


def test_too_small_a_budget_names_one_that_succeeds():
    with pytest.raises(tt.BudgetError, match="parameters") as raised:
        tt.max_size(mlp(), rows, budget=1000)
    assert tt.max_size(mlp(), rows, budget=raised.value.minimum) == 1


def test_sizes_too_small_to_run_are_skipped():
    def signal(length):
        return torch.empty(1, 64, length, device="meta")

    model = nn.Conv1d(64, 64, 11, device="meta")
    with pytest.raises(tt.BudgetError, match="Even size 11 ") as raised:
        tt.max_size(model, signal, budget=1)
    assert tt.max_size(model, signal, budget=raised.value.minimum) == 11


def test_a_models_own_limit_is_found_and_named():
    class Positions(nn.Module):
        def forward(self, x):
            return x + torch.ones(300, 64, device=x.device)[: len(x)]

    with pytest.warns(UserWarning, match="size 301 does not run"):
        assert tt.max_size(Positions(), rows, budget="1GiB") == 300


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("patch", "least", "largest"), [(4, 4, 700), (16, 16, 1008), (8, 32, 216)])
def test_a_model_that_takes_only_multiples(patch, least, largest):
    class Patches(nn.Module):
        def forward(self, x):
            return x.narrow(0, 0, least).sum() + x.view(-1, patch, 64).sin()

    budget = tt.estimate(Patches(), *rows(largest)).memory.peak + 100
    assert tt.max_size(Patches(), rows, budget=budget) == largest


@pytest.mark.parametrize(
    ("make_inputs", "options", "error", "complaint"),
    [
        (lambda n: rows(4), {}, InputError, "no largest size"),
        (rows(4), {}, InputError, "function"),
        (rows, {"budget": "min"}, InputError, "budget"),
        (rows, {"optimizer": "adam"}, InputError, "train=True"),
        (lambda n: torch.empty(n, 63), {}, TraceError, "63"),
    ],
)
def test_bad_arguments(make_inputs, options, error, complaint):
    with pytest.raises(error, match=complaint):
        tt.max_size(mlp(), make_inputs, **{"budget": "1GiB", **options})
