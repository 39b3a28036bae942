"""One call of a model on a mesh, and a way to run it."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

import torch
from torch.fx import Node

from torchtailor.errors import PlanError
from torchtailor.graph.export import Exported, export
from torchtailor.passes.levers import in_order
from torchtailor.passes.loss_only import loss_only
from torchtailor.passes.shard.capture import ShardGraph
from torchtailor.passes.shard.copies import batch_of, weightless, whole_batch
from torchtailor.passes.shard.layout import Layout, from_dims, replicated
from torchtailor.passes.shard.own_batches import output_batch_dims
from torchtailor.passes.shard.quantized import for_export
from torchtailor.passes.shard.routes import Route, Router
from torchtailor.passes.shard.strategies import Strategy, kinds_of
from torchtailor.passes.shard.watch import watched
from torchtailor.passes.transform import Transform
from torchtailor.profiling.step import Call, Step
from torchtailor.records.checkpoint import Recomputation
from torchtailor.records.chunk import Rewrite
from torchtailor.records.shard import Schedule, Setting
from torchtailor.runtime.guards import Modes, call_key, named_call
from torchtailor.runtime.overrides import override_forward
from torchtailor.state.rng import RngState

Dims = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Assignment:
    strategies: dict[Node, Strategy]
    weights: dict[Node, Layout]
    recomputation: Recomputation = field(default_factory=Recomputation)
    rewrites: tuple[Rewrite, ...] = ()

    @property
    def transforms(self) -> tuple[Transform, ...]:
        return in_order(self.rewrites, self.recomputation)


class Capture:
    """A step's graph, for any mesh with this many ranks."""

    def __init__(self, step: Step, setting: Setting, place: torch.device) -> None:
        model = weightless(step.model)
        self.step = step = dataclasses.replace(step, model=model)
        step.set_mode()
        if setting.loss_only:
            override_forward(model, loss_only)
        override_forward(model, watched)
        call: Call = step.args, step.kwargs
        world = math.prod(setting.mesh)
        whole = whole_batch(call, world) if setting.per_rank_batch else call
        generators = RngState()
        exportable = for_export(step)
        exported = _export(exportable, whole, place)
        self.has_drawn = generators.has_moved()
        """From Python's or NumPy's generator. Only planning heeds it: a loader's thread may draw too."""
        self.source = ShardGraph(exported, model, *whole, train=step.train)
        key = call_key(model, named_call(model, *call), Modes(step.train, step.autocast))
        # Saved plans hold this digest, so its text must not follow the key's class.
        text = f"CallKey(family={key.family!r}, sizes={key.sizes!r}, state={key.state!r})"
        self.digest = hashlib.sha256(f"({text}, {self.source.digest!r})".encode()).hexdigest()[:32]
        self.batch_dims: dict[Node, int] = {}
        """Inputs of which a rank has only its own rows."""
        self.output_dims: list[int | None] = [None] * len(self.source.outputs)
        if setting.per_rank_batch:
            self.batch_dims = {
                node: 0 for node, own in zip(exported.inputs, batch_of(call), strict=True) if own
            }
            rows = self.source.shapes[next(iter(self.batch_dims))][0] // world
            self.output_dims = output_batch_dims(self.source, _export(exportable, call, place), rows, world)


def _export(step: Step, call: Call, place: torch.device) -> Exported:
    with torch.inference_mode(False), torch.set_grad_enabled(step.train):
        return export(step.model, *call, autocast=step.autocast, device=place, root_hooks=False)


class Problem:
    def __init__(self, capture: Capture, setting: Setting) -> None:
        self.capture, self.setting = capture, setting
        self.source, self.step = capture.source, capture.step
        self.mesh, self.world, self.replicated = (
            setting.mesh,
            math.prod(setting.mesh),
            replicated(setting.mesh),
        )
        self.router = Router(self.mesh, setting.links)
        self.kinds = kinds_of(self.source, self.mesh)
        self.input_layouts = {node: self._rows(node, dim) for node, dim in capture.batch_dims.items()}
        self.output_layouts = list(map(self._rows, self.source.outputs, capture.output_dims))

    def _rows(self, node: Node, dim: int | None) -> Layout:
        if dim is not None:
            return self.stored(node, (dim,) * len(self.mesh))
        if self.setting.per_rank_batch and node in self.source.needs_grad:
            # Each rank takes its own loss, so it has its own gradient even for an output that all share.
            return tuple("shared" if ranks > 1 else "replicate" for ranks in self.mesh)
        return self.replicated

    def stored(self, node: Node, dims: Dims) -> Layout:
        return from_dims(dims, self.source.shapes[node], self.mesh)

    def layout_of(self, value: Node, assignment: Assignment) -> Layout:
        if value.op != "call_function":
            return assignment.weights.get(value) or self.input_layouts.get(value, self.replicated)
        if value in self.kinds:
            return assignment.strategies[value].outputs[0]
        return self.item_of(value, assignment.strategies.get(value.all_input_nodes[0]))

    def item_of(self, item: Node, strategy: Strategy | None) -> Layout:
        index = cast(int, item.args[1])
        return strategy.outputs[index] if strategy and any(strategy.choices) else self.replicated

    def route(self, value: Node, source: Layout, target: Layout) -> Route:
        return self.router.route(self.source.shapes[value], self.source.itemsize(value), source, target)

    def nbytes(self, value: Node, layout: Layout) -> int:
        """Return the bytes of a value's piece on the first rank."""
        return self.router.elements(layout, self.source.shapes[value]) * self.source.itemsize(value)

    def updates_buffer(self, node: Node) -> bool:
        """Whether it writes to a tensor of the model that nothing in this call reads."""
        effects = self.source.effects
        targets = effects.writes(node)
        if (
            len(targets) != 1
            or targets[0] is not self.source.operands[node][0]
            or node in self.source.needs_grad
        ):
            return False
        users = (user for alias in effects.aliases(node) for user in alias.users)
        return effects.is_external(node) and all(user in effects.writers(node) for user in users)

    def schedule(self, assignment: Assignment) -> Schedule:
        cuts = tuple(assignment.strategies[node].code for node in self.kinds)
        return Schedule(self.capture.digest, cuts, assignment.recomputation, assignment.rewrites)

    def assignment(self, schedule: Schedule, dims: Mapping[str, Dims]) -> Assignment | None:
        """Decode a saved schedule, or return `None` if it is not for this graph."""
        if schedule.graph != self.capture.digest or len(schedule.cuts) != len(self.kinds):
            return None
        strategies = {}
        for (node, kind), code in zip(self.kinds.items(), schedule.cuts, strict=True):
            if (strategy := kind.decode(code)) is None:
                return None
            strategies[node] = strategy
        return Assignment(strategies, self.weight_layouts(dims), schedule.recomputation, schedule.rewrites)

    def weight_layouts(self, dims: Mapping[str, Dims]) -> dict[Node, Layout]:
        """Return the layouts of the weights that `dims` names."""
        layouts = {
            node: self.stored(node, dims[name]) for node, name in self.source.weights.items() if name in dims
        }
        for node, layout in layouts.items():
            if node in self.source.rigid and layout != self.replicated:
                raise PlanError(
                    f"{self.source.weights[node]!r} cannot be sharded, as this call changes it in place. "
                    "Pin it to Replicate()."
                )
        return layouts
