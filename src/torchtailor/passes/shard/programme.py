"""An integer programme that picks one option of each decision: least time, under a limit on memory."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse

Columns = tuple[int, ...]
"""Their sum is 1 when some condition holds, and otherwise 0."""
Pairs = dict[tuple[Any, Any], Columns]

_GAP = 1e-3
_GAP_OF_MEMORY = 1e-2
_WEIGHT_OF_TIME = 1e-3
_OBJECTIVE_SCALE = 1e3
_SLACK = 1.002
_MOST_ROUNDS = {False: 12, True: 3}


class Amount:
    """A linear function of the columns."""

    def __init__(self) -> None:
        self.terms: dict[int, float] = defaultdict(float)

    def add(self, columns: Collection[int], amount: float) -> None:
        for column in columns if amount else ():
            self.terms[column] += amount


class Solution(NamedTuple):
    options: tuple[int, ...]
    """For each decision."""
    seconds: float
    peak: float
    gap: float | None


class Programme:
    """Memory is a set of amounts, each held for a span of moments. Only moments that matter become rows."""

    def __init__(self) -> None:
        self.decisions: list[range] = []
        self._width = 0
        self._equalities: list[tuple[Columns, Columns]] = []
        self._bounds: list[tuple[Columns, int]] = []
        self._times: dict[Amount, int] = defaultdict(int)
        self._held: dict[Amount, int] = {}
        self._spans: list[tuple[int, int, int]] = []
        self._pairs: dict[Hashable, Pairs] = {}
        self._unions: dict[frozenset[Columns], Columns] = {}

    def _columns(self, count: int) -> range:
        self._width += count
        return range(self._width - count, self._width)

    def decision(self, options: int) -> int:
        self.decisions.append(self._columns(options))
        return len(self.decisions) - 1

    def when(self, decision: int, labels: Sequence[Hashable]) -> dict[Any, Columns]:
        """For each label, the condition that the chosen option has it."""
        found: dict[Any, Columns] = defaultdict(tuple)
        for column, label in zip(self.decisions[decision], labels, strict=True):
            found[label] += (column,)
        return found

    def pairs(
        self, first: int, labels: Sequence[Hashable], second: int, other_labels: Sequence[Hashable]
    ) -> Pairs:
        """For each pair of labels, the condition that the two decisions have them."""
        key = first, labels, second, other_labels
        if key not in self._pairs:
            self._pairs[key] = self._joint(*key)
        return self._pairs[key]

    def _joint(
        self, first: int, labels: Sequence[Hashable], second: int, other_labels: Sequence[Hashable]
    ) -> Pairs:
        if first == second:
            return self.when(first, list(zip(labels, other_labels, strict=True)))
        rows, others = self.when(first, labels), self.when(second, other_labels)
        if len(rows) == 1 or len(others) == 1:
            return {(a, b): others[b] if len(rows) == 1 else rows[a] for a in rows for b in others}
        # As in a transport problem, the margins are the two decisions.
        grid = np.array(self._columns(len(rows) * len(others))).reshape(len(rows), len(others))
        self._equalities += zip(map(tuple, grid.tolist()), rows.values(), strict=True)
        self._equalities += zip(map(tuple, grid.T.tolist()), others.values(), strict=True)
        return {(a, b): (int(grid[i, j]),) for i, a in enumerate(rows) for j, b in enumerate(others)}

    def either(self, conditions: Collection[Columns]) -> Columns:
        """At least 1 if any of them holds. It must only ever carry costs."""
        key = frozenset(conditions)
        if len(key) == 1:
            return next(iter(key))
        if key not in self._unions:
            (column,) = self._unions[key] = tuple(self._columns(1))
            self._bounds += [(condition, column) for condition in sorted(key)]
        return self._unions[key]

    def spend(self, seconds: Amount) -> None:
        self._times[seconds] += 1

    def hold(self, nbytes: Amount, first: int, last: int) -> None:
        if nbytes.terms and first <= last:
            self._spans.append((self._held.setdefault(nbytes, len(self._held)), first, last))

    def solver(self, moments: Sequence[int]) -> "Solver":
        """`moments` are those at which memory is likeliest to peak."""
        ones = [(dict.fromkeys(columns, 1.0), 1.0, 1.0) for columns in self.decisions]
        zeros = [
            (dict.fromkeys(left, 1.0) | dict.fromkeys(right, -1.0), 0.0, 0.0)
            for left, right in self._equalities
        ]
        covers = [
            (dict.fromkeys(condition, 1.0) | {column: -1.0}, -math.inf, 0.0)
            for condition, column in self._bounds
        ]
        rows, lower, upper = zip(*ones, *zeros, *covers, strict=True)
        structure = optimize.LinearConstraint(self._matrix(rows), lower, upper)
        seconds = self._matrix([amount.terms for amount in self._times]).T @ np.array(
            list(self._times.values()), float
        )
        held = self._matrix([amount.terms for amount in self._held])
        return Solver(
            self.decisions, structure, seconds, held, np.array(self._spans, int).reshape(-1, 3), moments
        )

    def _matrix(self, rows: Sequence[Mapping[int, float]]) -> Any:
        """It has one more column, for the peak."""
        starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        columns = np.array([column for row in rows for column in row], np.int32)
        values = np.array([value for row in rows for value in row.values()], float)
        return sparse.csr_array((values, columns, starts), shape=(len(rows), self._width + 1))


class Solver:
    def __init__(
        self,
        decisions: list[range],
        structure: Any,
        seconds: Any,
        held: Any,
        spans: Any,
        moments: Sequence[int],
    ) -> None:
        self._decisions, self._structure, self._seconds = decisions, structure, seconds
        self._held, self._spans, self._likeliest = held, spans, list(moments)
        self._moments = list(moments)
        self._is_choice = np.zeros(len(seconds))
        self._is_choice[[column for columns in decisions for column in columns]] = 1
        least = sum(seconds[columns].min() for columns in decisions)
        self._time_unit = max(least, seconds.max() * 1e-4) or 1.0

    def fastest(
        self, limit: float | None, time_limit: float, forbidden: Collection[int] = ()
    ) -> Solution | None:
        """`None` if nothing is within the limit, or if nothing was found in time."""
        objective = self._seconds / self._time_unit
        upper = np.ones(len(objective))
        upper[list(forbidden)] = 0
        if limit is None:
            return self._solution(self._run(objective, upper, [], 1.0, True, time_limit, _GAP))
        return self._with_rows(objective, upper, self._moments, limit, time_limit, _GAP)

    def smallest(self, unit: float, time_limit: float) -> Solution | None:
        """The lowest peak. The answer does not depend on what was solved before."""
        objective = _WEIGHT_OF_TIME * self._seconds / self._time_unit
        objective[-1] = 1
        upper = np.ones(len(objective))
        upper[-1] = math.inf
        return self._with_rows(objective, upper, list(self._likeliest), unit, time_limit, _GAP_OF_MEMORY)

    def _with_rows(
        self, objective: Any, upper: Any, moments: list[int], unit: float, time_limit: float, gap: float
    ) -> Solution | None:
        """Adds a row for the highest moment until none is too high: first for the relaxation, which is cheap."""
        found = None
        for is_integral in (False, True):
            for _ in range(_MOST_ROUNDS[is_integral]):
                result = self._run(objective, upper, moments, unit, is_integral, time_limit, gap)
                if result.x is None:
                    return self._solution(found) if is_integral else None
                found = result if is_integral else None
                levels = self._levels(result.x)
                if levels.max() <= _SLACK * unit * min(upper[-1], result.x[-1] if objective[-1] else 1):
                    break
                moments.append(int(levels.argmax()))
        return self._solution(found)

    def _run(
        self,
        objective: Any,
        upper: Any,
        moments: list[int],
        unit: float,
        is_integral: bool,
        time_limit: float,
        gap: float,
    ) -> Any:
        constraints = [self._structure]
        if moments:
            rows = np.stack([self._row(moment) for moment in moments]) / unit
            rows[:, -1] = -1
            constraints.append(
                optimize.LinearConstraint(sparse.csr_array(rows * _OBJECTIVE_SCALE), -math.inf, 0)
            )
        return optimize.milp(
            objective * _OBJECTIVE_SCALE,
            constraints=constraints,
            integrality=self._is_choice * is_integral,
            bounds=optimize.Bounds(0, upper),
            options={"time_limit": time_limit, "mip_rel_gap": gap},
        )

    def _row(self, moment: int) -> Any:
        amounts, firsts, lasts = self._spans.T
        counts = np.bincount(amounts[(firsts <= moment) & (moment <= lasts)], minlength=self._held.shape[0])
        return self._held.T @ counts.astype(float)

    def _levels(self, columns: Any) -> Any:
        amounts, firsts, lasts = self._spans.T
        sizes, length = (self._held @ columns)[amounts], int(lasts.max(initial=0)) + 2
        return np.cumsum(np.bincount(firsts, sizes, length) - np.bincount(lasts + 1, sizes, length))

    def _solution(self, result: Any) -> Solution | None:
        if result is None or result.x is None:
            return None
        options = tuple(int(result.x[columns].argmax()) for columns in self._decisions)
        gap = float(result.mip_gap) if result.mip_gap is not None and math.isfinite(result.mip_gap) else None
        return Solution(options, float(self._seconds @ result.x), float(self._levels(result.x).max()), gap)
