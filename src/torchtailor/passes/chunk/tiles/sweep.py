"""Runs a sweep: for each tile, which rows every step computes, and which of its operands' rows it takes.

Without gradients the tiles stream: a step computes each row once, and holds the last few for the next tile.
With gradients they overlap, so that backward can compute any tile again by itself.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtailor.graph.captured import dense_strides
from torchtailor.graph.codegen import Ref, Statement, generate
from torchtailor.ops.dimensions import Axis
from torchtailor.ops.dimensions.halo import Halo, rows_of
from torchtailor.passes.chunk.backward import is_recorded, run_loop
from torchtailor.passes.chunk.pieces import Pieces, Results
from torchtailor.passes.chunk.tiles.schedule import Sweep
from torchtailor.passes.chunk.tiles.steps import Step
from torchtailor.trace.folding import are_ghosts, counted

Rows = Any
"""An array with a row's number for each tile."""
Source = Step | tuple[Step, int | None]
"""A member; or an input, with the dimension that is cut."""

_NEVER = 2**62


def size_of(sweep: Sweep) -> int:
    """Return the range that a sweep's tiles are counted in: that of its coarsest result."""
    return min(target.size for target in sweep.targets)


class Tiled:
    """A sweep as a function from the tensors that it reads to those that it makes."""

    def __init__(self, sweep: Sweep, step: int, overwrites: Mapping[Step, Step]) -> None:
        self._sweep, self._step, self._overwrites = sweep, step, overwrites

    def __call__(self, *wholes: Tensor) -> Sequence[Tensor]:
        return run_loop(self._overlapping if is_recorded(wholes) else self._streaming, *wholes)

    @functools.cached_property
    def _overlapping(self) -> Pieces:
        return _Tiles(self._sweep, self._step, {}, streams=False)

    @functools.cached_property
    def _streaming(self) -> Pieces:
        return _Tiles(self._sweep, self._step, self._overwrites, streams=True)


@dataclass(frozen=True)
class _Bounds:
    """Stands as the halo of an `Axis`, for pieces that are numbered by their tile."""

    low: Rows
    high: Rows

    def __call__(self, tile: int, _: int, size: int) -> tuple[int, int]:
        return self.low[tile], self.high[tile]


class _Work(NamedTuple):
    """What one step does for one tile. Windows are a start and a length within a step's rows."""

    start: int
    stop: int
    held: int
    """How many rows it has from earlier tiles."""
    holds: int
    """How many it leaves for the next."""
    own: tuple[int, int]
    """Those that go into the result."""
    windows: tuple[tuple[int, int], ...]


