"""A graph's division between an accelerator and the CPU."""

from dataclasses import dataclass
from typing import Any

from torchtailor.records.plan import PlanRecord
from torchtailor.records.profile import Shape


@dataclass(frozen=True, slots=True)
class Crossing:
    """A tensor that enters or leaves a part."""

    node: str
    shape: Shape
    strides: Shape
    dtype: str
    nbytes: int


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    accelerated: bool
    nodes: tuple[str, ...]
    """In the order in which they run. Weights and sizes appear in every part that uses them."""
    ops: dict[str, int]
    """How many of each."""
    modules: tuple[str, str]
    """Those of its first op and of its last."""
    inputs: tuple[Crossing, ...]
    outputs: tuple[Crossing, ...]
    written: tuple[str, ...]
    """Inputs that an accelerator part changes for others to see. It returns them after its outputs."""
    stateful: bool
    """Whether it draws random numbers or updates a module's statistics."""
    flops: int
    weight_bytes: int
    memory: int
    """Its weights and inputs, and the most that it holds besides."""
    seconds: float
    """Predicted, with its transfers if the plan has a device."""

    @property
    def bytes_in(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs)

    @property
    def bytes_out(self) -> int:
        copied_back = (tensor for tensor in self.inputs if tensor.node in self.written)
        return sum(tensor.nbytes for tensor in (*self.outputs, *copied_back))


@dataclass(frozen=True, slots=True)
class LeftBehind:
    """An op that stays on the CPU."""

    node: str
    op: str
    module: str
    reason: str


@dataclass(frozen=True, slots=True)
class Piece:
    """A submodule that has a graph, in a model that has none."""

    module: str
    call: int
    """Which of the module's kinds of call, in the order in which they first come."""
    parts: tuple[str, ...]
    graph: str
    writes_inputs: bool
    example: Any


@dataclass(frozen=True, repr=False)
class SplitRecord(PlanRecord):
    parts: tuple[Part, ...]
    """In the order in which they run."""
    left_behind: tuple[LeftBehind, ...]
    backend: str | None
    """Its name, or `callable` for one that a file cannot hold."""
    device: str | None
    """The accelerator whose memory and speed the parts were held to."""
    graph: str
    """A digest of the graph whose nodes the parts name."""
    training: bool
    writes_inputs: bool
    gradients: bool
    """Whether the graph was captured with gradients on."""
    example: Any
    """The call that it was captured from, without values; `None` if JSON cannot describe it."""
    pieces: tuple[Piece, ...] = ()
    """If the model does not export whole: the submodules that the parts belong to."""
    tried: bool = False
    """Whether the accelerator's ops gave PyTorch's values on ONNX Runtime."""
