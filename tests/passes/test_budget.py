import pytest
import torch
from torch import nn

import torchtailor as tt
from torchtailor.passes.budget import limit_of, padded, required_bytes
from torchtailor.profiling import gpu_memory
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.step import make_step
from torchtailor.report.verdict import fits
from torchtailor.runtime.guards import step_key


class Masked(nn.Module):
    def forward(self, x, attention_mask=None, key_padding_mask=None):
        return x


def test_limits():
    step = make_step(nn.Linear(2, 2), torch.ones(2), device="h100")
    assert (limit_of("2 KiB", step), limit_of("min", step)) == (2048, None)
    assert 0.8 * step.device.memory < limit_of(None, step) < step.device.memory


def test_room_is_left_above_the_estimate():
    trace = trace_step(make_step(nn.Linear(64, 64), torch.ones(512, 64)))
    peak = max(trace.ledger.levels())
    assert peak < required_bytes(trace) < 1.01 * peak


def test_masks_hide_one_position_and_the_users_stay_as_they_were():
    ones, padding = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 3, dtype=torch.bool, device="meta")
    step = padded(make_step(Masked(), (torch.ones(2, 3), ones), {"key_padding_mask": padding}))
    assert step.args[1].tolist() == [[1, 1, 1], [1, 1, 0]] and ones.all()
    assert step.kwargs["key_padding_mask"].tolist() == [[False] * 3, [False, False, True]]


def test_keys_ignore_how_arguments_are_passed_but_not_modes():
    model, x = Masked(), torch.ones(2, 3)
    key = step_key(make_step(model, x))
    assert key == step_key(make_step(model, (), {"x": x.to("meta"), "attention_mask": None}))
    assert step_key(make_step(model, torch.ones(1, 6))).growth_from(key) == 2
    for other in (
        make_step(model, x.double()),
        make_step(model, x, train=True),
        make_step(model, (x, x + 1)),
    ):
        assert step_key(other).family != key.family


@pytest.mark.parametrize(
    ("verb", "train", "memory"), [(tt.chunk, False, "1170MiB"), (tt.checkpoint, True, "2420MiB")]
)
def test_a_default_budget_is_lowered_until_the_allocator_has_room(verb, train, memory, monkeypatch):
    # Far from the edge on both sides, since the real gaps differ between releases of torch.
    monkeypatch.setitem(gpu_memory._FRAGMENTATION, False, -0.1)
    monkeypatch.setattr(gpu_memory, "_IF_GAPS_ARE_WORSE", (0.99, 0.6))
    with torch.device("meta"):
        widths = (2000, 3000, 1000, 4000)
        blocks = (nn.Sequential(nn.Linear(256, n), nn.GELU(), nn.Linear(n, 256)) for n in widths)
        model, x = nn.Sequential(*blocks), torch.empty(20_000, 256)
    device = tt.Device("small", memory=memory, like="t4")
    as_usual = verb(model, x, train=train, device=device, budget=gpu_memory.largest_budget(device))
    plan = verb(model, x, train=train, device=device)
    assert not fits(as_usual.after) and fits(plan.after) and plan.budget < as_usual.budget
