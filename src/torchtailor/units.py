"""Quantities as people write and read them."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Literal

from torchtailor.errors import InputError

_BYTE_UNITS = {
    "": 1,
    "b": 1,
    "byte": 1,
    "bytes": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgtp", 1)},
    **{f"{prefix}{end}": 1024**power for power, prefix in enumerate("kmgtp", 1) for end in ("", "i", "ib")},
}
# A comma only ever groups thousands: "1,5 GB" is refused, not read as 15.
_SIZE = re.compile(
    r"\+?((?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+)(e[+-]?\d{1,2})?\s*([a-z]*)", re.ASCII
)

_DTYPE_ALIASES = {
    "float64": ("fp64", "f64", "double"),
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16", "bfloat"),
    "float8_e4m3fn": ("fp8", "float8", "e4m3", "fp8_e4m3"),
    "float8_e5m2": ("e5m2", "fp8_e5m2"),
    "int64": ("i64", "long"),
    "int32": ("i32", "int"),
    "int16": ("i16", "short"),
    "int8": ("i8",),
    "uint8": ("u8", "byte"),
    "bool": ("boolean",),
    "complex64": ("c64", "cfloat"),
    "complex128": ("c128", "cdouble"),
}
_DTYPES = {alias: name for name, aliases in _DTYPE_ALIASES.items() for alias in (name, *aliases)}


def format_bytes(size: float) -> str:
    """Binary units, always named as such: `1.50 GiB`."""
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"))


def format_count(count: float, unit: str = "") -> str:
    """Decimal prefixes: `124 M`, or with a unit `3.50 TFLOPs`."""
    return _scaled(count, 1000, [prefix + unit for prefix in ("", *"KMGTPEZ")]).rstrip()


def format_seconds(seconds: float) -> str:
    """`12.3 ms`, `1.50 s`."""
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)):
        if abs(seconds) >= 0.9995 * scale:
            return f"{_three_digits(seconds / scale)} {unit}"
    return "0 s"


def format_share(part: float, whole: float) -> str:
    """A percentage that is never rounded to all or nothing."""
    if not part or not whole:
        return "0%"
    percent = 100 * part / whole
    if percent < 1:
        return "<1%"
    return ">99%" if 99 < percent < 100 else f"{percent:.0f}%"


def format_shape(shape: Iterable[int]) -> str:
    """`2x3x224x224`, or `scalar`."""
    return "x".join(map(str, shape)) or "scalar"


def parse_bytes(size: object, what: str = "size") -> int:
    """Read a positive number of bytes, or a text like `24GiB`. GB is decimal; GiB and a bare G are binary."""
    amount: Fraction | float = 0
    if isinstance(size, str):
        match = _SIZE.fullmatch(" ".join(size.lower().split())) if len(size) < 100 else None
        if match and match[3] in _BYTE_UNITS:
            amount = Fraction(re.sub("[,_]", "", match[1]) + (match[2] or "")) * _BYTE_UNITS[match[3]]
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        amount = int(size) if isinstance(size, numbers.Integral) else float(size)
    if not 1 <= amount < math.inf:
        raise InputError(
            f"Cannot read {size!r} as a {what}. Give a positive number of bytes, or a number with a unit "
            "such as '24GiB', '1.5 GB' or '500mb'."
        )
    return int(amount)


def parse_budget(budget: object) -> int | Literal["min"] | None:
    """Read a memory budget: a size, `"min"`, or `None` for all that the device holds."""
    if budget is None:
        return None
    if isinstance(budget, str) and budget.strip().lower() == "min":
        return "min"
    return parse_bytes(budget, "budget")


def parse_mesh(text: str) -> int | tuple[int, int]:
    """Read `2x4`, or a number of devices."""
    if not (match := re.fullmatch(r"(\d{1,9})(?:\s*[x,]\s*(\d{1,9}))?", text.strip().lower(), re.ASCII)):
        raise InputError(f"A mesh is a number of devices, or two sizes like 2x4, not {text!r}.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def parse_dtype(dtype: object, among: Sequence[str] = tuple(_DTYPE_ALIASES)) -> str:
    """The name in `torch` of a dtype, or of any usual spelling of one: `BF16` gives `bfloat16`."""
    spelling = str(dtype).strip().lower().removeprefix("torch.")
    if _DTYPES.get(spelling) not in among:
        close = suggestion(spelling, (alias for alias, name in _DTYPES.items() if name in among))
        problem = (
            f"{dtype!r} cannot be used here." if spelling in _DTYPES else f"Unknown dtype {dtype!r}.{close}"
        )
        raise InputError(f"{problem} Choose from {', '.join(among)}.")
    return _DTYPES[spelling]


def suggestion(typed: str, known: Iterable[str]) -> str:
    """` Did you mean 'x'?` for an error message, or nothing if no name is close."""
    close = difflib.get_close_matches(typed, list(known), n=3, cutoff=0.7)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def _scaled(amount: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while abs(amount) >= 999.5 and power < len(units) - 1:
        amount /= base
        power += 1
    return f"{_three_digits(amount) if power else round(amount)} {units[power]}"


def _three_digits(amount: float) -> str:
    decimals = 2 if abs(amount) < 9.995 else 1 if abs(amount) < 99.95 else 0
    return f"{amount:.{decimals}f}"
