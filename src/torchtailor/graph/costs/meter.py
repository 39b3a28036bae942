"""What a node or a loop costs in a pass without gradients, found as an estimate finds it: on ghosts."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from torchtailor._torch.dispatch import op_interceptor, unintercepted
from torchtailor._torch.export import storage_key
from torchtailor.graph.captured import CapturedGraph, values_of
from torchtailor.graph.costs.program import recorder
from torchtailor.graph.outline import Spec
from torchtailor.hardware.devices import Device
from torchtailor.ops.call import tensors_in
from torchtailor.ops.cost import Counts
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.step import make_step
from torchtailor.trace import values
from torchtailor.trace.layout import Layout

Result = TypeVar("Result")
Margin = Callable[[Counts], float]
"""The bytes to count for an op beyond those that it is estimated to hold."""


class ForwardCost(NamedTuple):
    """What some work computes and allocates."""

    flops: int = 0
    seconds: float = 0.0
    allocated: int = 0
    """The bytes of new memory in its results."""
    highest: int = 0
    """The most new memory while it runs."""

    @property
    def scratch(self) -> int:
        """The most bytes that it holds beyond its inputs and its results."""
        return self.highest - self.allocated


class Saved(NamedTuple):
    """What autograd keeps of one node."""

    values: tuple[Node, ...] = ()
    """Among its operands and itself."""
    hidden: int = 0
    """The bytes of other tensors."""


class Meter:
    """Prices work inside the trace that is running when the meter is made."""

    def __init__(self, margin: Margin | None = None) -> None:
        self._recorder, self._margin = recorder(), margin
        self.device: Device = self._recorder.device

    def measure(self, work: Callable[..., Result], *args: Any) -> tuple[Result, ForwardCost]:
        """Call `work` on ghosts of the trace, and return its result with what it cost."""
        ops, events = self._recorder.ops, self._recorder.ledger.events
        first_op, first_event = len(ops), len(events)
        result, flops, seconds = work(*args), 0, 0.0
        for op in ops[first_op:]:
            flops += op.facts.counts.flops
            seconds += op.facts.time.seconds
        levels = list(itertools.accumulate((change for _, change in events[first_event:]), initial=0))
        highest = max(levels)
        if margin := self._margin:
            roomy = (levels[op.events - first_event] + int(margin(op.facts.counts)) for op in ops[first_op:])
            highest = max([highest, *roomy])
        return result, ForwardCost(flops, seconds, levels[-1], highest)

    def cost(self, work: Callable[..., Any], operands: Sequence[Node | Tensor]) -> ForwardCost | None:
        """Price `work` on new ghosts like these tensors or nodes; `None` if it needs real ones."""
        ghosts = [_ghost(each) if isinstance(each, Tensor) else _ghost_of(each) for each in operands]
        with contextlib.suppress(Exception), op_interceptor(self._recorder):
            return self.measure(work, *ghosts)[1]
        return None

    def costs(self, graph: CapturedGraph) -> dict[Node, ForwardCost]:
        """Price each node of a graph by itself. Views and barriers count as free."""
        ran = {node: self._node_cost(node) for node in graph.nbytes if node not in graph.barriers}
        return {node: ran.get(node) or ForwardCost() for node in graph.nodes}

    def _node_cost(self, node: Node) -> ForwardCost | None:
        return self.cost(functools.partial(_run, node), node.all_input_nodes)

    def in_order(self, graph: CapturedGraph) -> tuple[dict[Node, ForwardCost], dict[Node, tuple[int, ...]]]:
        """Price each node on the results of those before it, and return their strides too.

        Kernels do not always lay their results out as an export's example values are.
        """
        made = {node: _ghost_of(node) for node in graph.placeholders}
        costs = dict.fromkeys(graph.nodes, ForwardCost())
        for node in graph.nodes:
            with contextlib.suppress(Exception), op_interceptor(self._recorder):
                if node not in graph.barriers:
                    made[node], costs[node] = self.measure(_run, node, *map(made.get, node.all_input_nodes))
            if node not in made:
                made[node] = _ghost_of(node)
        return costs, {node: value.stride() for node, value in made.items() if isinstance(value, Tensor)}

    def saved(self, graph: CapturedGraph) -> dict[Node, Saved]:
        """Find what each node saves for backward, if all that comes from an input with a gradient has one."""
        found, needs_grad = {}, {n for n in graph.placeholders if any(v.requires_grad for v in values_of(n))}

        def run(node: Node, *operands: Any) -> None:
            packed: list[Tensor] = []
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(packed.append, torch.empty):
                given = [
                    each.requires_grad_().clone() if source in needs_grad and _is_real(each) else each
                    for source, each in zip(node.all_input_nodes, operands, strict=True)
                ]
                pairs = zip((*node.all_input_nodes, node), (*given, _run(node, *given)), strict=True)
            known = {storage_key(value): each for each, values in pairs for value in tensors_in(values)}
            sizes = {storage_key(each): each.untyped_storage().nbytes() for each in packed}
            hidden = sum(size for key, size in sizes.items() if key not in known)
            found[node] = Saved(tuple(known[key] for key in sizes if key in known), hidden)
            packed.clear()

        for node in (node for node in graph.nodes if not needs_grad.isdisjoint(node.all_input_nodes)):
            needs_grad.add(node)
            if node not in graph.barriers and (node in graph.nbytes or graph.effects.writes(node)):
                self.cost(functools.partial(run, node), node.all_input_nodes)
        return found


def _run(node: Node, *operands: Any) -> Any:
    given = dict(zip(node.all_input_nodes, operands, strict=True))
    args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _ghost_of(node: Node) -> Any:
    return map_aggregate(node.meta.get("val"), _ghost)


def _ghost(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    spec = Spec.of(value)
    return Layout(spec.dtype, 0, spec.shape, spec.stride).on(values.absent_storage(spec.nbytes))


def with_meter(
    device: Device,
    autocast: torch.dtype | None,
    work: Callable[[Meter], Result],
    margin: Margin | None = None,
) -> Result:
    """Do `work` inside an estimate, so that the ops that it prices run as they would on `device`."""
    results: list[Result] = []

    def forward() -> None:
        meter = Meter(margin)
        with unintercepted():
            results.append(work(meter))
        recorder().ops.clear()

    host = nn.Module()
    host.forward = forward
    trace_step(make_step(host, autocast=autocast, device=device), may_choose=False)
    return results[0]


def scratch_of(graph: CapturedGraph, device: Device, autocast: torch.dtype | None) -> dict[Node, int]:
    """Find the bytes that each node holds for a moment, beyond its inputs and its results."""
    costs = with_meter(device, autocast, lambda meter: meter.costs(graph))
    return {node: cost.scratch for node, cost in costs.items()}
