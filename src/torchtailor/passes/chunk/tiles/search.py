"""The tiles for one graph: along which dimension, at which resolutions, what is kept, and how long a tile is.

The aim is the least predicted time with no sweep above the target. From a few plain choices of the kept
tensors, a local search drops or keeps one at a time. Then each sweep is run on ghosts to size its tiles.
"""

import functools
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torchtailor.graph.captured import CapturedGraph, dense_bytes, order_of
from torchtailor.graph.costs.meter import Meter, with_meter
from torchtailor.graph.flow import tile_merge, tile_operands
from torchtailor.hardware.devices import Device
from torchtailor.ops.dimensions import Axis, Cut
from torchtailor.ops.dimensions.halo import Halo
from torchtailor.passes.budget import room_for_scratch
from torchtailor.passes.chunk.regions import even_step
from torchtailor.passes.chunk.tiles.forecast import Forecaster, Prices, SweepCost
from torchtailor.passes.chunk.tiles.keeping import Choice, improved, kept_at_first
from torchtailor.passes.chunk.tiles.rewriting import record
from torchtailor.passes.chunk.tiles.schedule import Item, Overwrites, Sweep
from torchtailor.passes.chunk.tiles.steps import Site, Step, Steps, has_halo
from torchtailor.passes.chunk.tiles.sweep import Tiled, size_of
from torchtailor.records.chunk import Tiles

# Computing tensors again can lower memory almost without end. It stops at this many times the plain time.
_SLOWEST = 3.0
# Each step down to the minimum asks for this share of the memory, and may take this many times as long.
_STEP_DOWN, _WORTH_A_STEP = 0.9, 1.15
_SLACK_AT_THE_MINIMUM = 1.02
_MOST_RESOLUTIONS, _SMALLEST_RESOLUTION = 6, 0.01
_HALO_ROWS = (64, 24, 8, 2)
"""After how many rows of halo the first choices start a new sweep. A deeper one is slow to trace."""
_STARTS = 2
_SIZINGS = 3
# A CPU is faster on tiles that hold about this much, since larger blocks are paged in afresh each time.
# That saves up to this share of the time.
_ROOMY, _PAGING = 64 * 2**20, 0.08
_THIN = 8  # rows, below which kernels slow down
_TRIAL_TILES = 16


class TileSolution(NamedTuple):
    level: int
    """The most bytes that the graph holds where tiles can help."""
    others: int
    """And elsewhere."""
    tiles: Tiles
    steps: Steps
    items: Sequence[Item]
    lengths: Mapping[Sweep, int]


