import torchtailor as tt
from support.cli import run_cli

FACTORY = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2))
"""


def test_splits_and_saves(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    command = ("split", f"{tmp_path / 'net.py'}:build", "--input", "3x4", "--unsupported")
    result = run_cli(*command, "gelu", "--json", str(tmp_path / "plan.json"))
    assert result.code == 0 and "aten.gelu (1): it is excluded" in result.out
    plan = tt.load(tmp_path / "plan.json")
    assert [part.accelerated for part in plan.parts] == [True, False, True] and not plan.training
    assert "_run_on_acc_2" in run_cli("show", str(tmp_path / "plan.json")).out
    misspelt = run_cli(*command, "aten.gleu")
    assert misspelt.code == 2 and "Did you mean 'aten.gelu'" in misspelt.err


def test_exports_the_factorys_weights(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    command = ("split", f"{tmp_path / 'net.py'}:build", "--input", "3x4", "--backend", "cpu", "--export")
    result = run_cli(*command, str(tmp_path / "parts"))
    assert result.code == 0 and "random" not in result.err
    assert sorted(path.name for path in (tmp_path / "parts").iterdir()) == ["acc_0.pt2", "manifest.json"]
    refused = run_cli(*command, str(tmp_path / "net.py"))
    assert refused.code == 2 and "not a folder" in refused.err


def test_a_module_that_is_named_like_an_op_can_be_unsupported(tmp_path):
    (tmp_path / "net.py").write_text(
        "from collections import OrderedDict\nfrom torch import nn\n"
        "def build(): return nn.Sequential(OrderedDict(fc=nn.Linear(4, 4), norm=nn.LayerNorm(4)))"
    )
    result = run_cli("split", f"{tmp_path / 'net.py'}:build", "--input", "3x4", "--unsupported", "norm")
    assert result.code == 0 and "aten.layer_norm (norm): it is excluded" in result.out
