"""The wrapper that runs a module's chunked graph in place of its `forward`."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.frames import as_compiled, eagerly
from torchtailor._torch.hooks import has_global_hooks
from torchtailor.errors import PlanError
from torchtailor.graph.captured import CapturedGraph
from torchtailor.graph.costs.meter import scratch_of
from torchtailor.graph.export import ExportError
from torchtailor.graph.outline import Outline, flatten_call
from torchtailor.hardware.devices import Device
from torchtailor.passes import loss_only as stripping
from torchtailor.passes.chunk.capture import GraphKey, ModuleGraph, capture, known, opaque_calls
from torchtailor.passes.chunk.inference import InferencePlanner
from torchtailor.passes.chunk.module_calls import CallTree, trace_forward
from torchtailor.passes.chunk.owners import Owners
from torchtailor.passes.chunk.program import program_of, resumed
from torchtailor.passes.chunk.regions import rebuilt, refitted
from torchtailor.passes.chunk.resizing import Begun, Resizer, resizer_of, sizeless
from torchtailor.passes.chunk.savings import Savings
from torchtailor.passes.chunk.shrinking import found_again, has_one_loop, left_over
from torchtailor.passes.chunk.tiles.rewriting import TiledGraph, restored
from torchtailor.passes.chunk.tiles.search import TileSearch
from torchtailor.passes.chunk.tiles.steps import Site
from torchtailor.passes.progress import Progress
from torchtailor.profiling.step import Call
from torchtailor.records.chunk import Recipe, Region, Rewrite, Tiles
from torchtailor.runtime import threads
from torchtailor.runtime.cache import Cache
from torchtailor.runtime.coverage import warn
from torchtailor.runtime.forward_overrides import Wrappers, bare, is_guarded, wrapped
from torchtailor.runtime.guards import modes_now
from torchtailor.runtime.overrides import Forward, Wrapper
from torchtailor.units import format_bytes

_MOST_PROGRAMS = 256
_MOST_EXAMPLES = 16
_MOST_TRIES = 3  # a size of 1, or a branch on a size, is built into an export
_STEEPEST_SHRINKING = 3


@dataclass(frozen=True)
class Chunking:
    """The `Transform` that runs regions as loops."""

    rewrites: tuple[Rewrite, ...]
    loss_only: tuple[str, ...] = ()
    """The modules whose training calls return nothing but their loss."""

    def wrappers(self, device: Device) -> Wrappers:
        """`device` is the one to plan for when a module meets a call that no recipe was made for."""
        recipes: dict[str, list[Recipe]] = defaultdict(list)
        for rewrite in self.rewrites:
            for path in rewrite.modules:
                recipes[path].append(rewrite.recipe)
        wrappers: dict[str, list[Wrapper]] = {path: [stripping.loss_only] for path in self.loss_only}
        for path, own in recipes.items():
            chunked = Chunked(path, tuple(own), path in self.loss_only, device, has_one_loop(self.rewrites))
            wrappers.setdefault(path, []).append(chunked)
        return wrappers


class _Specialised(NamedTuple):
    key: GraphKey
    captured: ModuleGraph | None
    """`None` to run the module's own code."""
    program: Callable[..., Any] | None = None
    overshoot: int = 0


