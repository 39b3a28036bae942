"""States sharding as an integer program: a strategy for each op and a placement for each weight.

It minimises the step's time, with the bytes alive at each moment under a limit. That memory is a guide
for the solver. What a plan promises comes from a trace of the rank's own program.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from torch.fx import Node

from torchtailor.graph.origin import origin
from torchtailor.passes.shard.costs import Cost, strategy_costs
from torchtailor.passes.shard.exposure import Exposure, exposure_of
from torchtailor.passes.shard.groups import Group, Groups, Options
from torchtailor.passes.shard.ilp import Amount, Ilp
from torchtailor.passes.shard.layout import Layout
from torchtailor.passes.shard.pricing import PricedValue, Prices, Use
from torchtailor.passes.shard.problem import Assignment, Problem
from torchtailor.passes.shard.solver import Solution
from torchtailor.records.checkpoint import Recomputation, Recomputed

_TEMPORARIES_OF_AN_UPDATE = 2


class Optimizer(NamedTuple):
    """The optimizer's cost for each byte of a trained weight."""

    state: float = 0.0
    seconds: float = 0.0


class Space:
    """The decisions of a problem, and what each op costs under each."""

    def __init__(self, problem: Problem, pinned: Mapping[Node, Layout], optimizer: Optimizer) -> None:
        self.problem, self.optimizer = problem, optimizer
        self.groups = Groups(problem, pinned)
        distinct = dict.fromkeys(options for _, options in self.groups.ops.values())
        costs = strategy_costs(
            problem, dict.fromkeys((o.kind, strategy) for o in distinct for strategy in o.strategies)
        )
        self.costs = {
            options: [costs[options.kind, strategy] for strategy in options.strategies]
            for options in distinct
        }
        self.typical = {
            options: max(each, key=lambda cost: len(cost.saves)) for options, each in self.costs.items()
        }
        least = {options: min(c.forward + c.backward for c in each) for options, each in self.costs.items()}
        self.exposure = exposure_of(problem, sum(least[options] for _, options in self.groups.ops.values()))


