"""Warnings and log lines reach the terminal only if the user can act on them."""

import logging
import site
import sys

import pytest

from support.cli import run_cli

LIBRARY = """
import logging, warnings
from torch import nn

def complain(about):
    warnings.warn(f"warned {about}")
    logging.getLogger("chatty").warning(f"logged {about}")

complain("on import")

class Layer(nn.Linear):
    def forward(self, x):
        complain("in forward")
        logging.getLogger("chatty").error("an error")
        return super().forward(x)
"""
FACTORIES = """
import warnings
import chatty, torch

def bare():
    warnings.warn("warned by the user")
    chatty.complain("about the factory")
    return chatty.Layer(4, 4), torch.ones(2, 4)

class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = chatty.Layer(4, 4)

    def forward(self, x):
        return self.layer(x)

def own():
    return Own(), torch.ones(2, 4)
"""


@pytest.fixture
def said(tmp_path, monkeypatch, caplog):
    """Estimates a factory's model beside an installed library, and returns all that was warned or logged."""
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "chatty.py").write_text(LIBRARY)
    (tmp_path / "uses_chatty.py").write_text(FACTORIES)
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setattr(site, "getusersitepackages", lambda: str(installed))
    monkeypatch.setattr(sys, "warnoptions", [])

    def run(factory):
        outcome = run_cli("estimate", f"{tmp_path / 'uses_chatty.py'}:{factory}")
        assert outcome.code == 0, outcome.err
        return outcome.err + caplog.text

    yield run
    for name in ("chatty", "uses_chatty"):
        sys.modules.pop(name, None)


def test_a_library_is_heard_only_about_the_users_own_calls(said):
    text = said("bare")
    for useful in ("warned by the user", "warned about the factory", "logged about the factory", "an error"):
        assert useful in text
    assert "on import" not in text and "in forward" not in text
    assert logging.Logger.filter is logging.Filterer.filter


def test_the_users_forward_counts_as_their_call(said):
    text = said("own")
    assert "warned in forward" in text and "logged in forward" in text


def test_pythons_own_switch_shows_everything(said, monkeypatch):
    monkeypatch.setattr(sys, "warnoptions", ["default"])
    text = said("bare")
    assert "logged on import" in text and "warned in forward" in text
