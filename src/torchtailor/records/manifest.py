"""The manifest of an exported split: its files, and how tensors pass between them."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torchtailor.records.files import Format

FILE = "manifest.json"


@dataclass(frozen=True, slots=True)
class NamedTensor:
    name: str
    shape: tuple[Any, ...]
    """A whole number for each fixed size, and an expression like `s0` or `2*s0` for each dynamic one."""
    dtype: str
    order: tuple[int, ...]
    """Its dimensions from the outermost in memory to the innermost."""


@dataclass(frozen=True, slots=True)
class PartFile:
    name: str
    file: str
    runtime: str
    """`onnxruntime` or `torch`."""
    inputs: tuple[NamedTensor, ...]
    outputs: tuple[NamedTensor, ...]
    written: tuple[str, ...]
    """Inputs whose new values it returns after its outputs, to be copied back."""


@dataclass(frozen=True)
class Program:
    """The parts of one module, and the call that they stand for."""

    module: str
    """Its name in the model, which is itself `""`."""
    arguments: dict[str, Any]
    """By parameter, a tree whose leaves name inputs or give the constants that the parts have built in."""
    inputs: tuple[NamedTensor, ...]
    sizes: dict[str, tuple[int, int | None]]
    """The least and the largest value of each dynamic size."""
    writes_inputs: bool
    state: str | None
    """The file of the tensors that no part holds: those that calls change, and returned constants."""
    parts: tuple[PartFile, ...]
    """In the order in which they run."""
    updates: dict[str, str]
    """For each tensor of the state that a call replaces, the tensor that takes its place."""
    outputs: tuple[str, ...]
    result: Any
    """A tree of the outputs, as the module returns them."""


@dataclass(frozen=True)
class Manifest(Program):
    """A model's program, which has no parts if only its `pieces` have graphs."""

    FORMAT: ClassVar[Format] = Format("split-manifest", version=1)

    model: str
    torch: str
    """The release that wrote the `.pt2` files."""
    libraries: tuple[str, ...]
    """The namespaces of custom ops in those files, whose packages must be imported first."""
    pieces: tuple[Program, ...]
    files: tuple[str, ...]
    """All that the export wrote beside the manifest."""