class Formulation:
    def __init__(self, space: Space, recomputed: frozenset[str] = frozenset()) -> None:
        self.space, self.recomputed = space, recomputed
        self._problem, self._source = space.problem, space.problem.source
        self.ilp = Ilp()
        self._decisions: dict[Hashable, int] = {}
        self.decision = functools.cache(self._decision)
        self._op_amounts = functools.cache(self._amounts_of_op)
        self._priced: dict[Hashable, Prices] = {}
        self._returned = dict(zip(self._source.outputs, self._problem.output_layouts, strict=True))
        outputs = self._source.needs_grad.intersection(self._returned)
        self._losses = {node for node in outputs if self._source.shapes.get(node) == ()} or outputs
        self._turn = len(self._source.position)
        self._end = 2 * self._turn + 1
        self._last = self._end + len(self._source.placeholders)
        """Forward has a moment for each node, then backward has, and then the optimizer for each weight."""
        self._block_ends = self._ends_of_recomputed_blocks()
        self._last_uses = self._last_uses_of_aliases()
        for node in space.groups.ops:
            self._add_op(node)
        for node, users in self._users().items():
            self._add_value(node, users)
        self.solver = self.ilp.solver(
            [self._turn - 1, self._turn + 2, self._end] if self._source.train else [self._turn - 1]
        )

    def assignment(self, solution: Solution) -> Assignment:
        groups, chosen = self.space.groups, solution.options
        strategies = {
            node: options.strategies[chosen[self.decision(group)]]
            for node, (group, options) in groups.ops.items()
        }
        stored = {node: groups.values[node] for node in self._source.weights}
        weights = {node: layouts[chosen[self.decision(group)]] for node, (group, layouts) in stored.items()}
        recomputation = Recomputation(tuple(map(Recomputed, sorted(self.recomputed))))
        return Assignment(strategies, weights, recomputation, bucket_bytes=self.space.exposure.bucket_bytes)

    def _decision(self, group: Group) -> int:
        if (key := tuple(group.key)) not in self._decisions:
            self._decisions[key] = self.ilp.decision(group.size)
        return self._decisions[key]

    def _backward(self, position: int) -> int:
        return self._end - 1 - position

    def _ends_of_recomputed_blocks(self) -> dict[Node, int]:
        calls = {
            node: call
            for node in self._source.ops
            for call in origin(node).calls
            if call.path in self.recomputed
        }
        ends = {call: self._source.position[node] for node, call in calls.items()}
        return {node: ends[call] for node, call in calls.items()}

    def _last_uses_of_aliases(self) -> dict[Node, int]:
        last: dict[Node, int] = {}
        for node, position in reversed(self._source.position.items()):
            ends = (
                last[user] if self._is_alias(user) else self._source.position[user] for user in node.users
            )
            last[node] = max(ends, default=position)
        return last

    def _is_alias(self, node: Node) -> bool:
        op = self.space.groups.ops.get(node)
        return op is not None and not self.space.typical[op[1]].allocates

    def _amounts_of_op(self, decision: int, options: Options, repeats: bool) -> list[Amount]:
        readers: list[Callable[[Cost], float]] = [
            lambda cost: cost.forward * (1 + repeats) + cost.backward,
            lambda cost: cost.forward_scratch + cost.kept,
            lambda cost: cost.backward_scratch,
            lambda cost: cost.kept,
        ]
        amounts = [Amount() for _ in readers]
        for column, cost in zip(self.ilp.decisions[decision], self.space.costs[options], strict=True):
            for amount, read in zip(amounts, readers, strict=True):
                amount.add([column], read(cost))
        return amounts

    def _add_op(self, node: Node) -> None:
        (group, options), now = self.space.groups.ops[node], self._source.position[node]
        seconds, forward, backward, kept = self._op_amounts(
            self.decision(group), options, node in self._block_ends
        )
        self.ilp.spend(seconds)
        self.ilp.hold(forward, now, now)
        self.ilp.hold(backward, self._backward(now), self._backward(now))
        self.ilp.hold(kept, self._kept_from(node, now + 1), self._backward(now))

    def _kept_from(self, saver: Node, otherwise: int) -> int:
        return self._backward(self._block_ends[saver]) if saver in self._block_ends else otherwise

    def _users(self) -> dict[Node, list[tuple[Node, Use]]]:
        """An op that saves its result counts as a user of it."""
        groups, source = self.space.groups, self._source
        users: dict[Node, list[tuple[Node, Use]]] = {n: [] for n in source.shapes if n in groups.values}
        for node, (group, options) in groups.ops.items():
            cost, decision = self.space.typical[options], self.decision(group)
            if cost.saves_result and node in users:
                users[node].append((node, Use(decision, options.output, saves=True)))
            for at, (value, wanted) in enumerate(zip(source.operands[node], options.inputs, strict=True)):
                if wanted and value in users:
                    use = Use(decision, wanted, at in cost.saves, node in self._block_ends)
                    users[value].append((node, use))
        return users

    def _prices(self, node: Node, uses: tuple[Use, ...]) -> Prices:
        source = self._source
        group, layouts = self.space.groups.values[node]
        value = PricedValue(
            decision=self.decision(group),
            layouts=layouts,
            uses=uses,
            returned=self._returned.get(node),
            is_loss=node in self._losses,
            is_weight=node in source.from_weights,
            is_resident=self._is_resident(node),
            needs_grad=node in source.needs_grad,
            exposure=self.space.exposure if node in source.weights else Exposure(),
        )
        if (key := (value, source.shapes[node], source.itemsize(node))) not in self._priced:
            self._priced[key] = Prices(self._problem, self.ilp, node, value)
        return self._priced[key]

    def _is_resident(self, node: Node) -> bool:
        return node.op == "placeholder" or (node in self._source.from_weights and self._is_alias(node))

    def _add_value(self, node: Node, users: list[tuple[Node, Use]]) -> None:
        hold, made, done = self.ilp.hold, self._source.position[node], self._last_uses[node]
        prices = self._prices(node, tuple(use for _, use in users))
        self.ilp.spend(prices.seconds)
        hold(prices.returned, self._turn - 1, self._turn - 1)
        if node.op == "placeholder" and node not in self._problem.capture.cache.replaced:
            self._add_resident(node, prices.own)
        elif not self._is_alias(node):
            hold(prices.own, made, done)
        if not users and node not in self._losses:
            return
        first_gradient = self._backward(self._source.position[users[-1][0]] if users else done)
        if node in self._source.needs_grad and node.op == "placeholder":
            hold(prices.own, 0 if self._problem.step.accumulate > 1 else first_gradient, self._last)
        elif node in self._source.needs_grad:
            # A view's gradient is as a rule its base's too, from the moment after.
            hold(prices.own, first_gradient, self._backward(made) - self._is_alias(node))
        if users:
            self._add_uses(node, prices, users)

    def _add_uses(self, node: Node, prices: Prices, users: list[tuple[Node, Use]]) -> None:
        hold, position, done = self.ilp.hold, self._source.position, self._last_uses[node]
        moments = [position[user] for user, _ in users]
        is_weight = node in self._source.from_weights
        for start, stop in zip(moments, moments, strict=True) if is_weight else [(moments[0], moments[-1])]:
            hold(prices.converted, start, stop if is_weight else done)
            hold(prices.scratch, start, start)
            hold(prices.converted_gradient, self._backward(stop), self._backward(start))
        if savers := [user for user, use in users if use.saves]:
            start = min(self._kept_from(saver, done + 1) for saver in savers)
            hold(prices.saved, start, self._backward(position[savers[0]]))
        enters_a_block = self._block_ends.get(users[-1][0]) not in (None, self._block_ends.get(node))
        if enters_a_block and not self._is_resident(node):
            hold(prices.own, done + 1, self._backward(moments[0]))

    def _add_resident(self, node: Node, own: Amount) -> None:
        optimizer, hold = self.space.optimizer, self.ilp.hold
        hold(own, 0, self._last)
        if node in self._source.weights and node in self._source.needs_grad:
            self.ilp.spend(_scaled(own, optimizer.seconds))
            hold(_scaled(own, optimizer.state), 0, self._last)
            if optimizer.state and self._problem.step.device.backend == "cuda":
                hold(own, self._end, self._end)  # All weights are updated at once.
            elif optimizer.state:
                moment = self._end + 1 + self._source.position[node]
                hold(_scaled(own, _TEMPORARIES_OF_AN_UPDATE), moment, moment)


def _scaled(amount: Amount, factor: float) -> Amount:
    result = Amount()
    for column, value in amount.terms.items():
        result.add([column], value * factor)
    return result
