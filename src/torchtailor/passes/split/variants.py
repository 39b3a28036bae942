"""The same split for inputs of other sizes, which an exported graph has built in."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from torch import nn
from torch.fx import Graph, Node

from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.export import has_hooks
from torchtailor.errors import PlanError, TraceError
from torchtailor.graph.origin import module_path
from torchtailor.graph.template import is_size, is_whole_slice
from torchtailor.passes.split import onnx_runtime
from torchtailor.passes.split.backends import Target
from torchtailor.passes.split.capture import ModelGraph, capture
from torchtailor.passes.split.division import Options, divide
from torchtailor.passes.split.sizes import Shapes, SizeRange, shapes_of
from torchtailor.passes.split.stitching import Cut
from torchtailor.profiling.step import Call
from torchtailor.runtime import threads
from torchtailor.runtime.cache import Cache
from torchtailor.state.structure import flatten

if TYPE_CHECKING:
    from torchtailor.passes.split.module import SplitModule

_MOST_KEPT = 8
Place = tuple[str, str, int]
"""A node's module, its op, and how many such came before it."""


class _Variant(NamedTuple):
    admits: Callable[[Shapes], bool]
    split: "SplitModule"


class Variants:
    """Splits the model again, with each op on the side where the plan has it.

    Where that is slow, as with a session to build, or frequent, as with a detector's proposals, the
    dimensions that have changed are left dynamic, so that the new split serves their later sizes too.
    """

    def __init__(
        self, captured: ModelGraph, cut: Cut, parts: Mapping[str, nn.Module], target: Target | None
    ) -> None:
        self._parts, self._cut, self._target = dict(parts), cut, target
        taken = {name for part in cut.parts if part.accelerated for name in part.nodes}
        self._is_taken = {place: node.name in taken for node, place in _places(captured.fx).items()}
        ops_left = {place[1] for place, is_taken in self._is_taken.items() if not is_taken}
        self._ops_always_taken = {place[1] for place in self._is_taken} - ops_left
        self._shapes = shapes_of(flatten(captured.call).tensors)
        self._changed: list[set[int]] = [set() for _ in self._shapes]
        is_worth_it = cut.is_fragment or (target is not None and target.name == onnx_runtime.NAME)
        self._may_be_dynamic = is_worth_it and not cut.writes_inputs
        self._count = 0
        self._made = Cache[_Variant](_MOST_KEPT)

    def for_call(self, split: "SplitModule", model: nn.Module, call: Call) -> "SplitModule":
        self._require_free(split)
        shapes = shapes_of(flatten(call).tensors)
        if found := self._made.find(lambda variant: variant.admits(shapes)):
            return found.split
        with threads.alone(), unintercepted():  # The caller may be `estimate`.
            found = self._made.find(lambda variant: variant.admits(shapes))
            return (found or self._made.add(self._make(split, model, call, shapes))).split

    def _require_free(self, split: nn.Module) -> None:
        if self._cut.device:
            cause = f"Its parts were cut to fit {self._cut.device} at those sizes."
        elif any(getattr(split, name) is not part or has_hooks(part) for name, part in self._parts.items()):
            cause = "A part was replaced or has hooks, which parts for other sizes would lack."
        else:
            return
        raise PlanError(
            f"The split was planned for inputs of other sizes. {cause} "
            "Make a plan for this call, or split an ExportedProgram with dynamic shapes."
        )

    def _make(self, split: "SplitModule", model: nn.Module, call: Call, shapes: Shapes) -> _Variant:
        gradients = self._cut.gradients and self._target is None
        for changed, shape, planned in zip(self._changed, shapes, self._shapes, strict=True):
            changed.update(dim for dim, size in enumerate(shape) if size != planned[dim])
        dims = [[d for d in own if shape[d] > 1] for own, shape in zip(self._changed, shapes, strict=True)]
        if self._cut.is_fragment and self._count == _MOST_KEPT:  # Its own code then runs.
            raise PlanError("Its sizes keep changing, and its code does not export with dynamic ones.")
        self._count += 1
        if self._may_be_dynamic and any(dims):
            with contextlib.suppress(TraceError):
                captured = capture(model, call, gradients=gradients, dynamic=dims)
                assert captured.exported is not None
                if (sizes := SizeRange(captured.exported.inputs)).admits(shapes):
                    return _Variant(sizes.admits, self._split(split, captured, gradients))
            self._may_be_dynamic = False
        captured = capture(model, call, gradients=gradients)
        return _Variant(shapes.__eq__, self._split(split, captured, gradients))

    def _split(self, split: "SplitModule", captured: ModelGraph, gradients: bool) -> "SplitModule":
        places = _places(captured.fx)

        def supports(node: Node) -> bool:
            if node not in places:
                return True
            # Other sizes can add ops.
            return self._is_taken.get(places[node], places[node][1] in self._ops_always_taken)

        backend = self._target and self._target.name
        options = Options(backend, supports, trusts_supports=False, is_fragment=self._cut.is_fragment)
        found = divide(captured, options)
        cut = self._cut._replace(
            parts=found.parts, graph=captured.digest, gradients=gradients, writes_inputs=found.writes_inputs
        )
        return type(split)(captured, cut, self._target, is_variant=True)


def _places(graph: Graph) -> dict[Node, Place]:
    """Leaves out what only a graph with dynamic sizes has."""
    seen: Counter[tuple[str, str]] = Counter()
    places = {}
    for node in graph.nodes:
        if node.op.startswith("call") and not is_size(node) and not is_whole_slice(node):
            kind = module_path(node), str(getattr(node.target, "__name__", node.target))
            places[node] = (*kind, seen[kind])
            seen[kind] += 1
    return places
