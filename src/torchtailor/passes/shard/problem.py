"""One call of a model on a mesh, and a way to run it."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch.fx import Node

from torchtailor.errors import PlanError
from torchtailor.graph.export import Exported, export, flatten_call
from torchtailor.passes.levers import in_order
from torchtailor.passes.loss_only import loss_only
from torchtailor.passes.shard.attention_strides import attending_as_on_a_cpu
from torchtailor.passes.shard.capture import ShardGraph
from torchtailor.passes.shard.copies import batch_of, weightless, whole_batch
from torchtailor.passes.shard.kv_cache import KvCache, cache_dims, find_cache, written_in_pieces
from torchtailor.passes.shard.layout import Layout, Rank, from_dims, local_shape, replicated
from torchtailor.passes.shard.own_batches import output_batch_dims
from torchtailor.passes.shard.quantized import for_export
from torchtailor.passes.shard.routes import Route, Router
from torchtailor.passes.shard.strategies import Strategy, kinds_of
from torchtailor.passes.shard.varying import varying_dims
from torchtailor.passes.shard.watch import watched
from torchtailor.passes.transform import Transform
from torchtailor.profiling.step import Call, Step
from torchtailor.records.checkpoint import Recomputation
from torchtailor.records.chunk import Rewrite
from torchtailor.records.shard import Schedule, Setting
from torchtailor.runtime.guards import Modes, call_key, named_call
from torchtailor.runtime.overrides import override_forward
from torchtailor.state.rng import RngState
from torchtailor.state.structure import build, flatten, with_constants

Dims = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Assignment:
    strategies: dict[Node, Strategy]
    weights: dict[Node, Layout]
    recomputation: Recomputation = field(default_factory=Recomputation)
    rewrites: tuple[Rewrite, ...] = ()
    bucket_bytes: int = 0

    @property
    def transforms(self) -> tuple[Transform, ...]:
        return in_order(self.rewrites, self.recomputation)


class Capture:
    """A step's graph, for any mesh with this many ranks."""

    def __init__(
        self, step: Step, setting: Setting, place: torch.device, exported: Exported | None = None
    ) -> None:
        """`exported` is the step's graph, if a template has given it."""
        self.step = step = _without_weights(step, setting)
        call: Call = step.args, step.kwargs
        model, world, whole = step.model, math.prod(setting.mesh), _whole_call(step, setting)
        generators = RngState()
        exportable = functools.cache(lambda: for_export(step))
        exported = exported or _export(exportable(), whole, place)
        self.has_drawn = generators.has_moved()
        """From Python's or NumPy's generator. Only planning heeds it: a loader's thread may draw too."""
        self.source = ShardGraph(exported, model, *whole, train=step.train)
        key = call_key(model, named_call(model, *call), Modes(step.train, step.autocast))
        # Saved plans hold this digest, so its text must not follow the key's class.
        text = f"CallKey(family={key.family!r}, sizes={key.sizes!r}, state={key.state!r})"
        self.digest = hashlib.sha256(f"({text}, {self.source.digest!r})".encode()).hexdigest()[:32]
        cuts_cache = setting.cuts_cache and not (step.train or setting.per_rank_batch)
        self.cache = find_cache(self.source, flatten_call(*call).structure) if cuts_cache else KvCache()
        self.batch_dims: dict[Node, int] = {}
        """Inputs of which a rank has only its own rows."""
        self.output_dims: list[int | None] = [None] * len(self.source.outputs)
        if setting.per_rank_batch:
            self.batch_dims = {
                node: 0 for node, own in zip(exported.inputs, batch_of(call), strict=True) if own
            }
            rows = self.source.shapes[next(iter(self.batch_dims))][0] // world
            self.output_dims = output_batch_dims(self.source, _export(exportable(), call, place), rows, world)


def capture_as_on_a_cpu(step: Step, setting: Setting, place: torch.device) -> Capture:
    model = weightless(step.model)
    override_forward(model, attending_as_on_a_cpu)
    return Capture(dataclasses.replace(step, model=model), setting, place)


def export_with_symbols(
    step: Step, setting: Setting, place: torch.device, symbols: Sequence[Hashable]
) -> Exported:
    step = _without_weights(step, setting)
    return _export(for_export(step), _whole_call(step, setting), place, symbols)


def _without_weights(step: Step, setting: Setting) -> Step:
    step = dataclasses.replace(step, model=weightless(step.model))
    step.set_mode()
    if setting.loss_only:
        override_forward(step.model, loss_only)
    override_forward(step.model, watched)
    return step


