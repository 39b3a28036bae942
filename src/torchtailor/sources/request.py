"""What the user asked for. No torch, so that a typing mistake is reported at once."""

import contextlib
import dataclasses
import importlib
import math
import re
import traceback
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torchtailor.errors import InputError, TailorError
from torchtailor.units import parse_dtype

_INPUT = re.compile(r"(?:(?P<name>\w+)\s*=)?(?P<shape>[^:=]+)(?::(?P<dtype>[^:]+))?")
_SEPARATOR = re.compile(r"\s*[xX,*\N{MULTIPLICATION SIGN}]\s*|\s+")
_MAX_ELEMENTS = 2**50

_INSTALLS = {
    "transformers": "'torchtailor[hf]'",
    "huggingface_hub": "'torchtailor[hf]'",
    "timm": "'torchtailor[vision]'",
    "torchvision": "'torchtailor[vision]'",
    "diffusers": "diffusers",
}


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """One `--input`."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str | None


@dataclasses.dataclass(frozen=True)
class Request:
    """A model by name, and how to feed it. `None` leaves a choice to the model's source."""

    model: str
    batch: int | None = None
    seq: int | None = None
    inputs: tuple[InputSpec, ...] = ()
    dtype: str | None = None
    trust_remote_code: bool = False
    real: bool = False
    """Allocate random weights and inputs, so that the step can run."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keywords of a step: `train`, `optimizer`, `device`..."""

    def __post_init__(self) -> None:
        if self.inputs and (self.batch or self.seq):
            raise InputError("--input gives whole shapes, so --batch and --seq do not apply. Drop either.")
        names = [spec.name for spec in self.inputs if spec.name]
        if len(set(names)) < len(names):
            raise InputError(f"--input names {max(names, key=names.count)!r} twice.")

    @property
    def train(self) -> bool:
        return bool(self.options.get("train"))


def parse_input(text: str) -> InputSpec:
    """Read `[NAME=]2x3x224x224[:DTYPE]`. Commas and brackets do too, and `scalar` has no dimensions."""
    match = _INPUT.fullmatch(text.strip())
    shape = match["shape"].strip() if match else ""
    sizes = [] if shape in ("scalar", "()", "[]") else _SEPARATOR.split(shape.strip("()[], "))
    if not match or not all(re.fullmatch(r"[1-9][0-9]{0,15}", size) for size in sizes):
        raise InputError(
            f"Cannot read --input {text!r}. Write [NAME=]SHAPE[:DTYPE] with positive sizes, "
            "like 2x3x224x224 or input_ids=8x512:int64."
        )
    if math.prod(map(int, sizes)) > _MAX_ELEMENTS:
        raise InputError(f"--input {text!r} has too many elements for a tensor.")
    return InputSpec(match["name"], tuple(map(int, sizes)), match["dtype"] and parse_dtype(match["dtype"]))


def require(package: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(package)
    except (ImportError, OSError, RuntimeError) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == package
        state = "is not installed" if missing else f"does not import ({error})"
        raise InputError(
            f"{purpose} needs {package}, which {state}. Run: pip install {_INSTALLS[package]}"
        ) from None


@contextlib.contextmanager
def explained(context: str, source_file: str | None = None) -> Iterator[None]:
    """Turn a failure in others' code into one message, with the line if it passed through `source_file`."""
    try:
        yield
    except TailorError:
        raise
    except (Exception, SystemExit) as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source_file
        ]
        place = f"\n  at {source_file}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
        raise InputError(f"{context}: {type(error).__name__}: {str(error).strip():.600}{place}") from error
