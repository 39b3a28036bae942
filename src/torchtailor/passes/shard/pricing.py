"""What one value costs under each pair of decisions: the one that makes it, and each one that uses it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch.fx import Node

from torchtailor.passes.shard.exposure import Exposure, bucketed
from torchtailor.passes.shard.groups import Layouts
from torchtailor.passes.shard.ilp import Amount, Columns, Ilp
from torchtailor.passes.shard.layout import Layout
from torchtailor.passes.shard.problem import Problem
from torchtailor.passes.shard.routes import Action

# Ops that the host issues around a collective, and passes that they make over its buffer.
_OPS_FOR_A_MOVE, _PASSES_FOR_A_MOVE = 3, 2


class Use(NamedTuple):
    decision: int
    wanted: Layouts
    saves: bool = False
    repeats: bool = False
    """Whether the user is recomputed."""


class PricedValue(NamedTuple):
    """Values with the same description, shape and dtype cost the same."""

    decision: int
    layouts: Layouts
    uses: tuple[Use, ...]
    returned: Layout | None
    is_loss: bool
    """Whether backward starts at what is returned."""
    is_weight: bool
    is_resident: bool
    needs_grad: bool
    exposure: Exposure


class Prices:
    """All but `seconds` are bytes."""

    def __init__(self, problem: Problem, ilp: Ilp, node: Node, value: PricedValue) -> None:
        self._problem, self._ilp, self._node, self._value = problem, ilp, node, value
        self.seconds, self.own, self.saved, self.returned = Amount(), Amount(), Amount(), Amount()
        self.converted, self.scratch, self.converted_gradient = Amount(), Amount(), Amount()
        self._pairs = {
            use: ilp.pairs(value.decision, value.layouts, use.decision, use.wanted) for use in value.uses
        }
        for layout, columns in ilp.when(value.decision, value.layouts).items():
            self.own.add(columns, problem.nbytes(node, layout))
            if value.returned and layout != value.returned:
                forward, backward = self._seconds(layout, value.returned)
                self.seconds.add(columns, forward + backward * value.is_loss)
                self.returned.add(columns, problem.nbytes(node, value.returned))
        for old, new, conditions in self._conversions(value.uses):
            if old != new:
                self._convert(old, new, ilp.either(conditions))
        for old, new, conditions in self._conversions(use for use in value.uses if use.saves):
            self._save(old, new, conditions)

    def _conversions(self, uses: Iterable[Use]) -> Iterator[tuple[Layout, Layout, list[Columns]]]:
        """Users that want the same layout share one conversion."""
        found = defaultdict(list)
        for use in uses:
            for pair, columns in self._pairs[use].items():
                found[pair].append(columns)
        return ((old, new, conditions) for (old, new), conditions in found.items())

    def _convert(self, old: Layout, new: Layout, columns: Columns) -> None:
        problem, node, value = self._problem, self._node, self._value
        route, (forward, backward) = problem.route(node, old, new), self._seconds(old, new)
        is_gathered = value.is_weight and route.gathers
        if is_gathered:  # for each use, and again for its backward
            for use in value.uses:
                self.seconds.add(
                    self._pairs[use].get((old, new), ()), forward * (1 + use.saves + use.repeats) + backward
                )
        else:
            self.seconds.add(columns, forward * (1 + any(use.repeats for use in value.uses)) + backward)
        larger = max(problem.nbytes(node, old), problem.nbytes(node, new))
        self.converted.add(columns, problem.nbytes(node, new) * route.copies)
        self.scratch.add(columns, larger * (route.forward > 0))
        if problem.source.train:
            self.converted_gradient.add(columns, larger * (value.needs_grad + 2 * is_gathered))

    def _save(self, old: Layout, new: Layout, conditions: list[Columns]) -> None:
        route = self._problem.route(self._node, old, new)
        is_gathered = self._value.is_weight and route.gathers
        if not self._value.is_resident or (route.copies and not is_gathered):
            nbytes = self._problem.nbytes(self._node, old if is_gathered else new)
            self.saved.add(self._ilp.either(conditions), nbytes)

    def _seconds(self, old: Layout, new: Layout) -> tuple[float, float]:
        """Forward and backward."""
        problem, node, (bucket_bytes, share) = self._problem, self._node, self._value.exposure
        route = problem.route(node, old, new)
        if bucket_bytes and route.can_overlap:
            route = bucketed(problem, node, old, new, bucket_bytes)
        else:
            share = 1.0
        nbytes = max(problem.nbytes(node, old), problem.nbytes(node, new))
        forward = share * route.forward + self._handling((move.forward for move in route.moves), nbytes)
        backward = share * route.backward + self._handling((move.backward for move in route.moves), nbytes)
        return forward, backward * self._value.needs_grad

    def _handling(self, actions: Iterable[Action], nbytes: int) -> float:
        device = self._problem.step.device
        each = _OPS_FOR_A_MOVE * device.op_overhead + _PASSES_FOR_A_MOVE * nbytes / device.bandwidth
        return each * sum(action != "keep" for action in actions)
