"""A sharding plan in words: where each weight lies, and what the ranks send each other."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Group, RenderableType

from torchtailor.records.shard import Collective, ShardRecord, Weight
from torchtailor.report.checkpoint import budget_summary, fold_names, recomputation_view
from torchtailor.report.chunk import regions_view
from torchtailor.report.plan import plan_heading, plan_lead
from torchtailor.report.terminal import Dotted, columns, plain, stack
from torchtailor.report.tree import any_layer
from torchtailor.units import format_bytes, format_seconds, format_shape

_MOST_COLLECTIVES = 30


def shard_view(plan: ShardRecord, *, whole: bool = False) -> RenderableType:
    return stack(
        [
            plan_lead(plan, plan.terms, f"On a mesh of {format_shape(plan.mesh)}"),
            Group(plan_heading(plan, "shard plan"), plain(_mesh_line(plan))),
            Group(
                budget_summary(plan, plan.terms),
                plain("Before is one device. After is one rank, with its collectives."),
            ),
            _memory_view(plan),
            _weights_view(plan.weights),
            _collectives_view(plan.collectives, None if whole else _MOST_COLLECTIVES),
            regions_view(plan.schedule.rewrites, plan.before.step.model),
            recomputation_view(plan.schedule.recomputation),
        ]
    )


def _mesh_line(plan: ShardRecord) -> str:
    return f"Mesh    {format_shape(plan.mesh)}; the solver's gap is {plan.gap:.1%}"


def _memory_view(plan: ShardRecord) -> RenderableType:
    memory, table = plan.after.memory, columns("At a rank's peak", "bytes")
    for kind in ("parameters", "buffers", "inputs", "gradients", "optimizer", "activations", "temporary"):
        if nbytes := getattr(memory, kind):
            table.add_row(kind, format_bytes(nbytes))
    if (least := min(plan.peaks, default=memory.peak)) < memory.peak:
        table.add_row("all, on the emptiest rank", format_bytes(least))
    return table


def _weights_view(weights: dict[str, Weight]) -> RenderableType | None:
    alike: dict[tuple[str, Weight], list[str]] = defaultdict(list)
    for name, weight in weights.items():
        alike[any_layer(name), weight].append(name)
    table = columns("Weight", "placement", "per rank", left=2)
    for (_, weight), names in alike.items():
        placement = ", ".join(weight.placements) + " *" * weight.gathered
        for folded in fold_names(names):
            table.add_row(Dotted(folded), placement, format_bytes(weight.bytes_per_rank))
    notes = [plain("* gathered for use")] * any(weight.gathered for weight in weights.values())
    return Group(table, *notes) if weights else None


def _collectives_view(collectives: Sequence[Collective], most: int | None) -> RenderableType | None:
    """Those of all layers share a row, whose time is their sum. If rows must go, the slowest stay."""
    alike: dict[tuple[str, str, str, int, int], list[Collective]] = defaultdict(list)
    for each in collectives:
        module, colon, op = each.subject.partition(":")
        alike[each.phase, any_layer(module) + colon + op, each.kind, each.mesh_dim, each.nbytes].append(each)
    seconds = {key: sum(each.seconds for each in members) for key, members in alike.items()}
    shown = set(sorted(alike, key=lambda key: -seconds[key])[:most])
    tables = []
    for phase in ("forward", "backward"):
        table = columns(f"Collectives in {phase}", "kind", "dim", "count", "each", "time", left=1)
        for key, members in alike.items():
            if key[0] == phase and key in shown:
                _, subject, kind, mesh_dim, nbytes = key
                table.add_row(
                    Dotted(subject),
                    kind,
                    str(mesh_dim),
                    str(len(members)),
                    format_bytes(nbytes),
                    format_seconds(seconds[key]),
                )
        tables.append(table if table.row_count else None)
    hidden = [each for key, members in alike.items() if key not in shown for each in members]
    their_time = format_seconds(sum(each.seconds for each in hidden))
    rest = f"and {len(hidden)} more, which take {their_time}. The HTML page lists all."
    return stack([*tables, plain(rest) if hidden else None]) if collectives else None
