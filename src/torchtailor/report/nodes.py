"""The costs of a graph's nodes as a table."""

from collections.abc import Callable, Mapping

from rich.console import RenderableType

from torchtailor.records.node import NodeCost
from torchtailor.report.terminal import bullets, columns, plain, stack
from torchtailor.units import format_bytes, format_count

_COLUMNS: dict[str, tuple[Callable[[NodeCost], int], Callable[[int], str]]] = {
    "MACs\nforward": (lambda cost: cost.macs.forward, format_count),
    "MACs\nbackward": (lambda cost: cost.macs.backward, format_count),
    "FLOPs\ntotal": (lambda cost: cost.flops.total, format_count),
    "Output": (lambda cost: cost.forward_memory.activation, format_bytes),
    "Weights": (lambda cost: cost.forward_memory.parameter, format_bytes),
    "Saved": (lambda cost: cost.saved_inputs + cost.saved_intermediates + cost.saved_outputs, format_bytes),
}


def nodes_view(costs: Mapping[str, NodeCost]) -> RenderableType:
    table = columns("Node", *_COLUMNS)
    for name, cost in costs.items():
        amounts = ((read(cost), show) for read, show in _COLUMNS.values())
        table.add_row(plain(name), *(show(amount) if amount else "-" for amount, show in amounts))
    totals = (show(sum(map(read, costs.values()))) for read, show in _COLUMNS.values())
    table.add_row("Total", *totals, style="bold")
    uncounted = dict.fromkeys(name for cost in costs.values() for name in cost.uncounted)
    return stack([table, bullets("Ops without a rule, counted as zero", uncounted)])
