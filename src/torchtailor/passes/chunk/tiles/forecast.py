"""About what a schedule holds and how long it takes. It guides the search; an estimate has the last word."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from torchtailor.graph.costs.meter import ForwardCost, Saved
from torchtailor.hardware.devices import Device
from torchtailor.ops.dimensions.halo import Halo
from torchtailor.passes.chunk.tiles.schedule import Item, Overwrites, Sweep, makes, reads, schedule
from torchtailor.passes.chunk.tiles.steps import Step, Steps, TileOf
from torchtailor.passes.chunk.tiles.sweep import size_of

MOST_TILES = 64
# For each tile, in units of `Device.op_overhead` for each step, and in passes over each whole operand.
_LAUNCHES, _WEIGHT_PASSES = 4, 8
_FOR_GRADIENTS = 1.35  # times what a tile holds in forward
_PART_PASSES, _PART_LAUNCHES = 4, 16
_MOST_COPIES = 4
_BACKWARD = 2  # times the work of forward


class Prices(NamedTuple):
    """What a graph's nodes cost when they run whole."""

    device: Device
    costs: Mapping[Node, ForwardCost]
    scratch: Mapping[Node, int]
    saved: Mapping[Node, Saved] | None
    """`None` for a pass without gradients."""
    cuttable: Collection[Node]
    """The nodes that could run in tiles. What the others hold is left to other loops."""


class SweepCost(NamedTuple):
    """A sweep in `n` tiles holds `halos + shrinking / n` bytes, and takes `once + n * each` seconds."""

    halos: float
    shrinking: float
    once: float
    each: float
    most: int
    """Tiles."""

    def tiles(self, room: float) -> int:
        return min(max(math.ceil(self.shrinking / max(room - self.halos, 1)), 2), self.most)

    @property
    def least(self) -> int:
        return int(self.halos + self.shrinking / self.most)


class Forecast(NamedTuple):
    kept: frozenset[Step]
    items: list[Item]
    fixed: list[int]
    """The bytes held during each item, apart from a sweep's tiles."""
    floors: list[int]
    """The least for each item; 0 for those that tiles cannot help."""
    sweeps: list[tuple[int, SweepCost]]
    """With their `fixed` bytes."""
    plain_seconds: float

    @property
    def level(self) -> int:
        return max(self.floors, default=0)

    def excess(self, target: int) -> int:
        return sum(floor - target for floor in self.floors if floor > target)

    def seconds(self, target: int) -> float:
        return self.plain_seconds + sum(c.once + c.each * c.tiles(target - fixed) for fixed, c in self.sweeps)


