"""What an op costs on a rank's pieces. This is `op_cost`, for many calls in one trace."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torchtailor._torch.export import storage_key
from torchtailor.graph.costs.program import Boundary, FromEarlierOp, Program, recorder
from torchtailor.graph.costs.tally import part_costs
from torchtailor.hardware.links import collective_seconds
from torchtailor.passes.shard.capture import name_of
from torchtailor.passes.shard.layout import Rank, Shape, local_shape
from torchtailor.passes.shard.lowering import with_operands
from torchtailor.passes.shard.problem import Problem
from torchtailor.passes.shard.strategies import Kind, Strategy
from torchtailor.records.node import NodeCost
from torchtailor.trace.ledger import Block
from torchtailor.trace.nesting import tensors_inside

_OVERHEAD_OF_A_VIEW = 0.3


class Cost(NamedTuple):
    forward: float = 0.0
    """Seconds."""
    backward: float = 0.0
    forward_scratch: int = 0
    backward_scratch: int = 0
    kept: int = 0
    """Bytes saved for backward that are neither operands nor results."""
    saves: frozenset[int] = frozenset()
    """The positions of the operands that backward needs."""
    saves_result: bool = False
    allocates: bool = True


class _Probe(NamedTuple):
    kind: Kind
    shapes: tuple[Shape | None, ...]
    function: Callable[..., Any]


def strategy_costs(
    problem: Problem, wanted: Iterable[tuple[Kind, Strategy]]
) -> dict[tuple[Kind, Strategy], Cost]:
    overhead = _OVERHEAD_OF_A_VIEW * problem.step.device.op_overhead
    view = Cost(overhead, overhead * problem.step.train, allocates=False)
    keys: dict[tuple[Kind, Strategy], Hashable] = {}
    probes: dict[Hashable, _Probe] = {}
    for kind, strategy in wanted:
        shapes = _local_shapes(kind, strategy, Rank.first(problem.mesh))
        special = frozenset(c.factor for c in strategy.choices if c and kind.factors[c.factor].runner)
        result = (
            local_shape(strategy.outputs[0], kind.factors[0].shape, Rank.first(problem.mesh))
            if special
            else ()
        )
        key = keys[kind, strategy] = None if _is_plain_view(kind.node) else (kind, shapes, special, result)
        if key and key not in probes:
            function = kind.function(strategy, _busiest(kind, strategy, shapes), lambda piece, _: piece[None])
            probes[key] = _Probe(kind, shapes, function)
    costs: dict[Hashable, Cost] = {
        None: view,
        **dict(zip(probes, _measure(problem, list(probes.values())), strict=True)),
    }
    return {pair: _with_own_collectives(problem, *pair, costs[key]) for pair, key in keys.items()}


def _with_own_collectives(problem: Problem, kind: Kind, strategy: Strategy, cost: Cost) -> Cost:
    """Those inside an op are so small that only their latency counts."""
    for dim in kind.gathers_along(strategy):
        waiting = collective_seconds("all-gather", 0, problem.mesh[dim], problem.setting.links[dim])
        cost = cost._replace(forward=cost.forward + waiting)
    return cost


def _local_shapes(kind: Kind, strategy: Strategy, rank: Rank) -> tuple[Shape | None, ...]:
    pairs = zip(kind.shapes, strategy.inputs, strict=True)
    return tuple(local_shape(layout, shape, rank) if layout and shape else shape for shape, layout in pairs)


def _busiest(kind: Kind, strategy: Strategy, shapes: tuple[Shape | None, ...]) -> Rank:
    """Later queries of causal attention see more keys."""
    last = Rank(kind.mesh, tuple(size - 1 for size in kind.mesh))
    is_attention = name_of(kind.node) == "aten.scaled_dot_product_attention"
    return last if is_attention and _local_shapes(kind, strategy, last) == shapes else Rank.first(kind.mesh)


def _is_plain_view(node: Node) -> bool:
    """A view of all of a tensor: it costs the same on any piece, in backward too."""
    result, base = node.meta.get("val"), next((n.meta.get("val") for n in node.all_input_nodes), None)
    if not (isinstance(result, Tensor) and isinstance(base, Tensor)) or name_of(node).endswith("_"):
        return False
    is_static = all(type(size) is int for size in (*result.shape, *base.shape))
    return is_static and result.numel() == base.numel() and storage_key(result) == storage_key(base)


def _measure(problem: Problem, probes: list[_Probe]) -> list[Cost]:
    operands: dict[str, list[Block | None]] = {}
    body_of = functools.partial(_body, problem)

    def run(program: Program) -> list[Tensor]:
        results = []
        for index, probe in enumerate(probes):
            # What cannot run alone, as it needs values or sizes that depend on them, runs whole in any plan.
            with contextlib.suppress(Exception), torch.set_grad_enabled(problem.step.train):
                values = list(
                    map(
                        functools.partial(_operand, body_of),
                        probe.kind.operands,
                        probe.shapes,
                        probe.kind.needs_grad,
                    )
                )
                args, kwargs = with_operands(probe.kind.node, values)
                work = functools.partial(probe.function, *args, **kwargs)
                results += tensors_inside(program.run_part(str(index), work, tensors_inside(values)))
                operands[str(index)] = [
                    recorder().blocks_of([v])[0] if isinstance(v, Tensor) else None for v in values
                ]
        return results

    names = {str(index): name_of(probe.kind.node) for index, probe in enumerate(probes)}
    costs, trace = part_costs(
        functools.partial(_Probes, names, run), ((), {}), problem.step.autocast, problem.step.device
    )
    return [
        _summary(costs[name], [block in trace.saved for block in operands[name]])
        if name in operands
        else Cost()
        for name in names
    ]


def _summary(cost: NodeCost, is_saved: list[bool]) -> Cost:
    return Cost(
        forward=cost.seconds.forward,
        backward=cost.seconds.backward,
        forward_scratch=cost.forward_memory.temporary,
        backward_scratch=cost.backward_memory.temporary,
        kept=cost.saved_intermediates,
        saves=frozenset(position for position, saved in enumerate(is_saved) if saved),
        saves_result=cost.saved_outputs > 0,
        allocates=cost.forward_memory.activation > 0,
    )


class _Probes(Program):
    def __init__(
        self, names: dict[str, str], run: Callable[[Program], Any], note: Callable[[str, Boundary], None]
    ) -> None:
        super().__init__(names, note)
        self._run = lambda: run(self)  # The trace looks for tensors in attributes, but not in closures.

    def execute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run()


def _body(problem: Problem, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(problem.source.exported.graph_module)


def _operand(body_of: Callable[[Node], Any], node: Node, shape: Shape | None, needs_grad: bool) -> Any:
    """A ghost of unknown values, with its dimensions in the original's order."""
    if shape is None:
        return body_of(node)
    example = node.meta["val"]
    order = sorted(range(len(shape)), key=lambda dim: -example.stride(dim) or -math.inf)
    ghost = torch.empty_permuted(shape, order, dtype=example.dtype)
    ghost = ghost.normal_() if ghost.is_floating_point() or ghost.is_complex() else ghost.random_(2)
    return FromEarlierOp.apply(ghost.requires_grad_()) if needs_grad else ghost
