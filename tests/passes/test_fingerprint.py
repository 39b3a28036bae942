import pytest
import torch
from torch import nn

from torchtailor.errors import PlanError
from torchtailor.passes.fingerprint import fingerprint, require_match


def build(width=4, activation=nn.ReLU, tied=True):
    model = nn.Sequential(nn.Embedding(7, width), activation(), nn.Linear(width, 7))
    if tied:
        model[2].weight = model[0].weight
    return model


def test_meta_frozen_and_eval_copies_match():
    with torch.device("meta"):
        ghost = build()
    assert fingerprint(ghost) == fingerprint(build().eval().requires_grad_(False))


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: build(width=5), "tensor '0.weight' is 7x5:float32 here but 7x4:float32 in the plan"),
        (lambda: build().half(), "7x4:float16 here"),
        (lambda: build(activation=nn.GELU), "module '1' is GELU here but ReLU"),
        (lambda: build(tied=False), "tied to 0.weight in the plan"),
        (lambda: build()[:2], "module '2' is absent here"),
        (lambda: nn.Linear(4, 7), "the model is Linear here but Sequential.*more"),
    ],
)
def test_names_the_difference(other, difference):
    with pytest.raises(PlanError, match=difference):
        require_match(fingerprint(build()), other())