@dataclass(eq=False)
class Chunked:
    """A graph is good for one kind of call. For any other, this finds loops that keep the same allowance."""

    path: str
    recipes: tuple[Recipe, ...]
    loss_only: bool
    device: Device
    is_alone: bool
    """Whether it has the plan's only loop."""
    _examples: Cache[ModuleGraph] = field(default_factory=lambda: Cache(_MOST_EXAMPLES))
    _cache: Cache[_Specialised] = field(default_factory=lambda: Cache(_MOST_PROGRAMS))

    def __call__(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # A graph calls no submodules, and a hook must see whole tensors.
        if has_global_hooks() and next(module.children(), None) is not None:
            if is_guarded():
                warn(
                    f"{self._name(module)} is not chunked while there are hooks on all modules, "
                    "so the budget does not hold."
                )
            return as_compiled(forward, *args, **kwargs)
        begun = Begun()
        prepared = self._prepared(module, forward, (args, kwargs), begun)
        if prepared and prepared.overshoot and is_guarded():
            raise PlanError(
                f"{self._name(module)} was called otherwise than the plan expects, or has new hooks or "
                f"settings, and would go {format_bytes(prepared.overshoot)} over the budget. Make the plan "
                "again for the model as it is now."
            )
        if prepared and prepared.captured and prepared.program:
            return prepared.captured.run(prepared.program, module, args, kwargs, begun.results)
        return as_compiled(forward, *args, **kwargs)

    def _stripped(self, module: nn.Module) -> nn.Module:
        return wrapped(module, {"": [stripping.loss_only]}) if self.loss_only else module

    def _name(self, module: nn.Module) -> str:
        return f"Module {self.path!r}" if self.path else type(module).__name__

    def _prepared(self, module: nn.Module, forward: Forward, call: Call, begun: Begun) -> _Specialised | None:
        flat = flatten_call(*call)
        if (arguments := Outline.of(flat)) is None:
            return None
        digest, size = arguments.digest, arguments.nbytes
        # The recipe for this call, or else for the smallest one that is no smaller.
        recipe = min(
            self.recipes, key=lambda r: (r.call != digest, r.input_bytes < size, abs(r.input_bytes - size))
        )
        if recipe.graph is None and (recipe.call == digest or size <= recipe.input_bytes):
            return None
        devices = [tensor.device for tensor in (*flat.tensors, *module.parameters())]
        place = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        flags = bytes(each.training for each in module.modules())
        key = GraphKey.of(
            module, (arguments, modes_now(place.type), place, flags), recipe.opaque, self.loss_only, forward
        )
        find = functools.partial(self._cache.find, lambda each: each.key == key)
        if prepared := find():
            return prepared
        for resizer in () if recipe.call == digest else self._resizers_for(key, recipe, module, forward):
            if captured := resizer.resized(key, module, call, begun):
                with unintercepted():
                    graph = self._with_tiles(captured, recipe)
                    items = graph and refitted(graph, recipe.regions)
                    program = program_of(graph, items) if graph and items else None
                if items and program:
                    begun.results.clear()
                    prepared = self._cache.add(_Specialised(key, captured, program))
                    if recipe.tiles:  # there is no prefix
                        return prepared
                    return prepared._replace(
                        program=resumed(captured, items, len(resizer.prefix), begun.values)
                    )
                break
        begun.values = {}
        with threads.alone(), unintercepted(), eagerly():
            if not begun.results and (prepared := find()):  # another thread was first
                return prepared
            return self._cache.add(
                self._prepare(bare(module, forward), call, key, recipe, bool(begun.results))
            )

    def _resizers_for(
        self, key: GraphKey, recipe: Recipe, module: nn.Module, forward: Forward
    ) -> Iterator[Resizer]:
        """Those of the first few calls that had to be exported, if no loop lies in their prefixes."""
        first_loop = min((each.place.first for each in recipe.regions if not recipe.tiles), default=0)
        for example in self._examples_like(key):
            resizer = resizer_of(example, lambda: bare(module, forward))
            if resizer and len(resizer.prefix) <= first_loop:
                yield resizer

    def _examples_like(self, key: GraphKey) -> list[ModuleGraph]:
        kind = sizeless(key)
        return [each for each in reversed(self._examples.entries()) if sizeless(each.key) == kind]

    def _prepare(
        self, module: nn.Module, call: Call, key: GraphKey, recipe: Recipe, has_begun: bool
    ) -> _Specialised:
        """Export this very call. If it `has_begun`, only a graph can pick up its submodules' results."""
        is_planned, train = recipe.call == key.arguments.digest, recipe.threshold > 0
        # Inputs that are gone, such as the mask of a batch without padding, leave their room.
        allowance = recipe.allowance + max(recipe.input_bytes - key.arguments.nbytes, 0)
        if key.modes.train != train and not (is_planned or has_begun or is_guarded()):
            return _Specialised(key, None)  # a call from outside the model, in another mode
        surveyed = functools.cache(
            lambda: trace_forward(self._stripped(module), *call, key.modes, self.device)
        )
        if (
            not (is_planned or train or has_begun)
            and max(surveyed().levels) - surveyed().levels[0] <= allowance
        ):
            return _Specialised(key, None)
        try:
            captured = known(key) or capture(module, key, surveyed().root if key.needs_survey else None)
        except ExportError as error:
            raise PlanError(f"{self._name(module)} cannot be chunked as it is now. {error}") from None
        if captured.is_exported and len(self._examples_like(key)) < _MOST_TRIES:
            self._examples.add(captured)
        if recipe.tiles:
            return self._tiled(key, captured, recipe, allowance, surveyed)
        regions, overshoot = recipe.regions, 0
        if (
            captured.digest != recipe.graph
            and not is_planned
            and (items := refitted(captured, regions))
            and regions
        ):
            return _Specialised(key, captured, program_of(captured, items))
        if captured.digest != recipe.graph and train:
            scratch = scratch_of(captured, self.device, key.modes.autocast)
            share = min(key.arguments.nbytes / max(recipe.input_bytes, 1), 1)
            if self.is_alone and not is_planned:
                savings = Savings(captured, scratch, self.device, within=recipe.regions[0].modules)
                regions, overshoot = found_again(savings, recipe, share)
            else:
                # Low enough to take in all that the planned loops did, however much it has shrunk.
                threshold = max(int(recipe.threshold * share**_STEEPEST_SHRINKING), 1)
                loops = Savings(captured, scratch, self.device).loops(threshold, recipe.allowance)
                regions, overshoot = loops.regions, left_over(loops, recipe) * is_planned
        elif captured.digest != recipe.graph:
            regions, _, overshoot = _inference_loops(surveyed(), captured, allowance, recipe)
        return _Specialised(key, captured, program_of(captured, rebuilt(captured, regions)), overshoot)

    def _tiled(
        self,
        key: GraphKey,
        captured: ModuleGraph,
        recipe: Recipe,
        allowance: int,
        surveyed: Callable[[], CallTree],
    ) -> _Specialised:
        """Use the planned tiles, or find others if this call runs other ops."""
        graph, overshoot = self._with_tiles(captured, recipe), 0
        if graph and captured.digest == recipe.graph:
            return _Specialised(key, captured, program_of(graph, rebuilt(graph, recipe.regions)))
        if graph and (items := refitted(graph, recipe.regions)):
            return _Specialised(key, captured, program_of(graph, items))
        if key.modes.train:
            found = TileSearch(captured, train=True).solve_on(self.device, key.modes.autocast, allowance)
            regions, tiles = tuple[Region, ...](), found and found.tiles
            overshoot = max(found.level - allowance, 0) if found else 0
        else:
            regions, tiles, overshoot = _inference_loops(surveyed(), captured, allowance, recipe)
        graph = self._with_tiles(captured, dataclasses.replace(recipe, tiles=tiles)) or captured
        return _Specialised(key, captured, program_of(graph, rebuilt(graph, regions)), overshoot)

    def _with_tiles(self, captured: ModuleGraph, recipe: Recipe) -> CapturedGraph | None:
        """Return the graph in which the recipe's regions lie; `None` if its tiles are for other ops."""
        if recipe.tiles is None:
            return captured
        found = restored(captured, recipe.tiles, Site(self.device.backend, captured.key.device))
        return TiledGraph(*found, train=captured.key.modes.train) if found else None


def _inference_loops(
    tree: CallTree, captured: ModuleGraph, allowance: int, recipe: Recipe
) -> tuple[tuple[Region, ...], Tiles | None, int]:
    """With by how much they miss the allowance. The recipe's opaque submodules look after themselves."""
    planner = InferencePlanner(Owners(tree, Progress()))
    calls = opaque_calls(tree.root, captured.key.opaque)
    given = tuple(0 if path in recipe.opaque else planner.owners.rise(call) for path, call in calls)
    solve = functools.partial(planner.solve_graph, captured, tree.levels[0], allowance, given)
    solved = solve(tiled=True) if recipe.tiles else solve()
    solved = solved if solved.tiles or not recipe.tiles else solve()
    return solved.solution.regions, solved.tiles, max(solved.solution.level - allowance, 0)
