"""One call of an op, as its rules see it."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from torchtailor._torch.schema import Op, parameters
from torchtailor.hardware.specification import Specification

Backend = Literal["cpu", "cuda"]


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors of an op's argument or result, which may be nested in lists and tuples."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


@functools.cache
def _positions(op: Op) -> dict[str, int]:
    return {parameter.name: position for position, parameter in enumerate(parameters(op))}


@dataclass(slots=True)
class Call:
    """Rules are memoised, so they may read shapes, strides, dtypes and `requires_grad`, but no values.

    A `Tensor` parameter may hold a Python number, as in `x + 1`.
    """

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None
    backend: Backend = "cpu"
    lengths: tuple[int, ...] | None = None
    """When the op ran on nested tensors, which rules see at their padded size: each sequence's length."""
    device: Specification | None = None
    """Some of a GPU's kernels size their scratch by its multiprocessors."""

    def __getitem__(self, key: str | int) -> Any:
        """An argument by its name or position in the schema, with the default filled in."""
        position = key if isinstance(key, int) else _positions(self.op)[key]
        if position < len(self.args):
            return self.args[position]
        parameter = parameters(self.op)[position]
        return self.kwargs.get(parameter.name, parameter.default)

    def get(self, name: str, default: Any = None) -> Any:
        """Like `call[name]`, for a parameter that only some of a rule's ops have."""
        return self[name] if name in _positions(self.op) else default

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    @property
    def outputs(self) -> list[Tensor]:
        return tensors_in(self.result)