class Forecaster:
    def __init__(self, steps: Steps, prices: Prices) -> None:
        self.steps, self._prices, self._train = steps, prices, prices.saved is not None
        self._overwrites = Overwrites(steps)
        self._sweeps: dict[Sweep, SweepCost] = {}
        self._known: dict[frozenset[Step], Forecast] = {}
        graph = steps.graph
        self._owner: dict[Step, Step] = {}
        self._size: dict[Step, int] = defaultdict(int)
        for step in steps.all:
            base = None if step.run else steps.of.get(graph.base.get(step.node))  # type: ignore[arg-type]
            self._owner[step] = self._owner.get(base, base) if base else step
            self._size[step] = step.nbytes if step.run else graph.nbytes.get(step.node, 0)

    @functools.cached_property
    def untiled(self) -> int:
        """The most that one op needs by itself, of those that could run in tiles and do not."""
        whole = (step for step in self.steps.all if not step.merge and step.node in self._prices.cuttable)
        size = self._size
        return max(
            (size[s] + sum(size[e] for e in {*s.operands}) + self._scratch(s) for s in whole), default=0
        )

    def __call__(self, kept: frozenset[Step]) -> Forecast:
        if kept not in self._known:
            items = schedule(self.steps, kept)
            fixed = self._in_training(items) if self._train else self._in_inference(items)
            floors, sweeps, seconds = [], [], 0.0
            for item, held in zip(items, fixed, strict=True):
                if isinstance(item, Sweep):
                    sweeps.append((held, cost := self.cost(item)))
                    floors.append(held + cost.least)
                else:
                    floors.append(held * (item.node in self._prices.cuttable))
                    seconds += self._seconds(item) * (1 + _BACKWARD * self._train)
            self._known[kept] = Forecast(kept, items, fixed, floors, sweeps, seconds)
        return self._known[kept]

    def _in_inference(self, items: Sequence[Item]) -> list[int]:
        return self._with_scratch(items, self._alive(items, self._overwrites.of(items), {}))

    def _with_scratch(self, items: Sequence[Item], levels: Sequence[int]) -> list[int]:
        extras = (0 if isinstance(item, Sweep) else self._scratch(item) for item in items)
        return list(map(sum, zip(levels, extras, strict=True)))

    def _scratch(self, step: Step) -> int:
        """A tile copies a thin volume a few times, but never unfolds it."""
        whole = self._prices.scratch.get(step.node, 0)
        if step.run and not (step.operands or step.merge):  # a CPU draws a mask as 32-bit numbers
            return 4 * step.nbytes * (self._prices.device.backend == "cpu")
        if not (whole and step.run and step.operands):
            return whole
        return min(whole, _MOST_COPIES * (step.nbytes + sum(each.nbytes for each in step.operands)))

    def _alive(
        self, items: Sequence[Item], overwrites: Sequence[Mapping[Step, Step]], held: Collection[Step]
    ) -> list[int]:
        """Return the bytes of whole tensors during each item of forward. Those `held` are never freed."""
        owner, change = self._owner, [0] * (len(items) + 2)
        last = {owner.get(each): index for index, item in enumerate(items) for each in reads(item)}
        last |= dict.fromkeys(map(owner.get, (*self.steps.outputs, *held)), len(items))
        for index, (item, reuse) in enumerate(zip(items, overwrites, strict=True)):
            for step in makes(item):
                change[index + (step in reuse)] += self._size[step]
                change[last.get(step, index) + 1] -= self._size[step]
        return list(itertools.accumulate(change))[: len(items)]

    def _in_training(self, items: Sequence[Item]) -> list[int]:
        """Return the more of what each item holds in forward and in backward."""
        saved, owner, size = self._prices.saved or {}, self._owner, self._size
        first_saved: dict[Step, int] = {}
        hidden, gradients = [0] * len(items), [0] * (len(items) + 1)
        last = {each: index for index, item in enumerate(items) for each in reads(item)}
        last |= dict.fromkeys(self.steps.outputs, len(items) - 1)
        summed = [0] * len(items)
        for index, item in enumerate(items):
            keeps: Sequence[Step] = reads(item)
            if not isinstance(item, Sweep) and not item.run:
                what = saved.get(item.node, Saved())
                keeps, hidden[index] = (
                    [self.steps.of[n] for n in what.values if n in self.steps.of],
                    what.hidden,
                )
            for each in keeps:
                first_saved.setdefault(owner.get(each, each), index)
            for each in makes(item):
                if each.needs_grad and size[each]:
                    gradients[index] += each.nbytes
                    gradients[last.get(each, index) + 1] -= each.nbytes
            for each in reads(item):
                if each.needs_grad and each.position < 0 and last[each] == index:  # a weight's stays
                    gradients[0] += each.nbytes
                    gradients[index + 1] -= each.nbytes
                elif each.needs_grad and (last[each] > index or not size[each]):  # added to another
                    summed[index] += each.nbytes * (isinstance(item, Sweep) or bool(size[item]))
        inner, kept = list(itertools.accumulate(hidden)), [0] * len(items)
        for step, index in first_saved.items():
            kept[index] += size[step]
        forward = self._alive(items, [{}] * len(items), first_saved)
        backward = map(
            sum, zip(itertools.accumulate(kept), itertools.accumulate(gradients), summed, strict=False)
        )
        return self._with_scratch(
            items, [max(a, b) + c for a, b, c in zip(forward, backward, inner, strict=True)]
        )

    def _seconds(self, step: Step) -> float:
        """A part of a norm or of dropout costs a few passes over its tensors."""
        if (
            step.run
            and not isinstance(step.run, TileOf)
            and (step.merge or step.node not in self._prices.costs)
        ):
            device, largest = self._prices.device, max(each.nbytes for each in (step, *step.operands))
            return _PART_PASSES * largest / device.bandwidth + _PART_LAUNCHES * device.op_overhead
        return self._prices.costs[step.node].seconds

    def cost(self, sweep: Sweep) -> SweepCost:
        if sweep not in self._sweeps:
            self._sweeps[sweep] = self._price(sweep)
        return self._sweeps[sweep]

    def _price(self, sweep: Sweep) -> SweepCost:
        device, nbytes = self._prices.device, self.steps.graph.nbytes
        # As shares of a tensor: the rows beyond a tile that it needs, and the fewest that any user does.
        extra: dict[Step, float] = defaultdict(float)
        nearest: dict[Step, float] = {}
        busiest, weights, edges = 0.0, 0, 0.0
        for step in reversed(sweep.members):
            busy = step.nbytes * (1 + (extra[step] > 0)) + self._scratch(step)
            own, whole = 0.0, 0
            for each, axis in zip(step.operands, step.axes, strict=True):
                overlap = axis.halo.overlap / axis.size if axis and isinstance(axis.halo, Halo) else 0.0
                extra[each] = max(extra[each], extra[step] + overlap)
                nearest[each] = min(nearest.get(each, math.inf), extra[step] - overlap)
                busy += each.nbytes * (1 + 2 * step.reduces) if axis else 0
                whole += 0 if axis else each.nbytes
                own = max(own, overlap)
            # A kernel may lay its weight out anew.
            edges = max(edges, busy * (own + extra[step] * self._train) + whole * (1 + 2 * self._train))
            busiest, weights = max(busiest, busy), weights + whole
        made = sum(target.nbytes for target in sweep.targets)
        work = sum(map(self._seconds, sweep.members))
        parts = sum(not isinstance(step.run, TileOf) for step in sweep.members)
        launches = (
            _LAUNCHES * (len(sweep.members) + len(sweep.targets)) + _PART_LAUNCHES * parts / 2
        ) * device.op_overhead
        each_tile, most = (
            launches + _WEIGHT_PASSES * weights / device.bandwidth,
            min(size_of(sweep), MOST_TILES),
        )
        if not self._train:
            tails = sum(s.nbytes * min((extra[s] - nearest[s]) / 2, 1) for s in sweep.members if s in nearest)
            return SweepCost(
                tails + edges, busiest + made, work + 2 * made / device.bandwidth, each_tile, most
            )
        sizes = {step: nbytes.get(step.node, 0) for step in sweep.members}
        halos = edges + sum(size * extra[step] for step, size in sizes.items())
        again = sum(self._seconds(step) * extra[step] for step in sweep.members)
        passes = 2 + _BACKWARD
        once = passes * work + 4 * (made + sum(each.nbytes for each in sweep.reads)) / device.bandwidth
        return SweepCost(
            _FOR_GRADIENTS * halos,
            _FOR_GRADIENTS * (busiest + sum(sizes.values())),
            once,
            passes * (each_tile + again),
            most,
        )