def _whole_call(step: Step, setting: Setting) -> Call:
    call: Call = step.args, step.kwargs
    return whole_batch(call, math.prod(setting.mesh)) if setting.per_rank_batch else call


def _export(step: Step, call: Call, place: torch.device, symbols: Sequence[Hashable] = ()) -> Exported:
    structure, tensors, _ = flatten(call)
    # A static cache notes its device, and one that was filled on `meta` stands for one in this place.
    placed = with_constants(
        structure, lambda v: place if isinstance(v, torch.device) and v.type == "meta" else v
    )
    call = build(placed, tensors)[0]
    with torch.inference_mode(False), torch.set_grad_enabled(step.train):
        return export(
            step.model, *call, autocast=step.autocast, device=place, root_hooks=False, symbols=symbols
        )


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
        self.input_layouts = {node: self._rows(node, dim) for node, dim in capture.batch_dims.items()}
        self.output_layouts = list(map(self._rows, self.source.outputs, capture.output_dims))
        self.cache_inputs: dict[int, Dims] = {}
        """How the KV cache is cut, by place among the call's tensors."""
        self.cache_outputs: dict[int, Dims] = {}
        self.forced: dict[Node, Strategy] = {}
        """The ops that lead a write to a rank's piece of a static cache."""
        self.kinds = kinds_of(self.source, self.mesh, self._cut_cache())

    def _cut_cache(self) -> set[Node]:
        """Give the cache its layouts, and return the values that are rigid even so."""
        source, cache, rigid = self.source, self.capture.cache, set(self.source.rigid)
        for index, node in enumerate(source.exported.inputs):
            if not (dims := self._cache_dims(node, cache.inputs.get(node))):
                continue
            if node in rigid:
                if (forced := written_in_pieces(source, self.mesh, node, self.stored(node, dims))) is None:
                    continue
                self.forced |= forced
                rigid.difference_update(source.effects.aliases(node))
            self.cache_inputs[index], self.input_layouts[node] = dims, self.stored(node, dims)
        for index, node in enumerate(source.outputs):
            if dims := self._cache_dims(node, cache.outputs.get(index)):
                self.cache_outputs[index], self.output_layouts[index] = dims, self.stored(node, dims)
        return rigid

    def _cache_dims(self, node: Node, heads: int | None) -> Dims:
        dims = () if heads is None else cache_dims(self.source.shapes[node], heads, self.mesh)
        cut = {dim for dim in dims if dim is not None}
        return dims if cut and cut.isdisjoint(itertools.chain(*varying_dims(node))) else ()

    def step_on(self, rank: Rank) -> Step:
        """Return the step with the rank's piece of the cache."""
        if not self.cache_inputs:
            return self.step
        structure, tensors, _ = flatten_call(self.step.args, self.step.kwargs)
        for index in self.cache_inputs:
            node = self.source.exported.inputs[index]
            shape = local_shape(self.input_layouts[node], self.source.shapes[node], rank)
            tensors[index] = torch.empty(shape, dtype=tensors[index].dtype, device="meta")
        (args, named), _ = build(structure, tensors)
        return dataclasses.replace(self.step, args=args, kwargs=dict(named))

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

    def overlaps(self, assignment: Assignment) -> bool:
        """Whether any weight or gradient would travel beside computation."""
        return bool(assignment.bucket_bytes) and any(
            self.route(value, assignment.weights[value], layout).can_overlap
            for node, strategy in assignment.strategies.items()
            for value, layout in zip(self.source.operands[node], strategy.inputs, strict=True)
            if layout and value in assignment.weights
        )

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
        return Schedule(
            self.capture.digest, cuts, assignment.recomputation, assignment.rewrites, assignment.bucket_bytes
        )

    def assignment(self, schedule: Schedule, dims: Mapping[str, Dims]) -> Assignment | None:
        """Decode a saved schedule, or return `None` if it is not for this graph."""
        if schedule.graph != self.capture.digest or len(schedule.cuts) != len(self.kinds):
            return None
        strategies = {}
        for (node, kind), code in zip(self.kinds.items(), schedule.cuts, strict=True):
            if (strategy := kind.decode(code)) is None:
                return None
            strategies[node] = strategy
        return Assignment(
            strategies,
            self.weight_layouts(dims),
            schedule.recomputation,
            schedule.rewrites,
            schedule.bucket_bytes,
        )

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
