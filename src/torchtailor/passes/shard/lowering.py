"""What one rank runs: ops on plain local tensors, with conversions between them."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torchtailor._torch.sharding import local_piece
from torchtailor.graph.origin import ModuleCall, origin
from torchtailor.passes.shard.agreement import agree_before_backward
from torchtailor.passes.shard.capture import PRODUCTS, is_item, is_lender, name_of
from torchtailor.passes.shard.collectives import Collectives
from torchtailor.passes.shard.large_tensors import regions_of
from torchtailor.passes.shard.layout import Layout
from torchtailor.passes.shard.overlap import Overlap
from torchtailor.passes.shard.problem import Assignment, Problem
from torchtailor.passes.shard.program import Code, Instruction, RankProgram
from torchtailor.passes.shard.redistribute import Gathering, Redistribute
from torchtailor.passes.shard.strategies import Strategy
from torchtailor.passes.shard.varying import LiveSizes, takes_sizes, varying_dims
from torchtailor.passes.transform import Stack

_SEED, _WEIGHTS = "seed", "weights"
_item: Any = functools.cache(operator.itemgetter)  # the same function in blocks that are alike


def build_program(
    problem: Problem,
    assignment: Assignment,
    comm: Collectives,
    *,
    with_regions: bool,
    live: LiveSizes | None = None,
) -> RankProgram:
    """Return a rank's program: a function of a seed that all share, and of the exported graph's arguments.

    Only a program that gets wrappers needs its regions, whose code takes a while to generate. With `live`,
    the program takes a template's varying sizes from there.
    """
    builder = _Builder(problem, assignment, comm, live)
    for node in problem.source.ops:
        builder.add(node)
    outputs = [builder.output(index, node) for index, node in enumerate(problem.source.outputs)]
    program = RankProgram(builder.finished(outputs), [_SEED, *problem.source.placeholders], outputs, {})
    is_fitted = with_regions and problem.setting.may_recompute
    return program._replace(regions=regions_of(program, problem.source.large)) if is_fitted else program


def real_code(
    problem: Problem, assignment: Assignment, comm: Collectives, live: LiveSizes | None = None
) -> Code:
    wrappers = Stack(problem.step.device, assignment.transforms).wrappers
    return build_program(problem, assignment, comm, with_regions=bool(wrappers), live=live).with_wrappers(
        wrappers
    )


class _Builder:
    def __init__(
        self, problem: Problem, assignment: Assignment, comm: Collectives, live: LiveSizes | None
    ) -> None:
        self._instructions: list[Instruction] = []
        self._live = live
        self._problem, self._source, self._assignment, self._comm = problem, problem.source, assignment, comm
        self._overlap = Overlap(problem, assignment, comm)
        self._made: set[Hashable] = set()
        self._calls: tuple[ModuleCall, ...] = ()
        self._gather = gather = functools.partial(comm.all_gather, subject="the divisors of a cross-entropy")
        self._function = functools.cache(
            lambda kind, how: _on_operands(kind.node, kind.function(how, comm.rank, gather))
        )

    def add(self, node: Node) -> None:
        source = self._source
        self._calls = origin(node).calls
        if is_item(node):
            self._emit(node, _item(node.args[1]), node.all_input_nodes[0], is_local=True)
            return
        strategy = self._assignment.strategies[node]
        gathers: dict[int, Gathering] = {}
        arguments = []
        for position, (value, layout) in enumerate(zip(source.operands[node], strategy.inputs, strict=True)):
            is_weight = value in source.from_weights and not any(varying_dims(value))
            if layout and is_weight and self._route(value, layout).gathers:
                gathers[position], argument = self._gathering(node, value, layout)
            else:
                argument = self._operand(node, position, layout)
            arguments.append(argument)
        function = self._op(node, strategy)
        if node in source.rigid and node in source.shapes and not source.effects.bases(node):
            plain = function
            function = self._sized(
                node, lambda whole: functools.partial(_with_strides, plain, whole.stride())
            )
        if source.effects.is_random(node):
            # Ranks that hold the same piece draw the same numbers.
            place = [
                at if choice else 0
                for at, choice in zip(self._comm.rank.coordinates, strategy.choices, strict=True)
            ]
            function = functools.partial(_with_seed, function, self._comm, (source.position[node], *place))
            arguments.append(_SEED)
        is_local = source.effects.is_pure(node) and not self._problem.kinds[node].gathers_along(strategy)
        writes = bool(source.effects.writes(node))
        self._emit(
            node, function, *arguments, gathers=tuple(gathers.items()), is_local=is_local, writes=writes
        )

    def output(self, index: int, node: Node) -> Hashable:
        self._calls = ()
        layout = self._problem.output_layouts[index]
        key = self._converted(node, layout, ("output", index))
        if layout == self._problem.replicated or node not in self._source.needs_grad:
            return key
        return self._emit(
            ("mean", index), lambda rows: _ScaleGradient.apply(rows, 1 / self._problem.world), key
        )

    def finished(self, outputs: Sequence[Hashable]) -> list[Instruction]:
        """Return all instructions, with those that open and close a call."""
        source, weights = self._source, tuple(self._overlap.weights)
        ends = [
            key
            for key, node in zip(outputs, source.outputs, strict=True)
            if node in source.needs_grad and node.op != "placeholder"
        ]
        opening = Instruction(_WEIGHTS, self._overlap.opening(), weights)
        closing = Instruction("check", functools.partial(agree_before_backward, self._comm), tuple(ends))
        return [opening] * bool(weights) + self._instructions + [closing] * bool(ends)

    def _gathering(self, user: Node, value: Node, layout: Layout) -> tuple[Gathering, Hashable]:
        """Return how a weight is gathered for an op, and from which argument."""
        conversion = self._conversion(value, layout, self._cast(user, value))
        if self._overlap.takes(value, layout):
            return self._overlap.gathered(user, value, layout, conversion), _WEIGHTS
        return conversion, self._local(value)

    def _op(self, node: Node, strategy: Strategy) -> Callable[..., Any]:
        kind = self._problem.kinds[node]
        is_plain = not any(kind.factors[choice.factor].runner for choice in strategy.choices if choice)
        if self._live and (takes_sizes(node) or (any(varying_dims(node)) and not is_plain)):
            return self._live.on_operands(
                node, functools.partial(kind.function, strategy, self._comm.rank, self._gather)
            )
        return self._function(kind, strategy)

    def _sized(self, value: Node, make: Callable[[Tensor], Callable[..., Any]]) -> Callable[..., Any]:
        """Make a function from an example of the whole value: once, or in each call if its sizes vary."""
        if not (self._live and any(varying_dims(value))):
            return make(value.meta["val"])
        example = self._live.example(value)
        return lambda *operands: make(example())(*operands)

    def _emit(
        self, result: Hashable, function: Callable[..., Any], *arguments: Hashable, **details: Any
    ) -> Hashable:
        if result not in self._made:
            self._made.add(result)
            self._instructions.append(Instruction(result, function, arguments, self._calls, **details))
        return result

    def _local(self, value: Node) -> Hashable:
        if value.op == "get_attr":
            body = operator.attrgetter(str(value.target))(self._source.exported.graph_module)
            return self._emit(value, lambda: body)
        if value in self._problem.capture.cache.replaced:
            return self._emit(("local", value), list.pop, value)  # so that it is freed after its last use
        if value not in self._source.weights:
            return value
        # At its first use, so that backward hands its gradient over as soon as there is one.
        piece = self._emit(("local", value), local_piece, value)
        if value not in self._source.rigid:
            return piece
        # Autograd forbids writes to a DTensor's piece, but not to what a conversion returns.
        return self._emit(("writable", value), Redistribute((), ()), piece)

    def _operand(self, user: Node, position: int, layout: Layout | None) -> Hashable:
        value = self._source.operands[user][position]
        if layout is None and is_lender(user, position):
            lend = self._sized(value, lambda whole: lambda x: x.new_empty(()).expand(whole.shape))
            return self._emit((user, "lender"), lend, self._local(value))
        if layout and self._overlap.takes(value, layout):
            summed = self._overlap.summed(value, layout, self._conversion(value, layout))
            return self._emit((value, layout, user), summed, _WEIGHTS)
        # A write may come between two users of a rigid value.
        return self._converted(value, layout, user if value in self._source.rigid else None)

    def _converted(self, value: Node, layout: Layout | None, owner: Hashable) -> Hashable:
        local = self._local(value)
        if layout is None or value not in self._source.shapes or not self._route(value, layout).moves:
            return local
        route, comm, subject = self._route(value, layout), self._comm, self._source.subject(value)
        conversion = self._sized(
            value, lambda whole: Redistribute.along(route, tuple(whole.shape), comm, subject)
        )
        return self._emit((value, layout, owner), conversion, local)

    def _route(self, value: Node, layout: Layout) -> Any:
        return self._problem.route(value, self._problem.layout_of(value, self._assignment), layout)

    def _conversion(self, value: Node, layout: Layout, cast: torch.dtype | None = None) -> Redistribute:
        source = self._source
        return Redistribute.along(
            self._route(value, layout), source.shapes[value], self._comm, source.subject(value), cast
        )

    def _cast(self, user: Node, weight: Node) -> torch.dtype | None:
        """Return the dtype to which autocast turns a weight for this product, if it does."""
        if name_of(user) not in PRODUCTS or weight.meta["val"].dtype != torch.float32:
            return None
        dtype: torch.dtype = user.meta["val"].dtype
        return dtype if dtype in (torch.float16, torch.bfloat16) else None


def _on_operands(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*operands: Any) -> Any:
        args, kwargs = with_operands(node, operands)
        return function(*args, **kwargs)

    count = sum(isinstance(argument, Node) for argument in node.args)
    leading, rest = node.args[:count], node.args[count:]
    nested: list[Node] = []
    map_arg((rest, node.kwargs), nested.append)
    if nested or not all(isinstance(argument, Node) for argument in leading):
        return run
    return lambda *operands: function(*operands, *rest, **node.kwargs)


def with_operands(node: Node, operands: Sequence[Any]) -> tuple[Any, Any]:
    """The node's `args` and `kwargs`, with these in place of its nodes."""
    given = iter(operands)
    return map_arg((node.args, node.kwargs), lambda _: next(given))


def _with_strides(function: Callable[..., Tensor], strides: tuple[int, ...], *operands: Any) -> Tensor:
    result = function(*operands)
    return (
        result
        if result.stride() == strides
        else result.new_empty_strided(result.shape, strides).copy_(result)
    )


def _with_seed(function: Callable[..., Any], comm: Collectives, place: tuple[int, ...], *values: Any) -> Any:
    *operands, seed = values
    with comm.seeded(hash((seed, *place)) % 2**63):
        return function(*operands)


class _ScaleGradient(torch.autograd.Function):
    """Scales a gradient, so that ranks with losses of their own get the mean, as under DDP."""

    @staticmethod
    def forward(context: Any, rows: Tensor, scale: float) -> Tensor:
        context.scale = scale
        return rows.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.scale, None
