"""The time and memory of every choice, as a programme.

Its memory is a guide for the solver. What a plan promises comes from a trace of the rank's own program.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from torch.fx import Node

from torchtailor.graph.origin import origin
from torchtailor.passes.shard.costs import Cost, strategy_costs
from torchtailor.passes.shard.groups import Group, Groups, Layouts, Options
from torchtailor.passes.shard.layout import Layout
from torchtailor.passes.shard.problem import Assignment, Problem
from torchtailor.passes.shard.programme import Amount, Columns, Pairs, Programme, Solution
from torchtailor.passes.shard.routes import Action

# Ops that the host issues around a collective, and passes that they make over its buffer.
_OPS_FOR_A_MOVE, _PASSES_FOR_A_MOVE = 3, 2
_TEMPORARIES_OF_AN_UPDATE = 2


class Optimizer(NamedTuple):
    """For each byte of a trained weight."""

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


class _Use(NamedTuple):
    decision: int
    wanted: Layouts
    saves: bool
    repeats: bool
    """Whether the user is recomputed."""


class _Value(NamedTuple):
    """All that the costs of a value depend on, with any one node of that description."""

    decision: int
    layouts: Layouts
    uses: tuple[_Use, ...]
    is_weight: bool
    is_resident: bool
    needs_grad: bool


class _Amounts(NamedTuple):
    seconds: Amount
    own: Amount
    converted: Amount
    saved: Amount
    converted_gradient: Amount


class Formulation:
    def __init__(self, space: Space, recomputed: frozenset[str] = frozenset()) -> None:
        self.space, self.recomputed = space, recomputed
        self._problem, self._source = space.problem, space.problem.source
        self.programme = Programme()
        self._decisions: dict[Hashable, int] = {}
        self.decision = functools.cache(self._decision)
        self._op_amounts = functools.cache(self._amounts_of_op)
        self._amounts: dict[Hashable, _Amounts] = {}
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
        self.solver = self.programme.solver(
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
        return Assignment(strategies, weights, self.recomputed)

    def _decision(self, group: Group) -> int:
        if (key := tuple(group.key)) not in self._decisions:
            self._decisions[key] = self.programme.decision(group.size)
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
        for column, cost in zip(self.programme.decisions[decision], self.space.costs[options], strict=True):
            for amount, read in zip(amounts, readers, strict=True):
                amount.add([column], read(cost))
        return amounts

    def _add_op(self, node: Node) -> None:
        (group, options), now = self.space.groups.ops[node], self._source.position[node]
        seconds, forward, backward, kept = self._op_amounts(
            self.decision(group), options, node in self._block_ends
        )
        self.programme.spend(seconds)
        self.programme.hold(forward, now, now)
        self.programme.hold(backward, self._backward(now), self._backward(now))
        self.programme.hold(kept, self._kept_from(node, now + 1), self._backward(now))

    def _kept_from(self, saver: Node, otherwise: int) -> int:
        return self._backward(self._block_ends[saver]) if saver in self._block_ends else otherwise

    def _users(self) -> dict[Node, list[tuple[Node, _Use]]]:
        """An op that saves its result counts as a user of it."""
        groups, source = self.space.groups, self._source
        users: dict[Node, list[tuple[Node, _Use]]] = {
            node: [] for node in source.shapes if node in groups.values
        }
        for node, (group, options) in groups.ops.items():
            cost, decision, repeats = (
                self.space.typical[options],
                self.decision(group),
                node in self._block_ends,
            )
            if cost.saves_result and node in users:
                users[node].append((node, _Use(decision, options.output, True, False)))
            for position, (value, wanted) in enumerate(
                zip(source.operands[node], options.inputs, strict=True)
            ):
                if wanted and value in users:
                    users[value].append((node, _Use(decision, wanted, position in cost.saves, repeats)))
        output = next(reversed(source.position))
        for value, layout in zip(source.outputs, self._problem.output_layouts, strict=True):
            users.get(value, []).append((output, _Use(self.decision(groups.fixed), (layout,), False, False)))
        return users

    def _add_value(self, node: Node, users: list[tuple[Node, _Use]]) -> None:
        source, hold = self._source, self.programme.hold
        group, layouts = self.space.groups.values[node]
        is_resident = node.op == "placeholder" or (node in source.from_weights and self._is_alias(node))
        uses = tuple(use for _, use in users)
        value = _Value(
            self.decision(group),
            layouts,
            uses,
            node in source.from_weights,
            is_resident,
            node in source.needs_grad,
        )
        if (key := (value, source.shapes[node], source.itemsize(node))) not in self._amounts:
            self._amounts[key] = self._amounts_of_value(node, value)
        amounts = self._amounts[key]
        self.programme.spend(amounts.seconds)
        if node.op == "placeholder":
            self._add_resident(node, amounts.own)
        elif not self._is_alias(node):
            hold(amounts.own, source.position[node], self._last_uses[node])
        if users:
            self._add_lifetimes(node, value, amounts, users)

    def _add_lifetimes(
        self, node: Node, value: _Value, amounts: _Amounts, users: list[tuple[Node, _Use]]
    ) -> None:
        hold, position = self.programme.hold, self._source.position
        first, last = position[users[0][0]], position[users[-1][0]]
        spans = [(position[user],) * 2 for user, _ in users] if value.is_weight else [(first, last)]
        for start, stop in spans:
            hold(amounts.converted, start, stop if value.is_weight else self._last_uses[node])
            hold(amounts.converted_gradient, self._backward(stop), self._backward(start))
        if savers := [user for user, use in users if use.saves]:
            start = min(self._kept_from(saver, self._last_uses[node] + 1) for saver in savers)
            hold(amounts.saved, start, self._backward(position[savers[0]]))
        if not value.is_resident and self._block_ends.get(users[-1][0]) not in (
            None,
            self._block_ends.get(node),
        ):
            hold(amounts.own, self._last_uses[node] + 1, self._backward(first))  # a recomputed block's input
        if value.needs_grad and not self._is_alias(node):
            is_leaf = node.op == "placeholder"
            start = (
                0 if is_leaf and self._problem.step.accumulate > 1 else self._backward(self._last_uses[node])
            )
            hold(amounts.own, start, self._last if is_leaf else self._backward(position[node]))

    def _add_resident(self, node: Node, own: Amount) -> None:
        optimizer, hold = self.space.optimizer, self.programme.hold
        hold(own, 0, self._last)
        if node in self._source.weights and node in self._source.needs_grad:
            self.programme.spend(_scaled(own, optimizer.seconds))
            hold(_scaled(own, optimizer.state), 0, self._last)
            if optimizer.state and self._problem.step.device.backend == "cuda":
                hold(own, self._end, self._end)  # All weights are updated at once.
            elif optimizer.state:
                moment = self._end + 1 + self._source.position[node]
                hold(_scaled(own, _TEMPORARIES_OF_AN_UPDATE), moment, moment)

    def _amounts_of_value(self, node: Node, value: _Value) -> _Amounts:
        problem, programme = self._problem, self.programme
        amounts = _Amounts(*(Amount() for _ in _Amounts._fields))
        for layout, columns in programme.when(value.decision, value.layouts).items():
            amounts.own.add(columns, problem.nbytes(node, layout))
        pairs = {
            use: programme.pairs(value.decision, value.layouts, use.decision, use.wanted)
            for use in value.uses
        }
        for (old, new), conditions in _by_pair(pairs.values()).items():
            if old != new:
                self._price(node, value, amounts, old, new, conditions, pairs)
        for (old, new), conditions in _by_pair(found for use, found in pairs.items() if use.saves).items():
            route = problem.route(node, old, new)
            is_gathered_again = value.is_weight and route.gathers
            if not value.is_resident or (route.copies and not is_gathered_again):
                amounts.saved.add(
                    programme.either(conditions), problem.nbytes(node, old if is_gathered_again else new)
                )
        return amounts

    def _price(
        self,
        node: Node,
        value: _Value,
        amounts: _Amounts,
        old: Layout,
        new: Layout,
        conditions: list[Columns],
        pairs: Mapping[_Use, Pairs],
    ) -> None:
        route, columns = self._problem.route(node, old, new), self.programme.either(conditions)
        nbytes = max(self._problem.nbytes(node, old), self._problem.nbytes(node, new))
        forward = route.forward + self._handling((move.forward for move in route.moves), nbytes)
        backward = (
            route.backward + self._handling((move.backward for move in route.moves), nbytes)
        ) * value.needs_grad
        is_gathered = value.is_weight and route.gathers
        if is_gathered:
            for use in value.uses:
                amounts.seconds.add(
                    pairs[use].get((old, new), ()), forward * (1 + use.saves + use.repeats) + backward
                )
        else:
            amounts.seconds.add(columns, forward * (1 + any(use.repeats for use in value.uses)) + backward)
        # A gather on a CPU, and most of any other kind, goes through a second buffer.
        amounts.converted.add(columns, self._problem.nbytes(node, new) * route.copies * (1 + route.gathers))
        if self._source.train:
            amounts.converted_gradient.add(columns, nbytes * (value.needs_grad + is_gathered * 2))

    def _handling(self, actions: Iterable[Action], nbytes: int) -> float:
        device = self._problem.step.device
        each = _OPS_FOR_A_MOVE * device.op_overhead + _PASSES_FOR_A_MOVE * nbytes / device.bandwidth
        return each * sum(action != "keep" for action in actions)


def _by_pair(all_pairs: Iterable[Pairs]) -> dict[tuple[Layout, Layout], list[Columns]]:
    found = defaultdict(list)
    for pairs in all_pairs:
        for pair, columns in pairs.items():
            found[pair].append(columns)
    return found


def _scaled(amount: Amount, factor: float) -> Amount:
    result = Amount()
    for column, value in amount.terms.items():
        result.add([column], value * factor)
    return result
