"""Bad arguments and failing models each give one clear message."""

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.models import Custom, mlp

X = torch.ones(2, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gpt2"}, "must be a torch.nn.Module"),
        ({"args": {"x": X}}, "use kwargs="),
        ({"kwargs": X}, "kwargs must be a dict"),
        ({"args": ()}, "missing 1 required positional argument"),
        ({"optimizer": "adam"}, "Add train=True"),
        ({"train": True, "optimizer": "adamv"}, "Did you mean"),
        ({"train": True, "optimizer": "lbfgs"}, "LBFGS"),
        ({"train": True, "optimizer": torch.optim.SGD([torch.ones(1)])}, "lambda parameters"),
        ({"train": True, "optimizer": lambda parameters: None}, "must return an optimizer"),
        ({"train": True, "accumulate": 0}, "at least 1"),
        ({"train": True, "accumulate": 1.5}, "whole number"),
        ({"train": True, "loss": "mse"}, "must be a function"),
        ({"train": True, "loss": lambda output: output}, r"one element.*\[2, 64\]"),
        ({"train": True, "loss": lambda output: output.view(7)}, "aten.view failed in the loss"),
        ({"train": True, "model": mlp().requires_grad_(False)}, "nothing to train"),
        ({"train": True, "model": Custom(lambda self, x: x.long())}, "no floating-point tensor"),
        ({"autocast": True}, "autocast must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tt.TailorError, match=message):
        tt.estimate(**{"model": mlp(), "args": X, **options})


def test_a_wrong_shape_names_the_op_the_module_and_the_line():
    model = Custom(lambda self, x: self.body(x), body=mlp())
    with pytest.raises(tt.TailorError) as caught:
        tt.estimate(model, torch.ones(2, 63))
    for part in ("aten.addmm", "module 'body.0' (Linear)", "63", "64", "test_step.py", "self.body(x)"):
        assert part in str(caught.value)


def test_a_wrong_dtype_fails_as_a_real_run_would():
    with pytest.raises(tt.TailorError, match="dtype"):
        tt.estimate(mlp().bfloat16(), X)


def test_overwriting_what_backward_needs_fails_as_a_real_run_would():
    model = nn.Sequential(nn.Linear(64, 4), nn.Sigmoid(), nn.ReLU(inplace=True))
    with pytest.raises(tt.TailorError, match="inplace operation"):
        tt.estimate(model, X, train=True)


def test_a_loop_without_end_is_stopped(monkeypatch):
    def forever(self, x):
        while True:
            x = x + 1

    monkeypatch.setattr("torchtailor.trace.ghosts.MOST_OPS", 1000)
    with pytest.raises(tt.TailorError, match="more than 1,000 ops"):
        tt.estimate(Custom(forever), X)


def test_the_default_loss_prefers_the_outputs_own():
    def forward(self, x):
        return {"loss": self.trained(x).mean(), "extra": self.ignored(x)}

    modules = tt.estimate(Custom(forward, trained=mlp(), ignored=mlp()), X, train=True).modules
    assert modules["ignored"].macs.backward == 0 < modules["trained"].macs.backward


def test_a_custom_op_without_a_fake_kernel_is_tried_on_zeros():
    @torch.library.custom_op("tailor_step_test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x[:, :32].clone()

    profile = tt.estimate(Custom(lambda self, x: self.layer(halve(x)), layer=nn.Linear(32, 3)), X)
    assert (profile.macs.forward, profile.uncounted) == (2 * 32 * 3, ("tailor_step_test.halve",))
    assert "zeros" in profile.assumptions[0]
