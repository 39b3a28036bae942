"""Long names in the tables of plans."""

from torchtailor.report.checkpoint import fold_names
from torchtailor.report.terminal import Dotted, columns, to_text


def test_every_other_layer_folds():
    assert fold_names(f"layers.{n}.mlp" for n in range(1, 80, 2)) == ["layers.1,3,..,79.mlp"]


def test_a_name_breaks_before_a_dot_and_stays_text():
    table = columns("name", "bytes")
    table.add_row(Dotted("model.layers.0-79.attention_norm.w[red]\x1b"), "1")
    lines = to_text(table, width=36).splitlines()[1:]
    assert [line.split()[0] for line in lines] == ["model.layers.0-79", ".attention_norm.w[red]\\x1b"]
