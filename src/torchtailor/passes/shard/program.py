"""A rank's instructions as generated code, which calls those modules that have wrappers around `forward`.

So the transforms of one device apply to a rank too. Other modules are inlined, since a call would keep its
arguments alive.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node

from torchtailor.graph.codegen import Ref, Statement, generate
from torchtailor.graph.origin import ModuleCall
from torchtailor.passes.shard.redistribute import Gathering, gathered_again
from torchtailor.runtime.forward_overrides import Wrappers
from torchtailor.runtime.overrides import override_forward, overrides_on
from torchtailor.trace.attribution import Attribution

Code = Callable[..., tuple[Any, ...]]
Gathers = tuple[tuple[int, Gathering], ...]


class Instruction(NamedTuple):
    result: Hashable
    function: Callable[..., Any]
    arguments: tuple[Hashable, ...]
    calls: tuple[ModuleCall, ...] = ()
    """The modules that it belongs to, outermost first."""
    gathers: Gathers = ()
    """By position, the weights that are gathered for it alone."""
    is_local: bool = False
    """It is an op on this rank's tensors and nothing else: it neither communicates, draws nor writes."""
    writes: bool = False
    region: str | None = None
    """The name of the module that runs it, if it is the code of a whole `RegionModule`."""


class StageModule(nn.Module):
    """Stands for a module of the model, as a rank runs it."""

    def forward(self, code: Code, *values: Any) -> Any:
        return code(*values)


class RegionModule(nn.Module):
    """Local ops that keep some large tensors to themselves, so that they can be chunked."""

    def __init__(self, code: Code) -> None:
        super().__init__()
        self.code = code

    def forward(self, *values: Any) -> Any:
        return self.code(*values)


class Replacement(NamedTuple):
    """The instructions that take the place of a span if its region is in use."""

    code: Code
    span: range
    instructions: Sequence[Instruction]


class RankProgram(NamedTuple):
    instructions: Sequence[Instruction]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    regions: Mapping[str, Replacement]
    """By the name of the region's module, in order."""

    def with_wrappers(self, wrappers: Wrappers) -> Code:
        """Return the code for a real rank. The model's own modules and their hooks do not run."""
        called = {}
        for path, own in wrappers.items():
            module = RegionModule(self.regions[path].code) if path in self.regions else StageModule()
            for wrapper in own:
                override_forward(module, wrapper)
            called[path] = module.forward
        return _Generator(self._using(called), called).code()

    def traced(self, model: nn.Module, attribution: Attribution) -> Code:
        """Return the code for a dry run, on a model whose submodules are stages and regions."""
        modules = dict(model.named_modules(remove_duplicate=False))
        called = {path: module for path, module in modules.items() if any(overrides_on(module))}
        return _Generator(self._using(called), called, (modules, attribution)).code()

    def last_uses(self) -> dict[Hashable, int]:
        found = {key: index for index, each in enumerate(self.instructions) for key in each.arguments}
        return found | dict.fromkeys(self.outputs, len(self.instructions))

    def _using(self, names: Collection[str]) -> "RankProgram":
        instructions = list(self.instructions)
        for name, region in reversed(list(self.regions.items())):
            if name in names:
                instructions[region.span.start : region.span.stop] = region.instructions
        return self._replace(instructions=instructions)


def _gathered(gathers: Gathers, values: Sequence[Any]) -> list[Any]:
    operands = list(values)
    for at, conversion in gathers:
        operands[at] = conversion(values[at])
    return operands


def _on_gathered(function: Callable[..., Any], gathers: Gathers, *values: Any) -> Any:
    return function(*_gathered(gathers, values))


def _gathering_twice(function: Callable[..., Any], gathers: Gathers, *values: Any) -> Any:
    operands = _gathered(gathers, values)
    wholes = [(operands[at], values[at], conversion) for at, conversion in gathers]
    with gathered_again(wholes) if torch.is_grad_enabled() else contextlib.nullcontext():
        return function(*operands)


class _Generator:
    def __init__(
        self,
        program: RankProgram,
        called: Mapping[str, Callable[..., Any]],
        watched: tuple[Mapping[str, nn.Module], Attribution] | None = None,
    ) -> None:
        self._program, self._called, self._watched = program, called, watched
        self._last_use = program.last_uses()

    def code(self) -> Code:
        program = self._program
        return self._function(program.inputs, range(len(program.instructions)), 0, program.outputs)

    def _function(
        self, inputs: Sequence[Hashable], span: range, depth: int, outputs: Sequence[Hashable]
    ) -> Code:
        code = generate(inputs, self._statements(span, depth), outputs)
        return lambda *values: code(*values)  # no snapshot of a call's arguments looks into a closure

    def _statements(self, span: range, depth: int) -> Iterator[Statement]:
        instructions = self._program.instructions
        for calls, group in itertools.groupby(span, lambda at: instructions[at].calls[depth : depth + 1]):
            members = list(group)
            if calls:
                yield from self._module(calls[0].path, range(members[0], members[-1] + 1), depth + 1)
            else:
                yield from (self._statement(instructions[at]) for at in members)

    def _statement(self, each: Instruction) -> Statement:
        function = self._called[each.region] if each.region else each.function
        if each.gathers and each.region:
            # Gathering again would happen as each weight is unpacked, in an order that a rank's loops decide.
            function = functools.partial(_on_gathered, function, each.gathers)
        elif each.gathers:
            function = functools.partial(_gathering_twice, function, each.gathers)
        return Statement(each.result, function, list(map(Ref, each.arguments)))

    def _module(self, path: str, span: range, depth: int) -> Iterator[Statement]:
        if not (path in self._called or self._watched):
            yield from self._statements(span, depth)
            return
        members = self._program.instructions[span.start : span.stop]
        made = dict.fromkeys(each.result for each in members)
        given = [key for key in made if self._last_use.get(key, 0) >= span.stop]
        if path in self._called:
            taken = list(dict.fromkeys(key for each in members for key in each.arguments if key not in made))
            code = self._function(taken, span, depth, given)
            yield Statement((path, span), self._called[path], [code, *map(Ref, taken)])
            for index, key in enumerate(given):
                yield Statement(key, operator.getitem, [Ref((path, span)), index])
        elif self._watched:
            module, attribution = self._watched[0][path], self._watched[1]
            yield Statement(None, attribution.enter, [module, ()])
            yield from self._statements(span, depth)
            yield Statement(None, attribution.leave, [module, (), [k for k in given if isinstance(k, Node)]])
