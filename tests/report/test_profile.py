import dataclasses
import re

import pytest

import torchtailor as tt
from support.profiles import module, sample_profile, stack_of
from torchtailor.records.profile import Phases


def row(table, label):
    """The cells of the first row that starts with `label`."""
    line = next(line.strip() for line in table.splitlines() if line.strip().startswith(label))
    return re.split(r"\s{2,}", line)


def test_totals_keep_macs_and_flops_apart():
    table = str(sample_profile())
    assert row(table, "MACs") == ["MACs", "4.00 G", "8.00 G", "0", "12.0 G"]
    assert row(table, "FLOPs") == ["FLOPs", "8.00 G", "16.0 G", "0", "24.0 G"]
    assert row(table, "Peak memory") == ["Peak memory", "8.00 GiB"]
    assert row(table, "activations")[:3] == ["activations", "4.00 GiB", "50%"]
    assert "backward, at aten.mm in head" in table


def test_a_deep_name_keeps_its_line():
    path = [*"abcdefghi", "post_attention_layernorm"]
    modules = {".".join(path[:depth]): module("Block", 10**9, 10**9, 2**30) for depth in range(len(path) + 1)}
    assert len(row(sample_profile(modules).table(depth=10), path[-1])) > 1


def test_repeated_layers_fold_into_their_sum():
    table = str(sample_profile(stack_of([1] * 32)))
    assert row(table, "layers") == [
        "layers.0-31 (32 x Block)",
        "32.0 K",
        "96.0 G",
        "192 G",
        "97%",
        "32.0 MiB",
    ]
    assert row(table, "fc")[1:] == ["32.0 K", "96.0 G", "192 G", "97%", "16.0 MiB"]
    assert row(table, "layers.0-31.fc") == ["layers.0-31.fc", "192 G", "97%"]


@pytest.mark.parametrize(
    ("widths", "labels"),
    [
        ([2, 1, 1, 1], ["0", "1-3"]),
        ([1, 2] * 6, ["0,2,..,10", "1,3,..,11"]),
        ([1, 2, 1], ["0", "1", "2"]),
        ([1, 1, 2, 1, 1], ["0-1,3-4", "2"]),
    ],
)
def test_only_equal_layers_fold(widths, labels):
    table = sample_profile(stack_of(widths)).table(depth=2)
    assert re.findall(r"^    (\d\S*) \(", table, re.MULTILINE) == labels


def test_layers_fold_in_a_file_whose_keys_were_sorted():
    assert "layers.0-11 (12 x Block)" in str(sample_profile(dict(sorted(stack_of([1] * 12).items()))))


def test_depth():
    profile = sample_profile()
    shown = [[name in profile.table(depth) for name in ("head (", "fc (")] for depth in (0, 1, 2)]
    assert shown == [[False, False], [True, False], [True, True]]
    with pytest.raises(tt.TailorError, match="depth"):
        profile.table(-1)


def test_long_names_fit_80_columns_and_no_figure_is_cut():
    seconds = Phases(0.001, 0.002, 0.0)
    modules = stack_of([1, 1], prefix="\N{CJK UNIFIED IDEOGRAPH-6F22}long" * 30)
    modules = {name: dataclasses.replace(cost, seconds=seconds) for name, cost in modules.items()}
    table = str(sample_profile(modules, seconds=seconds, assumptions=("word " * 60,)))
    assert max(map(len, table.splitlines())) <= 80
    assert "\N{HORIZONTAL ELLIPSIS}" not in table
    assert row(table, "head")[1:] == ["500", "3.00 G", "6.00 G", "33%", "3.00 ms", "-"]


def test_names_stay_text():
    modules = {**stack_of([1]), "[red]x\x1b[2J:smile:": module("[/bold]", 1, 1)}
    table = str(sample_profile(modules, uncounted=("lib::[op]\n",)))
    assert "[red]x\\x1b[2J:smile: ([/bold])" in table
    assert "lib::[op]\\n" in table
    assert "\x1b" not in table


def test_optional_sections_appear_only_with_content():
    bare = sample_profile()
    full = sample_profile(
        seconds=Phases(0.5, 1.0, 0.0),
        memory=dataclasses.replace(bare.memory, reserved=9 * 2**30),
        uncounted=("lib.op",),
        assumptions=("Routing is balanced.",),
    )
    for text in ("1.50 s", "reserves 9.00 GiB", "Uncounted", "lib.op", "Routing is balanced."):
        assert text in str(full)
        assert text not in str(bare)


def test_repr_is_one_line():
    assert repr(sample_profile()) == "<Profile of Net: 3.50 K parameters, 24.0 GFLOPs, peak 8.00 GiB>"
