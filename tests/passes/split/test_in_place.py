import copy

import pytest
import torch
from torch import fx, nn

import torchtailor as tt
from torchtailor.errors import SplitWarning


def test_a_split_applies_in_place_and_comes_off():
    model, x = (
        nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 2)).eval(),
        torch.randn(3, 4),
    )
    expected, seen, ran = model(x), [], []

    def backend(part, inputs):
        return lambda *args: ran.append(1) or part(*args)

    plan = tt.split(model, x, supports=lambda node: "tanh" not in str(node.target), backend=backend)
    model.register_forward_hook(lambda _, args, output: seen.append(output))
    assert plan.apply(model, inplace=True) is model
    ran.clear()
    torch.testing.assert_close(model(x), expected)
    assert (len(ran), len(seen)) == (2, 1)
    with pytest.raises(tt.PlanError, match="mode"):
        model.train()(x)
    with pytest.raises(tt.PlanError, match="already"):
        plan.apply(model.eval(), inplace=True)
    plan.remove(model)
    torch.testing.assert_close(model(x), expected)
    assert len(ran) == 2
    with pytest.raises(tt.PlanError, match="not been applied"):
        plan.remove(model)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout()
        self.gain, self.mask, self.shifts = 2.0, torch.ones(4), [torch.ones(4)]

    def forward(self, x):
        return self.drop(self.linear(x)) * self.gain * self.mask + self.shifts[0]


class Branching(nn.Sequential):
    def forward(self, x):
        return self[0](x if x.sum() > 0 else -x)


@pytest.mark.parametrize("has_pieces", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda scaled: setattr(scaled, "gain", 3.0),
        lambda scaled: setattr(scaled, "linear", nn.Linear(4, 4).eval()),
        lambda scaled: setattr(scaled, "mask", torch.zeros(4)),
        lambda scaled: scaled.shifts.__setitem__(0, torch.zeros(4)),
        lambda scaled: scaled.drop.train(),
        lambda scaled: scaled.linear.register_forward_hook(lambda module, args, output: output * 2),
    ],
)
def test_a_model_that_changes_afterwards_runs_its_own_code(change, has_pieces):
    scaled, x = Scaled(), torch.ones(3, 4)
    model = (Branching(scaled) if has_pieces else scaled).eval()
    plan = tt.split(model, x, backend="cpu")
    plan.apply(model, inplace=True)
    change(scaled)
    with pytest.warns(SplitWarning, match="runs in PyTorch"), torch.random.fork_rng():
        found = model(x)
    plan.remove(model)
    torch.testing.assert_close(found, model(x))


@pytest.mark.filterwarnings("error::torchtailor.errors.SplitWarning")
@pytest.mark.parametrize("prepare", [lambda model: model, fx.symbolic_trace])
def test_copies_and_a_mode_that_does_not_matter_keep_the_parts(prepare):
    model, x = prepare(nn.Sequential(nn.Linear(4, 4), nn.Tanh())).eval(), torch.ones(3, 4)
    expected = model(x)
    tt.split(model, x).apply(model, inplace=True)
    for module in (model, copy.deepcopy(model).train()):
        torch.testing.assert_close(module(x), expected)


def test_state_that_the_split_would_not_see_is_refused():
    class Summing(nn.Module):
        total = None

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    model, x = Summing(), torch.ones(2)
    model.total = torch.zeros(2)
    tt.split(model, x).apply(model, inplace=True)
    assert [model(x)[0].item() for _ in range(2)] == [2, 4]
    model.total = torch.zeros(2)
    with pytest.raises(tt.PlanError, match="keeps state"):
        model(x)