class _Tiles(Pieces):
    def __init__(self, sweep: Sweep, step: int, overwrites: Mapping[Step, Step], *, streams: bool) -> None:
        self._streams, self._targets = streams, sweep.targets
        # An input that is overwritten is copied first, and so its rows are held like those of a member.
        self._copies = {source: _copy_of(source, target) for target, source in overwrites.items()}
        self._ahead_of = {self._copies[source]: target for target, source in overwrites.items()}
        self._members = (*self._copies.values(), *sweep.members)
        self._sources = {each: self._sources_of(each) for each in self._members}
        size = size_of(sweep)
        stops = np.minimum(np.arange(step, size + step, step), size)
        bounds = self._streamed(stops, step) if streams else self._overlapped(stops)
        self._tabulate(*bounds)
        inputs = list({s: None for each in self._sources.values() for s in each if isinstance(s, tuple)})
        self._program = self._generated(inputs)
        super().__init__(
            self._alone,
            [(sweep.reads.index(whole), self._input_axis(whole, dim)) for whole, dim in inputs],
            [self._merge(target, *bounds[2][target]) for target in sweep.targets],
            [target.example for target in sweep.targets],
            {sweep.targets.index(target): sweep.reads.index(source) for target, source in overwrites.items()},
        )

    def _sources_of(self, step: Step) -> list[Source]:
        members = set(self._members)
        copies = {} if step in self._ahead_of else self._copies
        pairs = zip(step.operands, step.axes, strict=True)
        return [s if s in members else copies.get(s) or (s, axis and axis.dim) for s, axis in pairs]

    def _piped(self, step: Step) -> Iterator[tuple[Step, Axis]]:
        pairs = zip(self._sources[step], step.axes, strict=True)
        return ((source, axis) for source, axis in pairs if isinstance(source, Step) and axis)

    def _overlapped(self, stops: Rows) -> tuple[dict[Step, Rows], dict[Step, Rows], dict[Step, Any]]:
        """Return for each step the bounds of what it computes, and for each target those of its own share."""
        edges = np.concatenate([[0], stops])
        own = {t: (t.size * edges[:-1] // edges[-1], t.size * stops // edges[-1]) for t in self._targets}
        starts, ends = ({target: pair[side] for target, pair in own.items()} for side in (0, 1))
        for step in reversed(self._members):
            for source, axis in self._piped(step):
                low, high = axis.span(starts[step], ends[step])
                starts[source] = np.minimum(starts.get(source, _NEVER), low // _unit(source))
                ends[source] = np.maximum(ends.get(source, 0), -(-high // _unit(source)))
        return starts, ends, own

    def _streamed(self, stops: Rows, step: int) -> tuple[dict[Step, Rows], dict[Step, Rows], dict[Step, Any]]:
        """Early steps are ahead of the results by their halos, so the first tiles lie before the image."""
        lead = 1
        while True:
            ends = self._frontiers(np.concatenate([np.arange(1 - lead, 1) * step, stops]))
            if not any(rows[0] for rows in ends.values()) or lead > 4 * len(stops) * step:
                break
            lead *= 2
        first = min(int(np.argmax(rows > 0)) for rows in ends.values())
        ends = {each: rows[first:] for each, rows in ends.items()}
        starts = {each: np.concatenate([[0], rows[:-1]]) for each, rows in ends.items()}
        return starts, ends, {target: (starts[target], ends[target]) for target in self._targets}

    def _frontiers(self, stops: Rows) -> dict[Step, Rows]:
        """Return how far each step has got after each tile. `reach` is where an endless image would be."""
        reach = {target: target.size * stops // stops[-1] for target in self._targets}
        ends: dict[Step, Rows] = {}
        for step in reversed(self._members):
            if target := self._ahead_of.get(step):
                reach[step] = np.maximum(reach[step], ends[target] * _unit(target))
            end = ends[step] = np.maximum(np.clip(reach[step], 0, step.size), ends.get(step, 0))
            for source, axis in self._piped(step):
                far = axis.halo.reach(0, reach[step])[1] if isinstance(axis.halo, Halo) else reach[step]
                far, needed = (axis.before + far) * axis.inner, np.where(end > 0, axis.span(0, end)[1], 0)
                reach[source] = np.maximum(reach.get(source, -_NEVER), -(-far // _unit(source)))
                ends[source] = np.maximum(ends.get(source, 0), -(-needed // _unit(source)))
        return ends

    def _tabulate(self, starts: dict[Step, Rows], ends: dict[Step, Rows], own: dict[Step, Any]) -> None:
        """Work out every step's `_Work`, and which tiles differ only in where they lie."""
        self._low: dict[Source, Rows] = {each: starts[each] * _unit(each) for each in self._members}
        self._high: dict[Source, Rows] = {each: ends[each] * _unit(each) for each in self._members}
        spans: dict[Step, list[Any]] = {step: [] for step in self._members}
        for step in self._members:
            is_busy = ends[step] > starts[step]
            for source, axis in zip(self._sources[step], step.axes, strict=True):
                low, high = axis.span(starts[step], ends[step]) if axis else (0, 0)
                spans[step].append((low, high))
                if axis:
                    wanted = starts[step] < ends[step][-1] if isinstance(source, Step) else is_busy
                    self._low[source] = np.minimum(
                        self._low.get(source, _NEVER), np.where(wanted, low, _NEVER)
                    )
                    self._high[source] = np.maximum(self._high.get(source, 0), np.where(is_busy, high, 0))
        self._low = {source: np.minimum(low, self._high[source]) for source, low in self._low.items()}
        self._work: dict[Step, list[_Work]] = {}
        shapes = []
        for step in self._members:
            low, high, unit, is_busy = (
                self._low[step],
                self._high[step],
                _unit(step),
                ends[step] > starts[step],
            )
            first, last = own.get(step, (0 * low, 0 * low))
            holds = np.append(high[:-1] - low[1:], 0) * self._streams
            columns = [
                starts[step] * unit - low,
                holds,
                (first * unit - low) * (step in own),
                (last - first) * unit,
            ]
            for source, (near, far) in zip(self._sources[step], spans[step], strict=True):
                columns += [(near - self._low.get(source, 0)) * is_busy, (far - near) * is_busy]
            shapes += [ends[step] - starts[step], *columns]
            self._work[step] = [
                _Work(a, b, held, left, (at, length), tuple(zip(rest[::2], rest[1::2], strict=True)))
                for a, b, held, left, at, length, *rest in np.stack(
                    [starts[step], ends[step], *columns], 1
                ).tolist()
            ]
        self._shapes = [row.tobytes() for row in np.stack(shapes, 1)]

    def _input_axis(self, whole: Step, dim: int | None) -> Axis | None:
        if dim is None:
            return None
        bounds = _Bounds(self._low[whole, dim].tolist(), self._high[whole, dim].tolist())
        return Axis(dim, whole.example.shape[dim], halo=bounds)

    @staticmethod
    def _merge(target: Step, starts: Rows, stops: Rows) -> Any:
        merge = target.merge
        return (
            merge._replace(halo=_Bounds(starts.tolist(), stops.tolist()))
            if isinstance(merge, Axis)
            else merge
        )

    def _generated(self, inputs: Sequence[Source]) -> Any:
        statements = [
            Statement(step, self._rows, (step, Ref("tile"), Ref("tails"), *map(Ref, self._sources[step])))
            for step in self._members
        ]
        statements += [Statement((t, "own"), self._own, (t, Ref("tile"), Ref(t))) for t in self._targets]
        return generate(["tails", "tile", *inputs], statements, [(t, "own") for t in self._targets])

    def _alone(self, tile: int, _: int, *pieces: Tensor) -> Any:
        """Compute a tile that overlaps its neighbours, and so needs nothing of theirs."""
        return self._program({}, tile, *pieces)

    def _rows(self, step: Step, tile: int, tails: dict[Step, Tensor], *operands: Tensor) -> Tensor | None:
        """Compute a step's new rows, and return them after those that it holds."""
        work, rows = self._work[step][tile], None
        if work.stop > work.start:
            triples = zip(operands, step.axes, work.windows, strict=True)
            pieces = [rows_of(each, axis.dim, *window) if axis else each for each, axis, window in triples]
            rows = step.run(work.start, work.stop, *pieces)  # type: ignore[misc]
        if not isinstance(step.merge, Axis):
            return rows
        dim = step.merge.dim
        if work.held:
            rows = tails.pop(step) if rows is None else torch.cat([tails.pop(step), rows], dim)
        if work.holds and rows is not None:
            tails[step] = rows.narrow(dim, rows.shape[dim] - work.holds, work.holds).clone()
        return rows

    def _own(self, target: Step, tile: int, rows: Tensor | None) -> Tensor | None:
        start, length = self._work[target][tile].own
        if rows is None or not length:
            return None
        return rows_of(rows, target.merge.dim, start, length) if isinstance(target.merge, Axis) else rows

    def turns(self, wholes: Sequence[Tensor]) -> Iterator[tuple[int, int, int]]:
        """An estimate runs the first tile, which allocates, and then the last of each shape."""
        times = dict.fromkeys(range(len(self._shapes)), 1)
        if are_ghosts(wholes):
            later = self._shapes[1:]
            lasts = {shape: tile for tile, shape in enumerate(later, 1)}
            times = {0: 1} | {tile: later.count(self._shapes[tile]) for tile in sorted(lasts.values())}
        return ((tile, tile + 1, count) for tile, count in times.items())

    def run(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        results, tails, expected = Results(self, wholes), dict[Step, Tensor](), 0
        for tile, following, times in self.turns(wholes):
            if tile != expected:
                self._skip_to(tile, tails, wholes[0])
            with counted(times):
                results.add(self._program(tails, tile, *self.take(wholes, tile, following)), tile, following)
            expected = following
        return results.finish()

    def _skip_to(self, tile: int, tails: dict[Step, Tensor], ghost: Tensor) -> None:
        """Give an estimate the rows that the tiles which it skips would have left."""
        for step in self._members:
            old, held = tails.pop(step, None), self._work[step][tile].held
            if held and isinstance(step.merge, Axis):
                like, dim = step.example if old is None else old, step.merge.dim
                shape = (*like.shape[:dim], held, *like.shape[dim + 1 :])
                is_alike = old is not None and old.shape == shape
                tails[step] = (
                    like
                    if is_alike
                    else ghost.new_empty_strided(shape, dense_strides(shape, like), dtype=like.dtype)
                )


def _unit(step: Step) -> int:
    """Return how many entries of its dimension one row of a step has."""
    return step.merge.inner if isinstance(step.merge, Axis) else 1


def _copy_of(source: Step, target: Step) -> Step:
    dim = target.merge.dim  # type: ignore[union-attr]
    axis = Axis(dim, source.example.shape[dim])
    return Step(source.node, source.position, (source,), (), _copied, (axis,), axis, axis.size, source.relaid)


def _copied(start: int, stop: int, piece: Tensor) -> Tensor:
    return piece.clone()
