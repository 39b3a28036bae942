import pytest

from torchtailor.errors import InputError
from torchtailor.sources.request import InputSpec, parse_input


@pytest.mark.parametrize("text", ["2x3x8", "2X3X8", "2,3,8", "(2, 3, 8)", "[2,3,8]", " 2 x 3 x 8 ", "2 3 8"])
def test_shape_spellings(text):
    assert parse_input(text) == InputSpec(None, (2, 3, 8), None)


def test_names_and_dtypes():
    assert parse_input("ids=8x512:long") == InputSpec("ids", (8, 512), "int64")
    assert parse_input("t = scalar : BF16") == InputSpec("t", (), "bfloat16")


@pytest.mark.parametrize(
    "text", ["", "2xx3", "2x0", "-1x3", "2.5", "x=", "a=b=2", "2x3:", "9999999x" * 3 + "9"]
)
def test_bad_inputs(text):
    with pytest.raises(InputError, match="--input"):
        parse_input(text)
