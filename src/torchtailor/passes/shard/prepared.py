"""A rank's program, ready to run, with the calls that it serves."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import nn

from torchtailor.errors import PlanError
from torchtailor.graph.export import flatten_call
from torchtailor.graph.quantized import with_handles
from torchtailor.passes.shard.cache_tensors import CacheTensor, from_piece, piece_of
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.kv_cache import held_in_caches
from torchtailor.passes.shard.lowering import real_code
from torchtailor.passes.shard.problem import Assignment, Problem
from torchtailor.passes.shard.resizing import CallSizes, Resizer
from torchtailor.passes.shard.size_ranges import SizeRange
from torchtailor.passes.shard.varying import LiveSizes
from torchtailor.profiling.step import Call
from torchtailor.state.structure import Flat


@dataclass
class Resizing:
    """What lets one program serve a range of sizes."""

    resizer: Resizer
    range: SizeRange
    live: LiveSizes


class Prepared:
    def __init__(
        self,
        key: Hashable,
        problem: Problem,
        assignment: Assignment,
        comm: GroupCollectives,
        resizing: Resizing | None = None,
    ) -> None:
        source = problem.source
        self.key, self.resizing, self.exported = key, resizing, source.exported
        self.cache_inputs = problem.cache_inputs
        self.is_random = any(map(source.effects.is_random, source.ops))
        self._digest, self._handles, self._comm = problem.capture.digest, source.handles, comm
        self._program = real_code(problem, assignment, comm, resizing.live if resizing else None)
        self._replaced = problem.capture.cache.replaced
        self._cache_outputs = {
            index: (dims, source.shapes[source.outputs[index]])
            for index, dims in problem.cache_outputs.items()
        }
        self._written = [index for index, node in enumerate(source.exported.inputs) if node in source.rigid]

    @property
    def digest(self) -> str:
        """A text that is equal on ranks that are about to do the same."""
        return f"{self._digest}{list(self.resizing.live.values.values())}" if self.resizing else self._digest

    def resize(self, call: Flat, sizes: CallSizes) -> bool:
        """Take this call's sizes for the next run, if the program's range has them."""
        if not self.resizing or (values := self.resizing.resizer.values_in(sizes)) is None:
            return False
        self.resizing.live.values = values
        # The template is for contiguous inputs, and whether a write reaches one can depend on that.
        is_dense = all(call.tensors[index].is_contiguous() for index in self._written)
        return is_dense and self.resizing.range.covers(self.resizing.resizer.extents(values))

    def require_writable(self, call: Call) -> None:
        """A cut tensor that must be whole is gathered, and only a cache can be given that copy."""
        if not (whole := {*self._written} - {*self.cache_inputs}):
            return
        structure, tensors, _ = flatten_call(*call)
        gathered = {at for at in whole if isinstance(tensors[at], CacheTensor)}
        if gathered and not gathered.issubset(held_in_caches(structure)):
            raise PlanError("This call writes to a cut tensor of a KV cache. Pass its `full_tensor()`.")

    def run(self, module: nn.Module, call: Call, seed: int) -> Any:
        def graph(*values: Any) -> list[Any]:
            pieces: list[Any] = [
                _emptied(value) if type(value) is list else piece_of(value) for value in values
            ]
            results = list(self._program(seed, *with_handles(pieces, self._handles, module.get_submodule)))
            for index, (dims, shape) in self._cache_outputs.items():
                results[index] = from_piece(results[index], dims, shape, self._comm)
            return results

        exported = self.exported
        if self.resizing:
            exported = self.resizing.resizer.exported_at(exported, self.resizing.live.values)
        return exported.run(module, *call, graph, self._replaced)


def _emptied(holder: list[Any]) -> list[Any]:
    """Move a tensor's piece to a new list, so that nothing else keeps it alive."""
    return [piece_of(holder.pop())]
