"""Groups the instructions around a rank's large activations into regions, which can be chunked."""

import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set

from torchtailor.graph.codegen import Ref, Statement, generate
from torchtailor.graph.origin import ModuleCall
from torchtailor.passes.shard.program import Code, Instruction, RankProgram, Replacement
from torchtailor.passes.shard.redistribute import Gathering


def regions_of(program: RankProgram, large: Set[Hashable]) -> dict[str, Replacement]:
    """Return a region for each run of `large` values that needs no collective."""
    last_use, shared, found = program.last_uses(), dict[Hashable, Code](), {}
    taken = Counter[str]()
    for span in _lifetimes(program.instructions, large, last_use):
        inside: dict[Hashable, Instruction] = {}
        before = []
        for each in program.instructions[span.start : span.stop]:
            if each.result in large or not inside.keys().isdisjoint(each.arguments):
                inside[each.result] = each
            else:
                before.append(each)
        is_returned = span.stop > len(program.instructions)
        if all(each.is_local for each in inside.values()) and not (
            is_returned or any(e.writes for e in before)
        ):
            given = [key for key in inside if last_use.get(key, 0) >= span.stop]
            calls = _common_calls(list(inside.values()))
            stem = f"{calls[-1].path}.<region>" if calls else "<region>"
            name = f"{stem}{taken[stem] or ''}"
            taken[stem] += 1
            call, *picks = _region(inside, given, calls, name, shared)
            moved = (each._replace(calls=calls) for each in before)
            found[name] = Replacement(call.function, span, [*moved, call, *picks])
    return found


def _lifetimes(
    instructions: Sequence[Instruction], large: Set[Hashable], last_use: Mapping[Hashable, int]
) -> list[range]:
    """Return the spans in which some large value is alive."""
    spans: list[range] = []
    for index, each in enumerate(instructions):
        if each.result in large and each.result in last_use:
            span = spans.pop() if spans and index in spans[-1] else range(index, index)
            spans.append(range(span.start, max(span.stop, last_use[each.result] + 1)))
    return spans


def _common_calls(members: Sequence[Instruction]) -> tuple[ModuleCall, ...]:
    levels = zip(*(each.calls for each in members), strict=False)
    return tuple(level[0] for level in levels if len(set(level)) == 1)


def _region(
    inside: Mapping[Hashable, Instruction],
    given: Sequence[Hashable],
    calls: tuple[ModuleCall, ...],
    name: str,
    shared: dict[Hashable, Code],
) -> Iterator[Instruction]:
    """Yield the call of a region and the picking of its results. Regions that are alike get the same code."""
    slots: dict[tuple[Hashable, Gathering | None], int] = {}
    numbers = {key: -1 - number for number, key in enumerate(inside)}
    wiring = []
    for each in inside.values():
        gathers = dict(each.gathers)
        operands = (
            numbers[key] if key in inside else slots.setdefault((key, gathers.get(at)), len(slots))
            for at, key in enumerate(each.arguments)
        )
        wiring.append((numbers[each.result], each.function, tuple(operands)))
    outputs = tuple(numbers[key] for key in given)
    if (kind := (*wiring, outputs)) not in shared:
        statements = (Statement(result, function, list(map(Ref, args))) for result, function, args in wiring)
        code = generate(range(len(slots)), statements, outputs)
        shared[kind] = lambda *values: code(*values)  # no snapshot of a module looks into a closure
    gathered = tuple((at, conversion) for (_, conversion), at in slots.items() if conversion)
    yield Instruction(name, shared[kind], tuple(key for key, _ in slots), calls, gathered, region=name)
    yield from (Instruction(key, operator.itemgetter(at), (name,), calls) for at, key in enumerate(given))
