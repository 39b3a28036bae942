"""Runs a list of instructions, some of them again in backward, and drops each value after its last use."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import Node
from torch.utils.checkpoint import checkpoint

from torchtailor.graph.origin import ModuleCall

InModule = Callable[[str, Callable[[], Any]], Any]
"""`(module's name, work)`: does the work so that a trace counts it as a call of that module."""


class Instruction(NamedTuple):
    result: Hashable
    function: Callable[..., Any]
    arguments: tuple[Hashable, ...]
    calls: tuple[ModuleCall, ...] = ()
    """The modules that it belongs to, outermost first."""
    block: ModuleCall | None = None
    """The one among them that is recomputed, if any."""
    once: bool = False
    """It updates a buffer, which recomputation must not do again."""


_Steps = list[tuple[Instruction, set[Hashable]]]
"""Each instruction, with the values that nothing needs after it."""


def sequence_of(
    instructions: list[Instruction],
    inputs: Sequence[Hashable],
    outputs: Sequence[Hashable],
    in_module: InModule | None,
) -> Callable[..., tuple[Any, ...]]:
    return _Sequence(list(_with_checkpoints(instructions, outputs, in_module)), inputs, outputs, in_module)


class _Sequence:
    def __init__(
        self,
        instructions: Sequence[Instruction],
        inputs: Sequence[Hashable],
        outputs: Sequence[Hashable],
        in_module: InModule | None,
    ) -> None:
        self._inputs, self._outputs, self._in_module = inputs, outputs, in_module
        needed, steps = set(outputs), []
        for instruction in reversed(instructions):
            done = {instruction.result, *instruction.arguments} - needed
            needed.update(instruction.arguments)
            steps.append((instruction, done))
        self._steps: _Steps = steps[::-1]

    def __call__(self, *inputs: Any, again: bool = False) -> tuple[Any, ...]:
        values = dict(zip(self._inputs, inputs, strict=True))
        if self._in_module:
            _run_by_module(self._steps, values, again, self._in_module, 0)
        else:
            _run(self._steps, values, again)
        return tuple(values[key] for key in self._outputs)

    def recomputed(self, *inputs: Any) -> Any:
        # A checkpoint refuses inputs that change, so the buffers that advance go around it.
        advanced = {instruction.arguments[0] for instruction, _ in self._steps if instruction.once}
        buffers = {at: inputs[at] for at, key in enumerate(self._inputs) if key in advanced}
        runs = itertools.count()

        def run(*others: Any) -> Any:
            return self(*(buffers.get(at, other) for at, other in enumerate(others)), again=next(runs) > 0)

        others = (None if at in buffers else value for at, value in enumerate(inputs))
        # Ops bring their seeds.
        return checkpoint(run, *others, use_reentrant=False, preserve_rng_state=False)


def _run(steps: _Steps, values: dict[Hashable, Any], again: bool) -> None:
    for (result, function, arguments, _, _, once), done in steps:
        values[result] = (
            values[arguments[0]] if once and again else function(*[values[key] for key in arguments])
        )
        for key in done:
            del values[key]


def _run_by_module(
    steps: _Steps, values: dict[Hashable, Any], again: bool, in_module: InModule, depth: int
) -> list[Any]:
    """Returns the graph's values that it made and that are still needed: the module's outputs."""
    for calls, group in itertools.groupby(steps, key=lambda step: step[0].calls[depth : depth + 1]):
        if calls:
            inside = functools.partial(_run_by_module, list(group), values, again, in_module, depth + 1)
            in_module(calls[0].path, inside)
        else:
            _run(list(group), values, again)
    made = (instruction.result for instruction, _ in steps)
    return [values[key] for key in made if isinstance(key, Node) and key in values]


def _with_checkpoints(
    instructions: list[Instruction], outputs: Sequence[Hashable], in_module: InModule | None
) -> Iterator[Instruction]:
    last_use = {key: index for index, instruction in enumerate(instructions) for key in instruction.arguments}
    last_use |= dict.fromkeys(outputs, len(instructions))
    end = 0
    for block, group in itertools.groupby(instructions, key=lambda instruction: instruction.block):
        members = list(group)
        end += len(members)
        if block is None:
            yield from members
            continue
        callers = members[0].calls[: members[0].calls.index(block)]
        members = [member._replace(calls=member.calls[len(callers) :]) for member in members]
        made = dict.fromkeys(member.result for member in members)
        taken = tuple(dict.fromkeys(key for member in members for key in member.arguments if key not in made))
        given = [key for key in made if last_use.get(key, 0) >= end]
        yield Instruction(
            (block, end), _Sequence(members, taken, given, in_module).recomputed, taken, callers
        )
        for index, key in enumerate(given):
            yield Instruction(key, operator.itemgetter(index), ((block, end),), callers)
