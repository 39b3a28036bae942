import pytest

from torchtailor import units
from torchtailor.errors import InputError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GiB", 24 * 2**30),
        ("24gib", 24 * 2**30),
        ("24G", 24 * 2**30),
        (" 24\N{NO-BREAK SPACE}GB\n", 24 * 10**9),
        ("500 mb", 500 * 10**6),
        ("1.5KiB", 1536),
        ("4.35 GB", 4_350_000_000),
        ("1,024 MiB", 2**30),
        ("1_000", 1000),
        ("2e9", 2 * 10**9),
        (2**60 + 1, 2**60 + 1),
        (1.5e3, 1500),
    ],
)
def test_budget_spellings(text, size):
    assert units.parse_budget(text) == size


@pytest.mark.parametrize(
    "bad", ["", "GB", "1,5 GB", "0,500GB", "-1GB", "0", "24 gigs", "50%", 0, -1, 0.5, True, float("nan"), [1]]
)
def test_bad_budgets_are_refused(bad):
    with pytest.raises(InputError, match="24GiB"):
        units.parse_budget(bad)


def test_budgets_that_are_not_sizes():
    assert units.parse_budget(" MIN ") == "min"
    assert units.parse_budget(None) is None


def test_dtype_spellings():
    assert {units.parse_dtype(name) for name in ("bf16", "BF16", " bfloat16", "torch.bfloat16")} == {
        "bfloat16"
    }
    assert units.parse_dtype("half") == "float16"
    with pytest.raises(InputError, match="Did you mean 'bfloat16'"):
        units.parse_dtype("bflaot16")


@pytest.mark.parametrize(
    ("write", "amount", "text"),
    [
        (units.format_bytes, 544, "544 B"),
        (units.format_bytes, 10**9, "954 MiB"),
        (units.format_bytes, 2**30 - 1, "1.00 GiB"),
        (units.format_count, 999, "999"),
        (units.format_count, 999_999, "1.00 M"),
        (units.format_count, 124_439_808, "124 M"),
        (units.format_seconds, 0.99999, "1.00 s"),
        (units.format_seconds, 0.0123, "12.3 ms"),
        (units.format_seconds, 0, "0 s"),
    ],
)
def test_three_significant_digits(write, amount, text):
    assert write(amount) == text


def test_a_share_is_never_rounded_to_all_or_nothing():
    assert [units.format_share(part, 1000) for part in (0, 1, 500, 999, 1000)] == [
        *("0%", "<1%", "50%", ">99%", "100%")
    ]