class TileSearch:
    def __init__(self, graph: CapturedGraph, *, train: bool) -> None:
        self._graph, self._train = graph, train
        self._starts: list[Choice] | None = None
        self._descent: list[Choice] = []

    def solve(self, meter: Meter, allowance: int, given: Mapping[Node, int]) -> TileSolution | None:
        """Return the fastest tiles within `allowance`, or else the smallest; `None` if nothing can be tiled.

        `given` has the scratch of calls of submodules, which must be the same each time.
        """
        self._meter = meter
        if self._starts is None:
            self._starts = self._first_choices(given)
        if not self._starts:
            return None
        target, found = allowance, []
        for _ in range(_SIZINGS):
            choice = self._within(target)
            if choice is None:
                least = int(self._lowest().forecast.level * _SLACK_AT_THE_MINIMUM)
                found.append(self._sized(improved(self._lowest(), least), least))
                break
            found.append(self._sized(choice, allowance))
            if found[-1].level <= allowance:
                break
            target = min(target, choice.forecast.level) - (found[-1].level - allowance)
        return min(found, key=lambda solution: solution.level)

    def solve_on(self, device: Device, autocast: torch.dtype | None, allowance: int) -> TileSolution | None:
        """`solve`, outside a trace."""
        return with_meter(device, autocast, lambda meter: self.solve(meter, allowance, {}), room_for_scratch)

    # What is kept.

    def _within(self, target: int) -> Choice | None:
        if target <= 0:
            return None
        # From the fewest resolutions in tiles to the most, each from its best start.
        groups = itertools.groupby(self._starts or (), key=lambda choice: choice.forecaster)
        starts = (min(group, key=lambda choice: choice.rank(target)) for _, group in groups)
        hopeful = (choice for choice in starts if choice.forecaster.untiled <= target)
        tried = (improved(choice, target, is_hasty=True) for choice in hopeful)
        fitting = itertools.islice(
            (choice for choice in tried if not choice.forecast.excess(target)), _STARTS
        )
        found = [improved(choice, target) for choice in fitting]
        if not any(self._serves(choice, target) for choice in found):
            self._lowest()
            found = [improved(c, target) for c in self._descent if c.forecast.level <= target][:1]
        return min((c for c in found if self._serves(c, target)), key=lambda c: c.rank(target), default=None)

    def _serves(self, choice: Choice, target: int) -> bool:
        excess, seconds = choice.rank(target)
        return not excess and seconds <= _SLOWEST * self._plain_seconds

    def _lowest(self) -> Choice:
        """Ask for less and less, for as long as the memory that it saves is worth the time."""
        if self._descent:
            return self._descent[-1]
        starts = sorted(self._starts or (), key=lambda choice: choice.forecast.level)
        best = starts[0]
        self._descent.append(best)
        while True:
            level = best.forecast.level
            target = int(level * _STEP_DOWN)
            # The last start has the most in tiles.
            rivals = [best, *(c for c in starts[:_STARTS] if c.forecaster is not best.forecaster)]
            tried = (improved(choice, target, is_hasty=True) for choice in rivals)
            lower = next((choice for choice in tried if self._serves(choice, target)), None)
            if lower is None:
                return best
            steps_down = math.log(lower.forecast.level / level, _STEP_DOWN)
            if lower.rank(lower.forecast.level)[1] > best.rank(level)[1] * _WORTH_A_STEP**steps_down:
                return best
            self._descent.append(best := lower)

    def _first_choices(self, given: Mapping[Node, int]) -> list[Choice]:
        graph, meter = self._graph, self._meter
        if not (cuts := self._cuts()):
            return []
        costs, strides = meter.in_order(graph)
        orders = _orders(graph, strides)
        scratch = {node: cost.scratch for node, cost in costs.items()} | dict(given)
        prices = Prices(meter.device, costs, scratch, meter.saved(graph) if self._train else None, cuts)
        self._plain_seconds = sum(cost.seconds for cost in costs.values()) * (3 if self._train else 1)
        weights, choices = _resolutions(cuts), []
        for threshold in _thresholds(weights.values()):
            chosen = {node: cut for node, cut in cuts.items() if weights[node] >= threshold}
            forecaster = Forecaster(Steps(graph, chosen, Site(meter.device.backend), orders), prices)
            kept = dict.fromkeys(kept_at_first(forecaster.steps, rows) for rows in _HALO_ROWS)
            choices += [Choice(forecaster, forecaster(each)) for each in kept]
        # Where launches bound the time, tiles are slow even if nothing is computed again.
        roomy = min(each.forecast.seconds(sys.maxsize) for each in choices if each.forecaster is forecaster)
        self._plain_seconds = max(self._plain_seconds, roomy)
        return choices

    # The dimension.

    def _cuts(self) -> dict[Node, Cut]:
        """From each op with a halo, the largest first, spread the cut that costs least."""
        propagator, found = self._graph.propagator, dict[Node, Cut]()
        seeds = {node: [c for c in propagator.tile_cuts(node) if has_halo(c)] for node in self._graph.nodes}
        for seed in sorted((node for node in seeds if seeds[node]), key=lambda node: -_bytes(node)):
            if seed not in found:
                options = [propagator.tiles(seed, cut, found) for cut in seeds[seed]]
                found |= min(options, key=functools.partial(_burden, {n for o in options for n in o}))
        return {node: found[node] for node in self._graph.nodes if node in found}

    # The tiles' lengths.

    def _sized(self, choice: Choice, allowance: int) -> TileSolution:
        (forecaster, forecast), lengths = choice, dict[Sweep, int]()
        steps, items = forecaster.steps, forecast.items
        overwrites = [{}] * len(items) if self._train else Overwrites(steps).of(items)
        rows = list(zip(items, forecast.fixed, forecast.floors, overwrites, strict=True))
        level = max((floor for item, _, floor, _ in rows if isinstance(item, Step)), default=0)
        others = max((fixed for item, fixed, _, _ in rows if isinstance(item, Step)), default=0)
        # The tightest comes first, since the others may have as much as it needs.
        for item, fixed, _, reuse in sorted(rows, key=lambda row: -row[2]):
            if isinstance(item, Sweep):
                room = max(allowance, forecast.level, level) - fixed
                lengths[item], piece = self._fitted(item, reuse, forecaster.cost(item), room)
                level = max(level, fixed + piece)
        lengths = {item: lengths[item] for item in items if isinstance(item, Sweep)}
        return TileSolution(level, others, record(steps, forecast.kept, lengths), steps, items, lengths)

    def _fitted(
        self, sweep: Sweep, reuse: Mapping[Step, Step], cost: SweepCost, room: int
    ) -> tuple[int, int]:
        """Return the length and the bytes of the fastest tiles that fit `room`, or else of the smallest."""
        size, tried, fewest = size_of(sweep), dict[int, tuple[int, float]](), 2.0
        if self._meter.device.backend == "cpu":
            fewest = max(min(cost.shrinking / _ROOMY, _PAGING * cost.once / cost.each, cost.most), fewest)
        longest, shortest = even_step(size, max(size / fewest, _THIN)), max(size // (2 * cost.most), 1)
        length = min(even_step(size, size / cost.tiles(room)), longest)
        for attempt in range(_SIZINGS + 1):
            piece, _ = tried[length] = self._measure(sweep, reuse, length)
            if piece <= room and (attempt or piece > room / 2):
                break
            wanted = length * room / max(piece, 1) / (1.1 + attempt * attempt / 2)
            if (length := min(max(even_step(size, wanted), shortest), longest)) in tried:
                break
        best = min(tried, key=lambda each: (max(tried[each][0], room), tried[each][1]))
        return best, tried[best][0]

    def _measure(self, sweep: Sweep, reuse: Mapping[Step, Step], length: int) -> tuple[int, float]:
        """Return the bytes that a sweep holds beyond its inputs and results, and its seconds."""
        run, nodes = Tiled(sweep, length, reuse), [each.example for each in sweep.reads]
        if not self._train:
            cost = self._meter.cost(run, nodes)
            held = cost.scratch if cost else None
        else:
            cost = self._meter.cost(functools.partial(_forward_and_backward, sweep, run), nodes)
            held = cost.scratch - sum(target.nbytes for target in sweep.targets) if cost else None
        if cost is None or held is None:
            return sum(step.nbytes for step in sweep.members), math.inf
        return max(held, 0), cost.seconds


def _forward_and_backward(sweep: Sweep, run: Tiled, *wholes: Tensor) -> object:
    """The results stand in for their own gradients."""
    leaves = [
        whole.requires_grad_() for whole, step in zip(wholes, sweep.reads, strict=True) if step.needs_grad
    ]
    with torch.enable_grad():
        results = [each for each in run(*wholes) if each.requires_grad]
    seeds = [each.detach() for each in results]
    return torch.autograd.grad(results, leaves, seeds, allow_unused=True) if results else None


def _orders(graph: CapturedGraph, strides: Mapping[Node, Sequence[int]]) -> dict[int, tuple[int, ...]]:
    """Map each node's position to the order of its dimensions in memory, innermost first."""
    found = {}
    for position, node in enumerate(graph.nodes):
        if node in strides and node not in graph.barriers and all(strides[node]):
            shape = node.meta["val"].shape
            # A batch of one may have any stride, and kernels tell layouts apart by it.
            batch = (0,) * (shape[:1] == (1,))
            found[position] = (*(dim for dim in order_of(shape, strides[node]) if dim not in batch), *batch)
    return found


def _bytes(node: Node) -> int:
    return max(map(dense_bytes, (node, *tile_operands(node)[:1])))


def _burden(rivals: Collection[Node], cuts: Mapping[Node, Cut]) -> float:
    """Rank a dimension by the bytes that ops hold on a thin tile, or whole if they have no such cut."""
    total = 0.0
    for node in rivals:
        share = 1.0
        if cut := cuts.get(node):
            halos = [axis.halo.overlap for axis in cut.inputs if axis and isinstance(axis.halo, Halo)]
            # The outermost has the longest runs in memory, and so the fastest kernels.
            slower = 1 + _stride_rank(node.meta["val"], tile_merge(node, cut))
            share = slower * (max(1 / _TRIAL_TILES, 1 / cut.size) + sum(halos) / cut.size)
        total += share * _bytes(node)
    return total


def _stride_rank(value: Tensor, axis: object) -> int:
    """Count the dimensions of space that lie further out in memory."""
    return (
        sum(stride > value.stride(axis.dim) for stride in value.stride()[2:]) if isinstance(axis, Axis) else 0
    )


def _resolutions(cuts: Mapping[Node, Cut]) -> dict[Node, int]:
    """Weigh each node by the largest tensor that has as many rows as one of its own.

    So a narrow tensor between wide ones is tiled with them.
    """
    rows: dict[Node, list[tuple[int, int]]] = {}
    largest: dict[int, int] = defaultdict(int)
    for node, cut in cuts.items():
        pairs = zip((node, *tile_operands(node)), (tile_merge(node, cut), *cut.inputs), strict=True)
        rows[node] = [
            (axis.extent * axis.inner, dense_bytes(each)) for each, axis in pairs if isinstance(axis, Axis)
        ]
        for count, size in rows[node]:
            largest[count] = max(largest[count], size)
    return {node: max(largest[count] for count, _ in own) for node, own in rows.items()}


def _thresholds(weights: Collection[int]) -> list[int]:
    found: list[list[int]] = []
    for weight in sorted({w for w in weights if w >= _SMALLEST_RESOLUTION * max(weights)}, reverse=True):
        if not found or weight * 1.5 < found[-1][0]:
            found.append([])
        found[-1].append(weight)
    return [group[-1] for group in found[:_MOST_RESOLUTIONS]]
